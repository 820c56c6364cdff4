"""The status with which the script is about to exit.

Python does not expose it, so this looks at how the script's outermost frame ended.
"""

from __future__ import annotations

import opcode
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Callable

from ..base import failures
from ..base.patches import Patches
from . import uncaught

# The functions in which argparse and absl refuse a command line, and the variable that says why.
_USAGE_ERRORS = {
    ("argparse", "error"): "message",
    ("absl.app", "parse_flags_with_usage"): "error",
    ("absl.app", "usage"): "detailed_error",
}


class ExitStatus:
    """Create it before the script begins or while it runs."""

    def __init__(self) -> None:
        self.usage_error: str | None = None
        self._frame: FrameType | None = None
        self._given: int | None = None  # What `sys.exit` was last given.
        Patches().wrap(sys, "exit", self._note_exit)
        *_, (outermost, _) = traceback.walk_stack(None)
        if _is_script(outermost):
            self._frame = outermost
        elif sys.getprofile() is None and threading.current_thread() is threading.main_thread():
            sys.setprofile(self._find_frame)

    def read(self) -> int | None:
        """Call this once, after the script's end. None if it raised a SystemExit of its own, which leaves no trace."""
        frame, self._frame = self._frame, None
        if frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            self._given, self.usage_error = 0, None
        elif hasattr(sys, "last_value"):
            self._given, self.usage_error = uncaught.classify(sys.last_value).exit_code or 1, None  # type: ignore[arg-type]
        return self._given

    def _find_frame(self, frame: FrameType, _event: str, _value: object) -> None:
        if _is_script(frame):
            self._frame = frame
            sys.setprofile(None)

    def _note_exit(self, stock: Callable[..., None], *args: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            status = args[0] if args else None
            self._given = int(status or 0) if status is None or isinstance(status, int) else 1
            self.usage_error = _usage_error() if self._given else None
        stock(*args)


def _is_script(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy")


def _usage_error() -> str | None:
    for frame, _ in traceback.walk_stack(None):
        variable = _USAGE_ERRORS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        why = frame.f_locals.get(variable) if variable else None
        if why is not None:
            return failures.shorten(f"usage error: {failures.plain_message(Exception(why))}", failures.LINE_LIMIT)
    return None

"""The status with which the script is about to exit.

Python does not expose it. So this module wraps `sys.exit`, and looks at how the script's outermost frame ended.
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

# By module and function, the places where argparse and absl refuse a command line, and the variable that says why.
_USAGE_ERROR_VARIABLES = {
    ("argparse", "error"): "message",
    ("absl.app", "parse_flags_with_usage"): "error",
    ("absl.app", "usage"): "detailed_error",
}


class ExitStatus:
    """Works out the script's exit status. Create it before the script begins, or while it runs."""

    def __init__(self) -> None:
        self.usage_error: str | None = None  # Why the command line was refused, if the script exits for that reason.
        self._status: int | None = None
        self._script_frame: FrameType | None = None
        Patches().wrap(sys, "exit", self._note_exit)
        outermost = _outermost_frame()
        if _is_script(outermost):
            self._script_frame = outermost
        elif sys.getprofile() is None and _on_main_thread():  # The script has yet to begin.
            sys.setprofile(self._catch_script_frame)

    def read(self) -> int | None:
        """Call this once, after the script's end. None if it raised a SystemExit of its own, which leaves no trace."""
        frame = self._script_frame
        self._script_frame = None
        # In the first two cases, the script has caught any SystemExit, so what `sys.exit` was given does not count.
        if frame is not None and _has_returned(frame):
            self._status = 0
            self.usage_error = None
        elif hasattr(sys, "last_value"):
            error: Any = sys.last_value
            self._status = uncaught.classify(error).exit_code or 1
            self.usage_error = None
        return self._status

    def _catch_script_frame(self, frame: FrameType, _event: str, _value: object) -> None:
        """A profile function, which removes itself once the script has begun."""
        if _is_script(frame):
            self._script_frame = frame
            sys.setprofile(None)

    def _note_exit(self, stock: Callable[..., None], *args: Any) -> None:
        if _on_main_thread():
            self._status = _status_for(args)
            self.usage_error = _find_usage_error() if self._status else None
        stock(*args)


def _status_for(exit_arguments: tuple[Any, ...]) -> int:
    """The status that Python exits with after `sys.exit(*exit_arguments)`."""
    if not exit_arguments or exit_arguments[0] is None:
        return 0
    if isinstance(exit_arguments[0], int):
        return int(exit_arguments[0])
    return 1


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _outermost_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _is_script(frame: FrameType) -> bool:
    return frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy")


def _has_returned(frame: FrameType) -> bool:
    """Whether a finished frame ran to its end, rather than being left by an exception."""
    last_operation = frame.f_code.co_code[frame.f_lasti]
    return opcode.opname[last_operation].startswith("RETURN_")


def _find_usage_error() -> str | None:
    """If argparse or absl is calling `sys.exit` to refuse the command line, its reason."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        variable = _USAGE_ERROR_VARIABLES.get((module, frame.f_code.co_name))
        if variable is None:
            continue
        reason = frame.f_locals.get(variable)
        if reason is not None:
            message = failures.plain_message(Exception(reason))
            return failures.shorten(f"usage error: {message}", failures.LINE_LIMIT)
    return None

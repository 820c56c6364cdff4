"""In the child: how the script ended, and the way out of a process that a thread or an exit handler keeps alive.

Python keeps the exit status to itself until the very end, so this looks at how the script's outermost frame ended.
"""

from __future__ import annotations

import _thread
import contextlib
import opcode
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any, Callable

from ..adapters import uncaught
from ..base import failures, heartbeat
from ..base.patches import Patches, at_script_end
from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import EXIT_STALLED, StallError

RELEASE_FILE = "release-{pid}"  # The supervisor makes it when the process must stop waiting.
RELEASE_SECONDS = 2.0
# The functions in which argparse and absl refuse a command line, and the variable that says why.
_USAGE_ERRORS = {
    ("argparse", "error"): "message",
    ("absl.app", "parse_flags_with_usage"): "error",
    ("absl.app", "usage"): "detailed_error",
}


class ScriptEnd:
    def __init__(self, folder: str) -> None:
        self._release_file = os.path.join(folder, RELEASE_FILE.format(pid=os.getpid()))
        self._pid = os.getpid()
        self._frame: FrameType | None = None
        self._status: int | None = None  # What `sys.exit` was last given.
        self._usage_error: str | None = None
        self._told_error = False
        Patches().wrap(sys, "exit", self._note_exit)
        at_script_end(self._tell_end)
        if sys.getprofile() is None:
            sys.setprofile(self._find_frame)

    def tell_error(self) -> None:
        """Send the uncaught error, if there is one."""
        error = getattr(sys, "last_value", None)
        if error is None or hasattr(sys, "ps1") or self._told_error:
            return
        self._told_error = True
        kind, cause, code = uncaught.classify(error)
        place, stall = uncaught.place(error)[:100], cause.report.code if isinstance(cause, StallError) else None
        heartbeat.update(error=_describe(cause), exit_code=code, cause=stall, kind=kind, place=place)

    def _find_frame(self, frame: FrameType, _event: str, _value: object) -> None:
        if frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy"):
            self._frame = frame
            sys.setprofile(None)

    def _note_exit(self, stock: Callable[..., None], *args: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            status = args[0] if args else None
            self._status = int(status or 0) if status is None or isinstance(status, int) else 1
            self._usage_error = _usage_error() if self._status else None
        stock(*args)

    def _tell_end(self) -> None:
        frame, self._frame = self._frame, None
        if os.getpid() != self._pid:
            return
        if frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_"):
            self._status = 0
        elif hasattr(sys, "last_value"):
            self.tell_error()
            self._status = uncaught.classify(sys.last_value).exit_code or 1  # type: ignore[arg-type]
        elif self._usage_error is not None:
            heartbeat.update(error=self._usage_error, kind=heartbeat.BAD_CONFIG)
        threads = [thread.name for thread in threading.enumerate() if not thread.daemon]
        holder = f"thread {threads[1][:100]!r}" if threads[1:] else "an exit handler"
        heartbeat.update(held_by=holder, status=self._status)
        with contextlib.suppress(RuntimeError):  # The first releases of Python 3.12 start no thread this late.
            started = threading.Event()
            _thread.start_new_thread(self._leave_on_request, (started,))  # Not one that an exit handler could join.
            started.wait()  # Python 3.7 would let it begin in the middle of shutting down.
        signal.signal(INTERRUPT_SIGNAL, _stop_waiting)

    def _leave_on_request(self, started: threading.Event) -> None:
        """If the main thread can be made to stop waiting, Python exits as usual, with the script's true status."""
        started.set()
        while not os.path.exists(self._release_file):
            time.sleep(0.1)
        for _ in range(10):
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)
            time.sleep(RELEASE_SECONDS / 10)
        failures.exit_at_once(EXIT_STALLED if self._status is None else self._status)


def _stop_waiting(*_: object) -> None:
    raise KeyboardInterrupt("robust-tpu run waits no longer for this process to exit")


def _usage_error() -> str | None:
    for frame, _ in traceback.walk_stack(None):
        variable = _USAGE_ERRORS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        why = frame.f_locals.get(variable) if variable else None
        if why is not None:
            return failures.shorten(f"usage error: {failures.own_words(Exception(why))}", failures.LINE_LIMIT)
    return None


def _describe(error: BaseException) -> str:
    if isinstance(error, StallError):
        return failures.shorten(error.report.summary, failures.LINE_LIMIT)
    if type(error).__name__ == "DataLossError" and "tensorflow" in sys.modules:
        from ..adapters.estimator.data_loss import find_damage

        heartbeat.update(active=True)  # The search takes a while.
        damage = find_damage(error)
        if damage is not None:
            return failures.shorten(f"DataLossError: {damage}", failures.LINE_LIMIT)
    line = failures.telling_line(error)
    return line[max(line.find("CorpusError: "), 0) :]

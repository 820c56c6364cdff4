"""Telling the supervisor how the script ended, and exiting when a thread or an exit handler keeps the process alive.

After the script's last line, Python waits for its threads and runs its exit handlers, and either may hang. The
supervisor then creates a release file. At that, the process interrupts the wait, and if that fails it exits at once.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from types import TracebackType

from ..base import failures, heartbeat, threads
from ..base.messages import ErrorKind, Failure
from ..base.patches import at_script_end
from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import EXIT_STALLED
from . import uncaught
from .exit_status import ExitStatus

RELEASE_FILE = "release-{pid}"  # The supervisor creates it when the process must stop waiting.
RELEASE_SECONDS = 2.0  # For so long after that, the process tries to exit in the usual way.
_INTERRUPTS = 10  # Each ends one wait.
_POLL_SECONDS = 0.1
_MAX_THREAD_NAME_LENGTH = 100


class ScriptEnd:
    """Reports the script's uncaught error and its exit status. `folder` is that of the channel to the supervisor."""

    def __init__(self, folder: str) -> None:
        self._pid = os.getpid()
        self._release_file = os.path.join(folder, RELEASE_FILE.format(pid=self._pid))
        self._exit_status = ExitStatus()
        self._exit_code: int | None = None
        self._has_reported_error = False
        self._previous_excepthook = sys.excepthook

    def install_hooks(self) -> None:
        at_script_end(self._on_script_end)
        sys.excepthook = self._on_uncaught

    def _on_uncaught(self, error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._previous_excepthook(error_type, error, trace)
        self._report_uncaught_error()

    def _on_script_end(self) -> None:
        self._exit_code = self._exit_status.read()
        if os.getpid() != self._pid:
            return
        if self._exit_code:  # The script may have replaced the excepthook.
            self._report_uncaught_error()
        if self._exit_status.usage_error is not None:
            heartbeat.report_failure(Failure(self._exit_status.usage_error, ErrorKind.BAD_CONFIG))
        heartbeat.report_lifecycle(held_by=_what_delays_exit(), status=self._exit_code)

        with contextlib.suppress(RuntimeError):  # The first releases of Python 3.12 start no thread this late.
            started = threading.Event()
            # Unlike a threading.Thread, an exit handler cannot join this one.
            threads.start_unlisted(self._exit_when_released, started)
            started.wait()  # Python 3.7 would let the thread begin in the middle of shutting down.
        signal.signal(INTERRUPT_SIGNAL, _stop_waiting)

    def _report_uncaught_error(self) -> None:
        """Report it once, if there is one. An error at an interactive prompt ends nothing."""
        error = getattr(sys, "last_value", None)
        if error is None or hasattr(sys, "ps1") or self._has_reported_error:
            return
        self._has_reported_error = True
        heartbeat.report_failure(uncaught.describe(error))

    def _exit_when_released(self, started: threading.Event) -> None:
        started.set()
        while not os.path.exists(self._release_file):
            time.sleep(_POLL_SECONDS)
        # If the main thread can be made to stop waiting, Python exits as usual, with the script's true status.
        for _ in range(_INTERRUPTS):
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)
            time.sleep(RELEASE_SECONDS / _INTERRUPTS)
        exit_code = EXIT_STALLED if self._exit_code is None else self._exit_code
        failures.exit_at_once(exit_code)


def _what_delays_exit() -> str:
    """What to blame if the process does not exit now."""
    non_daemons = [thread for thread in threading.enumerate() if not thread.daemon]
    awaited = non_daemons[1:]  # The first is the main thread.
    if not awaited:
        return "an exit handler"
    name = awaited[0].name[:_MAX_THREAD_NAME_LENGTH]
    return f"thread {name!r}"


def _stop_waiting(*_: object) -> None:
    raise KeyboardInterrupt("robust-tpu run waits no longer for this process to exit")

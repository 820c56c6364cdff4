"""In the child: how the script ended, and the way out of a process that a thread or an exit handler keeps alive."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time

from ..base import failures, heartbeat
from ..base.messages import ErrorKind, Failure
from ..base.patches import at_script_end
from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import EXIT_STALLED
from . import uncaught
from .exit_status import ExitStatus

RELEASE_FILE = "release-{pid}"  # The supervisor makes it when the process must stop waiting.
RELEASE_SECONDS = 2.0


class ScriptEnd:
    def __init__(self, folder: str) -> None:
        self._release_file = os.path.join(folder, RELEASE_FILE.format(pid=os.getpid()))
        self._pid = os.getpid()
        self._exit = ExitStatus()
        self._status: int | None = None
        self._sent_error = False
        at_script_end(self._send_end)

    def send_error(self) -> None:
        """Send the uncaught error, if there is one."""
        error = getattr(sys, "last_value", None)
        if error is None or hasattr(sys, "ps1") or self._sent_error:
            return
        self._sent_error = True
        heartbeat.report_failure(uncaught.describe(error))

    def _send_end(self) -> None:
        self._status = self._exit.read()
        if os.getpid() != self._pid:
            return
        if self._status:
            self.send_error()
        if self._exit.usage_error is not None:
            heartbeat.report_failure(Failure(self._exit.usage_error, ErrorKind.BAD_CONFIG))
        threads = [thread.name for thread in threading.enumerate() if not thread.daemon]
        holder = f"thread {threads[1][:100]!r}" if threads[1:] else "an exit handler"
        heartbeat.report_lifecycle(held_by=holder, status=self._status)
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

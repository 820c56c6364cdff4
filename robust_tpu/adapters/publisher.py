"""After `guard_all`, with no supervisor here: writing the status that `status` and a remote supervisor read."""

from __future__ import annotations

import atexit
import os
import time

from ..base import heartbeat
from ..base.failures import summary_line
from ..base.heartbeat import Heartbeat
from ..errors import StallError
from ..model_dir.status import RUNNING, HostStatus, StatusWriter
from ..watch.vitals import Vitals
from .exit_status import ExitStatus

_UPDATE_SECONDS = 0.25


class Publisher:
    """A subscriber to this process's heartbeat. It begins with the first that comes from an armed watchdog."""

    def __init__(self, model_dir: str) -> None:
        began = time.monotonic()
        self._vitals = Vitals(lambda: time.monotonic() - began)
        self._writer = StatusWriter(model_dir, HostStatus(supervised=False, state=RUNNING, started_at=time.time()))
        self._pid, self._updated_at = os.getpid(), 0.0
        self._exit = ExitStatus()
        atexit.register(self._end)

    def __call__(self, beat: Heartbeat) -> None:
        if beat.pid == self._pid:
            self._vitals.on_heartbeat(beat)
            if beat.phase is None or time.monotonic() - self._updated_at > _UPDATE_SECONDS:
                self._updated_at = time.monotonic()
                self._writer.update(**self._vitals.fields())
            if beat.phase is not None:
                self._writer.start()

    def fail(self, error: BaseException, exit_code: int) -> None:
        if isinstance(error, StallError):
            self.close("stalled", error.report.summary, exit_code)
        else:
            self.close("failed", summary_line(error), exit_code)

    def close(self, outcome: str, cause: str, exit_code: int | None) -> None:
        atexit.unregister(self._end)
        if os.getpid() == self._pid:
            with heartbeat.lock:
                if outcome == "stalled":
                    self._vitals.end_in_stall()
                fields = self._vitals.fields()
            self._writer.close(**fields, outcome=outcome, cause=cause, exit_code=exit_code)

    def _end(self) -> None:
        code = self._exit.read()
        if code is None:
            self.close("unknown", "the script raised SystemExit, whose code only sys.exit() would show", None)
        elif code:
            self.close("failed", f"exit code {code}", code)
        else:
            self.close("finished", "", 0)

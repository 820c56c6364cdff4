"""After `guard_all`, with no supervisor here: writing the status that `status` and a remote supervisor read."""

from __future__ import annotations

import atexit
import importlib
import os
import time

from ..base import heartbeat
from ..base.failures import summary_line
from ..base.messages import Heartbeat
from ..errors import StallError
from ..model_dir.status import RUNNING, HostStatus, StatusWriter
from ..watch.vitals import Vitals
from .exit_status import ExitStatus

_UPDATE_SECONDS = 0.25


class Publisher:
    """A subscriber to this process's heartbeat. It begins with the first that comes from an armed watchdog."""

    def __init__(self, model_dir: str) -> None:
        importlib.import_module("fsspec")  # It cannot be imported while Python exits, when a short script first writes.
        self._began = time.monotonic()
        self._vitals = Vitals()
        self._writer = StatusWriter(model_dir, HostStatus(supervised=False, state=RUNNING, started_at=time.time()))
        self._pid, self._updated_at = os.getpid(), 0.0
        self._exit = ExitStatus()
        atexit.register(self._end)

    def __call__(self, beat: Heartbeat) -> None:
        if beat.pid == self._pid:
            self._vitals.on_heartbeat(beat, self._now())
            if beat.liveness.phase is None or time.monotonic() - self._updated_at > _UPDATE_SECONDS:
                self._updated_at = time.monotonic()
                self._writer.update(**self._vitals.fields(self._now()))
            if beat.liveness.phase is not None:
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
                    self._vitals.end_in_stall(self._now())
                fields = self._vitals.fields(self._now())
            self._writer.close(**fields, outcome=outcome, cause=cause, exit_code=exit_code)

    def _now(self) -> float:
        return time.monotonic() - self._began

    def _end(self) -> None:
        code, beat = self._exit.read(), heartbeat.current()
        if beat.setback is not None:
            self.close("stalled" if beat.setback.cause else "failed", beat.setback.error, code)
        elif beat.lifecycle.unsaved is not None:
            self.close("failed", beat.lifecycle.unsaved, code)
        elif code is None:
            self.close("unknown", "the script raised SystemExit, whose code only sys.exit() would show", None)
        elif code:
            self.close("failed", f"exit code {code}", code)
        else:
            self.close("finished", "", 0)

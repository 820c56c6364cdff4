"""Writing a job's status from inside its process, after `guard_all` with no supervisor on this host.

`robust-tpu status` reads that status, and so does a supervisor on another machine.
"""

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


class StatusPublisher:
    """Turns this process's heartbeats into its status file. It starts writing once a watchdog is armed."""

    def __init__(self, model_dir: str) -> None:
        importlib.import_module("fsspec")  # It cannot be imported while Python exits, when a short script first writes.
        self._began = time.monotonic()
        self._vitals = Vitals()
        self._writer = StatusWriter(model_dir, HostStatus(supervised=False, state=RUNNING, started_at=time.time()))
        self._pid = os.getpid()
        self._updated_at = 0.0
        self._exit_status = ExitStatus()
        atexit.register(self._on_exit)

    def on_heartbeat(self, beat: Heartbeat) -> None:
        if beat.pid != self._pid:
            return
        self._vitals.on_heartbeat(beat, self._elapsed())
        is_armed = beat.liveness.phase is not None
        # With no watchdog armed, no further heartbeat may come, so this one must not be skipped.
        if not is_armed or time.monotonic() - self._updated_at > _UPDATE_SECONDS:
            self._updated_at = time.monotonic()
            self._writer.update(**self._vitals.fields(self._elapsed()))
        if is_armed:
            self._writer.start()

    def on_uncaught(self, error: BaseException, exit_code: int) -> None:
        if isinstance(error, StallError):
            self._write_outcome("stalled", error.report.summary, exit_code)
        else:
            self._write_outcome("failed", summary_line(error), exit_code)

    def _on_exit(self) -> None:
        exit_code = self._exit_status.read()
        beat = heartbeat.current()
        if beat.setback is not None:
            outcome = "stalled" if beat.setback.cause else "failed"
            self._write_outcome(outcome, beat.setback.error, exit_code)
        elif beat.lifecycle.unsaved is not None:
            self._write_outcome("failed", beat.lifecycle.unsaved, exit_code)
        elif exit_code is None:
            self._write_outcome("unknown", "the script raised SystemExit, whose code only sys.exit() would show", None)
        elif exit_code != 0:
            self._write_outcome("failed", f"exit code {exit_code}", exit_code)
        else:
            self._write_outcome("finished", "", 0)

    def _write_outcome(self, outcome: str, cause: str, exit_code: int | None) -> None:
        """Write the final status. The exit handler then has nothing more to do."""
        atexit.unregister(self._on_exit)
        if os.getpid() != self._pid:
            return
        with heartbeat.lock:
            if outcome == "stalled":
                self._vitals.end_in_stall(self._elapsed())
            fields = self._vitals.fields(self._elapsed())
        self._writer.close(**fields, outcome=outcome, cause=cause, exit_code=exit_code)

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

"""`--on-event`: notifies the user's command of a stall, a restart, a give-up or the finish."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any, Sequence

from ..base.output import Outbox, log
from ..units import format_seconds

FORMAT_VERSION = 1
STALL, RESTART, GIVE_UP, FINISH = "stall", "restart", "give-up", "finish"
LONGEST_SECONDS = 60.0


class Events:
    """Runs the command once for each event, in order, beside the job."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self._command, self._timeout = command, min(timeout, LONGEST_SECONDS)
        self._outbox = Outbox()

    def send(self, event: str, **fields: Any) -> None:
        if self._command:
            record = {"version": FORMAT_VERSION, "event": event, "time": time.time(), **fields}
            self._outbox.put(self._run, json.dumps(record))

    def close(self) -> None:
        """The last attempt has two events at most. Earlier ones in the queue get no extra time."""
        self._outbox.flush(3 * self._timeout + 1)

    def _run(self, record: str) -> None:
        env = {**os.environ, "ROBUST_TPU_EVENT": record}
        pipe = subprocess.PIPE
        with subprocess.Popen(self._command, stdin=pipe, stdout=sys.stderr, env=env, start_new_session=True) as process:
            try:
                process.communicate(f"{record}\n".encode(), self._timeout)
            except subprocess.TimeoutExpired:
                log.warning("Ending --on-event, which has run for %s.", format_seconds(self._timeout))
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode > 0:
            log.warning("--on-event failed with exit code %d.", process.returncode)

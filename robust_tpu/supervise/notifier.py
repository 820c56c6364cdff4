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
from ..errors import EXIT_STALLED
from ..model_dir.attempts import Attempt, Outcome
from ..units import format_seconds
from .outcomes import Ending
from .settings import RunSettings
from .state import Stall

FORMAT_VERSION = 1
STALL, RESTART, GIVE_UP, FINISH = "stall", "restart", "give-up", "finish"
LONGEST_SECONDS = 60.0


class Notifier:
    """Runs the command once for each event, in order, beside the job."""

    def __init__(self, settings: RunSettings) -> None:
        self._command, self._model_dir = settings.on_event, settings.model_dir
        self._timeout = min(settings.exit_timeout, LONGEST_SECONDS)
        self._outbox = Outbox()

    def send(self, event: str, run: str, attempts: Sequence[Attempt], ending: Ending) -> None:
        """An event that follows the run's `attempts`."""
        last_step = attempts[-1].last_step if attempts else None
        culprit = attempts[-1].culprit if attempts else None
        self._send(event, ending, run=run, attempt=len(attempts), last_step=last_step, culprit=culprit, survived=False)

    def send_survived(self, run: str, attempt: int, stall: Stall) -> None:
        caught = Ending(Outcome.STALLED, stall.summary, EXIT_STALLED)
        self._send(STALL, caught, run=run, attempt=attempt, last_step=stall.step, culprit=None, survived=True)

    def close(self) -> None:
        """The last attempt has two events at most. Earlier ones in the queue get no extra time."""
        self._outbox.flush(3 * self._timeout + 1)

    def _send(self, event: str, ending: Ending, **facts: Any) -> None:
        if self._command:
            record = {"version": FORMAT_VERSION, "event": event, "time": time.time(), "model_dir": self._model_dir}
            record.update(facts, outcome=ending.outcome, cause=ending.cause, exit_code=ending.exit_code)
            self._outbox.put(self._run, json.dumps(record))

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

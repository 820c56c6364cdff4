"""The user's own commands that the supervisor runs: `--on-event` and `--before-restart`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from typing import Any, Sequence

from ..base.deadline import Deadline
from ..base.output import Outbox, log
from ..base.process_tree import ProcessTree
from ..errors import EXIT_STALLED
from ..model_dir.attempts import Attempt, Outcome
from ..units import format_seconds
from .outcomes import Ending
from .settings import RunSettings
from .signals import Signals
from .state import Stall

# The version of the JSON that --on-event gets, and the values of its "event".
FORMAT_VERSION = 1
STALL = "stall"
RESTART = "restart"
GIVE_UP = "give-up"
FINISH = "finish"

_LONGEST_NOTIFICATION_SECONDS = 60.0
_TICK_SECONDS = 0.1


class Notifier:
    """Runs the --on-event command once for each stall, restart, give-up or finish: in order, and beside the job."""

    def __init__(self, settings: RunSettings) -> None:
        self._command = settings.on_event
        self._model_dir = settings.model_dir
        self._timeout = min(settings.exit_timeout, _LONGEST_NOTIFICATION_SECONDS)
        self._outbox = Outbox()

    def send(self, event: str, run: str, attempts: Sequence[Attempt], ending: Ending) -> None:
        """Notify of an event that follows the run's `attempts`."""
        last_step = None
        culprit = None
        if attempts:
            last_step = attempts[-1].last_step
            culprit = attempts[-1].culprit
        self._queue(event, ending, run=run, attempt=len(attempts), last_step=last_step, culprit=culprit, survived=False)

    def send_survived(self, run: str, attempt: int, stall: Stall) -> None:
        """Notify of a stall that the script has caught."""
        caught = Ending(Outcome.STALLED, stall.summary, EXIT_STALLED)
        self._queue(STALL, caught, run=run, attempt=attempt, last_step=stall.step, culprit=None, survived=True)

    def close(self) -> None:
        """Wait for the last attempt's events, which are two at most. Earlier events in the queue get no extra time."""
        self._outbox.flush(3 * self._timeout + 1)

    def _queue(self, event: str, ending: Ending, **facts: Any) -> None:
        if not self._command:
            return
        record = {
            "version": FORMAT_VERSION,
            "event": event,
            "time": time.time(),
            "model_dir": self._model_dir,
            **facts,
            "outcome": ending.outcome,
            "cause": ending.cause,
            "exit_code": ending.exit_code,
        }
        self._outbox.put(self._run_command, json.dumps(record))

    def _run_command(self, record: str) -> None:
        env = {**os.environ, "ROBUST_TPU_EVENT": record}
        process = subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=sys.stderr, env=env, start_new_session=True
        )
        with process:
            try:
                process.communicate(f"{record}\n".encode(), self._timeout)
            except subprocess.TimeoutExpired:
                log.warning("Ending --on-event, which has run for %s.", format_seconds(self._timeout))
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode > 0:
            log.warning("--on-event failed with exit code %d.", process.returncode)


class BeforeRestart:
    """Runs the --before-restart command. What that leaves running, such as a tunnel, lives until `close`."""

    def __init__(self, settings: RunSettings, signals: Signals) -> None:
        self._settings = settings
        self._signals = signals
        self._trees: list[ProcessTree] = []

    def run(self, attempt: Attempt) -> None:
        """A failure is only logged: the next attempt shows whether it matters."""
        if not self._settings.before_restart:
            return
        self._close_ended_trees()
        env = {"ROBUST_TPU_ATTEMPT": str(attempt.number), "ROBUST_TPU_OUTCOME": str(attempt.outcome)}
        tree = ProcessTree(self._settings.before_restart, env)
        self._trees.append(tree)
        deadline = Deadline(self._settings.recovery_timeout)
        with self._signals.forwarded_to(tree):
            while tree.wait(_TICK_SECONDS) is None:
                if deadline.expired:
                    break
        code = tree.wait(0)
        if code is None:
            log.warning("Ending --before-restart, which has run for %s.", format_seconds(deadline.idle))
            tree.end(self._settings.exit_timeout)
        elif code != 0:
            log.warning("--before-restart failed with exit code %d. Restarting anyway.", code)

    def close(self) -> None:
        for tree in self._trees:
            tree.end(self._settings.exit_timeout)
            tree.close()

    def _close_ended_trees(self) -> None:
        ended = [tree for tree in self._trees if not tree.members()]
        for tree in ended:
            self._trees.remove(tree)
            tree.close()

"""How an attempt ended, from its exit code and the heartbeats of its Python processes. No I/O."""

from __future__ import annotations

import signal
from typing import Container, NamedTuple

from ..base import causes
from ..base.deadline import Clock, Deadline
from ..base.heartbeat import BAD_CONFIG, TRANSIENT, Heartbeat
from . import policy

_SAVES_AFTER_NOTICE = 3  # A trainer that saves this often after TERM has not stopped for it.


class Ending(NamedTuple):
    outcome: str
    cause: str
    exit_code: int
    failure: Heartbeat | None = None  # That of the process whose error ended the attempt.
    bystander: bool = False  # Another host's attempt ended first.


class ExitEvidence:
    """Keeps the failure and the preemption notice that may explain the command's end."""

    def __init__(self, exit_timeout: float, clock: Clock, own_pipe: int | None) -> None:
        self._own_pipe = own_pipe
        self._latest: dict[int, Heartbeat] = {}
        self._failure: Heartbeat | None = None
        self._outlived = Deadline(exit_timeout, clock)
        self._notice: tuple[str, int] | None = None  # With the number of saves at the time.
        self._overlapped: set[int] = set()  # Processes that were running when another one succeeded.
        self.trained = self.relative_steps = False

    @property
    def has_reports(self) -> bool:
        return bool(self._latest)

    def on_heartbeat(self, beat: Heartbeat, saves: int) -> None:
        before = self._latest.get(beat.pid)
        if beat.error or beat.status or before is None:  # A new process means that a shell script continued.
            self._failure = beat if beat.error or beat.status else None
            self._outlived.restart()
        self._latest[beat.pid] = beat
        if beat.status == 0 and not beat.notice:
            self._overlapped.update(self._latest)
        if beat.step is not None:
            self.trained, self.relative_steps = beat.trained, beat.relative_steps
        # A script may end a helper of its own with TERM, once the trainer has finished.
        is_trainer = beat.step is not None or beat.pid not in self._overlapped
        if beat.notice and not (before and before.notice) and not beat.held_by and is_trainer:
            self._notice = beat.notice, saves

    def follow(self, running: Container[int]) -> None:
        """Forget a failure once the command has long outlived the process that failed."""
        if self._failure is not None and self._failure.pid in running:
            self._outlived.restart()
        elif self._outlived.expired:
            self._failure = None

    def exited(self, code: int, saves: int, stepped: bool) -> Ending:
        """`code` is negative for a signal."""
        ending = self.failure(stepped, code)
        if ending is None:
            cause = "" if code == 0 else f"killed by {signal_name(-code)}" if code < 0 else f"exit code {code}"
            ending = Ending(policy.outcome_of(shell_code(code)), cause, shell_code(code))
        stopped_for_notice = self._notice and saves - self._notice[1] < _SAVES_AFTER_NOTICE
        if self._notice and stopped_for_notice and ending.outcome in (policy.FINISHED, policy.FAILED):
            return Ending(policy.PREEMPTED, self._notice[0], ending.exit_code or shell_code(-signal.SIGTERM))
        return ending

    def failure(self, stepped: bool, code: int | None = None) -> Ending | None:
        """An error with a code of its own counts even where a shell hides it, and so does any error in a pipeline."""
        beat = self._failure
        if beat is None:
            return None
        is_piped = beat.pipe not in (None, self._own_pipe)
        hidden_code = (beat.status or 1) if is_piped or code is None else 0
        own_code = beat.exit_code or shell_code(code or 0) or hidden_code
        if not own_code:
            return None
        outcome = policy.outcome_of(own_code)
        if beat.kind == BAD_CONFIG:
            outcome = policy.BAD_CONFIG
        elif beat.kind == TRANSIENT and outcome == policy.STALLED and beat.cause is None:
            outcome = policy.FAILED
        elif outcome == policy.STALLED and beat.cause == causes.WORKER.code and stepped:
            outcome = policy.PREEMPTED  # A worker that never answered is more likely a wrong address.
        return Ending(outcome, beat.error or f"exit code {own_code}", own_code, beat)


def interrupted_by(number: int) -> Ending:
    return Ending(policy.INTERRUPTED, signal_name(number), shell_code(-number))


def shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

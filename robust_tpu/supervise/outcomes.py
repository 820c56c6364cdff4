"""How an attempt ended, from its exit code and from what its Python processes reported. No I/O."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple

from ..base import causes
from ..base.messages import ErrorKind, Failure
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Outcome
from .state import AttemptState

_SAVES_AFTER_NOTICE = 3  # A trainer that saves this often after TERM has not stopped for it.
_OUTCOMES = {
    0: Outcome.FINISHED,
    EXIT_STALLED: Outcome.STALLED,
    EXIT_BAD_CONFIG: Outcome.BAD_CONFIG,
    EXIT_BAD_DATA: Outcome.BAD_DATA,
    128 + signal.SIGTERM: Outcome.PREEMPTED,  # How a scheduler gives notice.
}


class Overdue(NamedTuple):
    """A stall that the supervisor has found."""

    cause: causes.Cause
    text: str
    phase: str
    since: float
    timeout: float
    seen: causes.Cause | None = None  # What the stacks show.
    is_early: bool = False  # The deadline is a learned one.


class Ending(NamedTuple):
    outcome: str
    cause: str
    exit_code: int
    failure: Failure | None = None
    overdue: Overdue | None = None
    bystander: bool = False  # Another host's attempt ended first.
    is_early: bool = False  # A learned deadline has passed.
    suspicion: dict[str, Any] | None = None  # What speaks against the checkpoints,
    rollback: dict[str, Any] | None = None  # and what was done about it.


class GaveUp(Exception):
    """The run ended between two attempts."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


def outcome_of(exit_code: int) -> Outcome:
    return _OUTCOMES.get(exit_code, Outcome.FAILED)


def of_exit(state: AttemptState, code: int) -> Ending:
    """`code` is negative for a signal."""
    ending = of_failure(state, code) or _of_hidden_failure(state, code) or _of_code(code)
    notice = state.notice
    has_stopped_for_it = notice is not None and state.checkpoints.saves - notice.saves < _SAVES_AFTER_NOTICE
    if notice is not None and has_stopped_for_it and ending.outcome in (Outcome.FINISHED, Outcome.FAILED):
        return Ending(Outcome.PREEMPTED, notice.text, ending.exit_code or shell_code(-signal.SIGTERM))
    return ending


def of_failure(state: AttemptState, code: int | None = None) -> Ending | None:
    """That of a Python that has failed, unless the command's own exit `code` excuses it.

    An error with a code of its own counts even where a shell hides it, and so does any error in a pipeline.
    """
    if state.failed is None:
        return None
    failure, lifecycle = state.failed.beat.failure, state.failed.beat.lifecycle
    exit_code = shell_code(code or 0)
    if failure is not None and failure.exit_code:
        exit_code = failure.exit_code
    is_piped = lifecycle.pipe not in (None, state.start.own_pipe)
    if not exit_code and (is_piped or code is None):
        exit_code = lifecycle.status or 1
    if not exit_code:
        return None
    if failure is None:
        return _of_hidden_failure(state, exit_code) or _of_code(exit_code)
    return of_error(state, failure, exit_code)


def of_error(state: AttemptState, failure: Failure, exit_code: int) -> Ending:
    outcome = outcome_of(exit_code)
    if failure.kind is ErrorKind.BAD_CONFIG:
        outcome = Outcome.BAD_CONFIG
    elif outcome is Outcome.STALLED and failure.kind is ErrorKind.TRANSIENT and failure.cause is None:
        outcome = Outcome.FAILED
    elif outcome is Outcome.STALLED and failure.cause == causes.WORKER.code and state.steps.last is not None:
        outcome = Outcome.PREEMPTED  # A worker that never answered is more likely a wrong address.
    return Ending(outcome, failure.error, exit_code, failure)


def _of_hidden_failure(state: AttemptState, code: int) -> Ending | None:
    """That of a failure that raised no error on a script's main thread, and that nothing has made good."""
    if code < 0 or outcome_of(code) not in (Outcome.FINISHED, Outcome.FAILED):
        return None
    for process in state.processes.values():
        beat = process.beat
        is_overtaken = state.trainer is not process and (state.steps.last or 0) > (beat.liveness.step or 0)
        if beat.setback is not None and not is_overtaken:
            return of_error(state, beat.setback, beat.setback.exit_code or code or 1)
        if beat.lifecycle.unsaved is not None and not is_overtaken and code == 0:
            return Ending(Outcome.FAILED, beat.lifecycle.unsaved, 1)
    return None


def of_signal(number: int) -> Ending:
    return Ending(Outcome.INTERRUPTED, signal_name(number), shell_code(-number))


def shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _of_code(code: int) -> Ending:
    if code == 0:
        return Ending(Outcome.FINISHED, "", 0)
    cause = f"killed by {signal_name(-code)}" if code < 0 else f"exit code {code}"
    return Ending(outcome_of(shell_code(code)), cause, shell_code(code))

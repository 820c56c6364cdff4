"""How an attempt ended, from its exit code and from what its Python processes reported. No I/O."""

from __future__ import annotations

import signal
from typing import Any, NamedTuple, Sequence

from ..base import causes
from ..base.messages import ErrorKind, Failure, Resource
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Attempt, Outcome
from .state import AttemptState

_SAVES_AFTER_NOTICE = 3  # A trainer that saves this often after TERM has not stopped because of the TERM.
_FIRST_STEPS = 2  # An error within this many steps comes right at the start.
_OUTCOMES = {
    0: Outcome.FINISHED,
    EXIT_STALLED: Outcome.STALLED,
    EXIT_BAD_CONFIG: Outcome.BAD_CONFIG,
    EXIT_BAD_DATA: Outcome.BAD_DATA,
    128 + signal.SIGTERM: Outcome.PREEMPTED,  # How a scheduler gives notice.
}


class Overdue(NamedTuple):
    """A stall that the supervisor has found, and no watchdog."""

    cause: causes.Cause
    text: str
    phase: str
    since: float
    timeout: float
    cause_in_stacks: causes.Cause | None = None
    is_early: bool = False  # The deadline is a learned one.


class Ending(NamedTuple):
    """How an attempt, or the whole run, has ended."""

    outcome: str
    cause: str
    exit_code: int
    failure: Failure | None = None
    overdue: Overdue | None = None
    bystander: bool = False  # Another host's attempt ended first.
    is_early: bool = False  # A learned deadline has passed.
    suspicion: dict[str, Any] | None = None  # A stored `rollback.Suspicion`: what speaks against the checkpoints.
    rollback: dict[str, Any] | None = None  # A stored `rollback.Rollback`: what was done about the suspicion.


class GaveUp(Exception):
    """The run ended between two attempts."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


def outcome_of(exit_code: int) -> Outcome:
    return _OUTCOMES.get(exit_code, Outcome.FAILED)


def shell_code(code: int) -> int:
    """The exit code as a shell shows it. `code` is negative for a signal."""
    return 128 - code if code < 0 else code


def of_signal(number: int) -> Ending:
    """The ending after a signal to the supervisor."""
    return Ending(Outcome.INTERRUPTED, _signal_name(number), shell_code(-number))


def of_exit(state: AttemptState, code: int) -> Ending:
    """The ending of a command that has exited. `code` is negative for a signal."""
    ending = of_failed_process(state, code) or _of_hidden_failure(state, code) or _of_bare_code(code)
    notice = state.notice
    if notice is None or ending.outcome not in (Outcome.FINISHED, Outcome.FAILED):
        return ending
    if state.checkpoints.saves - notice.saves >= _SAVES_AFTER_NOTICE:
        return ending
    return Ending(Outcome.PREEMPTED, notice.text, ending.exit_code or shell_code(-signal.SIGTERM))


def of_failed_process(state: AttemptState, code: int | None = None) -> Ending | None:
    """The ending if a Python has failed, unless the command's own exit `code` excuses the failure.

    An error with a code of its own counts even where a shell hides it, and so does any error in a pipeline.
    """
    if state.failed is None:
        return None
    failure = state.failed.beat.failure
    lifecycle = state.failed.beat.lifecycle
    is_piped = lifecycle.pipe not in (None, state.start.own_pipe)
    if failure is not None and failure.exit_code:
        exit_code = failure.exit_code
    elif code:
        exit_code = shell_code(code)
    elif code is None or is_piped:
        exit_code = lifecycle.status or 1
    else:
        return None
    if failure is None:
        return _of_hidden_failure(state, exit_code) or _of_bare_code(exit_code)
    return of_error(state, failure, exit_code)


def of_error(state: AttemptState, failure: Failure, exit_code: int) -> Ending:
    """The ending after an error that a Python has reported."""
    return Ending(_outcome_of_error(state, failure, exit_code), failure.error, exit_code, failure)


def _outcome_of_error(state: AttemptState, failure: Failure, exit_code: int) -> Outcome:
    if failure.kind is ErrorKind.BAD_CONFIG:
        return Outcome.BAD_CONFIG
    outcome = outcome_of(exit_code)
    if outcome is not Outcome.STALLED:
        return outcome
    if failure.kind is ErrorKind.TRANSIENT and failure.cause is None:
        return Outcome.FAILED
    # A worker that never answered is more likely a wrong address than a preemption.
    if failure.cause == causes.WORKER.code and state.steps.last is not None:
        return Outcome.PREEMPTED
    return Outcome.STALLED


def _of_hidden_failure(state: AttemptState, code: int) -> Ending | None:
    """The ending after a failure that raised no error on a script's main thread, and that nothing has made good."""
    if code < 0 or outcome_of(code) not in (Outcome.FINISHED, Outcome.FAILED):
        return None
    for process in state.processes.values():
        beat = process.beat
        is_behind = (state.steps.last or 0) > (beat.liveness.step or 0)
        if is_behind and process is not state.trainer:  # Another process has trained past the failure.
            continue
        if beat.setback is not None:
            return of_error(state, beat.setback, beat.setback.exit_code or code or 1)
        if beat.lifecycle.unsaved is not None and code == 0:
            return Ending(Outcome.FAILED, beat.lifecycle.unsaved, 1)
    return None


def _of_bare_code(code: int) -> Ending:
    if code == 0:
        return Ending(Outcome.FINISHED, "", 0)
    cause = f"killed by {_signal_name(-code)}" if code < 0 else f"exit code {code}"
    exit_code = shell_code(code)
    return Ending(outcome_of(exit_code), cause, exit_code)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def with_exhausted_resource(ending: Ending, state: AttemptState) -> Ending:
    """The same ending, with a cause that names any memory or disk that ran out. This changes no decision."""
    if ending.outcome not in (Outcome.FAILED, Outcome.BAD_DATA):
        return ending
    reason = _what_ran_out(ending, state)
    if reason is None:
        return ending
    return ending._replace(cause=f"{reason}: {ending.cause}")


def _what_ran_out(ending: Ending, state: AttemptState) -> str | None:
    exhausted = ending.failure.exhausted if ending.failure else None
    if exhausted == Resource.DEVICE_MEMORY:
        return _describe_device_memory(state)
    if exhausted == Resource.DISK or state.resources.is_disk_full:
        return "the disk is full"
    if exhausted == Resource.HOST_MEMORY or state.has_oom_kill:
        return "the host ran out of memory"
    evidence = state.resources.sign_of_oom_kill
    if ending.exit_code == shell_code(-signal.SIGKILL) and evidence is not None:
        return f"the host may have run out of memory ({evidence})"
    return None


def _describe_device_memory(state: AttemptState) -> str:
    is_at_the_start = (state.steps.last or 0) - (state.steps.first or 0) <= _FIRST_STEPS
    has_fitted_before = any(attempt.advanced for attempt in state.start.past.attempts)
    if is_at_the_start and has_fitted_before and state.start.checkpoints:
        return "device memory ran out only after a resume, which may hold both the restored and the initial state"
    return "device memory ran out"


def of_shortfall(attempts: Sequence[Attempt], until_step: int) -> Ending | None:
    """How the last attempt really ended, if it exited with 0 and is not known to have reached --until-step."""
    step = _step_reached(attempts[-1])
    if step is None:
        if all(attempt.last_step is None for attempt in attempts):
            return _of_unknown_step(attempts[-1], until_step)
        return Ending(Outcome.FAILED, f"exit code 0 before any step, short of --until-step {until_step}", 1)
    last_step_wanted = until_step - 1 if _may_count_from_zero(attempts) else until_step
    if step >= last_step_wanted:
        return None
    return Ending(Outcome.FAILED, f"exit code 0 at step {step}, short of --until-step {until_step}", 1)


def _step_reached(attempt: Attempt) -> int | None:
    saved_step = attempt.to_step if attempt.series is not None else None
    if attempt.last_step is None:
        return saved_step
    if attempt.advanced:  # TensorBoard's last step may lag behind the last checkpoint.
        return max(attempt.last_step, saved_step or 0)
    return attempt.last_step


def _may_count_from_zero(attempts: Sequence[Attempt]) -> bool:
    """Whether the job may call the last of N steps N - 1."""
    for attempt in attempts:
        if attempt.first_step is not None:
            return attempt.first_step != 1
    return False


def _of_unknown_step(attempt: Attempt, until_step: int) -> Ending:
    cause = (
        f"exit code 0, but no step is known, so --until-step {until_step} cannot be checked. "
        "Call robust_tpu.beat(step) in the loop, or put the step in the checkpoints' names"
    )
    if attempt.advanced:  # The job has saved and may well have finished, so a restart could only repeat its work.
        return Ending(Outcome.BAD_CONFIG, cause, EXIT_BAD_CONFIG)
    return Ending(Outcome.FAILED, cause, 1)

"""What to do about an attempt, given its state and the time. No I/O.

The judge is an ordered list of rules. A rule returns an Ending to end the attempt, an action, or None to leave the
decision to the later rules. A rule that needs a fresh fact asks for it with an action, and runs again once the answer
has come in as an event.
"""

from __future__ import annotations

import math
import signal
from typing import Callable, Union

from ..base import causes, loss_names
from ..base.messages import ErrorKind, Failure, PhaseKind
from ..child.script_end import RELEASE_SECONDS
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Outcome
from ..watch import diagnosis
from ..watch.inferred_deadline import GROWTH
from ..watch.time_split import STUCK_SECONDS
from . import extra_saves, outcomes, overdue, rollback
from .events import Action, Kill, ListFolder, ReadStacks, Release, Wait
from .outcomes import Ending
from .processes import Lingering, Process, first_stack
from .settings import RunSettings
from .state import AttemptState

_WAIT_SHARE_SECONDS = 7.0  # A heartbeat's `wait_share` covers less time than this.

Rule = Callable[[AttemptState, RunSettings, float], Union[Ending, Action, None]]


def judge(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action:
    """The result of the first rule that applies."""
    for rule in RULES:
        result = rule(state, settings, now)
        if isinstance(result, Ending):
            ending = rollback.with_suspicion(result, state, settings)
            return outcomes.with_exhausted_resource(ending, state)
        if result is not None:
            return result
    return Wait()


def _wait_for_save_on_notice(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """With --save-on-notice, TERM is kept from the script until the script has saved."""
    if not settings.save_on_notice:
        return None
    if extra_saves.awaits_last_save(state, settings, now):
        return Wait()
    if state.signal is None and any(saver.holds_term for saver in state.savers):
        return Ending(Outcome.PREEMPTED, "the command got SIGTERM", outcomes.shell_code(-signal.SIGTERM))
    return None


def _end_if_signalled(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    if state.signal is None:
        return None
    return outcomes.of_signal(state.signal)


def _end_if_checks_cannot_run(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    if state.unguarded is None or state.processes or not settings.check_flags:
        return None
    cause = f"{settings.describe_unchecked()}, because {state.unguarded}"
    return Ending(Outcome.BAD_CONFIG, cause, EXIT_BAD_CONFIG)


def _end_if_nan_was_logged(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    if not settings.options.stop_on_nan:
        return None
    # A process that checks its own loss may survive a NaN, as a sweep does. Then only the last points count.
    is_decisive = state.loss_checked_in_process is None or state.exit_code == 0
    if state.scalars.nan_step is not None and is_decisive:
        cause = f"{loss_names.describe_nan(state.scalars.nan_step)}, in the TensorBoard scalar {state.scalars.loss!r}"
        return Ending(Outcome.BAD_DATA, cause, EXIT_BAD_DATA)
    if state.exit_code is not None and state.listed_at < state.exited_at:  # The last points are written at the exit.
        return ListFolder()
    return None


def _end_if_rollback_is_ignored(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    """A script that misses its newest checkpoint may train from the start, and overwrite the older checkpoints."""
    evidence = state.why_not_resumed
    if evidence and not state.step_is_inferred and rollback.rollbacks_on_trial(state.start.past.attempts):
        return Ending(Outcome.FAILED, f"the command did not resume from the older checkpoint: {evidence}", 1)
    return None


def _end_if_exited(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    if state.exit_code is None:
        return None
    return _ending_with_code(state, state.exit_code)


def _end_if_tpu_is_lost(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    if state.tpu_loss is None:
        return None
    return Ending(Outcome.PREEMPTED, state.tpu_loss, EXIT_STALLED)


def _end_if_failed_on_a_pod(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    """An error ends a pod's attempt at once: the exit handlers would wait for hosts that wait for this host."""
    beat = state.vitals.beat
    if not settings.is_on_pod or beat.pid != state.pid:
        return None
    if beat.lifecycle.held_by and beat.lifecycle.status:
        return _ending_with_code(state, beat.lifecycle.status)
    return None


def _end_if_pod_has_ended(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    if not state.pod.has_ended:
        return None
    beat = state.vitals.beat
    if any(process.pid == beat.pid for process in state.running):
        if beat.lifecycle.status == 0 and not beat.lifecycle.notice:
            return outcomes.of_exit(state, 0)
        # This host may be the culprit although its deadline has not passed, and its stacks would show that.
        is_stuck = now - state.vitals.moved_at > STUCK_SECONDS
        if is_stuck and state.stacks_read_at < state.pod_changed_at:
            return ReadStacks()
    own_failure = outcomes.of_failed_process(state)
    if own_failure is not None:
        return own_failure
    stall = beat.liveness.stall
    return Ending(Outcome.STALLED, stall or "ended with the pod", EXIT_STALLED, bystander=stall is None)


def _end_if_awaiting_a_finished_host(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """Another host has finished, and a step has been in a collective for --grace and for longer than steps take."""
    vitals = state.vitals
    liveness = vitals.beat.liveness
    if not state.pod.one_has_finished or state.pod.is_busy or liveness.phase_kind is not PhaseKind.STEP:
        return None
    idle = now - vitals.moved_at
    step_rate = vitals.step_rate.per_second or math.inf
    if idle <= max(settings.exit_timeout, GROWTH / step_rate):
        return None
    heartbeats_show_the_wait = liveness.wait_share == 1 and idle > _WAIT_SHARE_SECONDS
    if not heartbeats_show_the_wait:
        if now - state.stacks_read_at > settings.exit_timeout:
            return ReadStacks()
        stacks = state.stacks.get(vitals.beat.pid, {})
        if diagnosis.awaits_input(stacks) or not diagnosis.awaits_devices(first_stack(stacks)):
            return None
    text = f"{causes.PEER.text}, and one has finished"
    return Ending(Outcome.STALLED, text, EXIT_STALLED, Failure(text, ErrorKind.TRANSIENT, cause=causes.PEER.code))


def _end_if_trainer_gave_up(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    """An evaluator would wait forever for the checkpoints of a trainer that has given up."""
    trainer = state.trainer_status
    if trainer.gave_up is None or not state.is_awaiting_checkpoints:
        return None
    # The evaluator gets time to find the last checkpoint. After an old give-up, a launcher may yet start a trainer.
    allowed = settings.exit_timeout if trainer.is_recent else settings.options.startup_timeout
    if now - state.awaits_trainer_since <= allowed:
        return None
    text = f"the trainer has given up ({trainer.gave_up})"
    return Ending(Outcome.FAILED, text, 1, Failure(text, ErrorKind.NO_TRAINER))


def _end_if_training_thread_died(state: AttemptState, settings: RunSettings, now: float) -> Ending | None:
    """The rest of the script may keep busy forever."""
    for process in state.running:
        setback = process.beat.setback
        if setback is None or setback.cause is not None:  # A setback with a cause is a stall.
            continue
        if now - process.setback_at > settings.options.slow_timeout:
            return outcomes.of_error(state, setback, setback.exit_code or 1)
    return None


def _end_lingering_processes(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """A thread or an exit handler keeps a process alive after its script has ended."""
    for process in state.running:
        if not process.script_has_ended:
            continue
        lingering = process.lingering
        if lingering is None:
            return ListFolder()  # The answer starts the process's grace period.
        if not process.is_done or state.is_watched:
            continue
        if lingering.released_at is None:
            action = _release_after_grace(process, lingering, state, settings, now)
            if action is not None:
                return action
        elif now - lingering.released_at > 2 * RELEASE_SECONDS:
            return _end_released_process(process, state)
    return None


def _release_after_grace(
    process: Process, lingering: Lingering, state: AttemptState, settings: RunSettings, now: float
) -> Action | None:
    if process.beat.lifecycle.status == 0 and state.pod.is_running:
        return None  # An exit handler waits for the other hosts, as JAX's does.
    due_at = lingering.quiet_since + settings.exit_timeout
    if now <= due_at:
        return None
    stale_at = max(due_at, now - max(settings.exit_timeout, overdue.SILENCE_SECONDS))
    if state.listed_at <= stale_at:
        return ListFolder()
    if state.stacks_read_at <= stale_at:
        return ReadStacks()
    stacks = state.stacks.get(process.pid, {})
    is_saving = state.listing.is_writing or any(diagnosis.is_saving(stack) for stack in stacks.values())
    if is_saving and now - lingering.quiet_since <= settings.options.slow_timeout:
        return None
    return Release(process.pid)


def _end_released_process(process: Process, state: AttemptState) -> Ending | Action:
    """For a process that was asked to exit, and has not."""
    if process.pid != state.pid:
        return Kill(process.pid)
    status = process.beat.lifecycle.status
    if status is None:
        status = 1
    return _ending_with_code(state, status)


def _ending_with_code(state: AttemptState, code: int) -> Ending:
    """The ending for that exit code. Its cause also says if a process had to be asked to exit."""
    ending = outcomes.of_exit(state, code)
    released = [process for process in state.processes.values() if process.was_released]
    if not released:
        return ending
    remark = released[-1].why_lingering
    cause = f"{ending.cause}; {remark}" if ending.cause else remark
    return ending._replace(cause=cause)


RULES: list[Rule] = [
    _wait_for_save_on_notice,
    _end_if_signalled,
    _end_if_checks_cannot_run,
    _end_if_nan_was_logged,
    _end_if_rollback_is_ignored,
    _end_if_exited,
    _end_if_tpu_is_lost,
    _end_if_failed_on_a_pod,
    _end_if_pod_has_ended,
    _end_if_awaiting_a_finished_host,
    _end_if_trainer_gave_up,
    _end_if_training_thread_died,
    _end_lingering_processes,
    overdue.end_if_cleanup_is_stuck,
    overdue.end_if_watchdog_is_overdue,
    overdue.end_if_stopped,
    overdue.end_at_fallback_deadline,
    overdue.end_at_learned_deadline,
]

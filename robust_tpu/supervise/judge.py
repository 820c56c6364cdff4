"""What to do about an attempt, given its state and the time. No I/O, and no clock.

A rule that needs a fresh fact asks for it with an action, and is asked again once that has become an event.
"""

from __future__ import annotations

import math
import signal
from typing import Callable, Optional

from ..base import causes, losses
from ..base.messages import ErrorKind, Failure, PhaseKind
from ..child.script_end import RELEASE_SECONDS
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Outcome
from ..watch import diagnosis
from ..watch.timers import GROWTH
from ..watch.vitals import STUCK_SECONDS
from . import exhaustion, outcomes, overdue, rollback, suspicion
from .actions import Action, Kill, Look, ReadStacks, Release, Wait
from .outcomes import Ending
from .overdue import SILENCE_SECONDS
from .save_requests import awaits_last_save
from .settings import RunSettings
from .state import AttemptState, Lingering, Process

_SAMPLED_SECONDS = 7.0  # A heartbeat's share of waiting covers less than this.


Rule = Callable[[AttemptState, RunSettings, float], Optional[Action]]


def judge(state: AttemptState, settings: RunSettings, now: float) -> Action:
    """The action of the first rule that applies."""
    for rule in RULES:
        action = rule(state, settings, now)
        if isinstance(action, Ending):
            return exhaustion.explain(suspicion.examine(action, state, settings), state)
        if action is not None:
            return action
    return Wait()


def _saves_on_notice(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """TERM is kept from the script until it has saved."""
    if not settings.save_on_notice:
        return None
    if awaits_last_save(state, settings, now):
        return Wait()
    if state.signal is None and any(follower.holds_term for follower in state.followers):
        return Ending(Outcome.PREEMPTED, "the command got SIGTERM", outcomes.shell_code(-signal.SIGTERM))
    return None


def _interrupted(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    return None if state.signal is None else outcomes.of_signal(state.signal)


def _cannot_be_checked(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    if settings.checks and state.unguarded is not None and not state.processes:
        cause = f"{settings.checks} not checked, because {state.unguarded}"
        return Ending(Outcome.BAD_CONFIG, cause, EXIT_BAD_CONFIG)
    return None


def _logged_nan(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A process that checks its own loss may survive a NaN, as a sweep does. Then only the last points count."""
    if not settings.options.stop_on_nan:
        return None
    is_decisive = state.loss_in_process is None or state.exit_code == 0
    if state.scalars.nan_step is not None and is_decisive:
        cause = f"{losses.describe_nan(state.scalars.nan_step)}, in the TensorBoard scalar {state.scalars.loss!r}"
        return Ending(Outcome.BAD_DATA, cause, EXIT_BAD_DATA)
    if state.exit_code is not None and state.looked_at < state.exited_at:  # The last events are written at the exit.
        return Look()
    return None


def _ignores_a_rollback(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A script that misses its newest checkpoint may train from the start, and overwrite the older ones."""
    if state.went_back and not state.step_is_inferred and rollback.rollbacks_on_trial(state.start.past.attempts):
        return Ending(Outcome.FAILED, f"the command did not resume from the older checkpoint: {state.went_back}", 1)
    return None


def _exited(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    return None if state.exit_code is None else _ending_with(state, state.exit_code)


def _tpu_lost(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    return None if state.tpu_loss is None else Ending(Outcome.PREEMPTED, state.tpu_loss, EXIT_STALLED)


def _failed_on_a_pod(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """An error ends a pod's attempt at once: the exit handlers would wait for hosts that wait for this one."""
    beat = state.vitals.beat
    if settings.host.total > 1 and beat.pid == state.pid and beat.lifecycle.held_by and beat.lifecycle.status:
        return _ending_with(state, beat.lifecycle.status)
    return None


def _pod_has_ended(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """This host may be the culprit although it is still in time, so its stacks are read."""
    if not state.pod.has_ended:
        return None
    beat = state.vitals.beat
    is_running = any(process.beat.pid == beat.pid for process in state.running)
    if is_running and beat.lifecycle.status == 0 and not beat.lifecycle.notice:
        return outcomes.of_exit(state, 0)
    if is_running and now - state.vitals.moved_at > STUCK_SECONDS and state.stacks_read_at < state.pod_changed_at:
        return ReadStacks()
    stall = beat.liveness.stall
    with_the_pod = Ending(Outcome.STALLED, stall or "ended with the pod", EXIT_STALLED, bystander=stall is None)
    return outcomes.of_failure(state) or with_the_pod


def _awaits_a_finished_host(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A step has been in a collective for --grace, and for longer than steps take."""
    vitals, liveness = state.vitals, state.vitals.beat.liveness
    if not state.pod.one_has_finished or state.pod.is_busy or liveness.phase_kind is not PhaseKind.STEP:
        return None
    idle = now - vitals.moved_at
    if idle <= max(settings.exit_timeout, GROWTH / (vitals.step_rate.per_second or math.inf)):
        return None
    if liveness.wait_share != 1 or idle <= _SAMPLED_SECONDS:
        if now - state.stacks_read_at > settings.exit_timeout:
            return ReadStacks()
        stacks = state.stacks.get(vitals.beat.pid, {})
        if diagnosis.awaits_input(stacks) or not diagnosis.awaits_devices(next(iter(stacks.values()), [])):
            return None
    text = f"{causes.PEER.text}, and one has finished"
    return Ending(Outcome.STALLED, text, EXIT_STALLED, Failure(text, ErrorKind.TRANSIENT, cause=causes.PEER.code))


def _trainer_gave_up(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """An evaluator would wait forever. It gets time to find the last checkpoint, and a launcher to start a trainer."""
    gave_up, is_recent = state.trainer_status
    allowed = settings.exit_timeout if is_recent else settings.options.startup_timeout
    if gave_up is None or not state.is_awaiting_checkpoints or now - state.awaits_trainer_since <= allowed:
        return None
    text = f"the trainer has given up ({gave_up})"
    return Ending(Outcome.FAILED, text, 1, Failure(text, ErrorKind.NO_TRAINER))


def _training_thread_died(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """The rest of the script may keep busy forever."""
    for process in state.running:
        setback = process.beat.setback
        if setback is not None and setback.cause is None and now - process.setback_at > settings.options.slow_timeout:
            return outcomes.of_error(state, setback, setback.exit_code or 1)
    return None


def _lingers(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A thread or an exit handler keeps a process alive after its script has ended."""
    for process in state.running:
        if not process.script_has_ended:
            continue
        if process.lingering is None:
            return Look()
        if process.is_done and not state.is_watched:
            action = _end_lingering(process, process.lingering, state, settings, now)
            if action is not None:
                return action
    return None


def _end_lingering(
    process: Process, lingering: Lingering, state: AttemptState, settings: RunSettings, now: float
) -> Action | None:
    pid, status = process.beat.pid, process.beat.lifecycle.status
    if lingering.released_at is not None:
        if now - lingering.released_at <= 2 * RELEASE_SECONDS:
            return None
        return _ending_with(state, 1 if status is None else status) if pid == state.pid else Kill(pid)
    if status == 0 and state.pod.is_running:  # Its exit handler waits for the other hosts, as JAX's does.
        return None
    due_at = lingering.quiet_since + settings.exit_timeout
    if now <= due_at:
        return None
    fresh_since = max(due_at, now - max(settings.exit_timeout, SILENCE_SECONDS))
    if state.looked_at <= fresh_since:
        return Look()
    if state.stacks_read_at <= fresh_since:
        return ReadStacks()
    is_saving = state.look.is_writing or any(map(diagnosis.is_saving, state.stacks.get(pid, {}).values()))
    if is_saving and now - lingering.quiet_since <= settings.options.slow_timeout:
        return None
    return Release(pid)


RULES: list[Rule] = [
    _saves_on_notice,
    _interrupted,
    _cannot_be_checked,
    _logged_nan,
    _ignores_a_rollback,
    _exited,
    _tpu_lost,
    _failed_on_a_pod,
    _pod_has_ended,
    _awaits_a_finished_host,
    _trainer_gave_up,
    _training_thread_died,
    _lingers,
    overdue.cleanup_is_stuck,
    overdue.watchdog_is_overdue,
    overdue.is_stopped,
    overdue.shows_no_life,
    overdue.learned_deadline_has_passed,
]


def _ending_with(state: AttemptState, code: int) -> Ending:
    ending = outcomes.of_exit(state, code)
    released = [one for one in state.processes.values() if one.lingering and one.lingering.released_at is not None]
    remarks = [ending.cause, *(process.why_lingering for process in released[-1:])]
    return ending._replace(cause="; ".join(filter(None, remarks)))

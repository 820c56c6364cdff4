"""What to do about an attempt, given its state and the time. No I/O, and no clock.

A rule that needs a fresh fact asks for it with an action, and is asked again once that has become an event.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple, Optional, Union

from ..base import causes, losses
from ..base.messages import ErrorKind, Failure, PhaseKind
from ..child.script_end import RELEASE_SECONDS
from ..errors import EXIT_BAD_CONFIG, EXIT_BAD_DATA, EXIT_STALLED
from ..model_dir.attempts import Outcome
from ..units import format_seconds
from ..watch import diagnosis
from ..watch.streak import MAX_STALLS
from ..watch.timers import GROWTH
from ..watch.vitals import STUCK_SECONDS
from . import outcomes
from .outcomes import Ending, Overdue
from .settings import RunSettings
from .state import AttemptState, Lingering, Process

SILENCE_SECONDS = 5.0  # Heartbeats come several times a second, but a watchdog pauses to diagnose a stall.
_SAMPLED_SECONDS = 6.0  # A heartbeat's share of waiting covers less than this.


class Wait(NamedTuple):
    """Nothing is due."""


class Look(NamedTuple):
    """List the model folder now. A large one is polled rarely."""


class ReadStacks(NamedTuple):
    """Read those of every Python that is running."""


class Release(NamedTuple):
    """Ask a process whose script has ended to wait no longer for its threads and exit handlers."""

    pid: int


class Kill(NamedTuple):
    """Kill one process, so that the shell script around it goes on."""

    pid: int


Action = Union[Ending, Wait, Look, ReadStacks, Release, Kill]
Rule = Callable[[AttemptState, RunSettings, float], Optional[Action]]


def judge(state: AttemptState, settings: RunSettings, now: float) -> Action:
    """The action of the first rule that applies."""
    for rule in RULES:
        action = rule(state, settings, now)
        if action is not None:
            return action
    return Wait()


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
        if _is_done(process) and not state.is_watched:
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


def _watchdog_is_overdue(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A process has not kept the deadline that it announced."""
    for process in state.running:
        overdue = _overdue(process, settings, now)
        if overdue is not None:
            return ReadStacks() if state.stacks_read_at < now else _stalled(state, overdue)
    return None


def _overdue(process: Process, settings: RunSettings, now: float) -> Overdue | None:
    liveness, silence = process.beat.liveness, now - process.heard_at
    if liveness.phase is None:
        return None
    time_left = settings.options.slow_timeout if math.isinf(liveness.seconds_left) else liveness.seconds_left
    allowed = max(time_left, SILENCE_SECONDS)
    where = f"in phase '{liveness.phase}'"
    if silence > allowed:
        cause, text = causes.FROZEN, f"{causes.FROZEN.text}, {where}"
    elif liveness.stalls >= MAX_STALLS:
        cause, text = causes.UNKNOWN, f"{liveness.stalls} stalls in a row were caught, {where}"
    elif silence > liveness.seconds_left + max(settings.exit_timeout, SILENCE_SECONDS):
        cause, text = causes.NATIVE_CODE, f"blocked where no error can be raised, {where}"
        if liveness.stall is not None and liveness.cause != causes.UNKNOWN.code:
            text = liveness.stall
    else:
        return None
    return Overdue(cause, text, liveness.phase, process.heard_at, allowed)


def _shows_no_life(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """While no watchdog keeps a deadline, a heartbeat or a new file must come in time."""
    due_at = state.alive_at + state.quiet_timeout
    if now <= due_at or state.is_watched or any(map(_is_done, state.running)):
        return None
    if state.looked_at <= due_at:
        return Look()
    if state.stacks_read_at < now:
        return ReadStacks()
    text = f"{causes.NO_PROGRESS.text} for {format_seconds(now - state.alive_at)}"
    return _stalled(state, Overdue(causes.NO_PROGRESS, text, "unwatched", state.alive_at, state.quiet_timeout))


RULES: list[Rule] = [
    _interrupted,
    _cannot_be_checked,
    _logged_nan,
    _exited,
    _tpu_lost,
    _failed_on_a_pod,
    _pod_has_ended,
    _awaits_a_finished_host,
    _trainer_gave_up,
    _training_thread_died,
    _lingers,
    _watchdog_is_overdue,
    _shows_no_life,
]


def _is_done(process: Process) -> bool:
    """Whether its script has ended, and has not left the training to threads."""
    return process.lingering is not None and (process.has_nothing_left_to_do or not process.lingering.goes_on)


def _ending_with(state: AttemptState, code: int) -> Ending:
    ending = outcomes.of_exit(state, code)
    released = [one for one in state.processes.values() if one.lingering and one.lingering.released_at is not None]
    remarks = [ending.cause, *(process.why_lingering for process in released[-1:])]
    return ending._replace(cause="; ".join(filter(None, remarks)))


def _stalled(state: AttemptState, overdue: Overdue) -> Ending:
    """The stacks only label the stall."""
    stacks = next(iter(state.stacks.values()), {})
    seen = None
    if overdue.cause is causes.FROZEN:
        seen = diagnosis.cause_of_freeze(stacks)
    elif overdue.cause is causes.NO_PROGRESS:
        seen = diagnosis.cause_in(next(iter(stacks.values()), []))
    text = overdue.text if seen is None else f"{seen.text}: {overdue.text}"
    if state.look.error is not None:
        text += f" (the files could not be read: {state.look.error})"
    ending = outcomes.of_failure(state) or Ending(Outcome.STALLED, text, EXIT_STALLED)
    return ending._replace(overdue=overdue._replace(text=text, seen=seen))

"""The judge's rules for a deadline that has passed with no error from the command. No I/O, and no clock."""

from __future__ import annotations

import math
from typing import Iterator

from ..base import causes
from ..base.messages import PhaseKind
from ..errors import EXIT_STALLED
from ..model_dir.attempts import Outcome
from ..units import format_seconds
from ..watch import diagnosis
from ..watch.streak import MAX_STALLS
from . import outcomes, waits
from .actions import Action, Look, ReadStacks
from .outcomes import Ending, Overdue
from .settings import RunSettings
from .state import AttemptState, Process

SILENCE_SECONDS = 5.0  # Heartbeats come several times a second, but a watchdog pauses to diagnose a stall.
_LEARNED_TEXTS = {
    waits.STEP: "no step",
    waits.SAVE: "a save has not ended",
    waits.STARTUP: "no first step",
    waits.SILENCE: "no sign of life and no use of the CPU",
}


def cleanup_is_stuck(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """After a stall, the script waits on its way out, most likely for the same thing. One hang costs one deadline."""
    for process in state.running:
        beat = process.beat
        is_saving = beat.liveness.phase_kind is PhaseKind.SAVING
        awaits_a_save = is_saving and beat.failure is not None and beat.failure.cause is not None
        if not state.stalls or not (beat.liveness.cleaning_up or awaits_a_save):
            continue
        is_the_same_wait = is_saving and beat.liveness.cause == causes.CHECKPOINT.code
        worked_at = max(process.stalled_at, state.files_changed_at, 0.0 if is_the_same_wait else state.busy_at)
        if now - worked_at <= settings.exit_timeout:
            continue
        if state.looked_at <= worked_at + settings.exit_timeout:
            return Look()
        if beat.setback is not None and beat.failure is None:
            return outcomes.of_error(state, beat.setback, EXIT_STALLED)
        return outcomes.of_failure(state) or Ending(Outcome.STALLED, state.stalls[-1].summary, EXIT_STALLED)
    return None


def watchdog_is_overdue(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """A process has not kept the deadline that it announced."""
    for process in state.running:
        overdue = _overdue(process, settings, now)
        if overdue is not None:
            return _stalled(state, overdue, now)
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


def is_stopped(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """The kernel shows a process as stopped. If that has no watchdog, the rest of the command must be idle too."""
    watched = {process.beat.pid for process in state.running if process.beat.liveness.phase is not None}
    for pid, stopped_at in state.stopped_at.items():
        since = stopped_at if pid in watched else max(stopped_at, state.silent_since)
        if now - since > max(state.step_deadline, SILENCE_SECONDS):
            text = f"{causes.FROZEN.text}: process {pid} has been stopped for {format_seconds(now - stopped_at)}"
            return _stalled(state, Overdue(causes.FROZEN, text, _phase(state), since, state.step_deadline), now)
    return None


def shows_no_life(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    """While no watchdog keeps a deadline, a heartbeat or a new file must come in time."""
    due_at = state.alive_at + state.quiet_timeout
    if now <= due_at or state.is_watched or any(process.is_done for process in state.running):
        return None
    if state.looked_at <= due_at:
        return Look()
    text = f"{causes.NO_PROGRESS.text} for {format_seconds(now - state.alive_at)}"
    return _stalled(state, Overdue(causes.NO_PROGRESS, text, "unwatched", state.alive_at, state.quiet_timeout), now)


def learned_deadline_has_passed(state: AttemptState, settings: RunSettings, now: float) -> Action | None:
    if not _may_end_early(state, settings):
        return None
    for kind, since, deadline in _learned_waits(state):
        if now - since <= deadline:
            continue
        if kind == waits.SILENCE and state.looked_at <= since + deadline:
            return Look()
        text = f"{_LEARNED_TEXTS[kind]} for {format_seconds(now - since)}, which is long for this job"
        return _stalled(state, Overdue(causes.NO_PROGRESS, text, _phase(state), since, deadline, is_early=True), now)
    return None


def _may_end_early(state: AttemptState, settings: RunSettings) -> bool:
    """Only a restart can make up for a mistake, and only while the job trains on this machine."""
    if not state.learns_deadlines or not settings.max_restarts or not state.waits.allows_early_restart:
        return False
    if not state.running or state.is_evaluator or state.relays is not None:
        return False
    lifecycles = [process.beat.lifecycle for process in state.running]
    return not any(one.waiting or one.trained or one.held_by for one in lifecycles)


def _learned_waits(state: AttemptState) -> Iterator[tuple[str, float, float]]:
    """The kind, the beginning and the deadline of each wait that is under way."""
    learned = state.waits
    if state.vitals.began_at is None:
        yield waits.STARTUP, 0.0, learned.deadline(waits.STARTUP)
    if learned.kind is not None:
        yield learned.kind, learned.since, learned.deadline(learned.kind)
    if not state.pod.is_busy:
        step_deadline = min(state.step_deadline, learned.deadline(waits.STEP))
        yield waits.SILENCE, state.silent_since, max(step_deadline, learned.deadline(waits.SILENCE))


def _phase(state: AttemptState) -> str:
    return state.vitals.beat.liveness.phase or "unwatched"


def _stalled(state: AttemptState, overdue: Overdue, now: float) -> Action:
    """The stacks only label the stall."""
    if state.stacks_read_at < now:
        return ReadStacks()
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
    is_early = overdue.is_early and ending.failure is None
    return ending._replace(overdue=overdue._replace(text=text, seen=seen), is_early=is_early)

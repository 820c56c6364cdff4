"""The judge's rules for a deadline that has passed with no error from the command. No I/O."""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from ..base import causes
from ..base.messages import Heartbeat, PhaseKind
from ..errors import EXIT_STALLED
from ..model_dir.attempts import Outcome
from ..units import format_seconds
from ..watch import diagnosis
from ..watch.escalation import MAX_STALLS
from . import deadlines, outcomes
from .events import Action, ListFolder, ReadStacks
from .outcomes import Ending, Overdue
from .processes import Process, first_stack
from .settings import RunSettings
from .state import AttemptState

SILENCE_SECONDS = 5.0  # Heartbeats come several times a second, but a watchdog pauses to diagnose a stall.
_UNWATCHED = "unwatched"  # The phase in a stall report, if no watchdog was armed.
_LEARNED_TEXTS = {
    deadlines.STEP: "no step",
    deadlines.SAVE: "a save has not ended",
    deadlines.STARTUP: "no first step",
    deadlines.SILENCE: "no sign of life and no use of the CPU",
}


def end_if_cleanup_is_stuck(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """After a stall, the script waits on its way out, most likely for the same thing. One hang costs one deadline."""
    if not state.stalls:
        return None
    for process in state.running:
        beat = process.beat
        if not _is_cleaning_up_after_stall(beat):
            continue
        worked_at = _last_work_since_stall(process, state)
        if now - worked_at <= settings.exit_timeout:
            continue
        if state.listed_at <= worked_at + settings.exit_timeout:
            return ListFolder()
        if beat.setback is not None and beat.failure is None:
            return outcomes.of_error(state, beat.setback, EXIT_STALLED)
        return outcomes.of_failed_process(state) or Ending(Outcome.STALLED, state.stalls[-1].summary, EXIT_STALLED)
    return None


def _is_cleaning_up_after_stall(beat: Heartbeat) -> bool:
    has_died_of_stall = beat.failure is not None and beat.failure.cause is not None
    awaits_a_save = has_died_of_stall and beat.liveness.phase_kind is PhaseKind.SAVING
    return beat.liveness.cleaning_up or awaits_a_save


def _last_work_since_stall(process: Process, state: AttemptState) -> float:
    """When the command last showed work. Use of the CPU does not count while it awaits the very save that stalled."""
    worked_at = max(process.stalled_at, state.files_changed_at)
    liveness = process.beat.liveness
    if liveness.phase_kind is PhaseKind.SAVING and liveness.cause == causes.CHECKPOINT.code:
        return worked_at
    return max(worked_at, state.cpu.busy_at)


def end_if_watchdog_is_overdue(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """A process has not kept the deadline that it announced."""
    for process in state.running:
        overdue = _missed_deadline(process, settings, now)
        if overdue is not None:
            return _end_as_stalled(state, overdue, now)
    return None


def _missed_deadline(process: Process, settings: RunSettings, now: float) -> Overdue | None:
    liveness = process.beat.liveness
    if liveness.phase is None:
        return None
    silence = now - process.heard_at
    time_left = settings.options.slow_timeout if math.isinf(liveness.seconds_left) else liveness.seconds_left
    allowed_silence = max(time_left, SILENCE_SECONDS)
    time_to_raise = max(settings.exit_timeout, SILENCE_SECONDS)
    where = f"in phase '{liveness.phase}'"
    if silence > allowed_silence:
        cause = causes.FROZEN
        text = f"{causes.FROZEN.text}, {where}"
    elif liveness.stalls >= MAX_STALLS:
        cause = causes.UNKNOWN
        text = f"{liveness.stalls} stalls in a row were caught, {where}"
    elif silence > liveness.seconds_left + time_to_raise:
        cause = causes.NATIVE_CODE
        text = f"blocked where no error can be raised, {where}"
        if liveness.stall is not None and liveness.cause != causes.UNKNOWN.code:
            text = liveness.stall
    else:
        return None
    return Overdue(cause, text, liveness.phase, since=process.heard_at, timeout=allowed_silence)


def end_if_stopped(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """The kernel shows a process as stopped. If the process has no watchdog, the whole command must be idle too."""
    watched = {process.pid for process in state.running if process.beat.liveness.phase is not None}
    for pid, stopped_at in state.cpu.stopped_at.items():
        since = stopped_at if pid in watched else max(stopped_at, state.silent_since)
        if now - since > max(state.step_deadline, SILENCE_SECONDS):
            text = f"{causes.FROZEN.text}: process {pid} has been stopped for {format_seconds(now - stopped_at)}"
            overdue = Overdue(causes.FROZEN, text, _phase(state), since, state.step_deadline)
            return _end_as_stalled(state, overdue, now)
    return None


def end_at_fallback_deadline(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """While no watchdog keeps a deadline, a heartbeat or a new file must come in time."""
    fallback = state.fallback
    if now <= fallback.due_at or state.is_watched:
        return None
    if any(process.is_done for process in state.running):  # The rule for lingering processes applies.
        return None
    if state.listed_at <= fallback.due_at:
        return ListFolder()
    text = f"{causes.NO_PROGRESS.text} for {format_seconds(now - fallback.alive_at)}"
    overdue = Overdue(causes.NO_PROGRESS, text, _UNWATCHED, fallback.alive_at, fallback.timeout)
    return _end_as_stalled(state, overdue, now)


class _OngoingWait(NamedTuple):
    kind: str
    since: float
    timeout: float


def end_at_learned_deadline(state: AttemptState, settings: RunSettings, now: float) -> Ending | Action | None:
    """With --step-timeout auto, a wait has lasted much longer than this job's waits do."""
    if not _may_end_early(state, settings):
        return None
    for wait in _ongoing_waits(state):
        if now - wait.since <= wait.timeout:
            continue
        if wait.kind == deadlines.SILENCE and state.listed_at <= wait.since + wait.timeout:
            return ListFolder()
        text = f"{_LEARNED_TEXTS[wait.kind]} for {format_seconds(now - wait.since)}, which is long for this job"
        overdue = Overdue(causes.NO_PROGRESS, text, _phase(state), wait.since, wait.timeout, is_early=True)
        return _end_as_stalled(state, overdue, now)
    return None


def _may_end_early(state: AttemptState, settings: RunSettings) -> bool:
    """Only a restart can make up for a mistaken ending, and only while the job trains on this machine."""
    if not state.learns_deadlines or not settings.max_restarts or not state.learned.allows_early_restart:
        return False
    if not state.running or state.is_evaluator or state.relays is not None:
        return False
    for process in state.running:
        lifecycle = process.beat.lifecycle
        if lifecycle.waiting or lifecycle.trained or lifecycle.held_by:
            return False
    return True


def _ongoing_waits(state: AttemptState) -> Iterator[_OngoingWait]:
    learned = state.learned
    if state.vitals.began_at is None:
        yield _OngoingWait(deadlines.STARTUP, 0.0, learned.deadline(deadlines.STARTUP))
    if learned.current_kind is not None:
        yield _OngoingWait(learned.current_kind, learned.current_since, learned.deadline(learned.current_kind))
    if not state.pod.is_busy:
        step_deadline = min(state.step_deadline, learned.deadline(deadlines.STEP))
        timeout = max(step_deadline, learned.deadline(deadlines.SILENCE))
        yield _OngoingWait(deadlines.SILENCE, state.silent_since, timeout)


def _phase(state: AttemptState) -> str:
    return state.vitals.beat.liveness.phase or _UNWATCHED


def _end_as_stalled(state: AttemptState, overdue: Overdue, now: float) -> Ending | Action:
    """Ask for fresh stacks, and then end the attempt. The stacks only label the stall."""
    if state.stacks_read_at < now:
        return ReadStacks()
    cause_in_stacks = _cause_in_stacks(state, overdue)
    text = overdue.text
    if cause_in_stacks is not None:
        text = f"{cause_in_stacks.text}: {text}"
    if state.listing.error is not None:
        text += f" (the files could not be read: {state.listing.error})"
    ending = outcomes.of_failed_process(state) or Ending(Outcome.STALLED, text, EXIT_STALLED)
    return ending._replace(
        overdue=overdue._replace(text=text, cause_in_stacks=cause_in_stacks),
        is_early=overdue.is_early and ending.failure is None,
    )


def _cause_in_stacks(state: AttemptState, overdue: Overdue) -> causes.Cause | None:
    """What the stacks of the command's first process show."""
    by_process = list(state.stacks.values())
    stacks = by_process[0] if by_process else {}
    if overdue.cause is causes.FROZEN:
        return diagnosis.cause_of_freeze(stacks)
    if overdue.cause is causes.NO_PROGRESS:
        return diagnosis.cause_in(first_stack(stacks))
    return None

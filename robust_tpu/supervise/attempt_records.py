"""What is written down about an attempt: its record in the journal, this host's status, and a stall report. No I/O."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from ..base import causes
from ..base.messages import Failure, Lifecycle
from ..base.stacks import Stacks, is_own_function
from ..errors import EXIT_STALLED
from ..model_dir import status
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.layouts import Saved
from ..model_dir.status import HostStatus
from ..report import StallReport
from ..watch import diagnosis
from ..watch.time_split import STUCK_SECONDS
from .account import Account
from .outcomes import Ending
from .processes import first_stack
from .settings import RunSettings
from .state import AttemptState, Stall
from .trackers import Gain

_FROZEN_SECONDS = 3.0  # When the pod ends, a process that has sent no heartbeat for this long counts as frozen.
_SUPERVISOR_LOST = Ending(Outcome.INTERRUPTED, "its supervisor was lost", EXIT_STALLED)
_NO_FAILURE = Failure(error="")
_NO_ENDING_YET = {  # These fields of a host's status clear the previous attempt's ending.
    "outcome": None,
    "cause": "",
    "exit_code": None,
    "bystander": False,
    "ended_early": False,
    "suspicion": None,
}


def attempt(
    state: AttemptState, settings: RunSettings, ending: Ending, now: float, checkpoints: dict[str, Saved]
) -> Attempt:
    """The attempt's record for the journal. `checkpoints` are the folder's newest, after any repair."""
    start = state.start
    failure = ending.failure or _NO_FAILURE
    record = Attempt(
        run=start.run,
        job=settings.job,
        number=start.number,
        round=start.round,
        host=settings.host.number,
        host_count=settings.host.total,
        started_at=start.started_at,
        waited_seconds=start.waited_seconds,
        seconds=now,
        kept_seconds=0.0,  # Computed below, from the other fields.
        evaluator=state.is_evaluator,
        relays=state.relays,
        stalls_survived=len(survived_stalls(state, ending)),
        error_source=failure.source,
        **_ending_fields(ending),
        **_measured_fields(state, now),
        **_step_fields(state, now),
        **_gain(state, checkpoints)._asdict(),
    )
    return dataclasses.replace(record, kept_seconds=Account([record]).entries[0].kept)


def _ending_fields(ending: Ending) -> dict[str, Any]:
    failure = ending.failure or _NO_FAILURE
    return {
        "outcome": ending.outcome,
        "cause": ending.cause,
        "exit_code": ending.exit_code,
        "error_kind": failure.kind,
        "error_place": failure.place,
        "ended_early": ending.is_early,
        "suspicion": ending.suspicion,
        "rollback": ending.rollback,
    }


def _measured_fields(state: AttemptState, now: float) -> dict[str, Any]:
    vitals = state.vitals.fields(now)
    beat = state.vitals.beat
    tallies = state.learned.attempt_tallies
    return {
        "split": vitals["split"],
        "spans": vitals["spans"],
        "unmeasured": vitals["unmeasured"],
        "course": vitals["course"],
        "loss": vitals["loss"],
        "compilations": beat.liveness.compilations,
        "first_batch": beat.lifecycle.first_batch or (),
        "batch_may_recur": bool(beat.lifecycle.batch_may_recur),
        "outlasted_deadline": state.learned.has_outlasted,
        "waits": {kind: (tally.times, round(tally.longest, 3)) for kind, tally in tallies.items()},
        "save_seconds": state.saving.cost,
        "own_save_interval": state.saving.own_interval,
        "saved_on_notice": state.saving.last_save,
        "shortages": state.resources.shortages,
    }


def _step_fields(state: AttemptState, now: float) -> dict[str, Any]:
    steps = state.steps
    moved_at = state.checkpoints.saved_at if steps.last is None else steps.moved_at
    trainer = state.trainer.beat.lifecycle if state.trainer else Lifecycle()
    return {
        "first_step": steps.first,
        "last_step": steps.last,
        "steps_made": steps.made,
        "step_fell": steps.fell,
        "step_is_inferred": state.step_is_inferred,
        "idle_seconds": max(now - moved_at, 0.0),
        "began_anew": bool(state.why_not_resumed or state.checkpoints.why_not_resumed),
        "trained": trainer.trained,
        "relative_steps": trainer.relative_steps,
    }


def _gain(state: AttemptState, checkpoints: dict[str, Saved]) -> Gain:
    if state.is_evaluator:  # The checkpoints are the trainer's.
        return Gain()
    return state.checkpoints.gain(checkpoints, never_trained=state.vitals.is_still_starting)


def so_far(state: AttemptState, settings: RunSettings, now: float) -> Attempt:
    """The record that stands if the supervisor is lost now."""
    return attempt(state, settings, _SUPERVISOR_LOST, now, state.checkpoints.latest)


def with_notice(record: Attempt, settings: RunSettings) -> Attempt:
    """The record as it is logged, which says what became of a preemption notice."""
    is_ended_by_term = record.outcome == Outcome.INTERRUPTED and record.cause == "SIGTERM"
    if settings.save_on_notice and is_ended_by_term:  # That is a preemption too, although it ends the run.
        record = dataclasses.replace(record, outcome=Outcome.PREEMPTED)
    if record.saved_on_notice is not None:
        record = dataclasses.replace(record, cause=f"{record.cause}; step {record.saved_on_notice} was saved")
    return record


def inherited(host: HostStatus, ending: Ending) -> Attempt:
    """The record of an attempt that an earlier supervisor made, from the status that it left."""
    blank = dataclasses.replace(Attempt.blank(), first_step=host.first_step, last_step=host.step)
    stored = host.open_attempt or {}
    record = Attempt.of({**vars(blank), **stored})
    return dataclasses.replace(record, **_ending_fields(ending))


def survived_stalls(state: AttemptState, ending: Ending | None = None) -> list[Stall]:
    """The stalls that the script has caught, and that did not end the attempt."""
    if ending is not None and ending.outcome == Outcome.FINISHED:
        return state.stalls
    return [stall for stall in state.stalls if stall.survived]


def running_status(state: AttemptState, settings: RunSettings, now: float) -> dict[str, Any]:
    """The fields of this host's status while the attempt runs."""
    return {
        **_NO_ENDING_YET,
        **state.vitals.fields(now),
        "state": status.RUNNING,
        "started_at": state.start.started_at,
        "evaluator": state.is_evaluator,
        "relays": state.relays,
        "until_step": settings.until_step,
        "open_attempt": so_far(state, settings, now).to_record(),
    }


def ending_status(state: AttemptState, ending: Ending, now: float) -> dict[str, Any]:
    """The fields of this host's status as the attempt ends. From these, a pod's leader finds the culprit."""
    failure = ending.failure or _NO_FAILURE
    has_finished = ending.outcome == Outcome.FINISHED
    phase = None if has_finished else state.vitals.last_work(now).phase
    stacks = _fresh_stacks(state)
    return {
        "state": status.ENDING,
        "phase": phase,
        "outcome": ending.outcome,
        "has_finished": has_finished,
        "cause": ending.cause,
        "exit_code": ending.exit_code,
        "bystander": ending.bystander,
        "ended_early": ending.is_early,
        "suspicion": ending.suspicion,
        "error_kind": failure.kind,
        "error_place": failure.place,
        "error_source": failure.source,
        "lost_peer": failure.lost_peer,
        "from_runtime": failure.from_runtime,
        "meeting": failure.meeting or diagnosis.meeting_in(first_stack(stacks or {})),
        "stall_code": _stall_code(state, ending, stacks, now),
        "stall_place": _stall_place(failure, stacks or {}),
    }


def _fresh_stacks(state: AttemptState) -> Stacks | None:
    """The stacks of the process that trains, if they were read after its last progress."""
    if state.stacks_read_at < state.vitals.moved_at:
        return None
    return state.stacks.get(state.vitals.beat.pid, {})


def _stall_code(state: AttemptState, ending: Ending, stacks: Stacks | None, now: float) -> str | None:
    """The cause that a watchdog has named, or else the cause that the supervisor saw."""
    failure = ending.failure or _NO_FAILURE
    reported = failure.cause or state.vitals.stall_code
    if reported not in (None, causes.UNKNOWN.code):
        return reported
    if _is_frozen(state, ending, now):
        cause = diagnosis.cause_of_freeze(stacks or {}) or causes.FROZEN
        return cause.code
    if stacks is None:
        return reported
    return _cause_of_wait(stacks).code


def _is_frozen(state: AttemptState, ending: Ending, now: float) -> bool:
    if ending.overdue is not None and ending.overdue.cause is causes.FROZEN:
        return True
    vitals = state.vitals
    is_silent = vitals.beat.liveness.phase is not None and now - vitals.heard_at > _FROZEN_SECONDS
    return state.pod.has_ended and is_silent


def _cause_of_wait(stacks: Stacks) -> causes.Cause:
    if diagnosis.awaits_input(stacks):
        return causes.INPUT
    stack = first_stack(stacks)
    cause = diagnosis.cause_in(stack)
    if cause is not None:
        return cause
    if diagnosis.awaits_devices(stack):
        return causes.PEER
    return causes.UNKNOWN


def _stall_place(failure: Failure, stacks: Stacks) -> str | None:
    """The last line of the user's own code, such as "in load, line 3"."""
    if failure.place:
        _error_type, _, place = failure.place.partition(" ")
        return place
    for frame in reversed(first_stack(stacks)):
        if os.path.isabs(frame.file) and is_own_function(frame.file, frame.function):
            return f"in {frame.function}, line {frame.line}"
    return None


def ended_in_stall(state: AttemptState, ending: Ending, now: float) -> bool:
    """Whether to book the time since the last progress as a stall."""
    if now - state.vitals.moved_at <= STUCK_SECONDS:
        return False
    if ending.outcome == Outcome.FAILED:  # A host may fail when the peer that its step awaits is lost.
        return state.vitals.last_work(now).is_stepping
    return ending.outcome in (Outcome.STALLED, Outcome.PREEMPTED)


def needs_stall_report(ending: Ending, watchdog_has_reported: bool) -> bool:
    """Whether the supervisor must save a stall report."""
    failure = ending.failure or _NO_FAILURE
    is_stall = ending.outcome == Outcome.STALLED or failure.cause is not None
    if not is_stall or ending.bystander:
        return False
    is_own_finding = ending.overdue is not None and ending.overdue.cause in (causes.FROZEN, causes.NO_PROGRESS)
    return is_own_finding or not watchdog_has_reported


def stall_report(state: AttemptState, ending: Ending, now: float) -> StallReport:
    overdue = ending.overdue
    if overdue is None:
        report = causes.UNKNOWN.report("unknown", 0, 0, {})
    else:
        cause = overdue.cause_in_stacks or overdue.cause
        report = cause.report(overdue.phase, now - overdue.since, overdue.timeout, _all_threads(state))
    report.last_step = state.steps.last
    report.details["supervisor"] = ending.cause
    return report


def _all_threads(state: AttemptState) -> Stacks:
    threads = {}
    for pid, stacks in state.stacks.items():
        for name, stack in stacks.items():
            threads[f"process {pid}, {name}"] = stack
    return threads

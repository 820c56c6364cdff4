"""What is written down about an attempt: its record in the journal, this host's status, and a stall report. No I/O."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from ..base import causes
from ..base.messages import Failure
from ..base.stacks import Stacks, is_own_function
from ..errors import EXIT_STALLED
from ..model_dir import status
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.layouts import Saved
from ..model_dir.status import HostStatus
from ..report import StallReport
from ..watch import diagnosis
from ..watch.vitals import STUCK_SECONDS
from .account import Account
from .outcomes import Ending
from .progress import Gain
from .settings import RunSettings
from .state import AttemptState, Stall

_FROZEN_SECONDS = 3.0  # Without a heartbeat, when the pod ends.
_SUPERVISOR_LOST = Ending(Outcome.INTERRUPTED, "its supervisor was lost", EXIT_STALLED)
_CLEAN_SLATE = {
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
    """`checkpoints` are the folder's newest, after any repair."""
    start, steps, fields = state.start, state.steps, state.vitals.fields(now)
    gain = Gain() if state.is_evaluator else state.checkpoints.gain(checkpoints, state.vitals.is_still_starting)
    trainer = state.trainer.beat.lifecycle if state.trainer else None
    moved_at = state.checkpoints.saved_at if steps.last is None else steps.moved_at
    lifecycle = state.vitals.beat.lifecycle
    record = Attempt(
        run=start.run,
        job=settings.job,
        number=start.number,
        outcome=ending.outcome,
        cause=ending.cause,
        exit_code=ending.exit_code,
        error_kind=ending.failure.kind if ending.failure else None,
        error_place=ending.failure.place if ending.failure else None,
        error_source=ending.failure.source if ending.failure else None,
        evaluator=state.is_evaluator,
        first_step=steps.first,
        last_step=steps.last,
        steps_made=None if steps.first is None or steps.last is None else steps.last - steps.first,
        step_fell=steps.fell,
        step_is_inferred=state.step_is_inferred,
        began_anew=bool(state.went_back or state.checkpoints.went_back),
        stalls_survived=len(survived_stalls(state, ending)),
        trained=trainer is not None and trainer.trained,
        relative_steps=trainer is not None and trainer.relative_steps,
        ended_early=ending.is_early,
        outlasted_deadline=state.waits.has_outlasted,
        waits={kind: (seen.times, round(seen.longest, 3)) for kind, seen in state.waits.seen.items()},
        save_seconds=state.saving.cost,
        own_save_interval=state.saving.own_interval,
        saved_on_notice=state.saving.last_save,
        suspicion=ending.suspicion,
        rollback=ending.rollback,
        started_at=start.started_at,
        waited_seconds=start.waited_seconds,
        seconds=now,
        idle_seconds=max(now - moved_at, 0.0),
        kept_seconds=0.0,
        loss=fields["loss"],
        compilations=state.vitals.beat.liveness.compilations,
        first_batch=lifecycle.first_batch or (),
        batch_may_recur=bool(lifecycle.batch_may_recur),
        shortages=state.resources.shortages,
        round=start.round,
        host=settings.host.number,
        host_count=settings.host.total,
        relays=state.relays,
        split=fields["split"],
        spans=fields["spans"],
        unmeasured=fields["unmeasured"],
        course=fields["course"],
        **gain._asdict(),
    )
    return dataclasses.replace(record, kept_seconds=Account([record]).entries[0].kept)


def as_logged(attempt: Attempt, settings: RunSettings) -> Attempt:
    """With --save-on-notice, a TERM to the supervisor is a preemption too, although it ends the run."""
    if settings.save_on_notice and (attempt.outcome, attempt.cause) == (Outcome.INTERRUPTED, "SIGTERM"):
        attempt = dataclasses.replace(attempt, outcome=Outcome.PREEMPTED)
    if attempt.saved_on_notice is not None:
        attempt = dataclasses.replace(attempt, cause=f"{attempt.cause}; step {attempt.saved_on_notice} was saved")
    return attempt


def so_far(state: AttemptState, settings: RunSettings, now: float) -> Attempt:
    """The record that stands if the supervisor is lost now."""
    return attempt(state, settings, _SUPERVISOR_LOST, now, state.checkpoints.latest)


def open_attempt(state: AttemptState, settings: RunSettings, now: float) -> dict[str, Any]:
    return so_far(state, settings, now).to_record()


def inherited(host: HostStatus, ending: Ending) -> Attempt:
    """The record of an attempt that this supervisor has not made, from the status that an earlier one left."""
    blank = Attempt(0, "", "", 0, False, None, None, host.step, 0.0, 0.0, 0.0, 0.0, first_step=host.first_step)
    return dataclasses.replace(
        Attempt.of({**vars(blank), **(host.open_attempt or {})}),
        outcome=ending.outcome,
        cause=ending.cause,
        exit_code=ending.exit_code,
        error_kind=ending.failure.kind if ending.failure else None,
        error_place=ending.failure.place if ending.failure else None,
        ended_early=ending.is_early,
        suspicion=ending.suspicion,
        rollback=ending.rollback,
    )


def survived_stalls(state: AttemptState, ending: Ending | None = None) -> list[Stall]:
    """Those that the script has caught, and that did not end the attempt."""
    if ending is not None and ending.outcome == Outcome.FINISHED:
        return state.stalls
    return [stall for stall in state.stalls if stall.survived]


def running_status(state: AttemptState, settings: RunSettings, now: float) -> dict[str, Any]:
    return {
        **_CLEAN_SLATE,
        **state.vitals.fields(now),
        "state": status.RUNNING,
        "started_at": state.start.started_at,
        "evaluator": state.is_evaluator,
        "relays": state.relays,
        "until_step": settings.until_step,
        "open_attempt": open_attempt(state, settings, now),
    }


def ending_status(state: AttemptState, ending: Ending, now: float) -> dict[str, Any]:
    """From these fields, a pod's leader finds the culprit."""
    failure, vitals = ending.failure or Failure(""), state.vitals
    has_fresh_stacks = state.stacks_read_at >= vitals.moved_at
    stacks = state.stacks.get(vitals.beat.pid, {}) if has_fresh_stacks else None
    said = failure.cause or vitals.stall_code
    seen = _where_blocked(state, ending, stacks, now)
    return {
        "state": status.ENDING,
        "phase": None if ending.outcome == Outcome.FINISHED else vitals.last_work(now).phase,
        "outcome": ending.outcome,
        "has_finished": ending.outcome == Outcome.FINISHED,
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
        "meeting": failure.meeting or diagnosis.meeting_in(next(iter((stacks or {}).values()), [])),
        "stall_code": seen.code if seen and said in (None, causes.UNKNOWN.code) else said,
        "stall_place": failure.place.partition(" ")[2] if failure.place else _own_line(stacks or {}),
    }


def ended_idle(state: AttemptState, ending: Ending, now: float) -> bool:
    """Whether the time since the last progress was a stall. A host may fail when the peer that it awaits is lost."""
    has_waited = ending.outcome == Outcome.FAILED and state.vitals.last_work(now).is_stepping
    is_stall = has_waited or ending.outcome in (Outcome.STALLED, Outcome.PREEMPTED)
    return is_stall and now - state.vitals.moved_at > STUCK_SECONDS


def needs_report(ending: Ending, has_one: bool) -> bool:
    """Whether the supervisor must save a stall report. `has_one` says that a watchdog has saved one meanwhile."""
    is_stall = ending.outcome == Outcome.STALLED or (ending.failure is not None and ending.failure.cause is not None)
    is_own_finding = ending.overdue is not None and ending.overdue.cause in (causes.FROZEN, causes.NO_PROGRESS)
    return is_stall and not ending.bystander and (is_own_finding or not has_one)


def stall_report(state: AttemptState, ending: Ending, now: float) -> StallReport:
    overdue = ending.overdue
    if overdue is None:
        report = causes.UNKNOWN.report("unknown", 0, 0, {})
    else:
        threads = {f"process {pid}, {name}": stack for pid, own in state.stacks.items() for name, stack in own.items()}
        report = (overdue.seen or overdue.cause).report(overdue.phase, now - overdue.since, overdue.timeout, threads)
    report.last_step, report.details["supervisor"] = state.steps.last, ending.cause
    return report


def _where_blocked(state: AttemptState, ending: Ending, stacks: Stacks | None, now: float) -> causes.Cause | None:
    """What the supervisor saw, which counts where no watchdog has said."""
    vitals = state.vitals
    is_silent = vitals.beat.liveness.phase is not None and now - vitals.heard_at > _FROZEN_SECONDS
    if (ending.overdue and ending.overdue.cause is causes.FROZEN) or (state.pod.has_ended and is_silent):
        return diagnosis.cause_of_freeze(stacks or {}) or causes.FROZEN
    if stacks is None:
        return None
    if diagnosis.awaits_input(stacks):
        return causes.INPUT
    stack = next(iter(stacks.values()), [])
    return diagnosis.cause_in(stack) or (causes.PEER if diagnosis.awaits_devices(stack) else causes.UNKNOWN)


def _own_line(stacks: Stacks) -> str | None:
    stack = next(iter(stacks.values()), [])
    own = [frame for frame in stack if os.path.isabs(frame.file) and is_own_function(frame.file, frame.function)]
    return f"in {own[-1].function}, line {own[-1].line}" if own else None

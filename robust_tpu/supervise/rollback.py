"""Whether to go back to an older checkpoint, because the newest cannot be restored or comes after a NaN. No I/O.

As an attempt ends, `with_suspicion` notes what speaks against its checkpoints. From those notes, `plan` says what to
do, and `JobFolder` moves the files.

A rollback that rests on a guess is on trial until the job has trained from the older checkpoint. If the job fails there
too, the fault lies elsewhere, and the newer checkpoint is put back.
"""

from __future__ import annotations

import posixpath
from typing import Any, Mapping, NamedTuple, Sequence

from ..base import loss_names
from ..base.messages import ErrorKind, Losses, from_fields
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.layouts import Saved, Series
from ..model_dir.set_aside import Cut
from .outcomes import Ending
from .settings import RunSettings
from .state import AttemptState
from .trackers import number_of

# The reasons for a rollback. The journal stores these names.
UNREADABLE = "unreadable"
NAN = "nan"

_UNRELATED_NAN_SECONDS = 3600.0  # After this much training beyond a NaN, the next NaN counts as a new fault.


class Suspicion(NamedTuple):
    """What an attempt's end says against its checkpoints. It is stored, since on a pod another host may act on it."""

    paths: Sequence[str] = ()  # An error before the first step may be about these files.
    is_nan: bool = False
    nan_step: int | None = None
    finite_step: int | None = None
    restored: str | None = None  # The checkpoint that the attempt began from, if its very first loss was NaN.
    proven: Mapping[str, int] = {}  # For each of the job's series, the last number after which the loss was finite.
    by_step: Sequence[str] = ()  # The job's series whose numbers are steps.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Suspicion:
        return from_fields(cls, stored or {})


class Rollback(NamedTuple):
    """What was done about a suspicion, as the journal keeps it."""

    why: str = ""
    folder: str = ""  # Where the checkpoints are now, within the model folder.
    names: Sequence[str] = ()
    beyond: int = 0  # A checkpoint with a higher number than this comes after the fault.
    is_undone: bool = False  # This attempt has put back what earlier attempts had set aside.
    is_final: bool = False  # The older checkpoint has failed in the same way.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Rollback:
        return from_fields(cls, stored or {})


class GoBack(NamedTuple):
    """The plan to set the newest checkpoints aside."""

    why: str
    cuts: list[Cut]  # The first cut is in the series from which the job resumes.
    beyond: int = 0


class PutBack(NamedTuple):
    """The plan to undo rollbacks that did not help."""

    rollbacks: list[Rollback]  # The latest first.
    is_final: bool


class Stay(NamedTuple):
    """The plan to move nothing, with the reason why no rollback can help."""

    remark: str


def with_suspicion(ending: Ending, state: AttemptState, settings: RunSettings) -> Ending:
    """The same ending, with any suspicion against the checkpoints."""
    if ending.outcome not in (Outcome.FAILED, Outcome.BAD_DATA) or state.is_evaluator:
        return ending
    if settings.options.stop_on_nan:
        nan_losses = _losses_with_nan(state)
        if nan_losses is not None:
            return _with_nan_suspicion(ending, nan_losses, state, settings)
    failure = ending.failure
    if failure is None or not failure.paths or failure.kind is ErrorKind.TRANSIENT:
        return ending
    has_trained = state.vitals.began_at is not None or state.checkpoints.saves > 0
    if has_trained:
        return ending
    return ending._replace(suspicion=Suspicion(paths=list(failure.paths))._asdict())


def _losses_with_nan(state: AttemptState) -> Losses | None:
    """What is known of the losses, if a process or TensorBoard has shown a NaN."""
    for process in state.processes.values():
        checked = process.beat.losses
        if checked.is_nan:
            return checked
        failure = process.beat.failure
        if failure is not None and failure.is_nan:
            # The framework checks every loss, so a step that it completed had a finite loss.
            if not checked.finite and state.steps.last != state.steps.first:
                return checked._replace(finite=1)
            return checked
    scalars = state.scalars
    if scalars.nan_step is None:
        return None
    # TensorBoard has only samples, so they never show that the very first loss was NaN.
    return Losses(finite=1, finite_step=scalars.finite_step, is_nan=True, nan_step=scalars.nan_step)


def _with_nan_suspicion(ending: Ending, nan_losses: Losses, state: AttemptState, settings: RunSettings) -> Ending:
    checkpoints = state.checkpoints
    series = checkpoints.own_series
    suspicion = Suspicion(
        is_nan=True,
        nan_step=nan_losses.nan_step,
        finite_step=nan_losses.finite_step,
        proven={key: checkpoints.number_at(key, state.finite_until) for key in series},
        by_step=[key for key in series if checkpoints.counts_steps(key)],
    )
    restored = checkpoints.restored
    if restored is None or nan_losses.finite or state.why_not_resumed:
        return ending._replace(suspicion=suspicion._asdict())
    nan = loss_names.describe_nan(nan_losses.nan_step)
    cause = f"{nan}, the first after restoring {restored.name}: that checkpoint is at fault"
    if not settings.options.rollback_on_nan:
        cause += ". Pass --rollback-on-nan, or move it away"
    return ending._replace(cause=cause, suspicion=suspicion._replace(restored=restored.name)._asdict())


def plan(attempts: Sequence[Attempt], series: Series, on_nan: bool) -> GoBack | PutBack | Stay | None:
    """What to do after the last of `attempts`. `series` has the folder's checkpoints."""
    *earlier, last = attempts
    on_trial = rollbacks_on_trial(earlier)
    if on_trial and _has_failed_to_resume(last):
        return _plan_after_failed_trial(on_trial, last, series)
    if not Suspicion.of(last.suspicion).is_nan:
        return _plan_after_error(earlier, last, series)
    if on_nan:
        return _plan_after_nan(earlier, last, series)
    return None


def rollbacks_on_trial(attempts: Sequence[Attempt]) -> list[Attempt]:
    """The attempts that have set checkpoints aside since the job last trained, the latest first."""
    found = []
    for attempt in reversed(attempts):
        rollback = Rollback.of(attempt.rollback)
        if rollback.is_undone or _has_trained(attempt):
            break
        if rollback.names:
            found.append(attempt)
    return found


def _has_trained(attempt: Attempt) -> bool:
    suspicion = Suspicion.of(attempt.suspicion)
    if suspicion.restored or suspicion.paths:
        return False
    return bool(attempt.steps_made or attempt.advanced)


def _has_failed_to_resume(attempt: Attempt) -> bool:
    if attempt.outcome not in (Outcome.FAILED, Outcome.BAD_DATA):
        return False
    if attempt.began_anew:
        return True
    has_own_error = attempt.error_kind not in (None, ErrorKind.TRANSIENT)
    return has_own_error and not _has_trained(attempt)


def _plan_after_failed_trial(on_trial: list[Attempt], last: Attempt, series: Series) -> GoBack | PutBack:
    suspicion = Suspicion.of(last.suspicion)
    is_same_failure = suspicion.is_nan or last.error_place == on_trial[0].error_place
    if not is_same_failure:  # The older checkpoint may have a fault of its own.
        suspect = _series_with_newest_in(suspicion.paths, series)
        if suspect is not None and len(series[suspect]) > 1:
            return GoBack(UNREADABLE, _cuts_before_newest(suspect, series))
    rollbacks = [Rollback.of(attempt.rollback) for attempt in on_trial]
    return PutBack(rollbacks, is_final=is_same_failure or last.began_anew)


def _plan_after_error(earlier: Sequence[Attempt], last: Attempt, series: Series) -> GoBack | Stay | None:
    suspect = _series_with_newest_in(Suspicion.of(last.suspicion).paths, series)
    if suspect is None:
        return None
    # Going back loses steps, so an error that may be chance must come twice.
    if last.error_kind != ErrorKind.BAD_DATA and not _repeats_the_previous_error(earlier, last):
        return None
    name = series[suspect][-1].name
    if len(series[suspect]) == 1:
        return Stay(f"this came while restoring {name}, and there is no older checkpoint")
    was_set_aside_before = any(name in Rollback.of(attempt.rollback).names for attempt in earlier)
    if was_set_aside_before:
        return None
    return GoBack(UNREADABLE, _cuts_before_newest(suspect, series))


def _repeats_the_previous_error(earlier: Sequence[Attempt], last: Attempt) -> bool:
    if not earlier:
        return False
    previous = earlier[-1]
    return bool(previous.suspicion) and previous.error_place == last.error_place


def _plan_after_nan(earlier: Sequence[Attempt], last: Attempt, series: Series) -> GoBack | Stay:
    suspicion = Suspicion.of(last.suspicion)
    cuts = _cuts_before_nan(suspicion, last, series)
    if not cuts:
        return Stay("there is no checkpoint from before it")
    main = cuts[0]
    if _nan_has_come_again([*earlier, last], main.kept):
        return Stay("it has come again after a rollback")
    beyond = max(number_of(saved) for saved in [main.kept, *main.moved])
    if main.kept.step is not None:
        beyond = max(beyond, suspicion.nan_step or 0)
    return GoBack(NAN, cuts, beyond)


def _nan_has_come_again(attempts: Sequence[Attempt], kept: Saved) -> bool:
    """Whether the job has not got clear of the NaN for which it last went back."""
    trained_seconds = 0.0
    for attempt in reversed(attempts):
        rollback = Rollback.of(attempt.rollback)
        if rollback.why == NAN:
            is_beyond = kept.number is None or kept.number > rollback.beyond
            return trained_seconds < _UNRELATED_NAN_SECONDS or not is_beyond
        trained_seconds += attempt.kept_seconds
    return False


def _cuts_before_nan(suspicion: Suspicion, last: Attempt, series: Series) -> list[Cut]:
    restored = _series_with_newest_in([suspicion.restored or ""], series)
    if restored is None:
        return _cuts_after_finite_loss(suspicion, last, series)
    if len(series[restored]) > 1:
        return _cuts_before_newest(restored, series)
    return []


def _cuts_after_finite_loss(suspicion: Suspicion, last: Attempt, series: Series) -> list[Cut]:
    """Cut each of the job's series after the last checkpoint that a finite loss has followed."""
    cuts = []
    for key in {*suspicion.proven, last.series or ""}:
        if key not in series:
            continue
        highest_sound = suspicion.proven.get(key, -1)
        counts_steps = key in suspicion.by_step or key == last.series
        if counts_steps and suspicion.finite_step is not None:
            # A step's loss comes from the weights before that step.
            highest_sound = max(highest_sound, suspicion.finite_step - 1)
        cuts.append(_cut_after(highest_sound, series[key]))
    return sorted(cuts, key=lambda cut: (bool(cut.moved), number_of(cut.kept), cut.kept.name), reverse=True)


def _cut_after(highest_sound: int, members: list[Saved]) -> Cut:
    sound = [saved for saved in members if saved.number is None or saved.number <= highest_sound]
    if not sound:  # No checkpoint is known to be sound, so the oldest is tried.
        sound = members[:1]
    return Cut(kept=sound[-1], moved=members[len(sound) :])


def _cuts_before_newest(key: str, series: Series) -> list[Cut]:
    """Cut off the series' newest checkpoint, and its parts in other series, such as the optimizer's file."""
    newest = series[key][-1]
    affected = [series[key]]
    for other_key, members in series.items():
        if other_key != key and len(members) > 1 and _are_parts_of_one_checkpoint(members[-1], newest):
            affected.append(members)
    return [Cut(kept=members[-2], moved=members[-1:]) for members in affected]


def _are_parts_of_one_checkpoint(one: Saved, other: Saved) -> bool:
    return one.number == other.number and posixpath.dirname(one.name) == posixpath.dirname(other.name)


def _series_with_newest_in(paths: Sequence[str], series: Series) -> str | None:
    """The key of the series to whose newest checkpoint one of the paths belongs."""
    for path in paths:
        for key, members in series.items():
            newest = members[-1]
            belongs = path == newest.name or path.startswith((f"{newest.name}/", f"{newest.name}."))
            if belongs and newest.number is not None:
                return key
    return None

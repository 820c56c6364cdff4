"""Whether to go back to an older checkpoint, because the newest cannot be restored or comes after a NaN. No I/O.

A rollback that rests on a guess is on trial until the job has trained from the older checkpoint. If it fails there too,
the fault lies elsewhere, and the newer one is put back.
"""

from __future__ import annotations

import posixpath
from typing import Any, Mapping, NamedTuple, Sequence

from ..base.messages import ErrorKind
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.layouts import Saved
from ..model_dir.set_aside import Cut, Series
from .suspicion import Suspicion

UNREADABLE, NAN = "unreadable", "nan"
UNRELATED_SECONDS = 3600.0  # After so much training beyond a NaN, another is no longer the same one come again.


class Rollback(NamedTuple):
    """As the journal keeps it."""

    why: str = ""
    folder: str = ""  # Where the checkpoints are now, within the model folder.
    names: Sequence[str] = ()
    beyond: int = 0  # A checkpoint with a higher number than this comes after the fault.
    is_undone: bool = False  # This attempt has put back what earlier ones had set aside.
    is_final: bool = False  # The older checkpoint has failed in the same way.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Rollback:
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls._fields})


class GoBack(NamedTuple):
    why: str
    cuts: list[Cut]  # The first is that of the series from which the job resumes.
    beyond: int = 0


class PutBack(NamedTuple):
    rollbacks: list[Rollback]  # The latest first.
    is_final: bool


class Stay(NamedTuple):
    """Why no rollback can help."""

    remark: str


def plan(attempts: Sequence[Attempt], series: Series, on_nan: bool) -> GoBack | PutBack | Stay | None:
    """What to do after the last of `attempts`. `series` has the folder's checkpoints."""
    *earlier, last = attempts
    suspicion, on_trial = Suspicion.of(last.suspicion), rollbacks_on_trial(earlier)
    if on_trial and _has_failed_to_resume(last):
        return _after_failed_trial(on_trial, last, series)
    if suspicion.is_nan:
        return _after_nan(earlier, last, series) if on_nan else None
    return _after_error(earlier, last, series)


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
    return bool(attempt.steps_made or attempt.advanced) and not (suspicion.restored or suspicion.paths)


def _has_failed_to_resume(attempt: Attempt) -> bool:
    has_own_error = attempt.error_kind not in (None, ErrorKind.TRANSIENT)
    is_failure = attempt.outcome in (Outcome.FAILED, Outcome.BAD_DATA)
    return is_failure and (attempt.began_anew or (has_own_error and not _has_trained(attempt)))


def _after_failed_trial(on_trial: list[Attempt], last: Attempt, series: Series) -> GoBack | PutBack:
    suspicion = Suspicion.of(last.suspicion)
    is_alike = suspicion.is_nan or last.error_place == on_trial[0].error_place
    suspect = None if is_alike else _newest_among(suspicion.paths, series)
    if suspect is not None and len(series[suspect]) > 1:
        return GoBack(UNREADABLE, _cuts_at_newest(suspect, series))
    return PutBack([Rollback.of(attempt.rollback) for attempt in on_trial], is_final=is_alike or last.began_anew)


def _after_error(earlier: Sequence[Attempt], last: Attempt, series: Series) -> GoBack | Stay | None:
    """An error that may be chance must come twice, as going back loses steps. Each checkpoint is tried only once."""
    suspect = _newest_among(Suspicion.of(last.suspicion).paths, series)
    if suspect is None:
        return None
    name = series[suspect][-1].name
    has_come_before = any(one.suspicion and one.error_place == last.error_place for one in earlier[-1:])
    if last.error_kind != ErrorKind.BAD_DATA and not has_come_before:
        return None
    if len(series[suspect]) == 1:
        return Stay(f"this came while restoring {name}, and there is no older checkpoint")
    if any(name in Rollback.of(one.rollback).names for one in earlier):
        return None
    return GoBack(UNREADABLE, _cuts_at_newest(suspect, series))


def _after_nan(earlier: Sequence[Attempt], last: Attempt, series: Series) -> GoBack | Stay:
    suspicion = Suspicion.of(last.suspicion)
    restored = _newest_among([suspicion.restored or ""], series)
    if restored is None:
        cuts = _cuts_after_finite_loss(suspicion, last, series)
    else:
        cuts = _cuts_at_newest(restored, series) if len(series[restored]) > 1 else []
    if not cuts:
        return Stay("there is no checkpoint from before it")
    if _has_come_again([*earlier, last], cuts[0].kept):
        return Stay("it has come again after a rollback")
    highest = max(_number(saved) for saved in [cuts[0].kept, *cuts[0].moved])
    nan_step = suspicion.nan_step if cuts[0].kept.step is not None else None
    return GoBack(NAN, cuts, beyond=max(highest, nan_step or 0))


def _has_come_again(attempts: Sequence[Attempt], kept: Saved) -> bool:
    seconds = 0.0
    for attempt in reversed(attempts):
        rollback = Rollback.of(attempt.rollback)
        if rollback.why == NAN:
            is_beyond = kept.number is None or kept.number > rollback.beyond
            return seconds < UNRELATED_SECONDS or not is_beyond
        seconds += attempt.kept_seconds
    return False


def _cuts_after_finite_loss(suspicion: Suspicion, last: Attempt, series: Series) -> list[Cut]:
    """Where no checkpoint is known to be sound, the oldest is tried."""
    cuts = []
    for key in filter(series.__contains__, {*suspicion.proven, last.series or ""}):
        members, highest = series[key], suspicion.proven.get(key, -1)
        counts_steps = key in suspicion.by_step or key == last.series
        if counts_steps and suspicion.finite_step is not None:
            highest = max(highest, suspicion.finite_step - 1)  # A step's loss is that of the weights before it.
        sound = [saved for saved in members if saved.number is None or saved.number <= highest] or members[:1]
        cuts.append(Cut(sound[-1], members[len(sound) :]))
    return sorted(cuts, key=lambda cut: (bool(cut.moved), _number(cut.kept), cut.kept.name), reverse=True)


def _cuts_at_newest(key: str, series: Series) -> list[Cut]:
    """A checkpoint may consist of several files with one number, such as the weights' and the optimizer's."""
    newest = series[key][-1]

    def is_part(members: list[Saved]) -> bool:
        is_beside = posixpath.dirname(members[-1].name) == posixpath.dirname(newest.name)
        return is_beside and members[-1].number == newest.number and len(members) > 1

    others = [members for other, members in series.items() if other != key and is_part(members)]
    return [Cut(members[-2], members[-1:]) for members in [series[key], *others]]


def _newest_among(paths: Sequence[str], series: Series) -> str | None:
    """The series to whose newest checkpoint one of the paths belongs."""
    for path in paths:
        for key, members in series.items():
            name = members[-1].name
            if members[-1].number is not None and (path == name or path.startswith((f"{name}/", f"{name}."))):
                return key
    return None


def _number(saved: Saved) -> int:
    return saved.number or 0

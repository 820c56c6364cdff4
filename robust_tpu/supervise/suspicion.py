"""What an attempt's end says against its checkpoints. No I/O."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ..base import losses
from ..base.messages import ErrorKind, Losses
from ..model_dir.attempts import Outcome
from .outcomes import Ending
from .settings import RunSettings
from .state import AttemptState


class Suspicion(NamedTuple):
    """It is stored, since on a pod the host that acts on it may be another."""

    paths: Sequence[str] = ()  # An error before the first step may be about these files.
    is_nan: bool = False
    nan_step: int | None = None
    finite_step: int | None = None
    restored: str | None = None  # The checkpoint that the attempt began from, if its very first loss was NaN.
    proven: Mapping[str, int] = {}  # For each of the job's series, the last number after which the loss was finite.
    by_step: Sequence[str] = ()  # Of those series, the ones whose numbers are steps.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Suspicion:
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls._fields})


def examine(ending: Ending, state: AttemptState, settings: RunSettings) -> Ending:
    """The same ending, with any suspicion."""
    if ending.outcome not in (Outcome.FAILED, Outcome.BAD_DATA) or state.is_evaluator:
        return ending
    seen = _losses_with_nan(state) if settings.options.stop_on_nan else None
    if seen is not None:
        return _after_nan(ending, seen, state, settings)
    failure = ending.failure
    has_trained = state.vitals.began_at is not None or state.checkpoints.saves > 0
    if failure is None or not failure.paths or failure.kind is ErrorKind.TRANSIENT or has_trained:
        return ending
    return ending._replace(suspicion=Suspicion(list(failure.paths))._asdict())


def _losses_with_nan(state: AttemptState) -> Losses | None:
    for process in state.processes.values():
        seen, failure = process.beat.losses, process.beat.failure
        if seen.is_nan:
            return seen
        if failure is not None and failure.is_nan:
            return seen._replace(finite=seen.finite or state.steps.last != state.steps.first)
    scalars = state.scalars
    if scalars.nan_step is None:
        return None
    return Losses(finite=1, finite_step=scalars.finite_step, is_nan=True, nan_step=scalars.nan_step)  # Only samples.


def _after_nan(ending: Ending, seen: Losses, state: AttemptState, settings: RunSettings) -> Ending:
    checkpoints = state.checkpoints
    restored = None if seen.finite or state.went_back else checkpoints.restored
    series = checkpoints.own_series
    suspicion = Suspicion(
        is_nan=True,
        nan_step=seen.nan_step,
        finite_step=seen.finite_step,
        restored=restored and restored.name,
        proven={key: checkpoints.number_at(key, state.finite_until) for key in series},
        by_step=list(filter(checkpoints.counts_steps, series)),
    )
    cause = ending.cause
    if restored is not None:
        cause = f"{losses.describe_nan(seen.nan_step)}, the first after restoring {restored.name}: that checkpoint is "
        cause += "at fault" if settings.options.rollback_on_nan else "at fault. Pass --rollback-on-nan, or move it away"
    return ending._replace(cause=cause, suspicion=suspicion._asdict())

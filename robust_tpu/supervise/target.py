"""`--until-step`: whether an attempt that exited with 0 has done what was asked. No I/O."""

from __future__ import annotations

from typing import Sequence

from ..errors import EXIT_BAD_CONFIG
from ..model_dir.attempts import Attempt, Outcome
from .outcomes import Ending


def shortfall(attempts: Sequence[Attempt], until_step: int) -> Ending | None:
    """How the last attempt really ended, if it exited with 0 and is not known to have reached --until-step."""
    step = _step_reached(attempts[-1])
    if step is None and all(attempt.last_step is None for attempt in attempts):
        return _unchecked(attempts[-1], until_step)
    first = next((attempt.first_step for attempt in attempts if attempt.first_step is not None), None)
    may_count_from_zero = first is not None and first != 1  # Then the last of N steps is called N - 1.
    if step is not None and step + may_count_from_zero >= until_step:
        return None
    where = "before any step" if step is None else f"at step {step}"
    return Ending(Outcome.FAILED, f"exit code 0 {where}, short of --until-step {until_step}", 1)


def _unchecked(attempt: Attempt, until_step: int) -> Ending:
    """One that has saved something may well have finished, so a restart could only repeat its work."""
    cause = (
        f"exit code 0, but no step is known, so --until-step {until_step} cannot be checked. "
        "Call robust_tpu.beat(step) in the loop, or put the step in the checkpoints' names"
    )
    if attempt.advanced:
        return Ending(Outcome.BAD_CONFIG, cause, EXIT_BAD_CONFIG)
    return Ending(Outcome.FAILED, cause, 1)


def _step_reached(attempt: Attempt) -> int | None:
    """TensorBoard's last step may lag behind the last checkpoint."""
    saved = attempt.to_step if attempt.series is not None else None
    if attempt.last_step is None:
        return saved
    return max(attempt.last_step, saved or 0) if attempt.advanced else attempt.last_step

"""The warnings and errors for a run that is busy, or returns, without doing what it was asked to do."""

from __future__ import annotations

from ..base.output import log
from ..errors import TrainingError


def report_input_ended(step: int, target: int | None, made_none: bool) -> None:
    """The input ran out at `step`. Raise if the run has made no step, and warn if it is short of its `target`."""
    where = f"at step {step}"
    if target is not None:
        where += f" of {target}"
    if made_none:
        raise TrainingError(
            f"training made no step: the input ended {where}, before its first batch. "
            "Check the file pattern, any filter, and that the data fills one batch."
        )
    if target is not None and step < target:
        log.warning("the input ended %s, so training is incomplete. Add repeat(), or more epochs.", where)


def warn_of_no_steps(why: str) -> None:
    log.warning("training made no step, because %s.", why)


def warn_of_endless_evaluation(argument: str) -> None:
    """Only a warning, since a callback may yet stop the evaluation. Its batches count as no progress."""
    log.warning(
        "this evaluation has no end: its dataset repeats forever, and %s is not given. "
        "Pass that, or remove repeat(). It gets startup_timeout in all.",
        argument,
    )

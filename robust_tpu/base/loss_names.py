"""Which of a trainer's named values is its loss."""

from __future__ import annotations

import re
from typing import Iterable

_NEUTRAL_WORDS = {"train", "training", "learning", "total", "mean", "batch", "step", "epoch", "scalar", "metrics"}
_EVALUATION_WORDS = {"eval", "evaluation", "val", "valid", "validation", "test", "dev"}
_OTHER_METRICS = {"norm", "gnorm", "acc", "accuracy", "lr", "rate", "scale", "count", "best"}
NAN_ADVICE = "Lower the learning rate, clip the gradients, and look for NaNs in the input."


def choose(names: Iterable[str]) -> str | None:
    """The first name that is plainly that of the training loss, or else the first that ends in "loss".

    >>> choose(["train/z_loss", "eval/loss", "loss_scale", "learning/loss"])
    'learning/loss'
    """
    candidates = [name for name in names if not is_of_evaluation(name)]
    for name in candidates:
        if is_plain(name):
            return name
    for name in candidates:
        if _words(name)[-1:] == ["loss"]:
            return name
    return None


def is_plain(name: str) -> bool:
    """Whether the name says "the training loss" and no more."""
    return set(_words(name)) - _NEUTRAL_WORDS == {"loss"}


def may_be_loss(name: str) -> bool:
    """False if the name is that of an evaluation's value, or of another common metric."""
    return not is_of_evaluation(name) and _OTHER_METRICS.isdisjoint(_words(name))


def is_of_evaluation(name: str) -> bool:
    return not _EVALUATION_WORDS.isdisjoint(_words(name))


def describe_nan(step: int | None) -> str:
    if step is None:
        return "the loss is NaN"
    return f"the loss is NaN at step {step}"


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())

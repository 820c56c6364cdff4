"""A mixture's weights, as the user gives them and as shares of the batch."""

from __future__ import annotations

import math
import numbers
from typing import Any, Iterable, Mapping, NamedTuple

from ...base import arguments

_DIGITS = 12  # So that [3, 1] and [0.3, 0.1] are the same weights.


class Phase(NamedTuple):
    """The steps from one change of the weights to the next."""

    start: int
    shares: dict[int, float]  # By the source's number, for those with a weight above 0. They add up to 1.


def phases_of(weights: Any, sources: int) -> list[Phase]:
    """From a weight for each source, or from a dict with such weights by their first step."""
    if not isinstance(weights, Mapping):
        return [Phase(0, _shares("weights", weights, sources))]
    for step in weights:
        if isinstance(step, bool) or not isinstance(step, numbers.Integral) or int(step) < 0:
            fix = "For example, pass {0: [3, 1], 8000: [1, 1]}."
            arguments.refuse("weights", weights, f"the key {step!r} is not a step", fix)
    if 0 not in weights:
        arguments.refuse("weights", weights, "has no weights for step 0", "Add the key 0.")
    return [Phase(int(step), _shares(f"weights[{step}]", weights[step], sources)) for step in sorted(weights)]


def _shares(field: str, given: Any, sources: int) -> dict[int, float]:
    weights = list(given) if isinstance(given, Iterable) else []
    if len(weights) != sources or not all(map(_is_weight, weights)):
        rule = f"must be {sources} finite numbers of at least 0, one for each source"
        arguments.refuse(field, given, rule, f"For equal shares, pass {[1] * sources}.")
    total = math.fsum(weights)
    if not total:
        arguments.refuse(field, given, "every weight is 0", "Give at least one source a weight.")
    return {number: float(f"{float(weight) / total:.{_DIGITS}g}") for number, weight in enumerate(weights) if weight}


def _is_weight(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf

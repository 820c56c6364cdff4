"""Finding the loss among the results of a compiled function."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from . import requested
from .implicit import watchdog

_MOST_ITEMS, _MOST_FUNCTIONS = 32, 1000


class _Place(NamedTuple):
    keys: tuple[Any, ...]  # From the whole result down to a scalar.
    is_loss: bool


class Results:
    """The loss is a training step's scalar named "loss", or its only floating-point scalar."""

    def __init__(self, is_scalar: Callable[[Any], bool]) -> None:
        self._is_scalar = is_scalar
        self._places: dict[tuple[int, str], _Place | None] = {}

    def offer(self, function: Any, result: Any) -> Any:
        """Have the loss checked. Returns it, or else another scalar among the results, or None."""
        name = getattr(function, "__name__", "")
        key = id(function), name
        if key not in self._places:
            if len(self._places) >= _MOST_FUNCTIONS:
                self._places.clear()
            self._places[key] = self._find(result, requested.is_training_step(name))
        place = self._places[key]
        if place is None:
            return None
        try:
            for step in place.keys:
                result = result[step]
        except (LookupError, TypeError):  # With other arguments, it returns another structure.
            return None
        if not self._is_scalar(result):
            return None
        if place.is_loss:
            watchdog.saw_loss(result, watchdog.step, is_guess=True)
        return result

    def _find(self, result: Any, trains: bool) -> _Place | None:
        entries: list[tuple[tuple[Any, ...], Any]] = [((), result)]
        for _ in range(2):
            entries = [((*keys, *key), value) for keys, outer in entries for key, value in _items(outer)]
        scalars = [keys for keys, value in entries if self._is_scalar(value) and "float" in str(value.dtype)]
        losses = [keys for keys in scalars if keys[-1:] == ("loss",)] or [keys for keys in scalars if len(keys) <= 1]
        return _Place((losses or scalars)[0], trains and len(losses) == 1) if scalars else None


def _items(value: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """A small container's entries, each with its key. Anything else is its own only entry."""
    if not isinstance(value, (dict, tuple, list)) or len(value) > _MOST_ITEMS:
        return [((), value)]
    return [((key,), item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))]

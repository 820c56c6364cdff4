"""Finding the loss among the results of a compiled function."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, NamedTuple

from .. import requested
from . import watchdog

_MOST_ITEMS = 32


class _Place(NamedTuple):
    keys: tuple[Any, ...]  # From the entire result down to a scalar.
    type: type
    is_loss: bool


class Results:
    """The loss is a training step's scalar named "loss", or its only floating-point scalar."""

    def __init__(self, is_scalar: Callable[[Any], bool]) -> None:
        self._is_scalar = is_scalar
        self._places: dict[int, _Place | None] = {}

    def offer(self, function: Any, result: Any) -> Any:
        """Have the loss checked. Returns it, or else another scalar among the results, or None."""
        if id(function) not in self._places:
            self._learn(function, result)
        place = self._places.get(id(function))
        if place is None:
            return None
        try:
            for step in place.keys:
                result = result[step]
        except (LookupError, TypeError):  # With other arguments, it returns another structure.
            return None
        if type(result) is not place.type:
            return None
        if place.is_loss and not watchdog.has_named_loss:
            watchdog.losses.latest = result, watchdog.step
            if watchdog.stacks_left > 0:  # As for a step, only the first few after a tick do more.
                watchdog.saw_loss(result, watchdog.step, is_guess=True)
        return result

    def _learn(self, function: Any, result: Any) -> None:
        """The entry goes with the function, whose id may then be another's."""
        with contextlib.suppress(TypeError):  # No weak reference to it can be made.
            weakref.finalize(function, self._places.pop, id(function), None).atexit = False
        self._places[id(function)] = None
        with contextlib.suppress(Exception):  # A result of any type must pass.
            self._places[id(function)] = self._find(
                result, requested.is_training_step(getattr(function, "__name__", ""))
            )

    def _find(self, result: Any, trains: bool) -> _Place | None:
        entries: list[tuple[tuple[Any, ...], Any]] = [((), result)]
        for _ in range(2):
            entries = [((*keys, *key), value) for keys, outer in entries for key, value in _items(outer)]
        scalars = {
            keys: type(value) for keys, value in entries if self._is_scalar(value) and "float" in str(value.dtype)
        }
        losses = [keys for keys in scalars if keys[-1:] == ("loss",)] or [keys for keys in scalars if len(keys) <= 1]
        keys = next(iter(losses or scalars), None)
        return None if keys is None else _Place(keys, scalars[keys], trains and len(losses) == 1)


def _items(value: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """A small container's entries, each with its key. Anything else is its own only entry."""
    if not isinstance(value, (dict, tuple, list)) or len(value) > _MOST_ITEMS:
        return [((), value)]
    return [((key,), item) for key, item in (value.items() if isinstance(value, dict) else enumerate(value))]

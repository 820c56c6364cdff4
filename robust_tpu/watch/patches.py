"""Wrapping an object's methods for a while."""

from __future__ import annotations

import functools
from typing import Any, Callable


class Patches:
    """Functions replaced on objects, classes or modules, until `undo`."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `target.name(...)` call `wrapper(the original, ...)`."""
        original = getattr(target, name)
        self._replaced.append((target, name, vars(target).get(name)))

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(target, name, wrapped)

    def undo(self) -> None:
        while self._replaced:
            target, name, own_value = self._replaced.pop()
            if own_value is None:
                delattr(target, name)
            else:
                setattr(target, name, own_value)

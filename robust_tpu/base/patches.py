"""Replacing attributes of another library's objects, classes or modules, temporarily or permanently."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, NamedTuple

_INHERITED = object()


class _Replaced(NamedTuple):
    target: Any
    name: str
    own_value: Any  # _INHERITED if the attribute was not the target's own.


class Patches:
    """Replacements that last until `undo`, or to the end of `with`."""

    def __init__(self) -> None:
        self._replaced: list[_Replaced] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def replace(self, target: Any, **attributes: Any) -> Patches:
        """Set attributes of `target`. Each must exist, so that a name that the library has moved is noticed."""
        for name, value in attributes.items():
            getattr(target, name)  # Raises an AttributeError if there is no such attribute.
            own_value = vars(target).get(name, _INHERITED)
            self._replaced.append(_Replaced(target, name, own_value))
            setattr(target, name, value)
        return self

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `target.name(...)` call `wrapper(the original, ...)`."""
        original = getattr(target, name)

        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.replace(target, **{name: wrapped})

    def undo(self) -> None:
        while self._replaced:
            target, name, own_value = self._replaced.pop()
            if own_value is _INHERITED:
                delattr(target, name)
            else:
                setattr(target, name, own_value)


def at_script_end(callback: Callable[[], None]) -> None:
    """Call `callback()` before Python waits for threads and runs the exit handlers. `atexit` would be too late."""

    def shut_down(original: Callable[[], None]) -> None:
        try:
            callback()
        finally:
            original()

    Patches().wrap(threading, "_shutdown", shut_down)

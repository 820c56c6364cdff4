"""Acting when the user's program imports a module, without importing it for them."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

# The callbacks that are yet to be made, by the module's name.
_before: dict[str, list[Callable[[], object]]] = {}
_after: dict[str, list[Callable[[ModuleType], object]]] = {}


def before_import(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback()` once, just before the module is first executed: never, if it has been already."""
    if sys.modules.get(module_name) is None:
        _before.setdefault(module_name, []).append(callback)
        _install()


def after_import(module_name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback(module)` once, when the module has been executed: now, if it has been already."""
    module = sys.modules.get(module_name)
    if module is not None:
        callback(module)
    else:
        _after.setdefault(module_name, []).append(callback)
        _install()


def _install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Lets the other finders find a module that has callbacks, and stands in for its loader."""

    def __init__(self) -> None:
        self._finding: set[str] = set()  # Another library's hook may ask every finder too, and so come back here.

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        has_callbacks = name in _before or name in _after
        if not has_callbacks or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = _ask_every_finder(name, path, target)
        finally:
            self._finding.discard(name)
        if spec is not None:
            spec.loader = _Loader(spec)
        return spec


def _ask_every_finder(name: str, path: Any, target: ModuleType | None) -> Any:
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
    return None


class _Loader:
    """Runs the callbacks around the real loader, which is back in its place before the module's first line."""

    def __init__(self, spec: Any) -> None:
        self._spec = spec
        self._real = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: Any) -> ModuleType:
        for callback in _before.pop(spec.name, []):  # Here, because creating an extension module executes it.
            callback()
        stand_in = spec.loader
        spec.loader = self._real
        module = importlib.util.module_from_spec(spec)
        self._real = module.__loader__  # A namespace package gets its loader only now.
        spec.loader = stand_in
        return module

    def exec_module(self, module: ModuleType) -> None:
        name = self._spec.name
        self._spec.loader = self._real
        self._real.exec_module(module)
        for callback in _after.pop(name, []):
            callback(sys.modules.get(name, module))


_FINDER = _Finder()

"""What a split is made from: a digest of the builder's code and state, and the files that it reads."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import tempfile
import types
from typing import Any, Iterable, Iterator

import cloudpickle

from ...base.patches import Patches
from ...base.stacks import is_library
from .. import files, job, stamps, tfds_internals

_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_recordings: list[dict[str, bool]] = []  # For each path that was opened, whether it was written.


class Fingerprint(cloudpickle.Pickler):
    """Pickles `value` into a hash. `digest` is None if it cannot be pickled. `paths` are those found in it."""

    def __init__(self, value: Any) -> None:
        sha = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=sha.update))
        self.digest: str | None = None
        self.paths: set[str] = set()
        self._classes: set[type] = set()
        with contextlib.suppress(Exception), job.by_value(_users_modules(len(sys.modules))):
            self.dump(value)
            self.digest = sha.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """A stand-in for what would pickle differently in each process, or not at all."""
        if isinstance(value, os.PathLike) or (isinstance(value, str) and value.count(os.sep) > 1):
            self.paths.add(os.fspath(value))
            return None if isinstance(value, str) else os.fspath(value)
        if isinstance(value, (set, frozenset)):
            return sorted(map(repr, value))
        if inspect.isgenerator(value):
            frame = value.gi_frame
            return value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals))
        if inspect.ismodule(value):
            return value.__name__, _is_users(value) and stamps.signature(value.__file__)
        if isinstance(value, type) and (value.__module__ == "__main__" or _is_users(sys.modules.get(value.__module__))):
            is_new = value not in self._classes
            self._classes.add(value)
            members = {name: member for name, member in vars(value).items() if not _is_generated(name)}
            return value.__qualname__, is_new and (value.__bases__, members)
        return tfds_internals.stable_state(value)


@functools.lru_cache(maxsize=1)
def _users_modules(_module_count: int) -> list[Any]:
    """Cached until another module is imported, since TensorFlow brings thousands to look through."""
    return [module for module in list(sys.modules.values()) if _is_users(module)]


def _is_users(module: Any) -> bool:
    is_module = issubclass(type(module), types.ModuleType)  # A cffi library in sys.modules would pass isinstance.
    file = is_module and object.__getattribute__(module, "__dict__").get("__file__")
    return isinstance(file, str) and not is_library(file)


def _is_generated(member: str) -> bool:
    return member in ("__dict__", "__weakref__", "__slotnames__", "_abc_impl") or member.startswith("__cached_")


@contextlib.contextmanager
def recording_files() -> Iterator[dict[str, bool]]:
    """Yields each path that Python or TensorFlow opens or lists within the block, and whether it is written."""

    def open_gfile(stock: Any, file: Any, name: Any, mode: str = "r") -> None:
        _record(name, is_written="r" not in mode)
        stock(file, name, mode)

    _install_audit_hook()
    _recordings.append({})
    try:
        with Patches() as patches:
            patches.wrap(sys.modules["tensorflow"].io.gfile.GFile, "__init__", open_gfile)
            yield _recordings[-1]
    finally:
        _recordings.pop()


@functools.lru_cache(maxsize=None)
def _install_audit_hook() -> None:
    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir") and _recordings:
            _record(details[0], is_written=event == "open" and bool(details[2] & (os.O_WRONLY | os.O_RDWR)))

    sys.addaudithook(audit)


def _record(path: Any, is_written: bool) -> None:
    if isinstance(path, (str, os.PathLike)):
        opened, name = _recordings[-1], os.fsdecode(path)
        opened[name] = is_written or opened.get(name, False)


def inputs(opened: dict[str, bool], arguments: Iterable[str], ours: Iterable[Any]) -> list[str]:
    """The paths that were read or are below an argument, but for those written, Python's own and those in `ours`."""
    ignored = (*_SYSTEM_FOLDERS, *map(str, ours))
    named = [path for path in arguments if os.path.isabs(path) and os.path.exists(path)]
    below = [os.path.join(top, name) for path in named for top, _, names in os.walk(path) for name in ("", *names)]
    paths = {path for path in (*opened, *named, *below) if not opened.get(path) and not path.startswith(ignored)}
    return sorted(path for path in paths - {tempfile.gettempdir(), *sys.path} if not is_library(path))


def signature(paths: Iterable[str], advance: Any) -> str:
    """A value that changes when any of the files does, or the content of any of the folders."""
    sha = hashlib.sha256()
    for path in paths:
        sha.update(repr(stamps.signature(files.path(path) if "://" in path else path)).encode())
        advance()
    return sha.hexdigest()

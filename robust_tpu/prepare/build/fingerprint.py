"""What a split is made from: a digest of the builder's code and state, and the files that the builder reads.

Digests are stored with kept splits. A change to what is pickled here, even to its form, makes those splits unusable.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import tempfile
import types
from typing import Any, Callable, Dict, Iterable, Iterator

import cloudpickle

from ...base.patches import Patches
from ...base.stacks import is_library
from .. import job, tfds_internals, tfds_paths

OpenedPaths = Dict[str, bool]  # For each path that was opened or listed, whether it was written.
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_GENERATED_MEMBERS = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")
_recordings: list[OpenedPaths] = []  # Of each `recording_files` block in progress, the innermost last.


# Code and state


class Fingerprint(cloudpickle.Pickler):
    """Pickles `value` into a hash. `digest` is None if that fails. `paths` are the file paths found in `value`."""

    def __init__(self, value: Any) -> None:
        sha = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=sha.update))
        self.digest: str | None = None
        self.paths: set[str] = set()
        self._classes_seen: set[type] = set()
        with contextlib.suppress(Exception), job.pickling_by_value(_user_modules(len(sys.modules))):
            self.dump(value)
            self.digest = sha.hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """A stand-in for a value that would pickle differently in each process, or not at all. None for any other."""
        if isinstance(value, str) and _looks_like_path(value):
            self.paths.add(value)
            return None
        if isinstance(value, os.PathLike):
            self.paths.add(os.fspath(value))
            return os.fspath(value)
        if isinstance(value, (set, frozenset)):
            return sorted(repr(item) for item in value)
        if inspect.isgenerator(value):
            return _generator_state(value)
        if inspect.ismodule(value):
            return _module_state(value)
        if isinstance(value, type) and _is_user_class(value):
            return self._class_state(value)
        return tfds_internals.stable_state(value)

    def _class_state(self, cls: type) -> Any:
        """A class's members may refer to the class, so they are given only the first time."""
        if cls in self._classes_seen:
            return cls.__qualname__, False
        self._classes_seen.add(cls)
        members = {name: member for name, member in vars(cls).items() if not _is_generated_member(name)}
        return cls.__qualname__, (cls.__bases__, members)


def _looks_like_path(text: str) -> bool:
    """Some libraries' path classes derive from str."""
    return isinstance(text, os.PathLike) or text.count(os.sep) > 1


def _generator_state(generator: Any) -> Any:
    frame = generator.gi_frame
    if frame is None:  # The generator has finished.
        return generator.gi_code, None
    return generator.gi_code, (frame.f_lasti, dict(frame.f_locals))


def _module_state(module: Any) -> Any:
    if not _is_user_module(module):
        return module.__name__, False
    return module.__name__, tfds_paths.signature(module.__file__)


@functools.lru_cache(maxsize=1)
def _user_modules(_module_count: int) -> list[Any]:
    """Cached until another module is imported, since TensorFlow brings thousands to look through."""
    return [module for module in list(sys.modules.values()) if _is_user_module(module)]


def _is_user_module(module: Any) -> bool:
    if not issubclass(type(module), types.ModuleType):  # A cffi library in sys.modules would pass isinstance.
        return False
    attributes = object.__getattribute__(module, "__dict__")  # Without making a lazy module load.
    file = attributes.get("__file__")
    return isinstance(file, str) and not is_library(file)


def _is_user_class(cls: type) -> bool:
    return cls.__module__ == "__main__" or _is_user_module(sys.modules.get(cls.__module__))


def _is_generated_member(name: str) -> bool:
    return name in _GENERATED_MEMBERS or name.startswith("__cached_")


# Input files


@contextlib.contextmanager
def recording_files() -> Iterator[OpenedPaths]:
    """Record each path that Python or TensorFlow opens or lists within the block."""

    def init_gfile(original: Any, file: Any, name: Any, mode: str = "r") -> None:
        _record(name, is_written="r" not in mode)
        original(file, name, mode)

    _install_audit_hook_once()
    opened: OpenedPaths = {}
    _recordings.append(opened)
    try:
        with Patches() as patches:
            patches.wrap(sys.modules["tensorflow"].io.gfile.GFile, "__init__", init_gfile)
            yield opened
    finally:
        _recordings.pop()


@functools.lru_cache(maxsize=None)
def _install_audit_hook_once() -> None:
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if not _recordings:
        return
    if event == "open":
        flags = args[2]
        _record(args[0], is_written=bool(flags & (os.O_WRONLY | os.O_RDWR)))
    elif event in ("os.listdir", "os.scandir"):
        _record(args[0], is_written=False)


def _record(path: Any, is_written: bool) -> None:
    if isinstance(path, (str, os.PathLike)):
        opened = _recordings[-1]
        name = os.fsdecode(path)
        opened[name] = is_written or opened.get(name, False)


def input_paths(opened: OpenedPaths, argument_paths: Iterable[str], output_folder: tfds_paths.Path) -> list[str]:
    """The paths that a split depends on: those that were read, and those at or below its generator's arguments.

    Paths that were written are left out, as are those of the system, of Python, of libraries and in `output_folder`.
    """
    candidates = set(opened)
    for path in argument_paths:
        if os.path.isabs(path) and os.path.exists(path):
            candidates.update(_paths_at_or_below(path))
    candidates -= {tempfile.gettempdir(), *sys.path}

    ignored_prefixes = (*_SYSTEM_FOLDERS, str(output_folder))
    inputs = []
    for path in sorted(candidates):
        was_written = opened.get(path, False)
        if not was_written and not path.startswith(ignored_prefixes) and not is_library(path):
            inputs.append(path)
    return inputs


def _paths_at_or_below(path: str) -> Iterator[str]:
    yield path
    for folder, _, names in os.walk(path):
        yield os.path.join(folder, "")
        for name in names:
            yield os.path.join(folder, name)


def signature_of_inputs(paths: Iterable[str], advance: Callable[[], None]) -> str:
    """A value that changes when any of the files does, or the listing of any of the folders."""
    sha = hashlib.sha256()
    for path in paths:
        file = tfds_paths.path(path) if "://" in path else path
        sha.update(repr(tfds_paths.signature(file)).encode())
        advance()
    return sha.hexdigest()

"""Follows the splits of a build: names them in its progress, and keeps finished ones across a failure."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import random
import sys
import traceback
from typing import Any, Callable, Iterable, Iterator

import numpy as np

from ...base.meter import Count, Meter
from ...base.stacks import is_library
from ...base.storage import is_remote
from .. import files, stamps
from ..files import Path
from ..tfds_internals import Shards
from . import fingerprint
from .fingerprint import Fingerprint

_RECORD = "split.json"


def import_tensorflow() -> None:
    """TFDS needs it only to write shards, so its import can overlap the downloads. It is not part of a split's work."""
    importlib.import_module("tensorflow")


class Splits:
    """The splits of one build. Finished ones are hard-linked into `kept`, which is on the work folder's disk.

    A kept split is reused only if the builder's code and state, `settings` and the files that it read are unchanged.
    """

    def __init__(self, builder: Any, settings: Any, kept: Path, meter: Meter) -> None:
        self._builder, self._settings, self._kept, self._meter = builder, settings, kept, meter
        self._folder = files.path(builder.data_dir)
        self._waiting: dict[Any, Any] = {}
        self._name = ""
        self.last_yield = ""  # The builder's line that gave the example at which TFDS failed.

    def announce(self, generators: dict[Any, Any]) -> None:
        """Take note of each split's generator, before any has started."""
        import_tensorflow()
        self._waiting = dict(generators)

    def count(self, phase: str, total: int | None, split: str = "") -> Count:
        import_tensorflow()
        count = self._meter.count(phase, "examples", total)
        count.split = split or self._name
        return count

    def build(self, name: Any, folder: Any, generate: Callable[[], Shards]) -> Shards:
        """The shards of a split that a Python generator makes: from an earlier run, or else from `generate()`."""
        self._name, generator = str(name), self._waiting.pop(name, None)
        is_ours = files.path(folder) == self._folder  # A builder may prepare another dataset that it is made from.
        try:
            is_last = not self._waiting  # No later split can fail, so it needs no keeping.
            if not is_ours or generator is None or is_last or is_remote(self._kept):
                return generate()
            return self._reuse_or_keep(generator, generate)
        except Exception:
            self.last_yield = _position(generator)
            raise

    def _reuse_or_keep(self, generator: Any, generate: Callable[[], Shards]) -> Shards:
        kept, versions = self._kept / stamps.digest(self._name), self._code_versions()
        key, arguments = Fingerprint((versions, self._settings, self._builder, generator)), _arguments(generator)
        record = stamps.read(kept / _RECORD)
        if key.digest and record.get("key") == key.digest and self._restore(kept, record):
            self._meter.note(f"keeping the split '{self._name}' that an earlier run finished")
            return Shards(*record["shards"])
        files.remove_folder(kept)
        shared, present = self._shared_state(), set(files.names(self._folder))
        with fingerprint.recording_files() as opened:
            shards = generate()
        if key.digest and shared and shared == self._shared_state():
            inputs = fingerprint.inputs(opened, arguments, ours=[self._folder])
            self._keep(kept, sorted(set(files.names(self._folder)) - present), key.digest, inputs, shards)
        return shards

    def _code_versions(self) -> list[Any]:
        """Installed builders are pickled by name, so an upgrade shows only in their files."""
        modules = [sys.modules.get(cls.__module__) for cls in type(self._builder).__mro__]
        sources = [getattr(module, "__file__", None) or "" for module in modules]
        return [stamps.signature(file) for file in sources if is_library(file)]

    def _shared_state(self) -> str | None:
        """What later splits depend on. A split that changes it, say by filling a vocabulary, cannot be skipped."""
        return Fingerprint((self._builder, self._waiting, random.getstate(), np.random.get_state())).digest

    def _keep(self, kept: Path, names: list[str], key: str, inputs: list[str], shards: Shards) -> None:
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            files.make_folder(kept)
            for name in names:
                os.link(self._folder / name, kept / name)
            sizes = {name: os.path.getsize(kept / name) for name in names}
            signature = fingerprint.signature(inputs, self._meter.touch)
            stamps.write(kept / _RECORD, key=key, inputs=inputs, signature=signature, sizes=sizes, shards=shards)

    def _restore(self, kept: Path, record: dict[str, Any]) -> bool:
        sizes = {name: os.path.getsize(kept / name) for name in files.names(kept) if name != _RECORD}
        if (
            sizes != record["sizes"]
            or fingerprint.signature(record["inputs"], self._meter.touch) != record["signature"]
        ):
            return False
        for name in sizes:
            os.link(kept / name, self._folder / name)
        return True


def _arguments(generator: Any) -> Iterable[str]:
    """The paths among the arguments of a generator, and of the generators that it was given."""
    return {path for value in _values(generator) for path in Fingerprint(value).paths}


def _values(generator: Any) -> Iterator[Any]:
    for name, value in (inspect.getgeneratorlocals(generator) if inspect.isgenerator(generator) else {}).items():
        if inspect.isgenerator(value):
            yield from _values(value)
        elif name != "self" and not callable(value):
            yield value


def _position(generator: Any) -> str:
    if not inspect.isgenerator(generator) or inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return ""
    return "".join(traceback.format_stack(generator.gi_frame, limit=1)).rstrip()

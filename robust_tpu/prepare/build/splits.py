"""Follows the splits of a build: names them in its progress, and keeps finished splits across a failure."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import random
import sys
import traceback
from typing import Any, Callable, NamedTuple

import numpy as np

from ...base.meter import Count, Meter
from ...base.stacks import is_library
from ...base.storage import is_remote
from .. import tfds_paths
from ..tfds_paths import Path
from . import fingerprint
from .fingerprint import Fingerprint

_STAMP_NAME = "split.json"


class Shards(NamedTuple):
    """What was written for one split."""

    lengths: list[int]  # The examples in each shard.
    num_bytes: int


def import_tensorflow() -> None:
    """TFDS needs TensorFlow only to write shards, so the import can overlap the downloads.

    It must be over before a split starts, or it would count as part of the split's work.
    """
    importlib.import_module("tensorflow")


class Splits:
    """The splits of one build. Finished splits are hard-linked into `kept_folder`, on the work folder's disk.

    A kept split is reused only if the builder's code and state, `settings` and the split's input files are unchanged.
    """

    def __init__(self, builder: Any, settings: Any, kept_folder: Path, meter: Meter) -> None:
        self._builder = builder
        self._settings = settings
        self._kept_folder = kept_folder
        self._meter = meter
        self._output_folder = tfds_paths.path(builder.data_dir)
        self._pending_generators: dict[Any, Any] = {}  # By split.
        self._current_split = ""
        self.last_yield = ""  # The builder's line that gave the example at which TFDS failed.

    def set_generators(self, generators: dict[Any, Any]) -> None:
        """Take note of each split's generator, before any has started."""
        import_tensorflow()
        self._pending_generators = dict(generators)

    def count(self, phase: str, total: int | None, split: str = "") -> Count:
        """A count of the examples of `split`, or else of the current split."""
        import_tensorflow()
        count = self._meter.count(phase, "examples", total)
        count.split = split or self._current_split
        return count

    def build(self, name: Any, folder: Any, generate: Callable[[], Shards]) -> Shards:
        """The shards of a split that a Python generator makes: from an earlier run, or else from `generate()`."""
        self._current_split = str(name)
        generator = self._pending_generators.pop(name, None)
        try:
            if generator is not None and self._is_worth_keeping(folder):
                return self._restore_or_generate(generator, generate)
            return generate()
        except Exception:
            self.last_yield = _suspended_at(generator)
            raise

    def _is_worth_keeping(self, folder: Any) -> bool:
        if (
            tfds_paths.path(folder) != self._output_folder
        ):  # The builder prepares another dataset, to make its own from.
            return False
        if not self._pending_generators:  # No later split can fail.
            return False
        return not is_remote(self._kept_folder)

    def _restore_or_generate(self, generator: Any, generate: Callable[[], Shards]) -> Shards:
        kept = self._kept_folder / tfds_paths.hashed_name(self._current_split)
        key = Fingerprint((self._library_signatures(), self._settings, self._builder, generator)).digest
        argument_paths = _paths_in_arguments(generator)
        stamp = tfds_paths.read_stamp(kept / _STAMP_NAME)
        if key and stamp.get("key") == key and self._are_files_unchanged(kept, stamp):
            for name in stamp["sizes"]:
                os.link(kept / name, self._output_folder / name)
            self._meter.note(f"keeping the split '{self._current_split}' that an earlier run finished")
            return Shards(*stamp["shards"])

        tfds_paths.remove_folder(kept)
        state_before = self._shared_state()
        names_before = set(tfds_paths.list_names(self._output_folder))
        with fingerprint.recording_files() as opened:
            shards = generate()
        if key and state_before and state_before == self._shared_state():
            inputs = fingerprint.input_paths(opened, argument_paths, self._output_folder)
            new_names = sorted(set(tfds_paths.list_names(self._output_folder)) - names_before)
            self._keep(kept, new_names, key, inputs, shards)
        return shards

    def _library_signatures(self) -> list[str | None]:
        """Installed builders are pickled by name, so an upgrade shows only in the signatures of their files."""
        signatures = []
        for cls in type(self._builder).__mro__:
            module = sys.modules.get(cls.__module__)
            source_file = getattr(module, "__file__", None) or ""
            if is_library(source_file):
                signatures.append(tfds_paths.signature(source_file))
        return signatures

    def _shared_state(self) -> str | None:
        """What later splits depend on. A split that changes it, say by filling a vocabulary, cannot be skipped."""
        return Fingerprint((self._builder, self._pending_generators, random.getstate(), np.random.get_state())).digest

    def _keep(self, kept: Path, names: list[str], key: str, inputs: list[str], shards: Shards) -> None:
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            tfds_paths.make_folder(kept)
            for name in names:
                os.link(self._output_folder / name, kept / name)
            sizes = {name: os.path.getsize(kept / name) for name in names}
            signature = fingerprint.signature_of_inputs(inputs, self._meter.touch)
            stamp = kept / _STAMP_NAME
            tfds_paths.write_stamp(stamp, key=key, inputs=inputs, signature=signature, sizes=sizes, shards=shards)

    def _are_files_unchanged(self, kept: Path, stamp: dict[str, Any]) -> bool:
        """Whether a kept split's shards and input files are as its stamp describes them."""
        sizes = {name: os.path.getsize(kept / name) for name in tfds_paths.list_names(kept) if name != _STAMP_NAME}
        if sizes != stamp["sizes"]:
            return False
        return fingerprint.signature_of_inputs(stamp["inputs"], self._meter.touch) == stamp["signature"]


def _paths_in_arguments(generator: Any) -> set[str]:
    """The paths among the arguments of a generator, and of the generators that it was given."""
    paths: set[str] = set()
    if not inspect.isgenerator(generator):
        return paths
    for name, value in inspect.getgeneratorlocals(generator).items():
        if inspect.isgenerator(value):
            paths |= _paths_in_arguments(value)
        elif name != "self" and not callable(value):
            paths |= Fingerprint(value).paths
    return paths


def _suspended_at(generator: Any) -> str:
    """The `yield` at which a generator waits, as lines of a traceback, or ""."""
    if not inspect.isgenerator(generator) or inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return ""
    return "".join(traceback.format_stack(generator.gi_frame, limit=1)).rstrip()

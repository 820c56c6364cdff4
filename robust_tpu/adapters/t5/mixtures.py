"""Finds the TFDS datasets, data files and vocabularies behind a seqio task or mixture.

Every private name of seqio that this package relies on is in this file.
"""

from __future__ import annotations

import difflib
import os
from typing import Any, Iterable, NamedTuple

from ...base import arguments, tf_storage
from ...base.extras import import_user_module, require
from ...base.meter import Meter
from ...base.storage import is_remote
from . import repairs

_T5_MIXTURES = "t5.data.mixtures"
_PUBLIC_BUCKET = "gs://t5-data/"  # T5's own vocabularies are there.


class TfdsDataset(NamedTuple):
    name: str
    data_dir: str | None  # The task's own, if it has one.


class Sources(NamedTuple):
    """What the tasks of a mixture read."""

    datasets: list[TfdsDataset]
    uninspectable: list[str]  # A description of each source whose data cannot be listed.
    files: dict[str, str]  # By path or pattern, a description of what needs it first.


def mixture_sources(name: str, modules: Iterable[str] = ()) -> Sources:
    """Import the modules that register the mixture, or else T5's own, and look through the mixture's tasks."""
    repairs.install()
    seqio = require("seqio", extra="t5", feature="--mixture")
    for module in list(modules) or [_T5_MIXTURES]:
        import_user_module(module)
    sources = Sources(datasets=[], uninspectable=[], files={})
    for task in seqio.get_subtasks(_look_up(seqio, name)):
        _add_sources_of_task(seqio, task, sources)
    return sources


def missing_files(files: dict[str, str], offline: bool, meter: Meter) -> list[str]:
    """A sentence for each of `Sources.files` that matches no file."""

    missing = []
    for pattern in meter.count("verify", "files", len(files)).each(files):
        purpose = files[pattern]
        if pattern.startswith(_PUBLIC_BUCKET) or (offline and is_remote(pattern)):
            meter.note(f"not checking {pattern}, {purpose}")
            continue
        if not tf_storage.glob(pattern):
            missing.append(f"no file matches {pattern}, {purpose}")
    return missing


def builder_kwargs(loader: Any) -> Any:
    """The arguments that a LazyTfdsLoader passes to its dataset's builder."""
    return getattr(loader, "_builder_kwargs", None)


def _look_up(seqio: Any, name: str) -> Any:
    names = [*seqio.MixtureRegistry.names(), *seqio.TaskRegistry.names()]
    if name not in names:
        fix = "Name the module that registers it with --module-import."
        similar = difflib.get_close_matches(name, names, n=1)
        if similar:
            fix += f" Did you mean {similar[0]!r}?"
        arguments.refuse("--mixture", name, "no such task or mixture is registered", fix)
    return seqio.get_mixture_or_task(name)


def _add_sources_of_task(seqio: Any, task: Any, sources: Sources) -> None:
    datasets = _tfds_datasets(seqio, task.source)
    for dataset in datasets:
        if dataset.name and dataset not in sources.datasets:
            sources.datasets.append(dataset)

    data_files = _data_files(task.source)
    for path, purpose in [*data_files.items(), *_vocabulary_files(task).items()]:
        sources.files.setdefault(path, f"{purpose} of task {task.name!r}")

    has_only_named_datasets = bool(datasets) and all(dataset.name for dataset in datasets)
    if not data_files and not has_only_named_datasets:
        sources.uninspectable.append(f"the {type(task.source).__name__} of task {task.name!r}")


def _tfds_datasets(seqio: Any, source: Any) -> list[TfdsDataset]:
    """A split may come from a dataset of its own, or from a folder. A folder's dataset has no name."""
    if not isinstance(source, seqio.TfdsDataSource):
        return []
    loader = source.tfds_dataset
    if builder_kwargs(loader):  # The name alone would build a different dataset.
        return []
    splits = loader.tfds_splits or [None]
    return [TfdsDataset(*loader.get_split_params(split)) for split in splits]


def _data_files(source: Any) -> dict[str, str]:
    """By file pattern, what it is for."""
    purposes = {}
    for split, patterns in getattr(source, "_split_to_filepattern", {}).items():
        if isinstance(patterns, (str, os.PathLike)):
            patterns = [patterns]
        for pattern in patterns:
            purposes[os.fspath(pattern)] = f"the {split} split"
    return purposes


def _vocabulary_files(task: Any) -> dict[str, str]:
    """By path, what it is for."""
    purposes: dict[str, str] = {}
    for name, feature in task.output_features.items():
        vocabulary = getattr(feature, "vocabulary", None)
        for attribute in ("_sentencepiece_model_file", "_vocab_lookup_table"):
            path = getattr(vocabulary, attribute, None)
            if isinstance(path, (str, os.PathLike)):
                purposes.setdefault(os.fspath(path), f"the vocabulary for {name!r}")
    return purposes

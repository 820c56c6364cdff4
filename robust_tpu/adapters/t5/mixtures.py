"""Finds the TFDS datasets, data files and vocabularies behind a seqio task or mixture."""

from __future__ import annotations

import difflib
import os
from typing import Any, Iterable, Iterator, NamedTuple

from ...base import arguments
from ...base.extras import import_user_module, require
from ...base.meter import Meter
from ...base.storage import is_remote
from . import repairs

_T5_MIXTURES = "t5.data.mixtures"
_PUBLIC_BUCKET = "gs://t5-data/"  # T5's own vocabularies are there.


class Sources(NamedTuple):
    datasets: list[tuple[str, str | None]]  # Each TFDS name, with the task's own data_dir.
    uninspectable: list[str]
    files: dict[str, str]  # Each path or pattern, and what first needs it.


def mixture_sources(name: str, modules: Iterable[str] = ()) -> Sources:
    """Import the modules that register it, or else T5's own, and look through its tasks."""
    repairs.install()
    seqio = require("seqio", extra="t5", feature="--mixture")
    for module in list(modules) or [_T5_MIXTURES]:
        import_user_module(module)
    sources = Sources([], [], {})
    for task in seqio.get_subtasks(_look_up(seqio, name)):
        datasets = list(_tfds_datasets(task.source)) if isinstance(task.source, seqio.TfdsDataSource) else []
        sources.datasets.extend(found for found in datasets if found[0] and found not in sources.datasets)
        patterns = dict(_data_files(task))
        for path, purpose in (*patterns.items(), *_vocabularies(task)):
            sources.files.setdefault(path, f"{purpose} of task {task.name!r}")
        if not patterns and (not datasets or not all(dataset for dataset, _ in datasets)):
            sources.uninspectable.append(f"the {type(task.source).__name__} of task {task.name!r}")
    return sources


def missing_files(files: dict[str, str], offline: bool, meter: Meter) -> list[str]:
    """A sentence for each of `Sources.files` that matches no file."""
    import tensorflow as tf

    missing = []
    for pattern in meter.count("verify", "files", len(files)).each(files):
        if pattern.startswith(_PUBLIC_BUCKET) or (offline and is_remote(pattern)):
            meter.note(f"not checking {pattern}, {files[pattern]}")
            continue
        try:
            found = tf.io.gfile.glob(pattern)
        except tf.errors.NotFoundError:
            found = []
        if not found:
            missing.append(f"no file matches {pattern}, {files[pattern]}")
    return missing


def _data_files(task: Any) -> Iterator[tuple[str, str]]:
    for split, patterns in getattr(task.source, "_split_to_filepattern", {}).items():
        for pattern in [patterns] if isinstance(patterns, (str, os.PathLike)) else patterns:
            yield os.fspath(pattern), f"the {split} split"


def _vocabularies(task: Any) -> Iterator[tuple[str, str]]:
    for name, feature in task.output_features.items():
        for attribute in ("_sentencepiece_model_file", "_vocab_lookup_table"):
            path = getattr(getattr(feature, "vocabulary", None), attribute, None)
            if isinstance(path, (str, os.PathLike)):
                yield os.fspath(path), f"the vocabulary for {name!r}"


def _look_up(seqio: Any, name: str) -> Any:
    names = [*seqio.MixtureRegistry.names(), *seqio.TaskRegistry.names()]
    if name not in names:
        similar = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, n=1))
        fix = f"Name the module that registers it with --module-import.{similar}"
        arguments.refuse("--mixture", name, "no such task or mixture is registered", fix)
    return seqio.get_mixture_or_task(name)


def _tfds_datasets(source: Any) -> Iterator[tuple[Any, str | None]]:
    """A split may come from a dataset of its own, or from a folder, which has no name."""
    loader = source.tfds_dataset
    if getattr(loader, "_builder_kwargs", None):  # A name alone would build something else.
        return
    for split in loader.tfds_splits or [None]:
        yield loader.get_split_params(split)

"""Finding the TFDS datasets behind a seqio task or mixture."""

from __future__ import annotations

import difflib
from typing import Any, Iterable, Iterator, NamedTuple

from ...base import arguments
from ...base.extras import import_user_module, require
from . import repairs

_T5_MIXTURES = "t5.data.mixtures"


class Sources(NamedTuple):
    datasets: list[tuple[str, str | None]]  # Each TFDS name, with the task's own data_dir.
    uninspectable: list[str]


def mixture_sources(name: str, modules: Iterable[str] = ()) -> Sources:
    """Import the modules that register it, or else T5's own, and look through its tasks."""
    repairs.install()
    seqio = require("seqio", extra="t5", feature="--mixture")
    for module in list(modules) or [_T5_MIXTURES]:
        import_user_module(module)
    sources = Sources([], [])
    for task in seqio.get_subtasks(_look_up(seqio, name)):
        datasets = list(_tfds_datasets(task.source)) if isinstance(task.source, seqio.TfdsDataSource) else []
        sources.datasets.extend(found for found in datasets if found[0] and found not in sources.datasets)
        if not datasets or not all(dataset for dataset, _ in datasets):
            sources.uninspectable.append(f"the {type(task.source).__name__} of task {task.name!r}")
    return sources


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

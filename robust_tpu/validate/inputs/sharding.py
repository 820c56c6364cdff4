"""Whether the hosts' inputs are separate parts of the data."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import numpy as np

from ...errors import Problem
from ..problems import warning
from . import graphs
from .iterables import IterablePipeline
from .pipeline import Pipeline

_UNSEEDED = (0, 0)
_NO_GLOBAL_SEED = 87654321  # What TensorFlow puts in its place.
_SHARED_BY_CHANCE = 16  # Rows that two hosts may have in common because the data holds copies.
_FEWEST_DISTINCT_ROWS = 8
_SHARD = "Shard it: dataset.shard(context.num_input_pipelines, context.input_pipeline_id)."
_SLICE = "Give each host its own part, such as dataset[context.input_pipeline_id :: context.num_input_pipelines]."
_SHARD_FIRST = "Shard first, or shuffle with one seed on all hosts. list_files shuffles unless shuffle=False."


def unsharded(name: str, first: Pipeline, second: Pipeline) -> Iterator[Problem]:
    """For the first two hosts' pipelines, from a function that never asks which host it is on."""
    fix = _SHARD if second.is_tensorflow else _SLICE
    if all(np.array_equal(values, second.first.get(key, ())) for key, values in first.first.items()):
        yield warning("duplicate-input", "dataset", name, "the first batch is the same as host 0's", fix)
    elif not second.is_tensorflow or graphs.shuffles_without_sharding(second.definition()):
        rule = "it never reads input_pipeline_id, so it has the same data as host 0, in another order"
        yield warning("duplicate-input", "dataset", name, rule, fix)


def unseeded_shuffle(name: str, pipeline: Pipeline) -> Iterator[Problem]:
    if _UNSEEDED in graphs.seeds_before_shard(pipeline.definition()):
        yield _shuffled_before_shard(name, "with no seed")


def unequal_seeds(name: str, first: Pipeline, second: Pipeline, first_again: Callable[[], Any]) -> Iterator[Problem]:
    """`first_again` gives the graph of a new pipeline for the first host.

    Under a global seed, TensorFlow numbers the shuffles of a process. Real hosts agree on those numbers, but the hosts
    of this check share one process.
    """
    seeds, others = (graphs.seeds_before_shard(one.definition()) for one in (first, second))
    if seeds == others or _UNSEEDED in seeds:
        return
    has_global_seed = all(global_seed != _NO_GLOBAL_SEED for global_seed, _ in seeds)
    if not has_global_seed or seeds == graphs.seeds_before_shard(first_again()):
        yield _shuffled_before_shard(name, "with another seed than host 0")


def shared_rows(name: str, first: IterablePipeline, second: IterablePipeline) -> Iterator[Problem]:
    """Each host's rows are compared only up to its own first repeat, so copies in the data count for little."""
    shared, compared = len(first.rows & second.rows), min(len(first.rows), len(second.rows))
    are_distinct = not (first.has_repeated or second.has_repeated) and compared >= _FEWEST_DISTINCT_ROWS
    if shared >= _SHARED_BY_CHANCE or (are_distinct and shared > compared / 10):
        rule = f"{shared:,} of its first {len(second.rows):,} rows are among host 0's too, so other rows go unread"
        yield warning(
            "shuffle-before-shard", "dataset", name, rule, "Shard first, or shuffle with one seed on all hosts."
        )


def _shuffled_before_shard(name: str, how: str) -> Problem:
    rule = f"it shuffles {how} before it shards, so hosts read some data twice and some never"
    return warning("shuffle-before-shard", "dataset", name, rule, _SHARD_FIRST)

"""Rules for whether the hosts' inputs are separate parts of the data. In each, `name` is the name of the input."""

from __future__ import annotations

from typing import Callable, Iterator

import numpy as np

from ...errors import Problem
from ..problems import warning
from .graphs import ShuffleSeeds
from .iterable_pipeline import IterablePipeline
from .pipeline import Pipeline

_UNSEEDED = ShuffleSeeds(global_seed=0, op_seed=0)
_DEFAULT_GLOBAL_SEED = 87654321  # TensorFlow uses this where only the op has a seed.

# Two hosts may have a few rows in common only because the data holds copies. They overlap if they share this many,
_MIN_SHARED_ROWS = 16
# or if they have at least this many rows each, none of which repeats, and share more than a tenth of them.
_MIN_DISTINCT_ROWS = 8


def check_for_duplicate_input(name: str, host_0: Pipeline, host_1: Pipeline) -> Iterator[Problem]:
    """For the pipelines of a function that never asks which host it is on."""
    if _have_same_first_batch(host_0, host_1):
        rule = "the first batch is the same as host 0's"
        yield warning("duplicate-input", "dataset", name, rule, host_1.sharding_fix)
    elif host_1.may_shuffle_without_sharding():
        rule = "it never reads input_pipeline_id, so it has the same data as host 0, in another order"
        yield warning("duplicate-input", "dataset", name, rule, host_1.sharding_fix)


def _have_same_first_batch(one: Pipeline, other: Pipeline) -> bool:
    return all(np.array_equal(array, other.first_batch.get(name, ())) for name, array in one.first_batch.items())


def check_shuffle_has_seed(name: str, pipeline: Pipeline) -> Iterator[Problem]:
    if _UNSEEDED in pipeline.seeds_before_shard():
        yield _shuffle_before_shard(name, "with no seed")


def check_seeds_are_equal(
    name: str, host_0: Pipeline, host_1: Pipeline, rebuild_seeds_of_host_0: Callable[[], list[ShuffleSeeds]]
) -> Iterator[Problem]:
    """Under a global seed, TensorFlow derives each shuffle's seed from a count of the shuffles in the process.

    Real hosts agree on that count, but the hosts of this check share one process. So their seeds count as unequal only
    if a new pipeline for host 0 gets the same seeds as the first.
    """
    seeds = host_0.seeds_before_shard()
    if seeds == host_1.seeds_before_shard() or _UNSEEDED in seeds:
        return
    has_global_seed = all(shuffle.global_seed != _DEFAULT_GLOBAL_SEED for shuffle in seeds)
    if not has_global_seed or seeds == rebuild_seeds_of_host_0():
        yield _shuffle_before_shard(name, "with another seed than host 0")


def _shuffle_before_shard(name: str, how: str) -> Problem:
    rule = f"it shuffles {how} before it shards, so hosts read some data twice and some never"
    fix = "Shard first, or shuffle with one seed on all hosts. list_files shuffles unless shuffle=False."
    return warning("shuffle-before-shard", "dataset", name, rule, fix)


def check_for_shared_rows(name: str, host_0: IterablePipeline, other: IterablePipeline) -> Iterator[Problem]:
    """Each host's rows are compared only up to its own first repeat, so copies in the data count for little."""
    shared = len(host_0.row_hashes & other.row_hashes)
    compared = min(len(host_0.row_hashes), len(other.row_hashes))
    has_repeats = host_0.has_repeated_row or other.has_repeated_row
    are_rows_distinct = not has_repeats and compared >= _MIN_DISTINCT_ROWS
    if shared >= _MIN_SHARED_ROWS or (are_rows_distinct and shared > compared / 10):
        rule = f"{shared:,} of its first {len(other.row_hashes):,} rows are among host 0's too, so other rows go unread"
        fix = "Shard first, or shuffle with one seed on all hosts."
        yield warning("shuffle-before-shard", "dataset", name, rule, fix)

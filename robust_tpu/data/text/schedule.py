"""Which token goes where. Everything here is pure, and fixed permanently: resumed jobs depend on it.

An epoch puts the blocks, and the sentences of each block, in an order. That makes one stream of tokens, which is cut
into a lane for each row of the global batch. Randomness comes from SplitMix64 alone, as NumPy's generators may change
between releases.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ...base.arrays import Array

BLOCK_TOKENS = 1024
_SHARDS, _BLOCKS, _SENTENCES = range(3)  # What a random key is drawn for.


def splitmix64(state: int, counters: Array) -> Array:
    """Outputs number `counters`, from 0, of the SplitMix64 generator that starts at `state`."""
    mixed = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(state)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


class Order(NamedTuple):
    """The order of one epoch."""

    seed: int
    epoch: int
    shuffle_shards: bool
    shuffle_sentences: bool

    def blocks(self, shard_blocks: Array) -> Array:
        """The numbers of all blocks in reading order, given how many each shard has."""
        numbers = np.arange(shard_blocks.sum())
        if self.shuffle_shards and self.shuffle_sentences:
            return np.argsort(self._keys(_BLOCKS, numbers), kind="stable")
        shards = np.arange(len(shard_blocks))
        shard_keys = self._keys(_SHARDS, shards) if self.shuffle_shards else shards
        block_keys = self._keys(_BLOCKS, numbers) if self.shuffle_sentences else numbers
        return np.lexsort((block_keys, np.repeat(shard_keys, shard_blocks)))

    def sentences(self, blocks: Array, counts: Array) -> Array:
        """The reading order of the sentences of `blocks`, which hold `counts` of them. Each stays in its block."""
        numbers = np.arange(counts.sum())
        if not self.shuffle_sentences:
            return numbers
        names = numbers + np.repeat(blocks * BLOCK_TOKENS - (np.cumsum(counts) - counts), counts)
        places = np.repeat(np.arange(len(blocks), dtype=np.uint64), counts)
        return np.argsort(places << np.uint64(32) | self._keys(_SENTENCES, names) >> np.uint64(32), kind="stable")

    def _keys(self, purpose: int, numbers: Array) -> Array:
        return splitmix64(_state(self.seed, self.epoch, purpose), numbers)


@functools.lru_cache(maxsize=8)
def _state(seed: int, *branches: int) -> int:
    for branch in branches:
        seed = int(splitmix64(seed, np.array([branch]))[0])
    return seed


class Layout(NamedTuple):
    """How an epoch's `num_tokens` fill global batches of `rows` by `num_steps`."""

    num_tokens: int
    rows: int
    num_steps: int
    padded: bool

    @property
    def batches(self) -> int:
        whole, tail = divmod(self.num_tokens, self.rows * self.num_steps)
        return whole + (self.padded and tail > 0)

    @property
    def dropped(self) -> int:
        return 0 if self.padded else self.num_tokens % (self.rows * self.num_steps)

    def lanes(self) -> Array:
        """Row i reads the stream from result[i] up to result[i + 1]. Only the last batch can be short of tokens."""
        before_last = (self.batches - 1) * self.num_steps
        in_last = self.num_tokens - self.dropped - before_last * self.rows
        rows = np.arange(self.rows + 1, dtype=np.int64)
        return rows * before_last + np.minimum(rows * self.num_steps, in_last)

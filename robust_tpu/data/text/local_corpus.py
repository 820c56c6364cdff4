"""A corpus that is entirely on this host, as one numbered sequence of blocks."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from ...base import storage
from ...base.arrays import Array
from ...base.progress import Reporter
from ...datafiles import access
from .. import indexing
from ..cache import Cache
from . import inventory
from .epoch import Blocks, BlockStore, Reader
from .formats import Scanner
from .inventory import Inventory, Summary
from .schedule import Order
from .shard import TextShard

_BLOCKS_AT_ONCE = 64


def cache_of(scanner: Scanner, index_dir: storage.PathLike | None, only_shared: bool = False) -> Cache:
    return Cache("corpus", scanner.cache_keys, scanner.copy_suffix, index_dir, only_shared)


def scan(found: Sequence[access.File], scanner: Scanner, cache: Cache, progress: str) -> indexing.Indexed:
    """The indexes of the files that can be used, and the faults of the rest."""
    reporter = Reporter("corpus", style=progress)
    indexed = indexing.index_files(found, cache, scanner, reporter, scanner.pool, scanner.reuses)
    for file, index in list(indexed.indexes.items()):
        fault = inventory.fault_of(file.path, index, scanner.reading.max_bad_documents)
        if fault:
            indexed.faults.append(fault)
            del indexed.indexes[file]
    return indexed


class LocalCorpus(BlockStore):
    def __init__(
        self, found: Sequence[access.File], scanner: Scanner, progress: str, cache: Cache | None = None
    ) -> None:
        indexes, faults, self.unsaved = scan(found, scanner, cache or cache_of(scanner, None), progress)
        self.shards = [TextShard.of(file.path, index) for file, index in indexes.items() if index.header["sentences"]]
        counts = [len(one.blocks) for one in self.shards]
        summaries = [Summary.of(file.path, index) for file, index in indexes.items()]
        self.inventory = Inventory(summaries, faults, inventory.digest(counts, (one.blocks for one in self.shards)))
        self.shard_blocks = np.array(counts, np.int64)
        self.block_tokens = np.concatenate([np.zeros(0, np.uint32), *(one.blocks["tokens"] for one in self.shards)])
        self._first_blocks = np.cumsum(self.shard_blocks) - self.shard_blocks

    def reader(self, order: Order, positions: Array, length: int) -> Reader:
        return _Reader(self, order.blocks(self.shard_blocks))

    def read(self, blocks: Array) -> Blocks:
        """Some blocks, in the order given."""
        owners = np.searchsorted(self._first_blocks, blocks, "right") - 1
        numbers = (blocks - self._first_blocks[owners]).tolist()
        wanted: dict[int, list[int]] = {}
        for owner, number in zip(owners.tolist(), numbers):
            wanted.setdefault(owner, []).append(number)
        texts = {owner: iter(self.shards[owner].read(some)) for owner, some in wanted.items()}
        return Blocks(blocks, self.block_tokens[blocks], [next(texts[owner]) for owner in owners.tolist()])

    def texts(self, phase: str, progress: str) -> Iterator[list[bytes]]:
        """All blocks, a few at a time."""
        count = len(self.block_tokens)
        with Reporter("corpus", style=progress) as reporter:
            with reporter.meter.count(phase, "tokens", self.inventory.num_tokens) as tokens:
                for first in range(0, count, _BLOCKS_AT_ONCE):
                    blocks = self.read(np.arange(first, min(first + _BLOCKS_AT_ONCE, count)))
                    yield blocks.contents
                    tokens.add(int(blocks.tokens.sum()))

    def sample(self) -> list[bytes]:
        count = len(self.block_tokens)
        return self.read(np.arange(0, count, -(-count // _BLOCKS_AT_ONCE))).contents


class _Reader(Reader):
    def __init__(self, corpus: LocalCorpus, blocks: Array) -> None:
        self._corpus = corpus
        self._blocks = blocks  # In the epoch's order.
        self._ends = np.cumsum(corpus.block_tokens[blocks], dtype=np.int64)

    def covering(self, first_row: int, positions: Array, size: int) -> tuple[Blocks, Array]:
        last = self._ends[-1] - 1
        lows = np.searchsorted(self._ends, np.minimum(positions, last), "right")
        highs = np.searchsorted(self._ends, np.minimum(positions + size - 1, last), "right")
        needed: set[int] = set()
        for low, high in zip(lows.tolist(), highs.tolist()):
            needed.update(range(low, high + 1))
        places = np.array(sorted(needed))
        blocks = self._corpus.read(self._blocks[places])
        local_ends = np.cumsum(blocks.tokens, dtype=np.int64)
        to_block_end = self._ends[lows] - np.minimum(positions, last + 1)
        return blocks, local_ends[np.searchsorted(places, lows)] - to_block_end

    def everything(self, blocks_at_once: int) -> Iterator[Blocks]:
        for first in range(0, len(self._blocks), blocks_at_once):
            yield self._corpus.read(self._blocks[first : first + blocks_at_once])

    def close(self) -> None:
        pass

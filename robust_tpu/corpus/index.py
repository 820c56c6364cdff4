"""A whole corpus as one numbered sequence of blocks."""

from __future__ import annotations

import hashlib
from typing import Iterator, Sequence

import numpy as np

from ..base.meter import Count
from ..base.output import log
from ..base.progress import Reporter
from ..errors import CorpusError
from . import cache, files, shard, text, words
from .shard import Shard
from .words import Array

_LISTED = 10
_BLOCKS_AT_ONCE = 64


class Corpus:
    """The shards that hold text. `empty` names those that hold none, and `faults` says what is wrong with the rest."""

    def __init__(self, found: Sequence[files.File], encoding: str | None, progress: str) -> None:
        self.faults: list[str] = []
        readable = self._load(found, text.check_encoding(encoding), Reporter("corpus", style=progress))
        self.empty = [one.path for one in readable if not one.sentences]
        self.shards = [one for one in readable if one.sentences]
        self.shard_blocks = np.array([len(one.blocks) for one in self.shards], np.int64)
        self.block_tokens = np.concatenate([np.zeros(0, np.uint32), *(one.blocks["tokens"] for one in self.shards)])
        self.num_tokens = int(self.block_tokens.sum(dtype=np.int64))
        self.num_sentences = sum(one.sentences for one in self.shards)
        self._first_blocks = np.cumsum(self.shard_blocks) - self.shard_blocks

    @property
    def typical_block_tokens(self) -> int:
        """The mean size of the block that a token is in."""
        return int(np.einsum("i,i", self.block_tokens, self.block_tokens, dtype=float) / self.num_tokens)

    def _load(self, found: Sequence[files.File], encoding: str | None, reporter: Reporter) -> list[Shard]:
        shards = {file: shard.cached(file, encoding) for file in found}
        unknown = [file for file in found if shards[file] is None]
        if unknown:
            cache.sweep()
            with reporter, reporter.meter.count("scanning", "bytes", sum(file.size for file in unknown)) as count:
                shards.update((file, self._scan(file, encoding, count)) for file in unknown)
        return [one for one in shards.values() if one is not None]

    def _scan(self, file: files.File, encoding: str | None, count: Count) -> Shard | None:
        start = count.done
        try:
            return shard.scan(file, encoding, lambda read: count.add(start + read - count.done))
        except text.BadText as fault:
            self.faults.append(str(fault))
            count.add(start + file.size - count.done)
            return None

    def require_text(self, skip_bad_shards: bool) -> None:
        """Raise unless the corpus can be used, and warn of what is left out of it."""
        if self.faults and not (skip_bad_shards and self.shards):
            advice = ["To go on without bad shards, use skip_bad_shards."] if self.shards else []
            raise CorpusError("\n".join([*abridged(self.faults), *advice]))
        if not self.shards:
            raise CorpusError(
                f"Every shard is empty: {', '.join(abridged(self.empty))}. Check the step that wrote them."
            )
        for fault in self.faults:
            log.warning("Skipping a bad shard: %s", fault)
        if self.empty:
            log.warning("Skipping empty shards: %s", ", ".join(abridged(self.empty)))

    def read(self, blocks: Array) -> Array:
        """The text of some blocks, in the order given."""
        owners = np.searchsorted(self._first_blocks, blocks, "right") - 1
        numbers = (blocks - self._first_blocks[owners]).tolist()
        wanted: dict[int, list[int]] = {}
        for owner, number in zip(owners.tolist(), numbers):
            wanted.setdefault(owner, []).append(number)
        texts = {owner: iter(self.shards[owner].read(some)) for owner, some in wanted.items()}
        return words.as_text(*(next(texts[owner]) for owner in owners.tolist()))

    def texts(self, phase: str, progress: str) -> Iterator[Array]:
        """All of the text, a piece at a time."""
        count = len(self.block_tokens)
        with Reporter("corpus", style=progress) as reporter, reporter.meter.count(
            phase, "tokens", self.num_tokens
        ) as tokens:
            for first in range(0, count, _BLOCKS_AT_ONCE):
                blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, count))
                yield self.read(blocks)
                tokens.add(int(self.block_tokens[blocks].sum()))

    def sample(self) -> Array:
        """Text from all over the corpus."""
        count = len(self.block_tokens)
        return self.read(np.arange(0, count, -(-count // _BLOCKS_AT_ONCE)))

    def digest(self) -> str:
        """Stands for the text and its division into shards, whatever their names, packing and encoding."""
        digest = hashlib.sha256(self.shard_blocks.astype("<i8").tobytes())
        for one in self.shards:
            digest.update(one.blocks["tokens"].tobytes() + one.blocks["checksum"].tobytes())
        return digest.hexdigest()[:16]


def abridged(items: Sequence[str]) -> list[str]:
    more = len(items) - _LISTED
    return [*items[:_LISTED], f"and {more:,} more"] if more > 0 else list(items)

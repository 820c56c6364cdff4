"""An entire corpus as one numbered sequence of blocks."""

from __future__ import annotations

import hashlib
from typing import Iterator, Sequence

import numpy as np

from ..base import storage
from ..base.arrays import Array
from ..base.output import log
from ..base.progress import Reporter
from ..data import files, indexing
from ..data.cache import Cache
from ..data.indexing import abridged
from ..errors import CorpusError
from .formats import Scanner
from .shard import Shard

_BLOCKS_AT_ONCE = 64


class Corpus:
    """The shards that hold text. `empty` names those that hold none, and `faults` says what is wrong with the rest."""

    def __init__(
        self, found: Sequence[files.File], scanner: Scanner, progress: str, index_dir: storage.PathLike | None = None
    ) -> None:
        cache = Cache("corpus", scanner.cache_key, scanner.copy_suffix, index_dir)
        reporter = Reporter("corpus", style=progress)
        indexes, self.faults, self.unsaved = indexing.index_files(
            files.outside(found, index_dir), cache, scanner, reporter, scanner.pool, scanner.reuses
        )
        self._json = [file.path for file, index in indexes.items() if index.header.get("looks_like_json")]
        readable = [Shard.of(file.path, index) for file, index in indexes.items()]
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

    def require_text(self, skip_bad_shards: bool) -> None:
        """Raise unless the corpus can be used, and warn of what is left out of it."""
        indexing.require_good(self.faults, bool(self.shards), skip_bad_shards)
        if not self.shards:
            raise CorpusError(
                f"Every shard is empty: {', '.join(abridged(self.empty))}. Check the step that wrote them."
            )
        if self._json:
            log.warning(
                "Reading as plain text what looks like JSON Lines: %s. To read text_field, end the names in .jsonl.",
                ", ".join(abridged(self._json)),
            )
        if self.empty:
            log.warning("Skipping empty shards: %s", ", ".join(abridged(self.empty)))

    def read(self, blocks: Array) -> list[bytes]:
        """The content of some blocks, in the order given."""
        owners = np.searchsorted(self._first_blocks, blocks, "right") - 1
        numbers = (blocks - self._first_blocks[owners]).tolist()
        wanted: dict[int, list[int]] = {}
        for owner, number in zip(owners.tolist(), numbers):
            wanted.setdefault(owner, []).append(number)
        texts = {owner: iter(self.shards[owner].read(some)) for owner, some in wanted.items()}
        return [next(texts[owner]) for owner in owners.tolist()]

    def texts(self, phase: str, progress: str) -> Iterator[list[bytes]]:
        """All blocks, a few at a time."""
        count = len(self.block_tokens)
        with Reporter("corpus", style=progress) as reporter, reporter.meter.count(
            phase, "tokens", self.num_tokens
        ) as tokens:
            for first in range(0, count, _BLOCKS_AT_ONCE):
                blocks = np.arange(first, min(first + _BLOCKS_AT_ONCE, count))
                yield self.read(blocks)
                tokens.add(int(self.block_tokens[blocks].sum()))

    def sample(self) -> list[bytes]:
        """Blocks from all over the corpus."""
        count = len(self.block_tokens)
        return self.read(np.arange(0, count, -(-count // _BLOCKS_AT_ONCE)))

    def digest(self) -> str:
        """A digest of the text and its division into shards, whatever their names, compression and encoding."""
        digest = hashlib.sha256(self.shard_blocks.astype("<i8").tobytes())
        for one in self.shards:
            digest.update(one.blocks["tokens"].tobytes() + one.blocks["checksum"].tobytes())
        return digest.hexdigest()[:16]

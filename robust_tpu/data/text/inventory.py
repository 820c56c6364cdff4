"""What a scan found in a corpus's files, and whether that is fit to train on."""

from __future__ import annotations

import hashlib
from typing import Iterable, NamedTuple, Sequence

import numpy as np

from ...base.arrays import Array
from ...base.output import log
from ...errors import CorpusError
from .. import audit, indexing
from ..cache import Index
from ..indexing import BadFile, abridged
from . import text_file
from .shard import BLOCK


class Summary(NamedTuple):
    """Of one file that could be read."""

    path: str
    sentences: int
    blocks: int
    tokens: int
    squared_tokens: float  # Summed over its blocks.
    digest: str
    looks_like_json: bool
    bad_documents: list[str]

    @classmethod
    def of(cls, path: str, index: Index) -> Summary:
        blocks = np.frombuffer(index.body, BLOCK)
        tokens = blocks["tokens"]
        return cls(
            path,
            index.header["sentences"],
            len(blocks),
            int(tokens.sum(dtype=np.int64)),
            float(np.einsum("i,i", tokens, tokens, dtype=float)),
            hashlib.sha256(_content(blocks)).hexdigest()[:32],
            bool(index.header.get("looks_like_json")),
            index.header.get("bad_documents", []),
        )


def fault_of(path: str, index: Index, max_bad_documents: int) -> BadFile | None:
    """A scan with a higher limit may have made an index for a file that this limit refuses."""
    bad = index.header.get("bad_documents", [])
    return text_file.too_many(path, bad, max_bad_documents) if len(bad) > max_bad_documents else None


def digest(block_counts: Sequence[int], shards: Iterable[Array]) -> str:
    """Of the text and its division into shards, whatever their names, compression and encoding."""
    result = hashlib.sha256(np.array(block_counts, "<i8").tobytes())
    for blocks in shards:
        result.update(_content(blocks))
    return result.hexdigest()[:16]


def _content(blocks: Array) -> bytes:
    return blocks["tokens"].tobytes() + blocks["checksum"].tobytes()


class Inventory:
    """`shards` are the files that hold text, and `faults` says what is wrong with those that could not be read."""

    def __init__(self, summaries: Sequence[Summary], faults: Sequence[BadFile], digest: str) -> None:
        self.summaries = summaries
        self.faults = faults
        self.digest = digest
        self.shards = [one for one in summaries if one.sentences]
        self.empty = [one.path for one in summaries if not one.sentences]
        self.bad_documents = [f"{one.path}, {fault}" for one in summaries for fault in one.bad_documents]
        self.num_tokens = sum(one.tokens for one in summaries)
        self.num_sentences = sum(one.sentences for one in summaries)

    @property
    def typical_block_tokens(self) -> int:
        """The mean size of the block that a token is in."""
        return int(sum(one.squared_tokens for one in self.shards) / self.num_tokens)

    def require_text(self, skip_bad_shards: bool, max_bad_documents: int) -> None:
        """Raise unless the corpus can be used, and warn of what is left out of it."""
        require_good_files(self.faults, bool(self.shards), skip_bad_shards)
        require_few_bad(self.bad_documents, max_bad_documents)
        if not self.shards:
            raise CorpusError(
                f"Every shard is empty: {', '.join(abridged(self.empty))}. Check the step that wrote them."
            )
        like_json = [one.path for one in self.summaries if one.looks_like_json]
        if like_json:
            log.warning(
                "Reading as plain text what looks like JSON Lines: %s. To read text_field, end the names in .jsonl.",
                ", ".join(abridged(like_json)),
            )
        if self.empty:
            log.warning("Skipping empty shards: %s", ", ".join(abridged(self.empty)))
        audit.warn(audit.copies({one.path: one.digest for one in self.shards}))


def require_good_files(faults: Sequence[BadFile], has_good: bool, skip_bad_shards: bool) -> None:
    hints = []
    if any(isinstance(fault, text_file.BadDocument) for fault in faults):
        hints.append("To leave out bad documents, raise max_bad_documents.")
    indexing.require_good(faults, has_good, skip_bad_shards, hints)


def require_few_bad(documents: Sequence[str], limit: int) -> None:
    if len(documents) > limit:
        head = f"{len(documents):,} documents are bad, which is more than max_bad_documents={limit}:"
        raise CorpusError("\n".join([head, *abridged(documents), "Fix them, or raise it."]))
    for document in documents:
        log.warning("Skipping a bad document: %s", document)

"""A shard's ids in the cache, and batches of them.

The ids are stored as 16 or 32 bits each. The highest value of that type ends a document, since the end token's own id
may also occur within one.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import numpy as np

from ....base.arrays import Array
from ....base.blocking import CallThread
from ....datafiles.access import File, Source
from ... import parallel
from ...budget import ScanProgress
from ...cache import CacheEntry, Header
from .. import documents, formats
from ..formats import Located, Tokens
from ..shard import Indexer
from .backends import Backend
from .tokenizer import END, Tokenizer, encode_all

_CHARACTERS_A_CORE = 1 << 19  # In one call of the library.
_PROCESS_BYTES = 32 << 20


def _stored_type(backend: Backend) -> Any:
    if backend.size and backend.size < 2**16:
        return np.dtype("<u2")
    return np.dtype("<u4")


@dataclass
class SubwordScanner(formats.Scanner):
    backend: Backend
    reading: documents.ReadOptions
    bos: int | None = None
    copy_suffix = ".ids"

    @property
    def reuses(self) -> bool:
        return self.backend.is_known

    @property
    def pool(self) -> parallel.Pool:
        return parallel.Pool(parallel.cores(), _PROCESS_BYTES) if self.backend.is_library else parallel.Pool(1)

    def cache_keys(self, path: str) -> list[list[Any]]:
        start = [] if self.bos is None else [self.bos]
        tokenizers = filter(None, [self.backend.key, self.backend.former_key])
        return [[*self.reading.cache_key(path), tokenizer, *start] for tokenizer in tokenizers]

    def __call__(self, file: File, entry: CacheEntry, report: Callable[[ScanProgress], None]) -> tuple[Header, bytes]:
        indexer = Indexer(0)
        stored = _stored_type(self.backend)
        with Source(file.path) as source, entry.writing_copy() as copy:
            texts = documents.Documents(source, self.reading)
            encode = self._encode_ahead if self.backend.is_library else self._encode
            for ids, done in encode(texts):
                ends = np.flatnonzero(ids == END) + 1
                sizes = np.diff(ends, prepend=0)
                chunk = ids.astype(stored).tobytes()
                indexer.add(chunk, (ends - sizes) * stored.itemsize, sizes)
                copy.write(chunk)
                report(ScanProgress(int(done * file.size), indexer.index_bytes, indexer.position))
            file.require_unchanged()
        return indexer.result(copied=True, looks_like_json=texts.looks_like_json, bad_documents=texts.bad.faults)

    def _encode(self, texts: documents.Documents) -> Iterator[tuple[Array, float]]:
        """The ids of each group of documents, with the share of the file that ends there."""
        return ((encode_all(self.backend, group, self.bos), texts.done) for group in texts.groups(0))

    def _encode_ahead(self, texts: documents.Documents) -> Iterator[tuple[Array, float]]:
        """As `_encode`, but the library works on one group while the last is stored and the next is read."""
        groups = texts.groups(_CHARACTERS_A_CORE * parallel.cores())
        with contextlib.closing(CallThread("tokenizer")) as thread:
            thread.start(encode_all, self.backend, next(groups), self.bos)
            done = texts.done
            for group in groups:
                ids = thread.wait()
                thread.start(encode_all, self.backend, group, self.bos)
                yield ids, done
                done = texts.done
            yield thread.wait(), done


class SubwordEncoder(formats.Encoder):
    window_blocks = 32  # An id takes far less memory than a word.

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.backend = tokenizer._backend
        self._eos = tokenizer.eos
        self.bos = tokenizer._added_bos
        self.id_type = _stored_type(self.backend)
        self._marker = np.iinfo(self.id_type).max

    def describe(self) -> str:
        """The corpus's digest is of the ids, so it covers the tokenizer too."""
        return f"a tokenizer with the end token {self._eos}"

    def locate(self, blocks: list[bytes]) -> Located:
        ids = np.frombuffer(b"".join(blocks), self.id_type)
        ends = np.flatnonzero(ids == self._marker) + 1
        sizes = np.diff(ends, prepend=0)
        return Located(np.zeros(0, np.uint8), ids, ends - sizes, sizes)

    def markers(self, tokens: Tokens) -> Array:
        return tokens.items == self._marker

    def openings(self, tokens: Tokens, reverse: bool) -> Array:
        """With a start token, a document opens there, and the end token before it stays with its own document."""
        if self.bos is None or reverse:
            return self.markers(tokens)
        return np.roll(self.markers(tokens), 1, axis=1)

    def batches(self, tokens: Tokens, num_steps: int, reverse: bool) -> Iterator[dict[str, Any]]:
        ids = self._ids(tokens)
        for first in range(0, ids.shape[1] - 1, num_steps):
            inputs = ids[:, first : first + num_steps]
            targets = ids[:, first + 1 : first + num_steps + 1]
            yield {"token_ids": inputs.astype(np.int32), "next_token_id": targets.astype(np.int32)}

    def wide_batch(self, tokens: Tokens, reverse: bool) -> dict[str, Any]:
        ids = self._ids(tokens)
        return {"token_ids": ids[:, :-1], "next_token_id": ids[:, 1:]}

    def sentences(self, tokens: Tokens, reverse: bool) -> Iterator[tuple[Array, Array | None]]:
        ids = self._ids(tokens)[0].astype(np.int32)
        ends = (np.flatnonzero(self.markers(tokens)) + 1).tolist()
        return ((ids[first:last], None) for first, last in zip(ends, ends[1:]))

    def _ids(self, tokens: Tokens) -> Array:
        ids = tokens.items.copy()
        ids[self.markers(tokens)] = self._eos
        return ids

"""One file of a corpus, indexed as small blocks of whole sentences."""

from __future__ import annotations

import array
import contextlib
import os
import zlib
from typing import Callable, Iterable, NamedTuple, NoReturn

import numpy as np

from ..base.failures import is_transient, transient
from ..base.output import log
from ..errors import CorpusError
from . import cache, files, words
from .schedule import BLOCK_TOKENS
from .text import TextFile
from .words import Array

BLOCK = np.dtype([("offset", "<i8"), ("size", "<i8"), ("tokens", "<u4"), ("checksum", "<u4")])


class Shard(NamedTuple):
    path: str
    encoding: str | None
    local: str  # The file that the blocks are in: `path` itself, or its copy in the cache.
    size: int  # Of `local`.
    sentences: int
    blocks: Array

    def read(self, numbers: Iterable[int]) -> list[bytes]:
        """The text of some blocks, checked against the index."""
        texts = []
        try:
            with open(self.local, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != self.size:
                    self._changed("its size differs")
                for number in numbers:
                    offset, size, _, checksum = self.blocks.item(number)
                    file.seek(offset)
                    texts.append(file.read(size))
                    if zlib.crc32(texts[-1]) != checksum:
                        self._changed(f"bytes {offset:,} to {offset + size:,} differ")
        except OSError as error:
            if is_transient(error):
                raise transient(CorpusError(f"{self.local}: cannot be read ({error.strerror}).")) from error
            self._changed(f"{self.local}: {error.strerror}")
        return texts

    def _changed(self, how: str) -> NoReturn:
        cache.Entry(self.path, self.encoding).forget()
        if self.local != self.path:
            raise transient(CorpusError(f"The cached copy of {self.path} changed after it was scanned ({how})."))
        raise CorpusError(
            f"{self.path} changed after it was scanned ({how}). Put the file back and resume, or start a new run."
        )


def cached(file: files.File, encoding: str | None) -> Shard | None:
    """The shard as an earlier scan found it, if that still holds."""
    entry = cache.Entry(file.path, encoding)
    saved = entry.load(file.stamp)
    if saved is None:
        return None
    header, body = saved
    if header["copied"] and not (entry.copy.is_file() and entry.copy.stat().st_size == header["size"]):
        return None
    local = str(entry.copy) if header["copied"] else file.path
    return Shard(file.path, encoding, local, header["size"], header["sentences"], np.frombuffer(body, BLOCK))


def scan(file: files.File, encoding: str | None, on_read: Callable[[int], None]) -> Shard:
    """Read the whole file, index it, and cache the index. `on_read` is told the bytes read so far."""
    entry = cache.Entry(file.path, encoding)
    try:
        with files.Source(file.path) as source, contextlib.ExitStack() as stack:
            text = TextFile(source, encoding)
            copy = stack.enter_context(cache.writing(entry.copy)) if text.offset is None else None
            indexer = _Indexer(text.offset or 0)
            for chunk in text:
                indexer.add(chunk)
                if copy:
                    copy.write(chunk)
                on_read(source.tell())
            if source.tell() != file.size:
                raise transient(CorpusError(f"{file.path} changed while it was scanned. Wait until it is complete."))
    except OSError as error:
        fix = "Set ROBUST_TPU_CACHE to a folder with room for the unpacked corpus."
        fault = f"{file.path}: cannot write its plain copy to {entry.copy.parent} ({error.strerror})."
        raise transient(CorpusError(f"{fault} {fix}")) from error
    local = str(entry.copy) if copy else file.path
    shard = Shard(file.path, encoding, local, indexer.position, indexer.sentences, indexer.blocks())
    try:
        header = {"copied": bool(copy), "size": shard.size, "sentences": shard.sentences}
        entry.save(file.stamp, header, shard.blocks.tobytes())
    except OSError as error:
        log.warning("Cannot cache the index of %s (%s). Set ROBUST_TPU_CACHE to a writable folder.", file.path, error)
    return shard


class _Indexer:
    """A sentence whose first token is the shard's n-th belongs to the block of n // BLOCK_TOKENS.

    Blocks go by tokens and not by bytes, so that line ends, spacing and blank lines have no effect on the order.
    """

    def __init__(self, offset: int) -> None:
        self.position = offset
        self.sentences = 0
        self._tokens = 0
        self._stretch = 0  # n // BLOCK_TOKENS for the latest sentence.
        self._offsets = array.array("q", [offset])
        self._first_tokens = array.array("q", [0])
        self._checksums = array.array("q", [0])

    def add(self, chunk: bytes) -> None:
        line_starts, sizes = words.measure_sentences(words.as_text(chunk))  # `as_text` puts one byte before the chunk.
        first_tokens = self._tokens + np.cumsum(sizes) - sizes
        stretches = np.concatenate([[self._stretch], first_tokens // BLOCK_TOKENS])
        openers = np.flatnonzero(np.diff(stretches))
        cuts = line_starts[openers].tolist()

        pieces = [memoryview(chunk)[start:end] for start, end in zip([0, *cuts], [*cuts, len(chunk)])]
        self._checksums[-1] = zlib.crc32(pieces[0], self._checksums[-1])
        self._checksums.extend(map(zlib.crc32, pieces[1:]))
        self._offsets.extend(self.position + cut for cut in cuts)
        self._first_tokens.extend(first_tokens[openers].tolist())
        self._stretch = int(stretches[-1])
        self._tokens += int(sizes.sum())
        self.sentences += len(sizes)
        self.position += len(chunk)

    def blocks(self) -> Array:
        blocks = np.zeros(len(self._offsets), BLOCK)
        blocks["offset"] = self._offsets
        blocks["size"] = np.diff(self._offsets, append=self.position)
        blocks["tokens"] = np.diff(self._first_tokens, append=self._tokens)
        blocks["checksum"] = self._checksums
        return blocks if self.sentences else blocks[:0]

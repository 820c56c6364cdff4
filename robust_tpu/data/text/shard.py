"""One file of a corpus, indexed as small blocks of complete sentences."""

from __future__ import annotations

import array
import codecs
import os
import re
import zlib
from typing import Any, BinaryIO, Iterable, NamedTuple, NoReturn

import numpy as np

from ...base.arrays import Array
from ...base.failures import is_transient, transient
from ...errors import CorpusError
from ..cache import CacheEntry, Header, Index
from .schedule import BLOCK_TOKENS

BLOCK = np.dtype([("offset", "<i8"), ("size", "<i8"), ("tokens", "<u4"), ("checksum", "<u4")])
_SPARSE_BYTES_A_TOKEN = 64  # No block of ids has as many, and no block of words unless it is mostly white space.
_PIECE_BYTES = 1 << 16


class TextShard(NamedTuple):
    path: str
    entry: CacheEntry
    local: str  # The file that the blocks are in: `path` itself, or its copy in the cache.
    size: int  # Of `local`.
    sentences: int
    blocks: Array

    @classmethod
    def of(cls, path: str, index: Index) -> TextShard:
        header, body, entry, _ = index
        local = entry.copy if header["copied"] else path
        return cls(path, entry, local, header["size"], header["sentences"], np.frombuffer(body, BLOCK))

    def read(self, numbers: Iterable[int]) -> list[bytes]:
        """The content of some blocks, checked against the index."""
        try:
            with open(self.local, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != self.size:
                    self._changed("its size differs")
                return [self._block(file, number) for number in numbers]
        except OSError as error:
            if is_transient(error):
                raise transient(CorpusError(f"{self.local}: cannot be read ({error.strerror}).")) from error
            self._changed(f"{self.local}: {error.strerror}")

    def _block(self, file: BinaryIO, number: int) -> bytes:
        offset, size, tokens, expected = self.blocks.item(number)
        if size > _PIECE_BYTES and size > _SPARSE_BYTES_A_TOKEN * tokens:
            file.seek(offset)
            content, checksum = _read_squeezed(file, size)
        else:
            content = os.pread(file.fileno(), size, offset)
            checksum = zlib.crc32(content)
        if checksum != expected:
            self._changed(f"bytes {offset:,} to {offset + size:,} differ")
        return content

    def _changed(self, how: str) -> NoReturn:
        self.entry.forget()
        if self.local != self.path:
            raise transient(CorpusError(f"The cached copy of {self.path} changed after it was scanned ({how})."))
        raise CorpusError(
            f"{self.path} changed after it was scanned ({how}). Put the file back and resume, or start a new run."
        )


def _read_squeezed(file: BinaryIO, size: int) -> tuple[bytes, int]:
    """Text with each run of white space made short, so that blank lines take no memory; and its stored checksum."""
    parts = []
    checksum = 0
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for done in range(0, size, _PIECE_BYTES):
        piece = file.read(min(size - done, _PIECE_BYTES))
        checksum = zlib.crc32(piece, checksum)
        parts.append(re.sub(r"\s\s+", _squeeze, decoder.decode(piece)))
    return "".join(parts).encode(), checksum


def _squeeze(white_space: re.Match[str]) -> str:
    return "\n" if re.search("[\r\n]", white_space[0]) else " "


class Indexer:
    """A sentence whose first token is the shard's n-th belongs to the block of n // BLOCK_TOKENS.

    Blocks go by tokens and not by bytes, so that line ends, spacing and blank lines have no effect on the order.
    """

    def __init__(self, offset: int) -> None:
        self.position = offset
        self._sentences = self._tokens = 0
        self._stretch = 0  # n // BLOCK_TOKENS for the latest sentence.
        self._offsets = array.array("q", [offset])
        self._first_tokens = array.array("q", [0])
        self._checksums = array.array("q", [0])
        self._whole_checksum = 0

    @property
    def index_bytes(self) -> int:
        return len(self._offsets) * BLOCK.itemsize

    def add(self, chunk: bytes, starts: Array, sizes: Array) -> None:
        """The next bytes of the shard, in which sentences of `sizes` tokens begin at `starts`."""
        first_tokens = self._tokens + np.cumsum(sizes) - sizes
        stretches = np.concatenate([[self._stretch], first_tokens // BLOCK_TOKENS])
        openers = np.flatnonzero(np.diff(stretches))
        cuts = starts[openers].tolist()

        pieces = [memoryview(chunk)[start:end] for start, end in zip([0, *cuts], [*cuts, len(chunk)])]
        self._checksums[-1] = zlib.crc32(pieces[0], self._checksums[-1])
        self._checksums.extend(map(zlib.crc32, pieces[1:]))
        self._offsets.extend(self.position + cut for cut in cuts)
        self._first_tokens.extend(first_tokens[openers].tolist())
        self._stretch = int(stretches[-1])
        self._tokens += int(sizes.sum())
        self._sentences += len(sizes)
        self._whole_checksum = zlib.crc32(chunk, self._whole_checksum)
        self.position += len(chunk)

    def result(self, copied: bool, **facts: Any) -> tuple[Header, bytes]:
        blocks = np.zeros(len(self._offsets), BLOCK)
        blocks["offset"] = self._offsets
        blocks["size"] = np.diff(self._offsets, append=self.position)
        blocks["tokens"] = np.diff(self._first_tokens, append=self._tokens)
        blocks["checksum"] = self._checksums
        header = {"copied": copied, **facts, "size": self.position, "sentences": self._sentences}
        if copied:
            header["copy_checksum"] = self._whole_checksum
        body = blocks.tobytes() if self._sentences else b""
        return header, body

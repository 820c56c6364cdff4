"""Reading a text file, with any compression and encoding, as chunks of complete UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import itertools
import re
from typing import Any, Iterator

import numpy as np

from ..base import arguments, storage
from ..data.files import Source
from ..data.indexing import BadFile
from . import archives

MAX_LINE_BYTES = 1 << 20
_HEAD_BYTES = 4096
# Those with a byte-order mark. UTF-32's little-endian one begins with UTF-16's, so it comes first.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def check_encoding(encoding: str | None) -> str | None:
    """The encoding's standard name."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        arguments.refuse(
            "encoding", encoding, "not a text encoding", 'For example, pass "utf-8", "cp1252" or "utf-16-le".'
        )
    return codecs.lookup(encoding).name.replace("utf-8-sig", "utf-8")


class TextFile:
    """Iterates over chunks of complete lines in valid UTF-8. A byte-order mark overrules `encoding`, and is dropped."""

    def __init__(self, source: Source, encoding: str | None, longest_line: int = MAX_LINE_BYTES) -> None:
        self._path, self._line, self._limit = source.path, 1, longest_line
        self._buffered = io.BufferedReader(source)  # Dropping it would close the source.
        chunks, packed = archives.unpack(self._buffered)
        self._chunks, head = self._naming_damage(chunks), b""
        for chunk in self._chunks:
            head += chunk
            if len(head) >= _HEAD_BYTES:
                break
        marked = next((name for name in _MARKED if head.startswith("\ufeff".encode(name))), None)
        self._require_text(head[:_HEAD_BYTES], marked or encoding)
        self._encoding, mark = marked or encoding or "utf-8", "\ufeff".encode(marked) if marked else b""
        self._chunks = itertools.chain([head[len(mark) :]], self._chunks)
        # Where the chunks begin in the file, if they are a local file's own bytes.
        self.offset = None if packed or self._encoding != "utf-8" or storage.is_remote(self._path) else len(mark)

    def __iter__(self) -> Iterator[bytes]:
        rest = b""
        try:
            for text in codecs.iterdecode(self._chunks, self._encoding, "robust_tpu"):
                rest = self._joined(rest, text)
                cut = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1  # A last "\r" may be half of "\r\n".
                chunk, rest = rest[:cut], rest[cut:]
                self._line += _line_ends(chunk)
                yield chunk
        except UnicodeError as error:  # Of the entire file, such as the lack of a mark that "utf-16" needs.
            raise self._undecodable(error, rest) from None
        yield rest

    def _joined(self, begun: bytes, text: str) -> bytes:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            bad = bytes(ord(mark) & 0xFF for mark in text[error.start : error.end][:4])
            raise self._undecodable(bad, begun + text[: error.start].encode()) from None
        # A chunk is shorter than the limit, so only a line that began in an earlier chunk can pass it.
        may_pass = len(begun) + len(data) > self._limit and not begun.endswith(b"\r")
        if may_pass and len(begun) + len(re.split(rb"[\r\n]", data, maxsplit=1)[0]) > self._limit:
            raise self._bad(
                f"longer than the limit of {self._limit:,} bytes. Put one sentence or document on each line."
            )
        return begun + data

    def _require_text(self, head: bytes, encoding: str | None) -> None:
        kind = archives.unreadable_kind(head)
        if kind:
            raise self._bad(
                f"a {kind} archive. Unpack it, and pass the text files; gzip, bz2, xz and zstd are read as is."
            )
        if head.startswith(b"PAR1\x15"):
            raise self._bad("a Parquet file. Give it a name that ends in .parquet.")
        if not encoding and head.count(0) > len(head) / 50:
            fix = 'Leave it out, or name its encoding, such as "utf-16-le".'
            raise self._bad(f"many NUL bytes, so it is binary, or UTF-16 with no byte-order mark. {fix}")

    def _naming_damage(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except archives.ERRORS as error:
            raise self._bad(f"the archive is truncated or corrupt here or later ({error}). Copy it again.") from None

    def _undecodable(self, what: object, before: bytes) -> BadFile:
        self._line += _line_ends(before)
        fix = 'Fix the line, or name the file\'s encoding, such as "cp1252".'
        return self._bad(f"cannot decode {what} as {self._encoding}. {fix}")

    def _bad(self, fault: str) -> BadFile:
        return BadFile(f"{self._path}, line {self._line}: {fault}")


def _line_ends(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + lone_returns


def _escape(error: Any) -> tuple[str, int]:
    """Like "surrogateescape", which fails on the ASCII bytes that a bad UTF-16 character may hold."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("robust_tpu", _escape)

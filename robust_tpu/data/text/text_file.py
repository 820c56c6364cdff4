"""Reading a text file, with any compression and encoding, as chunks of complete UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import itertools
import re
from typing import Any, Iterator

import numpy as np

from ...base import arguments, storage
from ...datafiles import signatures
from ...datafiles.access import Source
from ..indexing import BadFile
from . import archives

MAX_LINE_BYTES = 1 << 20
_MARK = "\ufeff"
# The encodings with a byte-order mark. UTF-32's little-endian one begins with UTF-16's, so it comes first.
_MARKED = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_LINE_END = re.compile(rb"[\r\n]|\Z")
_ESCAPED_BYTES = re.compile("[\ud800-\udfff]{1,4}")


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


class BadDocument(BadFile):
    """A fault in one line or row, without which the file could be used."""


class BadDocuments:
    """The documents of one file that are left out. One more than `limit` makes the file bad."""

    def __init__(self, path: str, limit: int = 0) -> None:
        self._path = path
        self._limit = limit
        self.faults: list[str] = []  # Each begins with its place, such as "line 3: ".

    def add(self, place: str, fault: str) -> None:
        self.faults.append(f"{place}: {fault}")
        if len(self.faults) > self._limit:
            raise too_many(self._path, self.faults, self._limit)


def too_many(path: str, faults: list[str], limit: int) -> BadDocument:
    """The error for a file with more `faults` than the limit. It names the first that is past it."""
    if not limit:
        return BadDocument(f"{path}, {faults[0]}")
    return BadDocument(
        f"{path}, {faults[limit]} This file alone has more bad documents than max_bad_documents={limit}."
    )


def undecodable(what: object, encoding: str) -> str:
    return f'cannot decode {what} as {encoding}. Fix the text, or name the file\'s encoding, such as "cp1252".'


class TextFile:
    """Iterates over chunks of complete lines in valid UTF-8. A byte-order mark overrules `encoding`, and is dropped.

    A line that is too long or cannot be decoded goes to `bad`, and a blank line takes its place.
    """

    def __init__(
        self, source: Source, encoding: str | None, longest_line: int = MAX_LINE_BYTES, bad: BadDocuments | None = None
    ) -> None:
        self._path = source.path
        self._line = 1
        self._limit = longest_line
        self._bad_lines = bad or BadDocuments(source.path)
        self._has_escapes = False  # Whether some bytes so far could not be decoded.
        self._buffered = io.BufferedReader(source)  # Dropping it would close the source.
        chunks, packed = archives.unpack(self._buffered)
        self._chunks = self._naming_damage(chunks)
        head = b""
        for chunk in self._chunks:
            head += chunk
            if len(head) >= signatures.HEAD_BYTES:
                break
        marked = _marked_encoding(head)
        self._require_text(head[: signatures.HEAD_BYTES], marked or encoding)
        self._encoding = marked or encoding or "utf-8"
        mark = _MARK.encode(marked) if marked else b""
        self._chunks = itertools.chain([head[len(mark) :]], self._chunks)
        is_in_place = not packed and self._encoding == "utf-8" and not storage.is_remote(self._path)
        self.offset = len(mark) if is_in_place else None  # Where the chunks begin, if they are the file's own bytes.

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._complete_lines():
            yield self._without_undecodable(chunk) if self._has_escapes else chunk
            self._line += _line_ends(chunk)

    def _complete_lines(self) -> Iterator[bytes]:
        begun = b""
        is_skipping = False
        for data in self._as_utf8():
            if self._passes_limit(begun, data):
                fault = f"longer than the limit of {self._limit:,} bytes. Put one sentence or document on each line."
                self._bad_lines.add(f"line {self._line}", fault)
                begun = b" "  # The space keeps an earlier CR apart from this line's LF.
                is_skipping = True
            if is_skipping:
                data = data[_first_line_bytes(data) :]
                is_skipping = not data
            data = begun + data
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # A last "\r" may be half of "\r\n".
            begun = data[cut:]
            yield data[:cut]
        yield begun

    def _passes_limit(self, begun: bytes, data: bytes) -> bool:
        """A chunk is shorter than the limit, so only a line that began in an earlier chunk can pass it."""
        if len(begun) + len(data) <= self._limit or begun.endswith(b"\r"):
            return False
        return len(begun) + _first_line_bytes(data) > self._limit

    def _as_utf8(self) -> Iterator[bytes]:
        """Bytes that cannot be decoded become surrogates, which valid UTF-8 never has."""
        try:
            for text in codecs.iterdecode(self._chunks, self._encoding, "robust_tpu"):
                try:
                    yield text.encode()
                except UnicodeEncodeError:
                    self._has_escapes = True
                    yield text.encode(errors="surrogatepass")
        except UnicodeError as error:  # Of the entire file, such as the lack of a mark that "utf-16" needs.
            raise self._bad(undecodable(error, self._encoding)) from None

    def _without_undecodable(self, chunk: bytes) -> bytes:
        lines = chunk.splitlines(keepends=True)
        for number, line in enumerate(lines):
            escaped = _ESCAPED_BYTES.search(line.decode(errors="surrogatepass"))
            if escaped:
                stored = bytes(ord(mark) & 0xFF for mark in escaped[0])
                self._bad_lines.add(f"line {self._line + number}", undecodable(stored, self._encoding))
                lines[number] = b" \n"
        return b"".join(lines)

    def _require_text(self, head: bytes, encoding: str | None) -> None:
        other = signatures.format_of(head)
        if other:
            raise self._bad(f"{other.name}. {other.fix}")
        if not encoding and head.count(0) > len(head) / 50:
            fix = 'Leave it out, or name its encoding, such as "utf-16-le".'
            raise self._bad(f"many NUL bytes, so it is binary, or UTF-16 with no byte-order mark. {fix}")

    def _naming_damage(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except archives.ERRORS as error:
            raise self._bad(f"the archive is truncated or corrupt here or later ({error}). Copy it again.") from None

    def _bad(self, fault: str) -> BadFile:
        return BadFile(f"{self._path}, line {self._line}: {fault}")


def _marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark at the start of `head` stands for."""
    for name in _MARKED:
        if head.startswith(_MARK.encode(name)):
            return name
    return None


def _first_line_bytes(data: bytes) -> int:
    return next(_LINE_END.finditer(data)).start()


def _line_ends(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + lone_returns


def _escape(error: Any) -> tuple[str, int]:
    """Like "surrogateescape", which fails on the ASCII bytes that a bad UTF-16 character may hold."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("robust_tpu", _escape)

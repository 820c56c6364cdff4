"""Reading a text file, however it is packed and encoded, as chunks of whole UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import re
from typing import Iterator

import numpy as np

from .. import arguments, storage
from . import archives
from .files import Source

MAX_LINE_BYTES = 1 << 20
_HEAD_BYTES = 4096
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class BadText(Exception):
    """A fault in a file's content. Unlike a failure to read, it is the same on every host."""


class _Fault(Exception):
    """Why the text stops here, raised where the line is not known."""


def check_encoding(encoding: str | None) -> str | None:
    """The encoding's standard name."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        arguments.refuse("encoding", encoding, "not a text encoding", 'Pass, say, "utf-8", "cp1252" or "utf-16-le".')
    return codecs.lookup(encoding).name.replace("utf-8-sig", "utf-8")


class TextFile:
    """A context manager that iterates over chunks of whole lines, as valid UTF-8 with no byte-order mark."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self._path = path
        self._source = Source(path)
        self._buffered = io.BufferedReader(self._source)
        self._chunks: Iterator[bytes] = iter(())
        self._encoding = encoding
        self._head = b""
        self.offset: int | None = None  # Where the chunks begin in the file, if they are a local file's own bytes.

    def __enter__(self) -> TextFile:
        try:
            self._recognise()
        except BaseException as error:
            self._source.close()
            if isinstance(error, _Fault):
                raise BadText(f"{self._path}, line 1: {error}") from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._source.close()

    @property
    def bytes_read(self) -> int:
        return self._source.tell()

    def __iter__(self) -> Iterator[bytes]:
        line, rest = 1, b""
        try:
            for data in self._utf8():
                _check_line(rest, data)
                rest += data
                cut = max(rest.rfind(b"\n"), rest.rfind(b"\r", 0, -1)) + 1  # A last "\r" may be half of "\r\n".
                chunk, rest = rest[:cut], rest[cut:]
                line += _line_ends(chunk)
                yield chunk
        except _Fault as fault:
            raise BadText(f"{self._path}, line {line + _line_ends(rest)}: {fault}") from None
        yield rest

    def _recognise(self) -> None:
        """A byte-order mark overrules the named encoding."""
        self._chunks, packed = archives.unpack(self._buffered)
        for chunk in iter(self._read, b""):
            self._head += chunk
            if len(self._head) >= _HEAD_BYTES:
                break
        head = self._head[:_HEAD_BYTES]
        kind = archives.unreadable_kind(head)
        if kind:
            raise _Fault(f"a {kind} archive. Unpack it, and pass the text files; gzip, bz2 and xz are read as is.")
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        if not mark and not self._encoding and head.count(0) > len(head) / 50:
            raise _Fault(
                "many NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
                'Leave it out, or name its encoding, such as "utf-16-le".'
            )
        self._encoding = _MARKS.get(mark) or self._encoding or "utf-8"
        self._head = self._head[len(mark) :]
        if self._encoding == "utf-8" and not packed and not storage.is_remote(self._path):
            self.offset = len(mark)

    def _read(self) -> bytes:
        try:
            return next(self._chunks, b"")
        except archives.ERRORS as error:
            raise _Fault(f"the archive is cut short or damaged here or later ({error}). Copy it again.") from None

    def _utf8(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(str(self._encoding))()
        data = self._head
        while True:
            state = decoder.getstate()
            try:
                decoded = decoder.decode(data, final=not data)
                unchanged = self._encoding == "utf-8" and not state[0] and not decoder.getstate()[0]
                yield data if unchanged else decoded.encode()
            except UnicodeError as error:
                decoder.setstate(state)
                yield _readable_start(decoder, data)
                what = repr(error.object[error.start : error.end]) if isinstance(error, UnicodeDecodeError) else error
                raise _Fault(
                    f"cannot decode {what} as {self._encoding}. "
                    'Mend the line, or name the file\'s encoding, such as "cp1252".'
                ) from None
            if not data:
                return
            data = self._read()


def _readable_start(decoder: codecs.IncrementalDecoder, data: bytes) -> bytes:
    pieces = []
    for place in range(len(data)):
        try:
            pieces.append(decoder.decode(data[place : place + 1]).encode())
        except UnicodeError:
            break
    return b"".join(pieces)


def _check_line(begun: bytes, data: bytes) -> None:
    """A chunk is shorter than the limit, so only a line that began in an earlier chunk can pass it."""
    if len(begun) + len(data) <= MAX_LINE_BYTES or begun.endswith(b"\r"):
        return
    if len(begun) + len(re.split(rb"[\r\n]", data, maxsplit=1)[0]) > MAX_LINE_BYTES:
        raise _Fault(f"longer than the limit of {MAX_LINE_BYTES:,} bytes. Put one sentence on each line.")


def _line_ends(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == 10)) + lone_returns

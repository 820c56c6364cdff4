"""Reading a text file, however it is packed and encoded, as chunks of whole UTF-8 lines."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from typing import Any, Callable, Iterator

from .. import arguments, storage
from .files import Source

MAX_LINE_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 18
_HEAD_BYTES = 4096
_ARCHIVES: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_OTHER_ARCHIVES = {rb"PK\x03\x04": "zip", rb"\x28\xb5\x2f\xfd": "zstd", rb"(?s).{257}ustar(\x00|  \x00)": "tar"}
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
        self._stream: Any = io.BufferedReader(self._source, _HEAD_BYTES)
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
        """Go by the content, as names mislead. A byte-order mark overrules the named encoding."""
        start = self._stream.peek(_HEAD_BYTES)
        unpack = next((opener for magic, opener in _ARCHIVES.items() if re.match(magic, start)), None)
        if unpack:
            self._stream = unpack(self._stream)
        head = self._read(_HEAD_BYTES)
        for magic, kind in _OTHER_ARCHIVES.items():
            if re.match(magic, head):
                raise _Fault(f"a {kind} archive. Unpack it, and pass the text files; gzip, bz2 and xz are read as is.")
        mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
        if not mark and not self._encoding and head.count(0) > len(head) / 50:
            raise _Fault(
                "many NUL bytes, so it is binary, or UTF-16 with no byte-order mark. "
                'Leave it out, or name its encoding, such as "utf-16-le".'
            )
        self._encoding = _MARKS.get(mark) or self._encoding or "utf-8"
        self._head = head[len(mark) :]
        if self._encoding == "utf-8" and not unpack and not storage.is_remote(self._path):
            self.offset = len(mark)

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise _Fault(f"the archive is cut short or damaged after this line ({error}). Copy it again.") from None

    def _utf8(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(str(self._encoding))()
        data = self._head
        while True:
            state = decoder.getstate()
            try:
                yield decoder.decode(data, final=not data).encode()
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
            data = self._read(_CHUNK_BYTES)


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
    if len(begun) + len(data) > MAX_LINE_BYTES and not begun.endswith(b"\r"):
        if len(begun) + len(re.split(rb"[\r\n]", data, maxsplit=1)[0]) > MAX_LINE_BYTES:
            raise _Fault(f"longer than the limit of {MAX_LINE_BYTES:,} bytes. Put one sentence on each line.")


def _line_ends(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + lone_returns

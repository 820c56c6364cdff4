"""Decompresses gzip, bz2, xz and zstd. The format is detected from the content, since names can be wrong."""

from __future__ import annotations

import bz2
import functools
import gzip
import io
import lzma
import re
import zlib
from typing import Any, Callable, Iterator

from ...base.extras import require

_CHUNK_BYTES = 1 << 18
_ZSTD_INPUT_BYTES = 1 << 11  # It unpacks to at most 64 MiB.
ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError)  # What a truncated or corrupt archive raises.


def unpack(file: io.BufferedReader[Any]) -> tuple[Iterator[bytes], bool]:
    """The file's content in chunks that are never empty, and whether it was compressed."""
    start = file.peek(10)
    if re.match(rb"\x1f\x8b", start):
        return _chunks(gzip.open(file)), True
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", start):
        return filter(None, _streams(file, bz2.BZ2Decompressor)), True
    if re.match(rb"\xfd7zXZ\x00", start):
        return filter(None, _streams(file, lzma.LZMADecompressor)), True
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):  # pzstd begins with a frame to skip.
        return _zstd_frames(file), True
    return _chunks(file), False


def _chunks(file: Any) -> Iterator[bytes]:
    return iter(functools.partial(file.read, _CHUNK_BYTES), b"")


def _zstd_frames(file: io.BufferedReader[Any]) -> Iterator[bytes]:
    """The library's own reader takes a truncated frame for the end. Its output has no bound, so its input is small."""
    zstd = require("zstandard", extra="zstd", feature="Reading zstd")
    new_frame = zstd.ZstdDecompressor(max_window_size=1 << 31).decompressobj  # As `zstd --long=31` needs.
    frame = new_frame()
    unpacked = bytearray()
    for chunk in _chunks(file):
        for start in range(0, len(chunk), _ZSTD_INPUT_BYTES):
            data = chunk[start : start + _ZSTD_INPUT_BYTES]
            while data:
                frame = new_frame() if frame.eof else frame
                try:
                    unpacked += frame.decompress(data)
                except zstd.ZstdError as error:
                    raise OSError(error) from None
                data = frame.unused_data
            while len(unpacked) >= _CHUNK_BYTES:
                yield bytes(unpacked[:_CHUNK_BYTES])
                del unpacked[:_CHUNK_BYTES]
    if unpacked:
        yield bytes(unpacked)
    if not frame.eof:
        raise EOFError("it ends before its end mark")


def _streams(file: io.BufferedReader[Any], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Parallel compressors join many streams. At a corrupt one, `bz2.open` and `lzma.open` would stop silently."""
    decompressor = new_decompressor()
    for data in _chunks(file):
        while data:
            if decompressor.eof:
                data = data.lstrip(b"\0")  # Padding.
                if not data:
                    break
                decompressor = new_decompressor()
            yield decompressor.decompress(data, _CHUNK_BYTES)
            while not (decompressor.eof or decompressor.needs_input):
                yield decompressor.decompress(b"", _CHUNK_BYTES)
            data = decompressor.unused_data
    if not decompressor.eof:
        raise EOFError("it ends before its end mark")

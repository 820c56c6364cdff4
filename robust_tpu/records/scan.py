"""The one scan of a TFRecord file."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import zlib
from typing import Any, Callable, Iterator, NamedTuple

from ..base.extras import tensorflow

FRAME_BYTES = 16  # Around each record: its length and two checksums.
_CHUNK_BYTES = 1 << 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Scan(NamedTuple):
    records: int  # The good ones, from the start.
    offset: int  # Where they end, in the unpacked data.
    damage: str | None  # What is wrong there.


def read(path: str, compression_type: str) -> Iterator[Any]:
    tf = tensorflow()
    return tf.compat.v1.io.tf_record_iterator(path, tf.io.TFRecordOptions(compression_type))


def compression(path: str) -> str:
    """The compression_type with which the first record can be read; "" if there is none."""
    for kind in ("", "GZIP", "ZLIB"):
        with contextlib.suppress(tensorflow().errors.DataLossError):
            if list(itertools.islice(read(path, kind), 1)):
                return kind
    with tensorflow().io.gfile.GFile(path, "rb") as file:
        return "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""


def scan(path: str, kind: str, advance: Callable[[], None]) -> Scan:
    count, offset = 0, 0
    advance()
    try:
        for record in read(path, kind):
            count, offset = count + 1, offset + len(record) + FRAME_BYTES
            advance()
        # TensorFlow takes some cuts for the end of the file: one after a record's header, or in compressed data.
        state = None if _unpacked_size(path, kind, advance) == offset else "cut short"
    except (tensorflow().errors.DataLossError, zlib.error) as loss:
        state = "cut short" if "truncated" in str(loss) else "damaged" if count else "damaged, or no TFRecord"
    place = f"offset {offset} of the unpacked data" if kind else f"offset {offset}"
    return Scan(count, offset, state and f"the record at {place}, after {count} good ones, is {state}")


def _unpacked_size(path: str, kind: str, advance: Callable[[], None]) -> int | None:
    """None if the file's compressed stream does not end."""
    gfile = tensorflow().io.gfile
    if not kind:
        return gfile.stat(path).length
    size, stream = 0, zlib.decompressobj(_GZIP_OR_ZLIB)
    with gfile.GFile(path, "rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            advance()
            while chunk:
                stream = zlib.decompressobj(_GZIP_OR_ZLIB) if stream.eof else stream
                size, chunk = size + len(stream.decompress(chunk)), stream.unused_data
    return size if stream.eof else None


def sound_at(path: str, offset: int) -> bool | None:
    """Whether an uncompressed file is free of damage at `offset`. None if no record seems to begin there."""
    if tensorflow().io.gfile.stat(path).length <= offset:
        return True
    with tensorflow().io.gfile.GFile(path, "rb") as file, tempfile.NamedTemporaryFile() as record:
        file.seek(offset)
        header = file.read(8)
        if any(header[4:]):  # No record is that long.
            return None
        record.write(header + file.read(int.from_bytes(header, "little") + FRAME_BYTES - 8))
        record.flush()
        return scan(record.name, "", lambda: None).damage is None

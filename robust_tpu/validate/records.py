"""TFRecord files: finding them, and what is wrong in them."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import posixpath
import re
import zlib
from typing import Any, Callable, Iterator, Sequence

from ..errors import Problem
from ..progress import Reporter
from .pipeline import tensorflow
from .problems import error, warning

_FRAME_BYTES = 16  # Around each record: its length and two checksums.
_NAMES_SHOWN = 5
_CHUNK_BYTES = 1 << 16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def find(pattern: str) -> list[str]:
    tf = tensorflow()
    try:
        return sorted(tf.io.gfile.glob(pattern))
    except tf.errors.NotFoundError:
        return []


def no_match(field: str, pattern: str) -> Problem:
    tf = tensorflow()
    folder = posixpath.dirname(re.split(r"[*?\[]", pattern)[0]) or "."
    try:
        names = tf.io.gfile.listdir(folder)
    except tf.errors.OpError:
        return error(
            "no-files", field, pattern, "no file matches", f"Check the folder {folder!r}: it cannot be listed."
        )
    nearest = difflib.get_close_matches(posixpath.basename(pattern), sorted(names)[:10_000], n=3, cutoff=0)
    fix = (
        f"The nearest names in {folder!r} are {nearest}." if nearest else f"Write the data first: {folder!r} is empty."
    )
    return error("no-files", field, pattern, "no file matches", f"{fix} Correct the pattern." if nearest else fix)


def empty_files(paths: Sequence[str], advance: Callable[[], None]) -> Iterator[Problem]:
    """An error if every file has 0 bytes, and a warning if some have."""
    empty = []
    for path in paths:
        advance()
        if not tensorflow().io.gfile.stat(path).length:
            empty.append(path)
    if empty:
        rule = f"{len(empty)} of the {len(paths)} files have 0 bytes"
        fix = "Write them again, and close each TFRecordWriter."
        yield (error if len(empty) == len(paths) else warning)("empty-file", "files", empty[:_NAMES_SHOWN], rule, fix)


def scan(paths: Sequence[str], advance: Callable[[], None], progress: str) -> Iterator[Problem]:
    """Read every record, and name each file that holds none or is damaged."""
    with Reporter("input", style=progress) as reporter:
        reporter.start("scanning", "files", total=len(paths))
        for path in paths:
            yield from scan_file(path, advance)
            reporter.add()


def compression(path: str) -> str:
    """The compression_type with which the first record can be read; "" if there is none."""
    for kind in ("", "GZIP", "ZLIB"):
        with contextlib.suppress(tensorflow().errors.DataLossError):
            if list(itertools.islice(_records(path, kind), 1)):
                return kind
    with tensorflow().io.gfile.GFile(path, "rb") as file:
        return "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""


def examples(path: str, limit: int) -> Iterator[Any]:
    """The first records of a file, as far as they are tf.train.Examples."""
    from google.protobuf.message import DecodeError

    tf = tensorflow()
    with contextlib.suppress(tf.errors.DataLossError, DecodeError):
        yield from map(tf.train.Example.FromString, itertools.islice(_records(path, compression(path)), limit))


def scan_file(path: str, advance: Callable[[], None]) -> Iterator[Problem]:
    count, offset, kind = 0, 0, compression(path)
    advance()
    try:
        for record in _records(path, kind):
            count, offset = count + 1, offset + len(record) + _FRAME_BYTES
            advance()
        # TensorFlow takes some cuts for the end of the file: one after a record's header, or in compressed data.
        state = None if _whole_size(path, kind, advance) == offset else "cut short"
    except (tensorflow().errors.DataLossError, zlib.error) as loss:
        state = "cut short" if "truncated" in str(loss) else "damaged" if count else "damaged, or no TFRecord"
    if state:
        place = f"offset {offset} of the unpacked data" if kind else f"offset {offset}"
        rule = f"the record at {place}, after {count} good ones, is {state}"
        yield error("corrupt-record", "file", path, rule, "Copy or write the file again, or leave it out.")
    elif not count:
        yield warning("empty-file", "file", path, "it ends at offset 0, with no record", "Write it again.")


def _whole_size(path: str, kind: str, advance: Callable[[], None]) -> int | None:
    """The size of the file's unpacked content, or None if its compressed stream does not end."""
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


def _records(path: str, kind: str) -> Iterator[bytes]:
    tf = tensorflow()
    return tf.compat.v1.io.tf_record_iterator(path, tf.io.TFRecordOptions(kind))

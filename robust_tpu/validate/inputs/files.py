"""TFRecord files: finding them, and what is wrong in them."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import posixpath
import re
from typing import Any, Callable, Iterator, Sequence

from ...base.extras import tensorflow
from ...base.progress import Reporter
from ...datafiles import tfrecord
from ...errors import Problem
from ..problems import error, warning

_NAMES_SHOWN = 5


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
    """Read every record, and name each file that holds none or is corrupt."""
    with Reporter("input", style=progress) as reporter, reporter.meter.count("scanning", "files", len(paths)) as count:
        for path in paths:
            yield from scan_file(path, advance)
            count.add()


def examples(path: str, limit: int) -> Iterator[Any]:
    """The first records of a file, as far as they are tf.train.Examples."""
    from google.protobuf.message import DecodeError

    tf = tensorflow()
    with contextlib.suppress(tf.errors.DataLossError, DecodeError):
        yield from map(
            tf.train.Example.FromString, itertools.islice(tfrecord.read(path, tfrecord.compression(path)), limit)
        )


def scan_file(path: str, advance: Callable[[], None]) -> Iterator[Problem]:
    found = tfrecord.scan(path, tfrecord.compression(path), lambda _: advance())
    if found.damage:
        yield error("corrupt-record", "file", path, found.damage, "Copy or write the file again, or leave it out.")
    elif not found.records:
        yield warning("empty-file", "file", path, "it ends at offset 0, with no record", "Write it again.")

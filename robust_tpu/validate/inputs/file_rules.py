"""The problems of an input's TFRecord files: patterns that match nothing, empty files and corrupt records."""

from __future__ import annotations

import contextlib
import difflib
import itertools
import posixpath
import re
from typing import Any, Callable, Iterator, Sequence

from ...base import tf_storage
from ...base.extras import tensorflow
from ...base.progress import Reporter
from ...datafiles import tfrecord
from ...errors import Problem
from ..problems import error, warning

_NAMES_SHOWN = 5
_NAMES_COMPARED = 10_000


def no_match(field: str, pattern: str) -> Problem:
    """The error for a pattern that matches no file."""
    return error("no-files", field, pattern, "no file matches", _fix_for_no_match(pattern))


def _fix_for_no_match(pattern: str) -> str:
    before_wildcards = re.split(r"[*?\[]", pattern)[0]
    folder = posixpath.dirname(before_wildcards) or "."
    try:
        names = sorted(tf_storage.list_folder(folder))
    except tensorflow().errors.OpError:
        return f"Check the folder {folder!r}: it cannot be listed."
    if not names:
        return f"Write the data first: {folder!r} is empty."
    nearest = difflib.get_close_matches(posixpath.basename(pattern), names[:_NAMES_COMPARED], n=3, cutoff=0)
    return f"The nearest names in {folder!r} are {nearest}. Correct the pattern."


def empty_files(paths: Sequence[str], advance: Callable[[], None]) -> Iterator[Problem]:
    """An error if every file has 0 bytes, and a warning if some have."""
    empty = []
    for path in paths:
        advance()
        if tf_storage.stat(path).length == 0:
            empty.append(path)
    if not empty:
        return
    make_problem = error if len(empty) == len(paths) else warning
    rule = f"{len(empty)} of the {len(paths)} files have 0 bytes"
    fix = "Write them again, and close each TFRecordWriter."
    yield make_problem("empty-file", "files", empty[:_NAMES_SHOWN], rule, fix)


def scan(paths: Sequence[str], advance: Callable[[], None], progress: str) -> Iterator[Problem]:
    """Read every record, and name each file that is corrupt or holds no record."""
    with Reporter("input", style=progress) as reporter:
        with reporter.meter.count("scanning", "files", len(paths)) as count:
            for path in paths:
                yield from scan_file(path, advance)
                count.add()


def scan_file(path: str, advance: Callable[[], None]) -> Iterator[Problem]:
    found = tfrecord.scan(path, tfrecord.compression(path), lambda _: advance())
    if found.damage:
        yield error("corrupt-record", "file", path, found.damage, "Copy or write the file again, or leave it out.")
    elif not found.records:
        yield warning("empty-file", "file", path, "it ends at offset 0, with no record", "Write it again.")


def examples(path: str, limit: int) -> Iterator[Any]:
    """The first records of a file, as far as they are tf.train.Examples."""
    from google.protobuf.message import DecodeError

    tf = tensorflow()
    with contextlib.suppress(tf.errors.DataLossError, DecodeError):
        records = tfrecord.read(path, tfrecord.compression(path))
        for record in itertools.islice(records, limit):
            yield tf.train.Example.FromString(record)

"""Finding the TFRecord file behind a DataLossError, which TensorFlow does not name."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from typing import Any, Iterable, Iterator

import psutil

from ...base.blocking import call_with_deadline
from ...base.extras import tensorflow
from ...datafiles import tfrecord
from ...validate.inputs import files
from ...validate.inputs.diagnosis import files_in
from ..tf2 import eager

_SEARCH_SECONDS = 20.0
_HEADER_BYTES = 12  # An error gives the offset of a record's header, or of the data after it.


def find_damage(error: Any) -> str | None:
    """The file and what is wrong with it, if a short search of the pipeline's files and the open ones finds it."""
    offset = re.search(r"record at (\d+)", error.message)
    with contextlib.suppress(Exception):  # The error itself is still reported.
        return call_with_deadline(lambda: _search(error, offset and int(offset[1])), _SEARCH_SECONDS, phase="")
    return None


def _search(error: Any, offset: int | None) -> str | None:
    named = dict.fromkeys(_named_files(error))
    unreadable = {}
    for path in _suspects(list({**named, **dict.fromkeys(_neighbours_of_open_shards())}), offset):
        found = tfrecord.scan(path, tfrecord.compression(path))
        if found.damage and found.records:
            return f"{path}: {found.damage}"
        if found.damage and path in named and (offset or 0) <= _HEADER_BYTES:
            unreadable[path] = found.damage
    if not unreadable:
        return None
    path = max(unreadable, key=lambda path: _is_among_shards(path, named))  # The others may be files of another kind.
    return f"{path}: {unreadable[path]}"


def _is_among_shards(path: str, others: Iterable[str]) -> bool:
    beside = (other for other in others if os.path.dirname(other) == os.path.dirname(path))
    return any(map(_begins_with_a_record, beside))


def _named_files(error: Any) -> Iterator[str]:
    """An eager error has no graph."""
    if error.op is not None:
        yield from files_in(error.op.graph.as_graph_def())
    for name in list(eager.listed_files):
        with contextlib.suppress(Exception):  # It may be any text.
            yield from files.find(name) if "*" in name else [name]


def _neighbours_of_open_shards() -> Iterator[str]:
    """For a pipeline that computes its file names. The damaged shard itself has been closed."""
    opened = [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") == "r"]
    for folder in {os.path.dirname(path) for path in opened if _begins_with_a_record(path)}:
        yield from (os.path.join(folder, name) for name in sorted(os.listdir(folder)))


def _begins_with_a_record(path: str) -> bool:
    with contextlib.suppress(tensorflow().errors.OpError):
        return next(tfrecord.read(path, tfrecord.compression(path)), None) is not None
    return False


def _suspects(paths: list[str], offset: int | None) -> Iterator[str]:
    """The files that are worth a scan, by the cheapest test first: one record, then all those up to the offset."""
    undecided = {}
    for path in paths:
        with contextlib.suppress(tensorflow().errors.OpError, ValueError):  # It is no file.
            kind = tfrecord.compression(path)
            is_intact = None if kind or offset is None else _is_intact_near(path, offset)
            if is_intact is False and _fails_by(path, kind, offset):
                yield path
            elif is_intact is None:
                undecided[path] = kind
    yield from (path for path, kind in undecided.items() if _fails_by(path, kind, offset))


def _is_intact_near(path: str, offset: int) -> bool | None:
    """Whether an uncompressed file's record at the offset is intact. None if no record seems to be there."""
    gfile = tensorflow().io.gfile
    size = gfile.stat(path).length
    if size < offset:
        return True
    with gfile.GFile(path, "rb") as file:
        verdicts = [_is_intact_at(file, start, size) for start in (offset - _HEADER_BYTES, offset) if 0 <= start < size]
    return max((verdict for verdict in verdicts if verdict is not None), default=None)


def _is_intact_at(file: Any, start: int, size: int) -> bool | None:
    file.seek(start)
    header = file.read(8)
    if any(header[4:]):  # No record is that long.
        return None
    length = int.from_bytes(header, "little") + tfrecord.FRAME_BYTES
    if start + length > size:
        return False
    with tempfile.NamedTemporaryFile() as record:
        record.write(header + file.read(length - len(header)))
        record.flush()
        return not _fails_by(record.name, "", None)


def _fails_by(path: str, kind: str, offset: int | None) -> bool:
    """Whether reading fails at or before the offset in the unpacked data. With None, whether it fails at all."""
    position = 0
    try:
        for record in tfrecord.read(path, kind):
            position += len(record) + tfrecord.FRAME_BYTES
            if offset is not None and position > offset:
                break
    except tensorflow().errors.DataLossError:
        return True
    return False

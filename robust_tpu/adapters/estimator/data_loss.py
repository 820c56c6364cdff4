"""Finding the TFRecord file behind a DataLossError, which TensorFlow does not name."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from typing import Any, Iterable, Iterator

import psutil

from ...base import tf_storage
from ...base.blocking import call_with_deadline
from ...base.extras import tensorflow
from ...datafiles import tfrecord
from ...validate.inputs.root_cause import files_in
from ..tf2 import eager

_SEARCH_SECONDS = 20.0
_LENGTH_BYTES = 8  # A record's header is its length, and then the checksum of the length.
_HEADER_BYTES = 12


def find_damage(error: Any) -> str | None:
    """The file and what is wrong with it, if a short search of the pipeline's files and the open files finds it."""
    match = re.search(r"record at (\d+)", error.message)
    offset = int(match[1]) if match else None
    with contextlib.suppress(Exception):  # The DataLossError itself is still reported.
        return call_with_deadline(lambda: _search(error, offset), _SEARCH_SECONDS, phase="")
    return None


def _search(error: Any, offset: int | None) -> str | None:
    pipeline_files = dict.fromkeys(_files_of_pipeline(error))  # A dict serves as an ordered set.
    candidates = dict.fromkeys([*pipeline_files, *_files_beside_open_shards()])
    is_about_first_record = offset is None or offset <= _HEADER_BYTES
    damaged_from_start: dict[str, str] = {}
    for path in _suspects(candidates, offset):
        scan = tfrecord.scan(path, tfrecord.compression(path))
        if not scan.damage:
            continue
        if scan.records:
            return f"{path}: {scan.damage}"
        if path in pipeline_files and is_about_first_record:
            damaged_from_start[path] = scan.damage
    if not damaged_from_start:
        return None
    # A file without one good record may be no TFRecord file at all, so prefer a file in a folder of shards.
    path = max(damaged_from_start, key=lambda path: _is_beside_shard(path, pipeline_files))
    return f"{path}: {damaged_from_start[path]}"


def _is_beside_shard(path: str, others: Iterable[str]) -> bool:
    folder = os.path.dirname(path)
    return any(_begins_with_record(other) for other in others if os.path.dirname(other) == folder)


def _files_of_pipeline(error: Any) -> Iterator[str]:
    """The files that the error's graph names, and those that the script's eager datasets have listed."""
    if error.op is not None:  # An eager error has no op.
        yield from files_in(error.op.graph.as_graph_def())
    for name in list(eager.listed_files):
        if "*" not in name:
            yield name
            continue
        with contextlib.suppress(Exception):  # The name may be any text.
            yield from tf_storage.glob(name)


def _files_beside_open_shards() -> Iterator[str]:
    """These are for a pipeline that computes its file names. The damaged shard itself has been closed by now."""
    open_paths = [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "r") == "r"]
    folders = {os.path.dirname(path) for path in open_paths if _begins_with_record(path)}
    for folder in folders:
        for name in sorted(os.listdir(folder)):
            yield os.path.join(folder, name)


def _begins_with_record(path: str) -> bool:
    with contextlib.suppress(tensorflow().errors.OpError):
        for _ in tfrecord.read(path, tfrecord.compression(path)):
            return True
    return False


def _suspects(paths: Iterable[str], offset: int | None) -> Iterator[str]:
    """The files that are worth a full scan.

    The cheap test comes first: reading only the record at the offset. The files that it cannot decide are read from
    their start afterwards.
    """
    undecided: dict[str, str] = {}  # By path, the compression.
    for path in paths:
        with contextlib.suppress(tensorflow().errors.OpError, ValueError):  # The path is not a file.
            compression = tfrecord.compression(path)
            is_intact = None
            if offset is not None and not compression:
                is_intact = _is_intact_near(path, offset)
            if is_intact is None:
                undecided[path] = compression
            elif not is_intact and _reading_fails(path, compression, up_to=offset):
                yield path
    for path, compression in undecided.items():
        if _reading_fails(path, compression, up_to=offset):
            yield path


def _is_intact_near(path: str, offset: int) -> bool | None:
    """Whether an uncompressed file's record at the offset is intact. None if no record seems to be there."""
    size = tf_storage.stat(path).length
    if size < offset:
        return True
    # An error gives the offset of a record's header, or of the data after the header.
    starts = [start for start in (offset - _HEADER_BYTES, offset) if 0 <= start < size]
    with tf_storage.open_file(path) as file:
        verdicts = [_is_intact_at(file, start, size) for start in starts]
    if all(verdict is None for verdict in verdicts):
        return None
    return any(verdicts)


def _is_intact_at(file: Any, start: int, file_size: int) -> bool | None:
    file.seek(start)
    length_field = file.read(_LENGTH_BYTES)
    data_length = int.from_bytes(length_field, "little")
    if data_length >= 2**32:  # No record is that long.
        return None
    record_length = data_length + tfrecord.FRAME_BYTES
    if start + record_length > file_size:
        return False
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(length_field + file.read(record_length - len(length_field)))
        copy.flush()
        return not _reading_fails(copy.name, compression="", up_to=None)


def _reading_fails(path: str, compression: str, up_to: int | None) -> bool:
    """Whether reading fails at or before an offset in the uncompressed data. With None, whether it fails at all."""
    position = 0
    try:
        for record in tfrecord.read(path, compression):
            position += len(record) + tfrecord.FRAME_BYTES
            if up_to is not None and position > up_to:
                break
    except tensorflow().errors.DataLossError:
        return True
    return False

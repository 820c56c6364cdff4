"""The files of a record dataset, with what is known about each: from a scan, or from the counts that TFDS keeps."""

from __future__ import annotations

import functools
import posixpath
from multiprocessing.pool import ThreadPool
from typing import Callable, Hashable, NamedTuple, Sequence

import numpy as np

from ...base import causes, storage, tf_storage
from ...base.arrays import Array
from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.extras import tensorflow
from ...base.progress import Reporter
from ...datafiles import access, tfrecord
from ...datafiles.access import File
from ...errors import Problem
from .. import audit, indexing, parallel
from ..budget import ScanProgress
from ..cache import Cache, CacheEntry, Header, Index

_STAT_THREADS = 32
_MARKS_IN_ALL = 4096  # A few files get more marks each, so that 256 readers skip little.


class RecordShard(NamedTuple):
    """`records` consecutive records of a file, after its `first`."""

    path: str
    records: int
    checksum: int  # A digest of the content.
    compression: str = ""
    first: int = 0
    stride: int = 1
    marks: Array = np.zeros(1, np.int64)  # The offset of every `stride`-th record, as far as it is known.


class BadShard(indexing.BadFile):
    def __init__(self, problem: Problem) -> None:
        super().__init__(f"{problem.value}: {problem.rule}. {problem.fix}")
        self.problem = problem


class Scanned(NamedTuple):
    shards: list[RecordShard]
    faults: list[BadShard]
    unsaved: list[str]
    doubts: list[Problem]  # Warnings of gaps and copies among the files.


def find(patterns: access.Patterns, index_dir: storage.PathLike | None) -> list[File]:
    matches = access.outside(access.find(patterns, in_bucket=_matches), index_dir)
    return audit.require_data([file for file in matches if not audit.is_marker(file)], matches)


def describe(paths: Sequence[str]) -> list[File]:
    with ThreadPool(_STAT_THREADS) as pool:
        return pool.map(_describe, paths)


def scan(found: Sequence[File], index_dir: storage.PathLike | None, progress: str) -> Scanned:
    """Read every record of the files that have no index yet."""
    cache = Cache("records", lambda _: [[]], "", index_dir)
    reporter = Reporter("records", style=progress)
    tensorflow()  # On this thread, and before any deadline.
    scan_one = functools.partial(_scan, most_marks=max(_MARKS_IN_ALL // max(len(found), 1), tfrecord.MOST_MARKS))
    indexed = indexing.index_files(found, cache, scan_one, reporter, parallel.Pool(parallel.cores()))
    shards = [_shard(file.path, index) for file, index in indexed.indexes.items()]
    faults = [fault for fault in indexed.faults if isinstance(fault, BadShard)]
    copies = audit.copies({file.path: _content(index) for file, index in indexed.indexes.items()})
    return Scanned(shards, faults, indexed.unsaved, [*audit.gaps(found, _matches), *copies])


def _content(index: Index) -> Hashable:
    """Among thousands of files, two checksums may agree by chance. Only newer indexes have the longer digest."""
    return index.header["records"], index.header["checksum"], index.header.get("digest")


def _shard(path: str, index: Index) -> RecordShard:
    known = {name: index.header[name] for name in ("records", "checksum", "compression", "stride")}
    return RecordShard(path, **known, marks=np.frombuffer(index.body, "<i8"))


def _scan(
    file: File, _entry: CacheEntry, report: Callable[[ScanProgress], None], most_marks: int
) -> tuple[Header, bytes]:
    deadline = Deadline(access.REMOTE_TIMEOUT)

    def advance(read: int) -> None:
        deadline.restart()
        report(ScanProgress(read))

    def read() -> tuple[str, tfrecord.Scan]:
        with access.naming_errors(file.path):
            kind = tfrecord.compression(file.path)
            found = tfrecord.scan(file.path, kind, advance, most_marks)
            other = None if found.records else tfrecord.other_format(file.path)
        if other:
            raise BadShard(Problem("corrupt-record", "file", file.path, f"it is {other.name}", other.fix))
        return kind, found

    kind, found = call_with_deadline(read, deadline, phase=f"reading {file.path}", cause=causes.STORAGE)
    if found.damage:
        fix = "Copy or write the file again, or leave it out."
        raise BadShard(Problem("corrupt-record", "file", file.path, found.damage, fix))
    if not found.records:
        rule = "it is empty: it ends at offset 0, with no record"
        raise BadShard(Problem("empty-file", "file", file.path, rule, "Write it again, or leave it out."))
    header = {"records": found.records, "checksum": found.checksum, "compression": kind, "stride": found.stride}
    return {**header, "digest": found.digest}, np.array(found.marks, "<i8").tobytes()


def _matches(pattern: str) -> list[File]:
    """TensorFlow will read the files, so it lists them too, with the same credentials."""
    tensorflow()  # Its import must not use up the deadline.
    paths = access.guarded(pattern, lambda: tf_storage.glob(pattern))
    names = [path for path in paths if not posixpath.basename(path).startswith(".")]
    return [file for file in describe(names) if file.size >= 0]


def _describe(path: str) -> File:
    """A folder in a bucket gets the size -1."""
    if not storage.is_remote(path):
        return access.describe(path)
    info = access.guarded(path, lambda: tf_storage.stat(path))
    size = -1 if info.is_directory else info.length
    return File(path, size, f"{info.length} {info.mtime_nsec}")

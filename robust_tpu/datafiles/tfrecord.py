"""Opening a TFRecord file, and the one scan of it."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import os
import queue
import zlib
from typing import Any, Callable, Iterator, NamedTuple, Tuple

import numpy as np

from ..base.arrays import Array
from ..base.extras import tensorflow
from . import signatures

TFRECORD = "tfrecord"  # TFDS's name for the format.
FRAME_BYTES = 16  # Around each record: its length and two checksums.
_CHUNK_BYTES = 1 << 16
_AT_ONCE = 32  # The records in a group, and the groups that one session run reads.
MOST_MARKS = 256
_BUFFER_BYTES = 1 << 18
_SMALL_FILE_BYTES = 8 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_idle_readers: queue.SimpleQueue[_Reader] = queue.SimpleQueue()

Run = Tuple[Array, Array]  # The lengths and the hashes of some records.


class Scan(NamedTuple):
    records: int  # The good ones, from the start.
    offset: int  # Where they end, in the unpacked data.
    damage: str | None  # What is wrong there.
    stride: int
    marks: list[int]  # The offset of every `stride`-th record.
    checksum: int  # Of the records' lengths and contents.
    digest: str  # Of the same, but longer.


def read(path: str, compression_type: str) -> Iterator[Any]:
    tf = tensorflow()
    iterator = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)  # Without its deprecation warning.
    return iterator(path, tf.io.TFRecordOptions(compression_type))


def compression(path: str) -> str:
    """The compression_type with which the first record can be read; "" if there is none."""
    for kind in ("", "GZIP", "ZLIB"):
        with contextlib.suppress(tensorflow().errors.DataLossError):
            if list(itertools.islice(read(path, kind), 1)):
                return kind
    with tensorflow().io.gfile.GFile(path, "rb") as file:
        return "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""


def tfds_format(builder: Any) -> str:
    """The format of a TFDS builder's files. TFDS 3 has only one."""
    return getattr(getattr(builder.info, "file_format", None), "value", TFRECORD)


def other_format(path: str) -> signatures.Format | None:
    """What the file is, if it is in a known format that is not TFRecord."""
    with tensorflow().io.gfile.GFile(path, "rb") as file:
        head = file.read(signatures.HEAD_BYTES)
    with contextlib.suppress(zlib.error):
        head = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, signatures.HEAD_BYTES)
    return signatures.format_of(head)


def scan(path: str, kind: str, advance: Callable[[int], None] = lambda _: None, most_marks: int = MOST_MARKS) -> Scan:
    """Read and verify every record. `advance` is told how many of the file's bytes are known to be done."""
    tally = _Tally(most_marks)
    size = tensorflow().io.gfile.stat(path).length
    advance(0)
    try:
        with _borrowed_reader() as reader:
            for lengths, hashes in reader.runs(path, kind, size):
                tally.add(lengths, hashes)
                advance(0 if kind else tally.offset)
        # TensorFlow treats some truncations as the end of the file: one after a record's header, or in compressed data.
        state = None if _ends_at(tally.offset, path, kind, size, advance) else "truncated"
    except (tensorflow().errors.DataLossError, zlib.error) as loss:
        state = (
            "truncated" if "truncated" in str(loss) else "corrupt" if tally.records else "corrupt, or not a TFRecord"
        )
    place = f"offset {tally.offset} of the unpacked data" if kind else f"offset {tally.offset}"
    damage = state and f"the record at {place}, after {tally.records} good ones, is {state}"
    return Scan(
        tally.records, tally.offset, damage, tally.stride, tally.marks, tally.checksum, tally.digest.hexdigest()
    )


class _Tally:
    def __init__(self, most_marks: int) -> None:
        self.records = self.offset = self.checksum = 0
        self.digest = hashlib.blake2b(digest_size=16)
        self.stride = _AT_ONCE
        self.marks: list[int] = []
        self._most_marks = most_marks

    def add(self, lengths: Array, hashes: Array) -> None:
        sizes = lengths + FRAME_BYTES
        offsets = self.offset + np.cumsum(sizes) - sizes
        self.marks += offsets[-self.records % self.stride :: self.stride].tolist()
        while len(self.marks) > self._most_marks:
            self.marks, self.stride = self.marks[::2], 2 * self.stride
        self.records += len(lengths)
        self.offset += int(sizes.sum())
        content = lengths.astype("<i8").tobytes() + hashes.astype("<i8").tobytes()
        self.checksum = zlib.crc32(content, self.checksum)
        self.digest.update(content)


class _Reader:
    """Gives the lengths and the hashes of a file's records, in runs of 1,024, on which the checksum depends."""

    def __init__(self) -> None:
        tf = tensorflow()
        with tf.Graph().as_default() as graph:
            self._records = tf.compat.v1.placeholder(tf.string, [None])
            self._measured = _measure(self._records)
            self._path, self._kind = (tf.compat.v1.placeholder(tf.string, []) for _ in range(2))
            groups = open_file(self._path, self._kind).batch(_AT_ONCE).map(_measure)
            runs = groups.padded_batch(_AT_ONCE, ([None], [None]), (tf.constant(-1, tf.int64),) * 2)
            iterator = tf.compat.v1.data.make_initializable_iterator(runs)
            self._start, self._next_run = iterator.initializer, iterator.get_next()
        self._session = cpu_session(graph)

    def runs(self, path: str, kind: str, size: int) -> Iterator[Run]:
        """tf.data needs no GIL, but takes milliseconds to start, and loses the whole run that a bad record is in."""
        done = 0
        if size > _SMALL_FILE_BYTES:
            with contextlib.suppress(tensorflow().errors.DataLossError):
                for run in self._by_tf_data(path, kind):
                    done += len(run[0])
                    yield run
                return
        yield from self._one_by_one(itertools.islice(read(path, kind), done, None))

    def _by_tf_data(self, path: str, kind: str) -> Iterator[Run]:
        self._session.run(self._start, {self._path: os.fsencode(path), self._kind: kind})
        with contextlib.suppress(tensorflow().errors.OutOfRangeError):
            while True:
                lengths, hashes = self._session.run(self._next_run)
                yield lengths[lengths >= 0], hashes[lengths >= 0]

    def _one_by_one(self, records: Iterator[bytes]) -> Iterator[Run]:
        run: list[bytes] = []
        try:
            for record in records:
                run.append(record)
                if len(run) == _AT_ONCE**2:
                    yield self._measure(run)
                    run = []
        except tensorflow().errors.DataLossError:
            yield self._measure(run)
            raise
        yield self._measure(run)

    def _measure(self, records: list[bytes]) -> Run:
        return self._session.run(self._measured, {self._records: np.array(records, object)})


def _measure(records: Any) -> tuple[Any, Any]:
    tf = tensorflow()
    return tf.cast(tf.strings.length(records), tf.int64), tf.strings.to_hash_bucket_fast(records, 2**62)


@contextlib.contextmanager
def _borrowed_reader() -> Iterator[_Reader]:
    """A new reader costs more than the scan of a small file, so they are kept."""
    try:
        reader = _idle_readers.get_nowait()
    except queue.Empty:
        reader = _Reader()
    try:
        yield reader
    finally:
        _idle_readers.put(reader)


def cpu_session(graph: Any) -> Any:
    v1 = tensorflow().compat.v1
    return v1.Session(graph=graph, config=v1.ConfigProto(device_count={"GPU": 0, "TPU": 0}))


def can_seek() -> bool:
    return hasattr(tensorflow().raw_ops, "TFRecordDatasetV2")


def open_file(path: Any, kind: Any, offset: Any = None) -> Any:
    """A dataset of one file's records. With `can_seek()`, it may begin at an offset in the unpacked data."""
    tf = tensorflow()
    inputs = {"filenames": tf.reshape(path, [1]), "compression_type": kind, "buffer_size": _BUFFER_BYTES}
    if offset is None:
        variant = tf.raw_ops.TFRecordDataset(**inputs)
    else:
        variant = tf.raw_ops.TFRecordDatasetV2(**inputs, byte_offsets=tf.reshape(offset, [1]))
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def _ends_at(offset: int, path: str, kind: str, size: int, advance: Callable[[int], None]) -> bool:
    if kind == "GZIP" and offset:  # Its last bytes hold the unpacked size, unless several streams were joined.
        with tensorflow().io.gfile.GFile(path, "rb") as file:
            file.seek(size - 4)
            if int.from_bytes(file.read(4), "little") == offset % 2**32:
                return True
    return offset == (_unpacked_size(path, advance) if kind else size)


def _unpacked_size(path: str, advance: Callable[[int], None]) -> int | None:
    """None if the file's compressed stream does not end."""
    size, stream = 0, zlib.decompressobj(_GZIP_OR_ZLIB)
    with tensorflow().io.gfile.GFile(path, "rb") as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            advance(file.tell())
            while chunk:
                stream = zlib.decompressobj(_GZIP_OR_ZLIB) if stream.eof else stream
                size, chunk = size + len(stream.decompress(chunk)), stream.unused_data
    return size if stream.eof else None

"""Opening a TFRecord file, and the scan that verifies and indexes its records.

Throughout, `compression_type` is TensorFlow's name for a file's compression: "", "GZIP" or "ZLIB".
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import os
import queue
import zlib
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from ..base import tf_storage
from ..base.arrays import Array
from ..base.extras import tensorflow
from . import signatures

TFRECORD = "tfrecord"  # TFDS's name for the format.
FRAME_BYTES = 16  # Around each record: its length and two checksums.
MOST_MARKS = 256
_FIRST_STRIDE = 32
_RECORDS_IN_GROUP = 32  # tf.data measures a group of records at a time.
_GROUPS_IN_BATCH = 32  # One session run gives a batch.
_RECORDS_IN_BATCH = _RECORDS_IN_GROUP * _GROUPS_IN_BATCH  # Stored checksums depend on this number.
_CHUNK_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 18
_SMALL_FILE_BYTES = 8 << 20
_GZIP_MAGIC = b"\x1f\x8b\x08"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_idle_readers: queue.SimpleQueue[_BatchReader] = queue.SimpleQueue()


# Opening a file


def read(path: str, compression_type: str) -> Iterator[Any]:
    """The file's records, as bytes."""
    tf = tensorflow()
    iterator = inspect.unwrap(tf.compat.v1.io.tf_record_iterator)  # Without its deprecation warning.
    return iterator(path, tf.io.TFRecordOptions(compression_type))


def open_file(path: Any, compression_type: Any, offset: Any = None) -> Any:
    """A dataset of one file's records. With `can_seek()`, it may begin at an offset in the unpacked data."""
    tf = tensorflow()
    inputs = {"filenames": tf.reshape(path, [1]), "compression_type": compression_type, "buffer_size": _BUFFER_BYTES}
    if offset is None:
        variant = tf.raw_ops.TFRecordDataset(**inputs)
    else:
        variant = tf.raw_ops.TFRecordDatasetV2(**inputs, byte_offsets=tf.reshape(offset, [1]))
    return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))


def can_seek() -> bool:
    return hasattr(tensorflow().raw_ops, "TFRecordDatasetV2")


def cpu_session(graph: Any) -> Any:
    v1 = tensorflow().compat.v1
    return v1.Session(graph=graph, config=v1.ConfigProto(device_count={"GPU": 0, "TPU": 0}))


# Recognizing a file


def compression(path: str) -> str:
    """The compression_type with which the first record can be read. If there is none, the first bytes decide."""
    for compression_type in ("", "GZIP", "ZLIB"):
        with contextlib.suppress(tensorflow().errors.DataLossError):
            for _ in read(path, compression_type):
                return compression_type
    with tf_storage.open_file(path) as file:
        head = file.read(len(_GZIP_MAGIC))
    return "GZIP" if head == _GZIP_MAGIC else ""


def other_format(path: str) -> signatures.Format | None:
    """What the file is, if it is in a known format that is not TFRecord."""
    with tf_storage.open_file(path) as file:
        head = file.read(signatures.HEAD_BYTES)
    with contextlib.suppress(zlib.error):
        head = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, signatures.HEAD_BYTES)
    return signatures.format_of(head)


def tfds_format(builder: Any) -> str:
    """The format of a TFDS builder's files. TFDS 3 has only one."""
    file_format = getattr(builder.info, "file_format", None)
    return getattr(file_format, "value", TFRECORD)


# Scanning a file


class Scan(NamedTuple):
    """What `scan` found in a file."""

    records: int  # The number of good records, from the start.
    offset: int  # Where the good records end, in the unpacked data.
    damage: str | None  # What is wrong at that offset.
    stride: int
    marks: list[int]  # The offset of every `stride`-th record.
    checksum: int  # A CRC-32 of the records' lengths and contents.
    digest: str  # A longer hash of the same.


class _Batch(NamedTuple):
    """The lengths and the hashes of consecutive records."""

    lengths: Array
    hashes: Array


def scan(
    path: str, compression_type: str, advance: Callable[[int], None] = lambda _: None, most_marks: int = MOST_MARKS
) -> Scan:
    """Read and verify every record. `advance` is told how many of the file's bytes are known to be done."""
    tally = _Tally(most_marks)
    size = tf_storage.stat(path).length
    advance(0)
    try:
        with _borrowed_reader() as reader:
            for batch in reader.batches(path, compression_type, size):
                tally.add(batch)
                stored_bytes_done = 0 if compression_type else tally.offset
                advance(stored_bytes_done)
        # TensorFlow treats some truncations as the end of the file: one after a record's header, or in compressed data.
        if _ends_at(tally.offset, path, compression_type, size, advance):
            return tally.result(damage=None)
        fault = "truncated"
    except (tensorflow().errors.DataLossError, zlib.error) as error:
        fault = _name_fault(error, tally.records)

    place = f"offset {tally.offset}"
    if compression_type:
        place += " of the unpacked data"
    return tally.result(damage=f"the record at {place}, after {tally.records} good ones, is {fault}")


def _name_fault(error: Exception, good_records: int) -> str:
    if "truncated" in str(error):
        return "truncated"
    if good_records:
        return "corrupt"
    return "corrupt, or not a TFRecord"


class _Tally:
    """The running totals of a scan."""

    def __init__(self, most_marks: int) -> None:
        self.records = 0
        self.offset = 0
        self._checksum = 0
        self._digest = hashlib.blake2b(digest_size=16)
        self._stride = _FIRST_STRIDE
        self._marks: list[int] = []
        self._most_marks = most_marks

    def add(self, batch: _Batch) -> None:
        sizes = batch.lengths + FRAME_BYTES
        self._add_marks(offsets=self.offset + np.cumsum(sizes) - sizes)
        self.records += len(sizes)
        self.offset += int(sizes.sum())
        content = batch.lengths.astype("<i8").tobytes() + batch.hashes.astype("<i8").tobytes()
        self._checksum = zlib.crc32(content, self._checksum)
        self._digest.update(content)

    def result(self, damage: str | None) -> Scan:
        digest = self._digest.hexdigest()
        return Scan(self.records, self.offset, damage, self._stride, self._marks, self._checksum, digest)

    def _add_marks(self, offsets: Array) -> None:
        """Keep the offset of every `stride`-th record, and double the stride while that gives too many marks."""
        first_marked = -self.records % self._stride
        self._marks += offsets[first_marked :: self._stride].tolist()
        while len(self._marks) > self._most_marks:
            self._marks = self._marks[::2]
            self._stride *= 2


class _BatchReader:
    """A TensorFlow session that gives the lengths and the hashes of a file's records, in batches."""

    def __init__(self) -> None:
        tf = tensorflow()
        with tf.Graph().as_default() as graph:
            self._fed_records = tf.compat.v1.placeholder(tf.string, [None])
            self._fed_batch = _lengths_and_hashes(self._fed_records)

            self._path = tf.compat.v1.placeholder(tf.string, [])
            self._compression_type = tf.compat.v1.placeholder(tf.string, [])
            records = open_file(self._path, self._compression_type)
            groups = records.batch(_RECORDS_IN_GROUP).map(_lengths_and_hashes)
            padding = tf.constant(-1, tf.int64)
            batches = groups.padded_batch(_GROUPS_IN_BATCH, ([None], [None]), (padding, padding))
            iterator = tf.compat.v1.data.make_initializable_iterator(batches)
            self._start_file = iterator.initializer
            self._next_batch = iterator.get_next()
        self._session = cpu_session(graph)

    def batches(self, path: str, compression_type: str, size: int) -> Iterator[_Batch]:
        """Read a large file with tf.data, which needs no GIL.

        tf.data takes milliseconds to start, and loses the whole batch that a bad record is in. So Python reads a small
        file, and the rest of a damaged file.
        """
        done = 0
        if size > _SMALL_FILE_BYTES:
            with contextlib.suppress(tensorflow().errors.DataLossError):
                for batch in self._read_with_tf_data(path, compression_type):
                    done += len(batch.lengths)
                    yield batch
                return
        remaining = itertools.islice(read(path, compression_type), done, None)
        yield from self._read_in_python(remaining)

    def _read_with_tf_data(self, path: str, compression_type: str) -> Iterator[_Batch]:
        feeds = {self._path: os.fsencode(path), self._compression_type: compression_type}
        self._session.run(self._start_file, feeds)
        with contextlib.suppress(tensorflow().errors.OutOfRangeError):
            while True:
                lengths, hashes = self._session.run(self._next_batch)
                is_record = lengths >= 0  # The rest is padding.
                yield _Batch(lengths[is_record], hashes[is_record])

    def _read_in_python(self, records: Iterator[bytes]) -> Iterator[_Batch]:
        pending: list[bytes] = []
        try:
            for record in records:
                pending.append(record)
                if len(pending) == _RECORDS_IN_BATCH:
                    yield self._measure(pending)
                    pending = []
        except tensorflow().errors.DataLossError:
            yield self._measure(pending)  # The good records before the bad record.
            raise
        yield self._measure(pending)

    def _measure(self, records: list[bytes]) -> _Batch:
        lengths, hashes = self._session.run(self._fed_batch, {self._fed_records: np.array(records, object)})
        return _Batch(lengths, hashes)


def _lengths_and_hashes(records: Any) -> tuple[Any, Any]:
    tf = tensorflow()
    lengths = tf.cast(tf.strings.length(records), tf.int64)
    hashes = tf.strings.to_hash_bucket_fast(records, 2**62)
    return lengths, hashes


@contextlib.contextmanager
def _borrowed_reader() -> Iterator[_BatchReader]:
    """A new reader costs more than the scan of a small file, so readers are reused."""
    try:
        reader = _idle_readers.get_nowait()
    except queue.Empty:
        reader = _BatchReader()
    try:
        yield reader
    finally:
        _idle_readers.put(reader)


def _ends_at(offset: int, path: str, compression_type: str, size: int, advance: Callable[[int], None]) -> bool:
    """Whether the unpacked data of a file with `size` stored bytes ends at `offset`."""
    if not compression_type:
        return offset == size
    if compression_type == "GZIP" and offset and _size_in_gzip_trailer(path, size) == offset % 2**32:
        return True
    return offset == _unpacked_size(path, advance)


def _size_in_gzip_trailer(path: str, size: int) -> int:
    """A gzip file's last bytes hold its unpacked size modulo 2**32, unless several streams were joined."""
    with tf_storage.open_file(path) as file:
        file.seek(size - 4)
        return int.from_bytes(file.read(4), "little")


def _unpacked_size(path: str, advance: Callable[[int], None]) -> int | None:
    """The size of a compressed file's data, or None if its last compressed stream does not end."""
    size = 0
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    with tf_storage.open_file(path) as file:
        for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
            advance(file.tell())
            while chunk:
                if stream.eof:  # Another stream follows.
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                size += len(stream.decompress(chunk))
                chunk = stream.unused_data
    return size if stream.eof else None

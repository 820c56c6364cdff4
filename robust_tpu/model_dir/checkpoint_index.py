"""Checks, without TensorFlow, whether the files of a TensorFlow checkpoint are complete.

PREFIX.index is a LevelDB table. Each of its values is a protocol buffer that gives the shard, offset and size of one
tensor in the files PREFIX.data-00000-of-0000N; the first value gives N.
"""

from __future__ import annotations

from typing import Iterator

from ..base import storage
from . import protobuf

_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

# Keys of the table.
_HEADER = b""
_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_SAVE_COUNTER = b"save_counter/.ATTRIBUTES/VARIABLE_VALUE"

# Field numbers.
_HEADER_NUM_SHARDS = 1
_TENSOR_SHARD = 3
_TENSOR_OFFSET = 4
_TENSOR_SIZE = 5


def damage(prefix: str) -> str | None:
    """What is missing from a checkpoint, or None if it is complete. Sizes are checked, contents are not."""
    name = prefix.rpartition("/")[2]
    index = storage.read_if_there(f"{prefix}.index")
    if index is None:
        if _file_size(prefix) is not None:  # Before TensorFlow 1.0, a checkpoint was one file.
            return None
        return f"{name}.index is missing"
    if not index.endswith(_MAGIC):
        return f"{name}.index is truncated"
    try:
        shard_sizes = _shard_sizes(index)
    except (IndexError, ValueError):
        return None  # An unknown layout: leave it to TensorFlow.
    for shard, needed in enumerate(shard_sizes):
        suffix = _shard_suffix(shard, len(shard_sizes))
        found = _file_size(prefix + suffix)
        if needed and found is None:
            return f"{name}{suffix} is missing"
        if found is not None and found < needed:
            return f"{name}{suffix} has {found:,} of its {needed:,} bytes"
    return None


def is_step(prefix: str, number: int) -> bool:
    """Whether the number in a checkpoint's name is a step. True if that cannot be told.

    A Saver numbers its checkpoints by step. A Checkpoint or its manager counts saves, unless it is given a number.
    """
    try:
        entries = _read_entries(storage.read_bytes(f"{prefix}.index"))
        if _OBJECT_GRAPH not in entries:  # A Saver has written it.
            return True
        if _SAVE_COUNTER not in entries:
            return False
        return number != _read_save_counter(prefix, entries)
    except (FileNotFoundError, IndexError, KeyError, ValueError):
        return True


def _read_save_counter(prefix: str, entries: dict[bytes, dict[int, int]]) -> int:
    counter = entries[_SAVE_COUNTER]
    suffix = _shard_suffix(counter.get(_TENSOR_SHARD, 0), entries[_HEADER][_HEADER_NUM_SHARDS])
    offset = counter.get(_TENSOR_OFFSET, 0)
    return int.from_bytes(storage.read_range(prefix + suffix, offset, offset + 8), "little")


def _shard_suffix(shard: int, shard_count: int) -> str:
    return f".data-{shard:05}-of-{shard_count:05}"


def _file_size(path: str) -> int | None:
    fs, name = storage.filesystem(path)
    try:
        return fs.size(name)
    except FileNotFoundError:
        return None


def _shard_sizes(index: bytes) -> list[int]:
    """For each data file, the size that its tensors need."""
    header, *tensors = _read_entries(index).values()
    sizes = [0] * header.get(_HEADER_NUM_SHARDS, 0)
    for tensor in tensors:
        shard = tensor.get(_TENSOR_SHARD, 0)
        end = tensor.get(_TENSOR_OFFSET, 0) + tensor.get(_TENSOR_SIZE, 0)
        sizes[shard] = max(sizes[shard], end)
    return sizes


def _read_entries(index: bytes) -> dict[bytes, dict[int, int]]:
    """The integer fields of the header and of each tensor, by the tensor's name."""
    footer = protobuf.Reader(index[-_FOOTER_BYTES:])
    # Skip the offset and the size of the meta-index block, which TensorFlow leaves empty.
    footer.varint()
    footer.varint()
    entries = {}
    for _, data_block_handle in _read_block(index, footer):
        for key, value in _read_block(index, protobuf.Reader(data_block_handle)):
            entries[key] = protobuf.integer_fields(value)
    return entries


def _read_block(table: bytes, handle: protobuf.Reader) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the block whose offset and size come next in `handle`."""
    start = handle.varint()
    end = start + handle.varint()
    if table[end] != 0:
        raise ValueError("a compressed block")
    # A block ends with the offsets of its restart points and their count, of 4 bytes each.
    restart_points = int.from_bytes(table[end - 4 : end], "little")
    block = protobuf.Reader(table[start : end - 4 * (restart_points + 1)])
    key = b""
    while block.has_more():
        shared_bytes = block.varint()  # How much of the key is the same as in the key before.
        new_bytes = block.varint()
        value_bytes = block.varint()
        key = key[:shared_bytes] + block.take(new_bytes)
        yield key, block.take(value_bytes)

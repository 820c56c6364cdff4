"""Checks, without TensorFlow, whether a checkpoint's files are complete.

PREFIX.index is a LevelDB table. Each of its values is a protocol buffer that gives the shard, offset and size of one
tensor in the files PREFIX.data-00000-of-0000N; the first value gives N.
"""

from __future__ import annotations

import contextlib
from typing import Iterator

from ..base import storage
from .protobuf import Reader, integers

_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_NUM_SHARDS, _SHARD, _OFFSET, _SIZE = 1, 3, 4, 5  # Field numbers.
_OBJECT_GRAPH, _SAVE_COUNTER = b"_CHECKPOINTABLE_OBJECT_GRAPH", b"save_counter/.ATTRIBUTES/VARIABLE_VALUE"


def damage(prefix: str) -> str | None:
    """What is missing from a checkpoint, or None if it is complete. Sizes are checked, contents are not."""
    name = prefix.rpartition("/")[2]
    index = storage.read_if_there(f"{prefix}.index")
    if index is None:
        in_one_file = _size(prefix) is not None  # The format before TensorFlow 1.0.
        return None if in_one_file else f"{name}.index is missing"
    if not index.endswith(_MAGIC):
        return f"{name}.index is truncated"
    try:
        needed = _shard_sizes(index)
    except (IndexError, ValueError):
        return None  # An unknown layout: leave it to TensorFlow.
    for shard, size in enumerate(needed):
        suffix = f".data-{shard:05}-of-{len(needed):05}"
        found = _size(prefix + suffix)
        if size and found is None:
            return f"{name}{suffix} is missing"
        if found is not None and found < size:
            return f"{name}{suffix} has {found:,} of its {size:,} bytes"
    return None


def is_step(prefix: str, number: int) -> bool:
    """A Saver numbers its checkpoints by step. A Checkpoint or its manager counts saves, unless given a number."""
    with contextlib.suppress(FileNotFoundError, IndexError, KeyError, ValueError):
        entries = _entries(storage.read_bytes(f"{prefix}.index"))
        if _OBJECT_GRAPH not in entries or _SAVE_COUNTER not in entries:
            return _OBJECT_GRAPH not in entries
        counter, shards = entries[_SAVE_COUNTER], entries[b""][_NUM_SHARDS]
        at, data = counter.get(_OFFSET, 0), f"{prefix}.data-{counter.get(_SHARD, 0):05}-of-{shards:05}"
        return number != int.from_bytes(storage.read_range(data, at, at + 8), "little")
    return True


def _size(path: str) -> int | None:
    fs, name = storage.filesystem(path)
    try:
        return fs.size(name)
    except FileNotFoundError:
        return None


def _shard_sizes(index: bytes) -> list[int]:
    header, *tensors = _entries(index).values()
    sizes = [0] * header.get(_NUM_SHARDS, 0)
    for tensor in tensors:
        shard = tensor.get(_SHARD, 0)
        sizes[shard] = max(sizes[shard], tensor.get(_OFFSET, 0) + tensor.get(_SIZE, 0))
    return sizes


def _entries(index: bytes) -> dict[bytes, dict[int, int]]:
    """The integer fields of the header and of each tensor, by the tensor's name."""
    footer = Reader(index[-_FOOTER_BYTES:])
    footer.varint(), footer.varint()  # The place of a block that TensorFlow leaves empty.
    blocks = (_block(index, Reader(place)) for _, place in _block(index, footer))
    return {key: dict(integers(value)) for block in blocks for key, value in block}


def _block(table: bytes, place: Reader) -> Iterator[tuple[bytes, bytes]]:
    start = place.varint()
    end = start + place.varint()
    if table[end] != 0:
        raise ValueError("a compressed block")
    restart_points = int.from_bytes(table[end - 4 : end], "little")
    block, key = Reader(table[start : end - 4 * (restart_points + 1)]), b""
    while block:
        shared_bytes, key_bytes, value_bytes = block.varint(), block.varint(), block.varint()
        key = key[:shared_bytes] + block.take(key_bytes)
        yield key, block.take(value_bytes)

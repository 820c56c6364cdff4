"""Telling, without TensorFlow, whether a checkpoint's files were written to the end.

PREFIX.index is a LevelDB table. Each of its values is a protocol buffer that gives the shard, offset and size of one
tensor in the files PREFIX.data-00000-of-0000N; the first value gives N.
"""

from __future__ import annotations

from typing import Iterator

from ..base import storage

_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_NUM_SHARDS, _SHARD, _OFFSET, _SIZE = 1, 3, 4, 5  # Field numbers.


def damage(prefix: str) -> str | None:
    """What is missing from a checkpoint, or None if it is whole. Sizes are checked, contents are not."""
    name = prefix.rpartition("/")[2]
    index = storage.read_if_there(f"{prefix}.index")
    if index is None:
        in_one_file = _size(prefix) is not None  # The format before TensorFlow 1.0.
        return None if in_one_file else f"{name}.index is missing"
    if not index.endswith(_MAGIC):
        return f"{name}.index is cut short"
    try:
        needed = _shard_sizes(index)
    except (IndexError, ValueError):
        return None  # A layout that is new to us is for TensorFlow to judge.
    for shard, size in enumerate(needed):
        suffix = f".data-{shard:05}-of-{len(needed):05}"
        found = _size(prefix + suffix)
        if size and found is None:
            return f"{name}{suffix} is missing"
        if found is not None and found < size:
            return f"{name}{suffix} has {found:,} of its {size:,} bytes"
    return None


def _size(path: str) -> int | None:
    fs, name = storage.filesystem(path)
    try:
        return fs.size(name)
    except FileNotFoundError:
        return None


def _shard_sizes(index: bytes) -> list[int]:
    footer = _Reader(index[-_FOOTER_BYTES:])
    footer.varint(), footer.varint()  # The place of a block that TensorFlow leaves empty.
    blocks = _block_values(index, footer)
    header, *tensors = (_numbers(value) for block in blocks for value in _block_values(index, _Reader(block)))
    sizes = [0] * header.get(_NUM_SHARDS, 0)
    for tensor in tensors:
        shard = tensor.get(_SHARD, 0)
        sizes[shard] = max(sizes[shard], tensor.get(_OFFSET, 0) + tensor.get(_SIZE, 0))
    return sizes


def _block_values(table: bytes, place: _Reader) -> Iterator[bytes]:
    start = place.varint()
    end = start + place.varint()
    if table[end] != 0:
        raise ValueError("a compressed block")
    restart_points = int.from_bytes(table[end - 4 : end], "little")
    block = _Reader(table[start : end - 4 * (restart_points + 1)])
    while block:
        _, key_bytes, value_bytes = block.varint(), block.varint(), block.varint()
        block.take(key_bytes)
        yield block.take(value_bytes)


def _numbers(message: bytes) -> dict[int, int]:
    """The integer fields of a protocol buffer, by field number."""
    reader = _Reader(message)
    numbers = {}
    while reader:
        field, wire_type = divmod(reader.varint(), 8)
        if wire_type == 0:
            numbers[field] = reader.varint()
        else:
            reader.take(reader.varint() if wire_type == 2 else 8 if wire_type == 1 else 4)
    return numbers


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._content)

    def take(self, count: int) -> bytes:
        self._at += count
        return self._content[self._at - count : self._at]

    def varint(self) -> int:
        value = shift = 0
        while True:
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7

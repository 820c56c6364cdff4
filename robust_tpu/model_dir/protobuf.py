"""Just enough of the protocol buffer format to read a few fields without TensorFlow."""

from __future__ import annotations

from typing import Any, Iterator

_VARINT, _FIXED_64, _LENGTH_DELIMITED = 0, 1, 2  # Wire types.


class Reader:
    """Reading past the end raises IndexError."""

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


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and the value of each field: an int for an integer, and bytes for anything else."""
    reader = Reader(message)
    while reader:
        field, wire_type = divmod(reader.varint(), 8)
        if wire_type == _VARINT:
            yield field, reader.varint()
        elif wire_type == _LENGTH_DELIMITED:
            yield field, reader.take(reader.varint())
        else:
            yield field, reader.take(8 if wire_type == _FIXED_64 else 4)


def integers(message: bytes) -> Iterator[tuple[int, int]]:
    return ((field, value) for field, value in fields(message) if isinstance(value, int))

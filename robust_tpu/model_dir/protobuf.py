"""Just enough of the protocol buffer format to read checkpoint indexes and event files without TensorFlow."""

from __future__ import annotations

from typing import Any, Iterator

# Wire types. Any other is read as a fixed 32-bit value.
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2


class Reader:
    """A cursor over bytes."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def has_more(self) -> bool:
        return self._offset < len(self._content)

    def take(self, count: int) -> bytes:
        """The next `count` bytes, or as many as are left."""
        start = self._offset
        self._offset += count
        return self._content[start : self._offset]

    def varint(self) -> int:
        """The next integer, which is stored as 7 bits in each byte. Raises IndexError past the end."""
        value = 0
        shift = 0
        while True:
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """The number and the value of each field: an int for an integer, and bytes for anything else."""
    reader = Reader(message)
    while reader.has_more():
        number, wire_type = divmod(reader.varint(), 8)
        if wire_type == _VARINT:
            yield number, reader.varint()
        elif wire_type == _LENGTH_DELIMITED:
            yield number, reader.take(reader.varint())
        elif wire_type == _FIXED_64:
            yield number, reader.take(8)
        else:
            yield number, reader.take(4)


def integer_fields(message: bytes) -> dict[int, int]:
    return {number: value for number, value in fields(message) if isinstance(value, int)}

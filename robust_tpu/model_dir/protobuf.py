"""Just enough of the protocol buffer format to read integers without TensorFlow."""

from __future__ import annotations

from typing import Iterator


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


def integers(message: bytes) -> Iterator[tuple[int, int]]:
    """The field number and the value of each integer field."""
    reader = Reader(message)
    while reader:
        field, wire_type = divmod(reader.varint(), 8)
        if wire_type == 0:
            yield field, reader.varint()
        else:
            reader.take(reader.varint() if wire_type == 2 else 8 if wire_type == 1 else 4)

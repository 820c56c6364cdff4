"""Reading TensorBoard's event files as they grow, without TensorFlow."""

from __future__ import annotations

import contextlib
import math
import struct
from typing import Iterator, NamedTuple

from ..base import storage
from . import protobuf

_BYTES_A_READ = 8 << 20
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # Around a TFRecord's data.
_HEAD_BYTES = 32  # An event begins with its time and its step.
# Field numbers of an Event, a Summary, one of its values, and a TensorProto.
_STEP, _SUMMARY = 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FORMATS = {1: "<f", 2: "<d"}  # By dtype.


class Curve(NamedTuple):
    """The points of one scalar that a read has found."""

    file: str
    tag: str
    first_step: int
    last_step: int
    first_nan_step: int | None
    finite_step: int | None = None  # The last before any NaN.
    value: float | None = None  # The last.


class News(NamedTuple):
    step_rose: bool
    curves: list[Curve]


def is_event_file(path: str) -> bool:
    return "tfevents" in path.rpartition("/")[2]


class EventFile:
    def __init__(self, folder: str, path: str) -> None:
        self._url, self._path = storage.join(folder, path), path
        self._offset = 0  # Of the next record.
        self._highest_step = 0

    def read(self, size: int) -> News:
        """What has been added since the last call, now that the file has `size` bytes."""
        highest_before = self._highest_step
        curves: dict[str, Curve] = {}
        for event in self._new_events(size):
            with contextlib.suppress(IndexError, TypeError, AttributeError, struct.error):  # It is not an event.
                self._add(event, curves)
        return News(self._highest_step > highest_before, list(curves.values()))

    def _add(self, event: bytes, curves: dict[str, Curve]) -> None:
        fields = dict(protobuf.fields(event))
        step = fields.get(_STEP, 0)
        self._highest_step = max(self._highest_step, step)
        for tag, value in _scalars(fields.get(_SUMMARY, b"")):
            curve = curves.get(tag) or Curve(self._path, tag, step, step, None)
            if curve.first_nan_step is None and math.isnan(value):
                curve = curve._replace(first_nan_step=step)
            elif curve.first_nan_step is None:
                curve = curve._replace(finite_step=step)
            curves[tag] = curve._replace(last_step=step, value=value)

    def _new_events(self, size: int) -> Iterator[bytes]:
        if size < self._offset:  # The file was replaced.
            self._offset = 0
        while True:
            start = self._offset
            yield from self._events_in(storage.read_range(self._url, start, min(start + _BYTES_A_READ, size)), size)
            if self._offset == start or start + _BYTES_A_READ >= size:
                return

    def _events_in(self, content: bytes, size: int) -> Iterator[bytes]:
        """Of an event that is larger than a read, such as a graph, only the head is given."""
        at = 0
        while at + _HEADER_BYTES <= len(content):
            length = int.from_bytes(content[at : at + 8], "little")
            record_bytes = _HEADER_BYTES + length + _FOOTER_BYTES
            is_huge = record_bytes > _BYTES_A_READ
            wanted = _HEAD_BYTES if is_huge else length
            event = content[at + _HEADER_BYTES : at + _HEADER_BYTES + wanted]
            if self._offset + record_bytes > size or len(event) < wanted:
                return
            self._offset += record_bytes
            at += record_bytes
            yield event


def _scalars(summary: bytes) -> Iterator[tuple[str, float]]:
    for number, content in protobuf.fields(summary):
        if number != _VALUE:
            continue
        value = dict(protobuf.fields(content))
        tag = value.get(_TAG, b"").decode(errors="replace")
        if _SIMPLE_VALUE in value:
            yield tag, struct.unpack("<f", value[_SIMPLE_VALUE])[0]
            continue
        tensor = dict(protobuf.fields(value.get(_TENSOR, b"")))
        layout = _FORMATS.get(tensor.get(_DTYPE, 0))
        packed = tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES) or b""
        if layout is not None and len(packed) == struct.calcsize(layout):
            yield tag, struct.unpack(layout, packed)[0]

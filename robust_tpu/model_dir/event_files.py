"""Reading the scalars in TensorBoard's event files as those grow, without TensorFlow."""

from __future__ import annotations

import contextlib
import math
import struct
from typing import Iterator, NamedTuple

from ..base import storage
from . import protobuf

_BYTES_PER_READ = 8 << 20
_RECORD_HEADER_BYTES = 12  # An event file is a TFRecord file.
_RECORD_FOOTER_BYTES = 4
_EVENT_HEAD_BYTES = 32  # Enough for the time and the step, with which an event begins.

# Field numbers, each named after its message: an Event, a Summary, a Summary's Value, and a TensorProto.
_EVENT_STEP = 2
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE = 2
_VALUE_TENSOR = 8
_TENSOR_DTYPE = 1
_TENSOR_CONTENT = 4
_TENSOR_FLOATS = 5
_TENSOR_DOUBLES = 6
_STRUCT_FORMAT_BY_DTYPE = {1: "<f", 2: "<d"}


class Curve(NamedTuple):
    """The points of one scalar that a read has found."""

    file: str
    tag: str
    first_step: int
    last_step: int
    first_nan_step: int | None
    finite_step: int | None = None  # The last step before any NaN.
    value: float | None = None  # At `last_step`.


class NewEvents(NamedTuple):
    """What an event file has gained since the last read."""

    step_rose: bool
    curves: list[Curve]


def is_event_file(path: str) -> bool:
    return "tfevents" in path.rpartition("/")[2]


class EventFile:
    """Follows one event file, and reads each of its records once."""

    def __init__(self, folder: str, path: str) -> None:
        self._url = storage.join(folder, path)
        self._path = path
        self._offset = 0  # Of the next record.
        self._highest_step = 0

    def read(self, size: int) -> NewEvents:
        """What has been added since the last call, now that the file has `size` bytes."""
        highest_before = self._highest_step
        curves: dict[str, Curve] = {}
        for event in self._read_new_events(size):
            with contextlib.suppress(IndexError, TypeError, AttributeError, struct.error):  # The record is no event.
                self._add_event(event, curves)
        return NewEvents(self._highest_step > highest_before, list(curves.values()))

    def _add_event(self, event: bytes, curves: dict[str, Curve]) -> None:
        fields = dict(protobuf.fields(event))
        step = fields.get(_EVENT_STEP, 0)
        self._highest_step = max(self._highest_step, step)
        for tag, value in _scalars(fields.get(_EVENT_SUMMARY, b"")):
            curve = curves.get(tag)
            if curve is None:
                curve = Curve(self._path, tag, first_step=step, last_step=step, first_nan_step=None)
            curves[tag] = _with_point(curve, step, value)

    def _read_new_events(self, size: int) -> Iterator[bytes]:
        if size < self._offset:  # The file was replaced.
            self._offset = 0
        while True:
            start = self._offset
            end = min(start + _BYTES_PER_READ, size)
            yield from self._consume_records(storage.read_range(self._url, start, end), size)
            if self._offset == start or end == size:
                return

    def _consume_records(self, content: bytes, file_size: int) -> Iterator[bytes]:
        """Yield the complete events in `content`, and move the offset past them.

        Of an event that is larger than a read, such as a graph, only the head is yielded.
        """
        record_start = 0
        while record_start + _RECORD_HEADER_BYTES <= len(content):
            event_bytes = int.from_bytes(content[record_start : record_start + 8], "little")
            record_bytes = _RECORD_HEADER_BYTES + event_bytes + _RECORD_FOOTER_BYTES
            wanted_bytes = _EVENT_HEAD_BYTES if record_bytes > _BYTES_PER_READ else event_bytes
            event_start = record_start + _RECORD_HEADER_BYTES
            event = content[event_start : event_start + wanted_bytes]
            if self._offset + record_bytes > file_size or len(event) < wanted_bytes:
                return
            self._offset += record_bytes
            record_start += record_bytes
            yield event


def _with_point(curve: Curve, step: int, value: float) -> Curve:
    if curve.first_nan_step is not None:
        return curve._replace(last_step=step, value=value)
    if math.isnan(value):
        return curve._replace(last_step=step, value=value, first_nan_step=step)
    return curve._replace(last_step=step, value=value, finite_step=step)


def _scalars(summary: bytes) -> Iterator[tuple[str, float]]:
    """The tag and the value of each scalar in a Summary."""
    for number, content in protobuf.fields(summary):
        if number != _SUMMARY_VALUE:
            continue
        fields = dict(protobuf.fields(content))
        tag = fields.get(_VALUE_TAG, b"").decode(errors="replace")
        if _VALUE_SIMPLE in fields:
            value = struct.unpack("<f", fields[_VALUE_SIMPLE])[0]
        else:
            value = _scalar_in_tensor(fields.get(_VALUE_TENSOR, b""))
        if value is not None:
            yield tag, value


def _scalar_in_tensor(tensor: bytes) -> float | None:
    """None unless the TensorProto holds exactly one float or double."""
    fields = dict(protobuf.fields(tensor))
    struct_format = _STRUCT_FORMAT_BY_DTYPE.get(fields.get(_TENSOR_DTYPE, 0))
    packed = fields.get(_TENSOR_CONTENT) or fields.get(_TENSOR_FLOATS) or fields.get(_TENSOR_DOUBLES) or b""
    if struct_format is None or len(packed) != struct.calcsize(struct_format):
        return None
    return struct.unpack(struct_format, packed)[0]

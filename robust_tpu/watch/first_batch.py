"""A digest of the first batch that is trained on. If a resumed job has the same one, its input has begun again."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from typing import Any, Iterator

from ..base import heartbeat
from ..base.output import Outbox

_MAX_ARRAYS = 4  # Only so many of a step's last arguments are read,
_DIGESTED_ELEMENTS = 1024  # and only the beginning of each.
_MIN_ARRAY_SIZE = 3  # A smaller array may be a random key or a counter.
_MAX_ARRAY_SIZE = 1 << 24
_UNREADABLE = 0  # The digest of an array that cannot be read.


class FirstBatch:
    """Finds the batch among a training step's last arguments: it is what differs between the first two calls.

    The weights differ too. That does no harm, because after a resume they are not what they were at the start.
    """

    def __init__(self) -> None:
        self.calls_wanted = 2  # How many more calls of the training step should be offered.
        self._first_digests: list[int] | None = None
        self._batch_positions: list[int] = []  # Which of the arrays make up the batch.
        self._has_recurred = False
        self._reader = Outbox()  # Arrays are read on its thread, so that no step waits for the device.

    def offer(self, arguments: Any, is_in_epoch_loop: bool) -> None:
        """Take the arguments of one call of the training step."""
        self.calls_wanted -= 1
        with contextlib.suppress(Exception):  # Arguments of any kind must pass.
            last_arrays = list(_arrays_in(arguments))[-_MAX_ARRAYS:]
            kept = [_safe_to_keep(array) for array in last_arrays]
            self._reader.put(self._read, kept, is_in_epoch_loop)

    def note_save(self) -> None:
        """Ask for one more call. If the first batch comes next, a job that resumes from this save rightly meets it."""
        wanted = 1 if self._batch_positions else 0
        self.calls_wanted = max(self.calls_wanted, wanted)

    def _read(self, arrays: list[Any], is_in_epoch_loop: bool) -> None:
        digests = [_digest(array) for array in arrays]
        if self._first_digests is None:
            self._first_digests = digests
        elif not self._batch_positions:
            self._report_first_batch(self._first_digests, digests, is_in_epoch_loop)
        else:
            self._report_recurrence(self._first_digests, digests)

    def _report_first_batch(self, first_digests: list[int], second_digests: list[int], is_in_epoch_loop: bool) -> None:
        positions = []
        for position, (first, second) in enumerate(zip(first_digests, second_digests)):
            if first != second and _UNREADABLE not in (first, second):
                positions.append(position)
        self._batch_positions = positions
        batch = [first_digests[position] for position in positions]
        heartbeat.report_lifecycle(first_batch=batch or None, batch_may_recur=is_in_epoch_loop or None)

    def _report_recurrence(self, first_digests: list[int], digests: list[int]) -> None:
        """Report whether the first batch has ever come right after a save."""
        for position in self._batch_positions:
            if position < len(digests) and digests[position] == first_digests[position]:
                self._has_recurred = True
        heartbeat.report_lifecycle(batch_may_recur=self._has_recurred)

    def reset(self) -> None:
        """Start afresh in a forked child, which does not have the reader's thread."""
        vars(self).update(vars(FirstBatch()))


def _arrays_in(value: Any) -> Iterator[Any]:
    """The arrays in a nested structure that have a size which a batch could have."""
    if isinstance(value, dict):
        for item in value.values():
            yield from _arrays_in(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _arrays_in(item)
    elif hasattr(value, "__array__"):
        size = sys.modules["numpy"].prod(tuple(value.shape))
        if _MIN_ARRAY_SIZE <= size <= _MAX_ARRAY_SIZE:
            yield value


def _safe_to_keep(array: Any) -> Any:
    """A loader may reuse a NumPy array for its next batch, so the part to be digested is copied."""
    if isinstance(array, sys.modules["numpy"].ndarray):
        return array.flat[:_DIGESTED_ELEMENTS]
    return array


def _digest(array: Any) -> int:
    with contextlib.suppress(Exception):  # For example, the array has been donated.
        if hasattr(array, "addressable_shards"):  # The other shards of a JAX array may be on other hosts.
            array = array.addressable_shards[0].data
        values = sys.modules["numpy"].asarray(array).flat[:_DIGESTED_ELEMENTS]
        if not values.dtype.hasobject:
            return zlib.crc32(values.tobytes())
    return _UNREADABLE


first_batch = FirstBatch()
os.register_at_fork(after_in_child=first_batch.reset)

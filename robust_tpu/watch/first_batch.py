"""A digest of the first batch that is trained on. If a resumed job has the same one, its input has begun again."""

from __future__ import annotations

import contextlib
import os
import sys
import zlib
from typing import Any, Iterator

from ..base import heartbeat
from ..base.output import Outbox

_ELEMENTS, _MOST_ARRAYS = 1024, 4
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 3, 1 << 24  # A smaller one may be a key or a counter.


class FirstBatch:
    """The batch is among a step's last arguments, and differs between its first two calls.

    Weights differ too, but are not the same after a resume.
    """

    def __init__(self) -> None:
        self.calls_wanted = 2
        self._first: list[int] | None = None
        self._batch_at: list[int] = []  # Which of the arrays.
        self._has_recurred = False
        self._reader = Outbox()  # An array on a device is read on its thread.

    def offer(self, arguments: Any, is_in_epoch_loop: bool) -> None:
        self.calls_wanted -= 1
        with contextlib.suppress(Exception):  # Arguments of any kind must pass.
            arrays = list(map(_detached, list(_arrays(arguments))[-_MOST_ARRAYS:]))
            self._reader.put(self._read, arrays, is_in_epoch_loop)

    def note_save(self) -> None:
        """A job that resumes from this save may rightly meet the first batch again, if that comes next."""
        self.calls_wanted = max(self.calls_wanted, bool(self._batch_at))

    def _read(self, arrays: list[Any], is_in_epoch_loop: bool) -> None:
        digests = list(map(_digest, arrays))
        if self._first is None:
            self._first = digests
        elif not self._batch_at:
            self._batch_at = [
                at for at, pair in enumerate(zip(self._first, digests)) if pair[0] != pair[1] and all(pair)
            ]
            batch = [self._first[at] for at in self._batch_at]
            heartbeat.report_lifecycle(first_batch=batch or None, batch_may_recur=is_in_epoch_loop or None)
        else:
            self._has_recurred |= any(digests[at : at + 1] == [self._first[at]] for at in self._batch_at)
            heartbeat.report_lifecycle(batch_may_recur=self._has_recurred)


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays(item)
    elif hasattr(value, "__array__") and _FEWEST_ELEMENTS <= _size(value) <= _MOST_ELEMENTS:
        yield value


def _size(array: Any) -> int:
    return sys.modules["numpy"].prod(tuple(array.shape))


def _detached(array: Any) -> Any:
    """A loader may reuse a NumPy array for its next batch."""
    return array.flat[:_ELEMENTS] if isinstance(array, sys.modules["numpy"].ndarray) else array


def _digest(array: Any) -> int:
    """0 if it cannot be read, as when it has been donated."""
    with contextlib.suppress(Exception):
        local = array.addressable_shards[0].data if hasattr(array, "addressable_shards") else array
        values = sys.modules["numpy"].asarray(local).flat[:_ELEMENTS]
        return 0 if values.dtype.hasobject else zlib.crc32(values.tobytes())
    return 0


first_batch = FirstBatch()
os.register_at_fork(after_in_child=lambda: vars(first_batch).update(vars(FirstBatch())))

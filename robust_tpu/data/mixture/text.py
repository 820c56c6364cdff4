"""Mixing the rows of text datasets, in NumPy."""

from __future__ import annotations

import itertools
from typing import Iterator, Sequence

import numpy as np

from ...base.arrays import Array
from ..batches import Share
from ..text.batches import Batch, Spec, TextBatches, TokenBatches, batches_at_once
from .batches import MixedBatches

_CHOICES_AT_ONCE = 1 << 16  # Sources times steps times rows.
_ID_KEYS = ("token_ids", "next_token_id")


class MixedText(MixedBatches[TextBatches], TokenBatches):
    def spec(self, share: Share) -> Spec:
        return self._sources[0].spec(share)

    def read(self, share: Share, start_step: int) -> Iterator[Batch]:
        schedule = self.schedule(share)
        sources = range(len(self._sources))
        used = np.array([schedule.used(source, start_step)[share.rows] for source in sources])
        rings = _Rings(self._sources, share, first_batches=used.min(axis=1).tolist())
        group = batches_at_once(share)
        planned_steps = max(_CHOICES_AT_ONCE // (used.size * group), 1) * group
        for first in range(start_step, schedule.steps, planned_steps):
            steps = slice(first, first + planned_steps)
            wanted = np.array([schedule.fills(source, steps, share.rows) for source in sources])
            yield from _mix(rings, wanted, used, group)
            used += wanted.sum(axis=1)


def _mix(rings: _Rings, wanted: Array, used: Array, group: int) -> Iterator[Batch]:
    """Mix `group` steps at a time.

    `wanted` says by source, step and row where a row is from. `used` has each row's next batch of each source.
    """
    used_after = used[:, None] + np.cumsum(wanted, axis=1)
    numbers = used_after - wanted
    firsts = np.arange(0, wanted.shape[1], group)
    # By source and group, the range of batches that the group draws on.
    begins = numbers[:, firsts].min(axis=2)
    ends = np.maximum.reduceat(used_after.max(axis=2), firsts, axis=1)
    overshoot = group - 1  # A source gives up to a group of batches at a time.
    rings.reserve(((ends - begins).max(axis=1) + overshoot).tolist())
    places = rings.places(wanted.argmax(axis=0), (numbers * wanted).sum(axis=0))
    for first, group_ends in zip(firsts.tolist(), ends.T.tolist()):
        rings.read_until(group_ends)
        yield from rings.take(places[first : first + group])


class _Rings:
    """A ring buffer of each source's latest batches, since rows draw on a source at their own pace.

    For each key, all rings lie in one array, so that a single lookup gives a mixed batch.
    """

    def __init__(self, sources: Sequence[TextBatches], share: Share, first_batches: list[int]) -> None:
        self._readers = [source.stacks(share, first) for source, first in zip(sources, first_batches)]
        self._read = first_batches  # The number of each source's next batch.
        self._spec = sources[0].spec(share)
        self._rows = share.batch_size
        self._id_type = np.result_type(*(source.encoder.id_type for source in sources))  # Narrow ids copy faster.
        self._sizes = [0] * len(sources)
        self._starts = [0] * len(sources)
        self._arrays: Batch = {}
        self._blanks: Batch = {}  # bilm's batches have keys that hold None.

    def reserve(self, sizes: list[int]) -> None:
        """Make each source's ring hold at least so many batches."""
        old_arrays = self._arrays
        old_sizes = self._sizes
        old_starts = self._starts
        self._sizes = [max(size, old, 1) for size, old in zip(sizes, old_sizes)]
        if self._sizes == old_sizes:
            return
        *self._starts, total = itertools.accumulate([0, *self._sizes])
        self._arrays = {key: self._allocate(key, total) for key in self._spec}
        for source, (size, start) in enumerate(zip(old_sizes, old_starts)):
            numbers = np.arange(self._read[source] - size, self._read[source])
            for key, old in old_arrays.items():
                self._arrays[key][self._slots(source, numbers)] = old[start + numbers % size]

    def places(self, sources: Array, numbers: Array) -> Array:
        """From each row's source and batch, by step and row, its place among all rows of the rings."""
        return self._slots(sources, numbers) * self._rows + np.arange(self._rows)

    def read_until(self, ends: list[int]) -> None:
        for source, end in enumerate(ends):
            while self._read[source] < end:
                self._append(source, next(self._readers[source]))

    def take(self, places: Array) -> list[Batch]:
        batches = [self._blanks.copy() for _ in range(len(places))]
        for key, array in self._arrays.items():
            dtype, _ = self._spec[key]
            all_rows = array.reshape(-1, *array.shape[2:])
            taken = all_rows.take(places, axis=0).astype(dtype, copy=False)
            for batch, rows in zip(batches, taken):
                batch[key] = rows
        return batches

    def _allocate(self, key: str, batches: int) -> Array:
        dtype, shape = self._spec[key]
        stored_type = self._id_type if key.startswith(_ID_KEYS) else dtype
        return np.empty((batches, *shape), stored_type)

    def _append(self, source: int, stack: Batch) -> None:
        count = len(stack["token_ids"])
        start = self._starts[source]
        size = self._sizes[source]
        slot = self._read[source] % size
        before_wrap = min(count, size - slot)
        for key, array in self._arrays.items():
            array[start + slot : start + slot + before_wrap] = stack[key][:before_wrap]
            if before_wrap < count:
                array[start : start + count - before_wrap] = stack[key][before_wrap:]
        self._read[source] += count
        if len(stack) > len(self._spec):
            self._blanks = {key: None for key in stack if key not in self._spec}

    def _slots(self, sources: Array | int, numbers: Array) -> Array:
        return np.take(self._starts, sources) + numbers % np.take(self._sizes, sources)

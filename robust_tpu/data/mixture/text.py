"""Mixing the rows of text datasets, in NumPy."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Iterator, Sequence

import numpy as np

from ...base.arrays import Array
from ..batches import Share
from ..text.batches import Batch, Spec, TextBatches, TokenBatches
from .batches import MixedBatches

_TOKENS_AT_ONCE = 1 << 15  # Small batches are mixed in groups.
_CHOICES_AT_ONCE = 1 << 16  # Sources times steps times rows.
_ID_KEYS = ("token_ids", "next_token_id")


class MixedText(MixedBatches[TextBatches], TokenBatches):
    def spec(self, share: Share) -> Spec:
        return self._sources[0].spec(share)

    def read(self, share: Share, start_step: int) -> Iterator[Batch]:
        schedule, sources = self.schedule(share), range(len(self._sources))
        used = np.array([schedule.used(source, start_step)[share.rows] for source in sources])
        viewed = [dataclasses.replace(source, gives_views=True) for source in self._sources]
        rings = _Rings(viewed, share, used.min(axis=1).tolist())
        group = max(_TOKENS_AT_ONCE // (share.batch_size * share.num_steps), 1)
        planned = max(_CHOICES_AT_ONCE // (used.size * group), 1) * group
        for first in range(start_step, schedule.steps, planned):
            steps = slice(first, first + planned)
            wanted = np.array([schedule.fills(source, steps, share.rows) for source in sources])
            yield from _mix(rings, wanted, used, group)
            used += wanted.sum(axis=1)


def _mix(rings: _Rings, wanted: Array, used: Array, group: int) -> Iterator[Batch]:
    """`wanted` says by source, step and row where a row is from. `used` has each row's next batch of each source."""
    used_after = used[:, None] + np.cumsum(wanted, axis=1)
    numbers = used_after - wanted
    firsts = np.arange(0, wanted.shape[1], group)
    ends = np.maximum.reduceat(used_after.max(axis=2), firsts, axis=1)  # By source and group, the batches to have read.
    oldest = numbers[:, firsts].min(axis=2)
    rings.reserve((ends - oldest).max(axis=1).tolist())
    places = rings.places(wanted.argmax(axis=0), (numbers * wanted).sum(axis=0))
    for first, group_ends in zip(firsts.tolist(), ends.T.tolist()):
        rings.read_until(group_ends)
        yield from rings.take(places[first : first + group])


class _Rings:
    """Each source's latest batches, since rows take from them at their own pace. All rings lie in one array a key."""

    def __init__(self, sources: Sequence[TextBatches], share: Share, first_batches: list[int]) -> None:
        self._readers = [source.read(share, first) for source, first in zip(sources, first_batches)]
        self._read = first_batches  # The number of each source's next batch.
        self._spec, self._rows = sources[0].spec(share), share.batch_size
        id_type = np.result_type(*(source.encoder.view_type for source in sources))  # Narrow ids are copied faster.
        self._types = {key: id_type if key.startswith(_ID_KEYS) else dtype for key, (dtype, _) in self._spec.items()}
        self._sizes, self._starts = [0] * len(sources), [0] * len(sources)
        self._arrays: Batch = {}
        self._blanks: Batch = {}  # bilm's batches have keys that hold None.

    def reserve(self, sizes: list[int]) -> None:
        """Make the rings hold at least so many batches."""
        old_arrays, old_sizes, old_starts = self._arrays, self._sizes, self._starts
        self._sizes = [max(size, old, 1) for size, old in zip(sizes, old_sizes)]
        if self._sizes == old_sizes:
            return
        *self._starts, total = itertools.accumulate([0, *self._sizes])
        self._arrays = {key: np.empty((total, *shape), self._types[key]) for key, (_, shape) in self._spec.items()}
        for source, (size, start) in enumerate(zip(old_sizes, old_starts)):
            numbers = np.arange(self._read[source] - size, self._read[source])
            for key, old in old_arrays.items():
                self._arrays[key][self._slots(source, numbers)] = old[start + numbers % size]

    def places(self, sources: Array, numbers: Array) -> Array:
        """From each row's source and batch, by step and row, its place among all rows of the rings."""
        return self._slots(sources, numbers) * self._rows + np.arange(self._rows)

    def read_until(self, ends: list[int]) -> None:
        arrays = list(self._arrays.items())
        for source, end in enumerate(ends):
            start, size = self._starts[source], self._sizes[source]
            for number, batch in zip(range(self._read[source], end), self._readers[source]):
                slot = start + number % size
                for key, array in arrays:
                    array[slot] = batch[key]
            if end > self._read[source]:
                self._read[source] = end
                self._blanks = {key: None for key in batch if key not in self._spec}

    def take(self, places: Array) -> list[Batch]:
        batches = [self._blanks.copy() for _ in range(len(places))]
        for key, array in self._arrays.items():
            all_rows = array.reshape(-1, *array.shape[2:])
            taken = all_rows.take(places, axis=0).astype(self._spec[key][0], copy=False)
            for batch, rows in zip(batches, taken):
                batch[key] = rows
        return batches

    def _slots(self, sources: Array | int, numbers: Array) -> Array:
        return np.take(self._starts, sources) + numbers % np.take(self._sizes, sources)

"""Mixing the rows of text datasets, in NumPy."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from ..base.arrays import Array
from ..corpus.batches import Batch, Spec, TokenBatches
from ..data.batches import Share
from .batches import MixedBatches

_TOKENS_AT_ONCE = 1 << 15  # Small batches are mixed several at a time.


class MixedText(MixedBatches[TokenBatches], TokenBatches):
    def spec(self, share: Share) -> Spec:
        return self._sources[0].spec(share)

    def read(self, share: Share, start_step: int) -> Iterator[Batch]:
        schedule, spec = self.schedule(share), self.spec(share)
        queues = [
            _RowQueues(source, share, schedule.used(number, start_step)[share.rows])
            for number, source in enumerate(self._sources)
        ]
        at_once = max(_TOKENS_AT_ONCE // (share.batch_size * share.num_steps), 1)
        for first in range(start_step, schedule.steps, at_once):
            count = min(at_once, schedule.steps - first)
            mixed = _empty(spec, count)
            keys: Batch = {}
            for number, queue in enumerate(queues):
                queue.fill(mixed, schedule.fills(number, slice(first, first + count), share.rows))
                keys.update(queue.keys)
            for arrays in zip(*mixed.values()):
                yield {**keys, **dict(zip(mixed, arrays))}


class _RowQueues:
    """A source's batches, from which each row takes at its own pace. A ring holds those that some row still needs."""

    def __init__(self, source: TokenBatches, share: Share, used: Array) -> None:
        self._used = used  # For each row, the number of its next batch.
        self._read = int(used.min())  # The number of the next batch from the source.
        self._batches = source.read(share, self._read)
        self._spec = source.spec(share)
        self._capacity = 0
        self._ring = _empty(self._spec, 0)
        self.keys: Batch = {}  # Those of the source's batches. bilm's have some that hold None.

    def fill(self, mixed: Batch, wanted: Array) -> None:
        """Put the next rows where `wanted`, by step and row, is true."""
        steps, rows = np.nonzero(wanted)
        if not len(steps):
            return
        used = self._used + np.cumsum(wanted, axis=0)
        self._read_until(int(used[-1].max()))
        self._used = used[-1]
        slots = (used[steps, rows] - 1) % self._capacity
        for key, array in mixed.items():
            array[steps, rows] = self._ring[key][slots, rows]

    def _read_until(self, end: int) -> None:
        oldest = int(self._used.min())
        if end - oldest > self._capacity:
            self._grow(oldest, 2 * (end - oldest))
        for number, batch in zip(range(self._read, end), self._batches):
            for key, ring in self._ring.items():
                ring[number % self._capacity] = batch[key]
            self.keys = self.keys or dict.fromkeys(batch)
        self._read = end

    def _grow(self, oldest: int, capacity: int) -> None:
        larger = _empty(self._spec, capacity)
        for number in range(oldest, self._read):
            for key, ring in self._ring.items():
                larger[key][number % capacity] = ring[number % self._capacity]
        self._ring, self._capacity = larger, capacity


def _empty(spec: Spec, batches: int) -> Batch:
    return {key: np.empty((batches, *shape), dtype) for key, (dtype, shape) in spec.items()}

"""Which record goes where. This is fixed permanently: resumed jobs depend on it.

An epoch permutes the shards, joins them into a ring, and begins at a random record. The ring is cut into lanes, and
each lane gives the same number of rows to every global batch. If the batch size allows too few lanes, a lane reads
several strands of its stretch in turn. Last, the records are permuted within each window of a lane.

The first order has about a lane for each shard. The wide one has up to 256, however few the shards, and neighbouring
lanes read stretches that are far apart.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...base.arrays import Array
from ...base.extras import tensorflow
from ..golden import spread

SHUFFLE_WINDOW = 32_768
FEWEST_READERS = 16
_MOST_READERS = 64
_SHARDS_A_READER = 4
WIDE = "wide"
WIDE_LANES = 256
_ORDERED_WINDOW = 1024
SHARDS, ROTATION, ROWS = range(3)  # What a random key is drawn for.
_KEY_BITS = 31


class Order(NamedTuple):
    shuffle: bool
    seed: int
    window: int  # In records, over all lanes.
    is_wide: bool = False

    def __str__(self) -> str:
        if not self.shuffle:
            return "as stored"
        return f"seed={self.seed}, shuffle_window={self.window}" + (f", shuffle={WIDE!r}" if self.is_wide else "")


class Layout(NamedTuple):
    """How an epoch's records fill global batches of `rows`."""

    records: int
    rows: int
    padded: bool
    lanes: int
    strands: int  # In each lane.
    window_steps: int
    is_wide: bool = False

    @classmethod
    def of(cls, records: int, shards: int, rows: int, padded: bool, order: Order) -> Layout:
        """Reading at more places mixes better, but without offsets each must skip half a shard to begin."""
        if not order.shuffle:
            return cls(records, rows, padded, 1, 1, _ceil(_ORDERED_WINDOW, rows))
        if order.is_wide:
            readers = _MOST_READERS
            most_lanes = WIDE_LANES
        else:
            readers = most_lanes = min(shards, max(FEWEST_READERS, min(shards // _SHARDS_A_READER, _MOST_READERS)))
        lanes = max(count for count in range(1, most_lanes + 1) if rows % count == 0)
        strands = _ceil(readers, lanes)
        window_steps = _ceil(order.window, rows * strands) * strands
        return cls(records, rows, padded, lanes, strands, window_steps, order.is_wide)

    @property
    def steps(self) -> int:
        return _ceil(self.records, self.rows) if self.padded else self.records // self.rows

    @property
    def dropped(self) -> int:
        return 0 if self.padded else self.records % self.rows

    @property
    def windows(self) -> int:
        return _ceil(self.steps, self.window_steps)

    @property
    def lane_rows(self) -> int:
        return self.rows // self.lanes

    def lanes_of(self, rows: slice) -> range:
        """The lanes that fill these rows of the global batch."""
        return range(rows.start // self.lane_rows, _ceil(rows.stop, self.lane_rows))

    @property
    def lane_lengths(self) -> Array:
        """In records. They differ only if the last batch is short of records."""
        before_last = (self.steps - 1) * self.lane_rows
        in_last = self.records - self.dropped - before_last * self.lanes
        first_rows = np.arange(self.lanes, dtype=np.int64) * self.lane_rows
        return before_last + np.clip(in_last - first_rows, 0, self.lane_rows)

    @property
    def lane_starts(self) -> Array:
        """Where on the ring each lane's stretch begins."""
        places = spread(self.lanes) if self.is_wide else np.arange(self.lanes)
        lengths = self.lane_lengths[np.argsort(places)]
        return (np.cumsum(lengths) - lengths)[places]


def random_keys(seed: int, epoch: Any, purpose: int, numbers: Any) -> Any:
    """A non-negative int64 for each number. TensorFlow's own random ops differ between its versions."""
    tf = tensorflow()
    state = _int64(seed)
    for branch in (epoch, tf.constant(purpose, tf.int64), numbers):
        state = _splitmix64(state, branch)
    return _shifted(state, 1)


def permutation(keys: Any, is_last: Any = None) -> Any:
    """The places along the last axis by falling key, and then those where `is_last` holds, in their order."""
    tf = tensorflow()
    size = tf.shape(keys)[-1]
    places = tf.cast(tf.range(size), tf.int64) + tf.zeros_like(keys)
    distinct = _shifted(keys, 63 - _KEY_BITS) * 2**_KEY_BITS + places  # So that no sort has a tie to break.
    if is_last is not None:
        distinct = tf.raw_ops.SelectV2(condition=is_last, t=-1 - places, e=distinct)
    return tf.math.top_k(distinct, size).indices


def _splitmix64(state: Any, counter: Any) -> Any:
    """In wrapping int64 arithmetic, as TensorFlow 1 has few kernels for uint64."""
    xor = tensorflow().bitwise.bitwise_xor
    mixed = (counter + 1) * _int64(0x9E3779B97F4A7C15) + state
    mixed = xor(mixed, _shifted(mixed, 30)) * _int64(0xBF58476D1CE4E5B9)
    mixed = xor(mixed, _shifted(mixed, 27)) * _int64(0x94D049BB133111EB)
    return xor(mixed, _shifted(mixed, 31))


def _shifted(value: Any, bits: int) -> Any:
    """A logical shift to the right."""
    bitwise = tensorflow().bitwise
    return bitwise.bitwise_and(bitwise.right_shift(value, _int64(bits)), _int64(2 ** (64 - bits) - 1))


def _int64(value: int) -> Any:
    tf = tensorflow()
    return tf.constant((value + 2**63) % 2**64 - 2**63, tf.int64)


def _ceil(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)

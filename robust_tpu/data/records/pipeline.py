"""A host's serialized records in the order of `schedule`, from plain tf.data ops, which run on a remote host too."""

from __future__ import annotations

import inspect
import os
from typing import Any, Callable, Sequence

import numpy as np

from ...base.extras import is_tensorflow_2, tensorflow
from ...datafiles import tfrecord
from ..batches import Share
from . import schedule
from .schedule import Layout, Order
from .shards import RecordShard


class Pipeline:
    """Builds the datasets. Below, a window's number counts through all epochs, and every number is an int64 tensor."""

    def __init__(self, shards: Sequence[RecordShard], layout: Layout, order: Order, share: Share, epochs: int) -> None:
        self._layout = layout
        self._order = order
        self._share = share
        self._epochs = epochs
        self._files = _Files(shards)
        self._lanes = layout.lanes_of(share.rows)

    def batches(self, start_step: Any) -> Any:
        return self.windows(start_step).flat_map(as_is(_batches_of))

    def windows(self, start_step: Any) -> Any:
        """For each window, its records and its picks: by step and row, the index of the record that goes there."""
        tf = tensorflow()
        layout = self._layout
        lanes = self._lanes
        first = self.window_of(start_step)
        skipped_steps = start_step % layout.steps % layout.window_steps

        def with_picks(number: Any, records: Any) -> tuple[Any, Any]:
            picks = self._picks(number, tf.shape(records)[1])
            is_first = tf.cast(tf.equal(number, first), tf.int64)
            return tf.reshape(records, [-1]), picks[is_first * skipped_steps :]

        parts = _side_by_side(lanes, lambda lane: self._lane_windows(lane, first))
        numbers = _range(first, self._epochs * layout.windows)
        return tf.data.Dataset.zip((numbers, parts.batch(len(lanes), drop_remainder=True))).map(as_is(with_picks))

    def window_of(self, step: Any) -> Any:
        layout = self._layout
        return step // layout.steps * layout.windows + step % layout.steps // layout.window_steps

    def weights(self, start_step: Any) -> Any:
        """For each batch, 1 for a row with a record and 0 for one of padding."""
        tf = tensorflow()
        layout = self._layout
        rows = self._share.rows

        def weigh(step: Any) -> Any:
            places = step % layout.steps * layout.rows + np.arange(rows.start, rows.stop, dtype=np.int64)
            return tf.cast(places < layout.records, tf.float32)

        return _range(start_step, self._epochs * layout.steps).map(as_is(weigh))

    def _lane_windows(self, lane: Any, first: Any) -> Any:
        """One lane's records for each window, from number `first` on."""
        tf = tensorflow()
        layout = self._layout
        first_epoch = first // layout.windows
        first_window = first % layout.windows
        size = layout.window_steps * layout.lane_rows

        def of_epoch(epoch: Any) -> Any:
            skipped = tf.cast(tf.equal(epoch, first_epoch), tf.int64) * first_window * size
            return self._lane(lane, epoch, skipped).batch(min(size, layout.steps * layout.lane_rows))

        return _range(first_epoch, self._epochs).flat_map(as_is(of_epoch))

    def _lane(self, lane: Any, epoch: Any, skipped: Any) -> Any:
        """A lane that is short of records reads on past its end: those records are the padding."""
        tf = tensorflow()
        layout = self._layout
        strands = self._layout.strands
        start = tf.gather(layout.lane_starts, lane)
        length = tf.gather(layout.lane_lengths, lane)
        shards, rotation = self._ring(epoch)

        def strand(number: Any) -> Any:
            first = start + number * (length // strands) + tf.minimum(number, length % strands)
            count = (layout.steps * layout.lane_rows - number + strands - 1) // strands
            return self._files.stretch(shards, rotation + first + skipped // strands, count - skipped // strands)

        if strands == 1:
            return strand(tf.constant(0, tf.int64))
        return _range(0, strands).interleave(as_is(strand), cycle_length=strands)

    def _ring(self, epoch: Any) -> tuple[Any, Any]:
        """The epoch's order of the shards, and the record that it begins at."""
        tf = tensorflow()
        seed = self._order.seed
        numbers = tf.range(self._files.count, dtype=tf.int64)
        if not self._order.shuffle:
            return numbers, 0
        shards = schedule.permutation(schedule.random_keys(seed, epoch, schedule.SHARDS, numbers))
        return shards, schedule.random_keys(seed, epoch, schedule.ROTATION, numbers[0]) % self._layout.records

    def _picks(self, number: Any, size: Any) -> Any:
        """For a window that has `size` records of each of this host's lanes, one lane after another."""
        tf = tensorflow()
        layout = self._layout
        lanes = self._lanes
        picks = self._shuffled(number, size) if self._order.shuffle else tf.range(size)[None]
        picks = tf.reshape(picks + size * tf.range(len(lanes))[:, None], [len(lanes), -1, layout.lane_rows])
        picks = tf.reshape(tf.transpose(picks, [1, 0, 2]), [-1, len(lanes) * layout.lane_rows])
        first = self._share.rows.start - lanes.start * layout.lane_rows
        return picks[:, first : first + self._share.batch_size]

    def _shuffled(self, number: Any, size: Any) -> Any:
        tf = tensorflow()
        layout = self._layout
        lanes = tf.constant(list(self._lanes), tf.int64)[:, None]
        first = number % layout.windows * (layout.window_steps * layout.lane_rows)
        places = first + tf.cast(tf.range(size), tf.int64)[None]
        keys = schedule.random_keys(
            self._order.seed, number // layout.windows, schedule.ROWS, places * layout.lanes + lanes
        )
        return schedule.permutation(keys, places >= tf.gather(layout.lane_lengths, lanes))


def _batches_of(records: Any, picks: Any) -> Any:
    tf = tensorflow()
    return tf.data.Dataset.from_tensor_slices(picks).map(as_is(lambda indices: tf.gather(records, indices)))


class _Files:
    """The shards as tensors."""

    def __init__(self, shards: Sequence[RecordShard]) -> None:
        tf = tensorflow()
        self.count = len(shards)
        self._total = sum(shard.records for shard in shards)
        self._paths = tf.constant([os.fsencode(shard.path) for shard in shards])
        self._kinds = tf.constant([shard.compression for shard in shards])
        self._records = tf.constant([shard.records for shard in shards], tf.int64)
        marks = [shard.marks for shard in shards]
        if not tfrecord.can_seek():
            marks = [some[:1] for some in marks]
        starts = np.cumsum([0, *map(len, marks)])
        self._marks = tf.constant(np.concatenate(marks), tf.int64)
        facts = [(shard.first, shard.stride, start, len(some)) for shard, start, some in zip(shards, starts, marks)]
        self._facts = tf.constant(np.array(facts, np.int64))

    def stretch(self, order: Any, start: Any, count: Any) -> Any:
        """`count` records from number `start` of the ring in which the shards stand in `order`."""
        tf = tensorflow()
        sizes = tf.gather(self._records, order)
        ends = tf.cumsum(sizes)

        def place_of(record: Any) -> Any:
            laps = record // self._total
            return laps * self.count + tf.reduce_sum(tf.cast(ends <= record % self._total, tf.int64))

        def read(place: Any) -> Any:
            end = place // self.count * self._total + ends[place % self.count]
            begin = end - sizes[place % self.count]
            first = tf.maximum(start, begin)
            return self._read(order[place % self.count], first - begin, tf.minimum(start + count, end) - first)

        return _range(place_of(start), place_of(start + count - 1) + 1).flat_map(as_is(read))

    def _read(self, shard: Any, skip: Any, count: Any) -> Any:
        tf = tensorflow()
        first, stride, marks_start, marks = tf.unstack(self._facts[shard])
        mark = tf.minimum((first + skip) // stride, marks - 1)
        offset = self._marks[marks_start + mark] if tfrecord.can_seek() else None
        path = self._paths[shard]
        records = tfrecord.open_file(path, self._kinds[shard], offset).skip(first + skip - mark * stride)
        return records.concatenate(tf.data.Dataset.from_tensors(path).map(as_is(_ended_early))).take(count)


def _ended_early(path: Any) -> Any:
    """Without this, a file that has shrunk would silently shift every later record."""
    tf = tensorflow()
    fault = "has fewer records than when it was scanned. Put the file back and resume, or start a new run."
    text = tf.strings.join(["CorpusError:", path, fault], " ")
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.equal(path, ""), data=[text])]):
        return tf.identity(path)


def _side_by_side(lanes: range, dataset_of: Callable[[Any], Any]) -> Any:
    """An element of each lane in turn, read in parallel."""
    tf = tensorflow()
    numbers = _range(lanes.start, lanes.stop)
    count = len(lanes)
    if is_tensorflow_2():
        return numbers.interleave(
            as_is(dataset_of), count, num_parallel_calls=tf.data.experimental.AUTOTUNE, **in_order()
        )
    # TensorFlow 1.15's newer op can crash the process when a session closes before the data has ended.
    interleave = inspect.unwrap(tf.data.experimental.parallel_interleave)  # No deprecation warning.
    return numbers.apply(interleave(as_is(dataset_of), count, buffer_output_elements=1, prefetch_input_elements=0))


def in_order() -> dict[str, bool]:
    """For a parallel op, whatever options the user sets."""
    return {"deterministic": True} if is_tensorflow_2() else {}


def _range(start: Any, stop: Any) -> Any:
    return tensorflow().data.Dataset.range(start, stop)


def as_is(function: Callable[..., Any]) -> Callable[..., Any]:
    """AutoGraph has nothing to convert here, and takes a second to find that out."""
    convert = tensorflow().autograph.experimental.do_not_convert
    return convert()(lambda *arguments: function(*arguments))

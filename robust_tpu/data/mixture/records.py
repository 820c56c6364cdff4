"""Mixing the rows of record datasets, in plain tf.data ops, which run on a remote host too.

The steps are mixed in groups. Copying records is most of the cost, so a source hands over whole windows as it read
them, with the indices that would make its batches. A source's rows are numbered through all its batches.
"""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ...base import arguments
from ...base.extras import tensorflow
from ..batches import Share
from ..feed import Feed
from ..records import parsing
from ..records.batches import RecordBatches
from ..records.parsing import Parse
from ..records.pipeline import Pipeline, as_is
from .batches import MixedBatches
from .schedule import Schedule

_FEWEST_ROWS_AT_ONCE = 1024
_GROUPS_A_WINDOW = 4  # Large groups are faster, and the shuffle window says how much memory there is.


class MixedRecords(MixedBatches[RecordBatches]):
    def dataset(
        self, feed: Feed, parse: Parse | Sequence[Parse] | None, start_step: Any, for_estimator: bool = False
    ) -> Any:
        """As `RecordBatches.dataset`. One `parse` is applied after mixing, and a list of them before."""
        tf = tensorflow()
        share = feed.share
        start = tf.convert_to_tensor(start_step, tf.int64)
        if parse is None or callable(parse):
            serialized = self._mix(share, start, [None] * len(self._sources))
            data = parsing.parsed(feed.split(serialized), parse, share.batch_size // feed.pulls)
        else:
            data = feed.split(self._mix(share, start, self._one_each(parse)))
        return feed.finish(data, self.steps_left(share, start_step))

    def _one_each(self, parses: Any) -> Sequence[Parse]:
        if not isinstance(parses, (list, tuple)) or len(parses) != len(self._sources):
            rule = f"must be a function, or a list with one for each of the {len(self._sources)} sources"
            arguments.refuse("parse", type(parses).__name__, rule, "Pass one of those.")
        return parses

    def _group_steps(self, share: Share) -> int:
        window_steps = min(source.order.window for source in self._sources) // share.global_rows
        return max(window_steps // _GROUPS_A_WINDOW, _FEWEST_ROWS_AT_ONCE // share.batch_size, 1)

    def _mix(self, share: Share, start: Any, parses: Sequence[Parse | None]) -> Any:
        tf = tensorflow()
        schedule = self.schedule(share)
        group = self._group_steps(share)
        parts = []
        row_specs = {}
        for number, (source, parse) in enumerate(zip(self._sources, parses)):
            if not schedule.sizes[number].any():
                continue
            picker = _Picker(schedule, number, share, start, group)
            pipeline = source.pipeline(share)
            if parse is None:
                windows = _Windows.serialized(pipeline, picker.first_batch)
            else:
                batches = parsing.parsed(pipeline.batches(picker.first_batch), parse, share.batch_size)
                windows = _Windows.parsed(batches, _row_spec(batches, number), picker.first_batch, 2 * group)
            row_specs[number] = windows.row_spec
            parts.append(picker.pick(windows))
        row_spec = _require_same(row_specs)

        def stitch(*picked: Any) -> Any:
            places, rows = zip(*itertools.chain(*picked))

            def join(spec: Any, *pieces: Any) -> Any:
                return tf.reshape(tf.dynamic_stitch(places, pieces), [-1, share.batch_size, *spec.shape])

            return tf.nest.map_structure(join, row_spec, *rows)

        return tf.data.Dataset.zip(tuple(parts)).map(as_is(stitch)).prefetch(1).unbatch()


class _Windows(NamedTuple):
    """A source's batches, many at a time."""

    dataset: Any  # Of pairs: rows, and the index among them of each row of each batch in turn.
    row_spec: Any
    number_of: Callable[[Any], Any]  # From a batch's number to that of its window.

    @classmethod
    def serialized(cls, pipeline: Pipeline, first_batch: Any) -> _Windows:
        tf = tensorflow()
        windows = pipeline.windows(first_batch).map(as_is(lambda records, picks: (records, tf.reshape(picks, [-1]))))
        return cls(windows, tf.TensorSpec([], tf.string), pipeline.window_of)

    @classmethod
    def parsed(cls, batches: Any, row_spec: Any, first_batch: Any, size: int) -> _Windows:
        windows = batches.batch(size).map(as_is(lambda *window: _in_order(window, row_spec)))
        return cls(windows, row_spec, lambda batch: (batch - first_batch) // size)


class _Held(NamedTuple):
    """The rows of a source that are in memory. The latest window is kept as it came, which spares a copy of it."""

    first: Any  # The number of the first row.
    earlier: Any  # What is left of earlier windows, in order.
    latest: Any
    picks: Any  # The order of `latest`.


class _Picker:
    """Takes one source's rows for each group of steps. It does in tensors what `Schedule.used` and `fills` do."""

    def __init__(self, schedule: Schedule, source: int, share: Share, start: Any, group: int) -> None:
        tf = tensorflow()
        self._schedule = schedule
        self._start = start
        self._rows = share.batch_size
        self._places = schedule.places[share.rows]
        self._arcs = tf.constant(np.stack([schedule.starts[source], schedule.sizes[source]]))
        self._group = group
        self._used = self._used_at_start()
        self.first_batch = tf.reduce_min(self._used)

    def pick(self, windows: _Windows) -> Any:
        """For each group, two pairs of places that this source fills among the group's rows, and those rows."""
        tf = tensorflow()
        nothing = tf.nest.map_structure(lambda spec: tf.zeros([0, *spec.shape], spec.dtype), windows.row_spec)
        groups = tf.data.Dataset.range(self._start, self._schedule.steps, self._group)
        nothing_loaded = windows.number_of(self.first_batch) - 1
        plans = _scan(groups, (self._used, nothing_loaded), lambda state, step: self._plan(windows, state, step))
        turns = plans.flat_map(as_is(_turns))

        idle = tf.data.Dataset.from_tensors(nothing).map(as_is(lambda *rows: _in_order(rows, windows.row_spec)))
        choices = turns.map(as_is(lambda plan, is_last: tf.cast(plan["loads"], tf.int64)))
        fresh = inspect.unwrap(tf.data.experimental.choose_from_datasets)([idle.repeat(), windows.dataset], choices)
        held = _Held(self.first_batch * self._rows, nothing, nothing, tf.zeros([0], tf.int32))
        taken = _scan(tf.data.Dataset.zip((turns, fresh)), held, _take)
        return taken.filter(as_is(lambda is_last, picked: is_last)).map(as_is(lambda is_last, picked: picked))

    def _used_at_start(self) -> Any:
        tf = tensorflow()
        rows = self._schedule.rows
        starts, sizes = tf.unstack(tf.cast(self._arcs[:, : self._start], tf.int64), 2)

        def count(places: Any) -> Any:
            return tf.math.unsorted_segment_sum(tf.ones_like(places), places, 2 * rows)

        two_laps = tf.cumsum(count(starts) - count(starts + sizes))
        return tf.gather(two_laps, self._places) + tf.gather(two_laps, self._places + rows)

    def _plan(self, windows: _Windows, state: tuple[Any, Any], first_step: Any) -> tuple[Any, Any]:
        """What a group takes. The state is each row's next batch, and the number of the window loaded last."""
        tf = tensorflow()
        used, loaded = state
        arcs = tf.cast(self._arcs[:, first_step : first_step + self._group], tf.int64)
        wanted = (self._places - arcs[0][:, None]) % self._schedule.rows < arcs[1][:, None]
        taken = tf.cast(wanted, tf.int64)
        numbers = (used + tf.cumsum(taken, exclusive=True)) * self._rows + np.arange(self._rows, dtype=np.int64)
        places = tf.where(tf.reshape(wanted, [-1]))[:, 0]
        now_used = used + tf.reduce_sum(taken, axis=0)
        now_loaded = tf.maximum(loaded, windows.number_of(tf.reduce_max(now_used) - 1))
        plan = {
            "places": tf.cast(places, tf.int32),
            "numbers": tf.gather(tf.reshape(numbers, [-1]), places),
            "oldest": tf.reduce_min(used) * self._rows,
            "loads": now_loaded - loaded,
        }
        return (now_used, now_loaded), plan


def _turns(plan: dict[str, Any]) -> Any:
    """A turn loads at most one window. A group that needs several has as many turns, and takes its rows in the last."""
    tf = tensorflow()
    count = tf.maximum(plan["loads"], 1)
    turn = tf.data.Dataset.from_tensors({**plan, "loads": plan["loads"] > 0}).repeat(count)
    is_last = tf.data.Dataset.from_tensor_slices(tf.equal(tf.range(count), count - 1))
    return tf.data.Dataset.zip((turn, is_last))


def _take(held: _Held, element: tuple[Any, Any]) -> tuple[_Held, Any]:
    tf = tensorflow()
    (plan, is_last), window = element
    held = tf.compat.v1.cond(plan["loads"], lambda: _load(held, window, plan["oldest"]), lambda: held, strict=True)
    count = tf.size(plan["places"]) * tf.cast(is_last, tf.int32)
    numbers = plan["numbers"][:count] - held.first
    is_latest = tf.cast(numbers >= _length(held.earlier), tf.int32)
    earlier_places, latest_places = tf.dynamic_partition(plan["places"][:count], is_latest, 2)
    earlier_numbers, latest_numbers = tf.dynamic_partition(numbers, is_latest, 2)
    latest_indices = tf.gather(held.picks, latest_numbers - _length(held.earlier))
    from_earlier = earlier_places, _gather(held.earlier, earlier_numbers)
    from_latest = latest_places, _gather(held.latest, latest_indices)
    return held, (is_last, (from_earlier, from_latest))


def _load(held: _Held, window: tuple[Any, Any], oldest: Any) -> _Held:
    """Add a window, and drop the rows before number `oldest`."""
    tf = tensorflow()
    done = oldest - held.first
    done_of_latest = tf.maximum(done - _length(held.earlier), 0)
    rest = _gather(held.latest, held.picks[done_of_latest:])
    earlier = tf.nest.map_structure(lambda old, new: tf.concat([old[done:], new], 0), held.earlier, rest)
    return _Held(oldest, earlier, *window)


def _length(rows: Any) -> Any:
    tf = tensorflow()
    return tf.shape(tf.nest.flatten(rows)[0], out_type=tf.int64)[0]


def _gather(rows: Any, numbers: Any) -> Any:
    tf = tensorflow()
    return tf.nest.map_structure(lambda some: tf.gather(some, numbers), rows)


def _scan(dataset: Any, state: Any, function: Callable[[Any, Any], Any]) -> Any:
    scan = inspect.unwrap(tensorflow().data.experimental.scan)  # TensorFlow 1.15 has no method. No deprecation warning.
    return dataset.apply(scan(state, as_is(function)))


def _in_order(batches: Any, row_spec: Any) -> tuple[Any, Any]:
    """Stacked batches as a window whose rows are already in order."""
    tf = tensorflow()
    pairs = zip(tf.nest.flatten(batches), tf.nest.flatten(row_spec))
    rows = tf.nest.pack_sequence_as(row_spec, [tf.reshape(some, [-1, *spec.shape]) for some, spec in pairs])
    return rows, tf.range(tf.cast(_length(rows), tf.int32))


def _row_spec(batches: Any, source: int) -> Any:
    tf = tensorflow()

    def of_one_row(spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec) or not spec.shape[1:].is_fully_defined():
            rule = "to be mixed with other functions' results, each must be a dense tensor of a fixed shape"
            arguments.refuse(f"parse[{source}]'s result", spec, rule, "Pad it, or pass one function for all sources.")
        return tf.TensorSpec(spec.shape[1:], spec.dtype)

    return tf.nest.map_structure(of_one_row, batches.element_spec)


def _require_same(row_specs: dict[int, Any]) -> Any:
    first = min(row_specs)
    for number, spec in row_specs.items():
        if spec != row_specs[first]:
            rule = f"a row differs from that of parse[{first}], which is {row_specs[first]}"
            arguments.refuse(f"parse[{number}]'s result", spec, rule, "Return the same keys, dtypes and shapes.")
    return row_specs[first]

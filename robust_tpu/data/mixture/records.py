"""Mixing the rows of record datasets, in plain tf.data ops, which run on a remote host too.

The steps are mixed in groups. A source's rows are numbered through its batches, from the first that this host needs.
"""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, Sequence

import numpy as np

from ...base import arguments
from ...base.extras import tensorflow
from ..batches import Share
from ..feed import Feed
from ..records import parsing
from ..records.batches import RecordBatches
from ..records.parsing import Parse
from ..records.pipeline import as_is
from .batches import MixedBatches
from .schedule import Schedule

_FEWEST_ROWS_AT_ONCE = 1024
_GROUPS_A_WINDOW = 4  # Large groups are faster, and the shuffle window says how much memory there is.
_GROUPS_A_LOAD = 2


class MixedRecords(MixedBatches[RecordBatches]):
    def dataset(
        self, feed: Feed, parse: Parse | Sequence[Parse] | None, start_step: Any, for_estimator: bool = False
    ) -> Any:
        """As `RecordBatches.dataset`. One `parse` is applied after mixing, and a list of them before."""
        tf, share = tensorflow(), feed.share
        start = tf.convert_to_tensor(start_step, tf.int64)
        if parse is None or callable(parse):
            serialized = self._mix(share, start, [None] * len(self._sources))
            data = parsing.parsed(feed.split(serialized), parse, share.batch_size // feed.pulls)
        else:
            data = feed.split(self._mix(share, start, self._one_each(parse)))
        return feed.finish(data, self.count(share) - start_step if isinstance(start_step, int) else None)

    def _one_each(self, parses: Any) -> Sequence[Parse]:
        if not isinstance(parses, (list, tuple)) or len(parses) != len(self._sources):
            rule = f"must be a function, or a list with one for each of the {len(self._sources)} sources"
            arguments.refuse("parse", type(parses).__name__, rule, "Pass one of those.")
        return parses

    def _group_steps(self, share: Share) -> int:
        window_steps = min(source.order.window for source in self._sources) // share.global_rows
        return max(window_steps // _GROUPS_A_WINDOW, _FEWEST_ROWS_AT_ONCE // share.batch_size, 1)

    def _mix(self, share: Share, start: Any, parses: Sequence[Parse | None]) -> Any:
        tf, schedule = tensorflow(), self.schedule(share)
        parts, specs, group = [], {}, self._group_steps(share)
        for number, (source, parse) in enumerate(zip(self._sources, parses)):
            if schedule.sizes[number].any():
                picker = _Picker(schedule, number, share, start, group)
                batches = parsing.parsed(source.pipeline(share).batches(picker.first_batch), parse, share.batch_size)
                specs[number] = _row_spec(batches, number)
                parts.append(picker.pick(batches, specs[number]))
        row_spec = _require_same(specs)

        def stitch(*picked: Any) -> Any:
            places, rows = zip(*itertools.chain(*picked))

            def join(spec: Any, *pieces: Any) -> Any:
                return tf.reshape(tf.dynamic_stitch(places, pieces), [-1, share.batch_size, *spec.shape])

            return tf.nest.map_structure(join, row_spec, *rows)

        return tf.data.Dataset.zip(tuple(parts)).map(as_is(stitch)).prefetch(1).unbatch()


class _Picker:
    """Takes one source's rows for each group of steps. It does in tensors what `Schedule.used` and `fills` do."""

    def __init__(self, schedule: Schedule, source: int, share: Share, start: Any, group: int) -> None:
        tf = tensorflow()
        self._schedule, self._start, self._rows = schedule, start, share.batch_size
        self._places = schedule.places[share.rows]
        self._arcs = tf.constant(np.stack([schedule.starts[source], schedule.sizes[source]]))
        self._group = group
        used = self._used_at_start()
        self.first_batch = tf.reduce_min(used)
        self._used = used - self.first_batch
        # The batches that are read at once. No group needs two loads.
        self._load = tf.reduce_max(self._used) + _GROUPS_A_LOAD * self._group

    def pick(self, batches: Any, row_spec: Any) -> Any:
        """For each group, two pairs of places that this source fills among the group's rows, and those rows."""
        tf = tensorflow()
        nothing = tf.nest.map_structure(lambda spec: tf.zeros([0, *spec.shape], spec.dtype), row_spec)
        zero = tf.constant(0, tf.int64)
        groups = tf.data.Dataset.range(self._start, self._schedule.steps, self._group)
        plans = _scan(groups, (self._used, zero), self._plan)

        loads = batches.batch(self._load).map(as_is(lambda *load: _as_rows(load, row_spec)))
        idle = tf.data.Dataset.from_tensors(nothing).map(as_is(lambda *rows: _as_rows(rows, row_spec))).repeat()
        choices = plans.map(as_is(lambda plan: tf.cast(plan["loads"], tf.int64)))
        fresh = inspect.unwrap(tf.data.experimental.choose_from_datasets)([idle, loads], choices)
        return _scan(tf.data.Dataset.zip((plans, fresh)), (nothing, nothing, zero), _take)

    def _used_at_start(self) -> Any:
        tf, rows = tensorflow(), self._schedule.rows
        starts, sizes = tf.unstack(tf.cast(self._arcs[:, : self._start], tf.int64), 2)

        def count(places: Any) -> Any:
            return tf.math.unsorted_segment_sum(tf.ones_like(places), places, 2 * rows)

        two_laps = tf.cumsum(count(starts) - count(starts + sizes))
        return tf.gather(two_laps, self._places) + tf.gather(two_laps, self._places + rows)

    def _plan(self, state: tuple[Any, Any], first_step: Any) -> tuple[Any, Any]:
        """The state is each row's next batch, and the number of batches that have been loaded."""
        tf = tensorflow()
        used, loaded = state
        arcs = tf.cast(self._arcs[:, first_step : first_step + self._group], tf.int64)
        wanted = (self._places - arcs[0][:, None]) % self._schedule.rows < arcs[1][:, None]
        taken = tf.cast(wanted, tf.int64)
        numbers = (used + tf.cumsum(taken, exclusive=True)) * self._rows + np.arange(self._rows, dtype=np.int64)
        places = tf.where(tf.reshape(wanted, [-1]))[:, 0]
        now_used = used + tf.reduce_sum(taken, axis=0)
        loads = tf.reduce_max(now_used) > loaded
        plan = {
            "places": tf.cast(places, tf.int32),
            "numbers": tf.gather(tf.reshape(numbers, [-1]), places),
            "oldest": tf.reduce_min(used) * self._rows,
            "loads": loads,
        }
        return (now_used, loaded + tf.cast(loads, tf.int64) * self._load), plan


def _take(state: tuple[Any, Any, Any], element: tuple[Any, Any]) -> tuple[Any, Any]:
    """The state is what is left of earlier loads, the latest load, and the number of the first row of these.

    The two are kept apart, since joining them would copy every record once more.
    """
    tf = tensorflow()
    plan, fresh = element
    state = tf.compat.v1.cond(plan["loads"], lambda: _renew(*state, fresh, plan["oldest"]), lambda: state, strict=True)
    earlier, latest, first = state
    numbers = plan["numbers"] - first
    is_latest = tf.cast(numbers >= _length(earlier), tf.int32)
    earlier_places, latest_places = tf.dynamic_partition(plan["places"], is_latest, 2)
    earlier_numbers, latest_numbers = tf.dynamic_partition(numbers, is_latest, 2)
    from_earlier = earlier_places, _gather(earlier, earlier_numbers)
    from_latest = latest_places, _gather(latest, latest_numbers - _length(earlier))
    return state, (from_earlier, from_latest)


def _renew(earlier: Any, latest: Any, first: Any, fresh: Any, oldest: Any) -> tuple[Any, Any, Any]:
    """The state after a new load, without the rows before number `oldest`."""
    tf = tensorflow()
    done = oldest - first
    done_of_latest = tf.maximum(done - _length(earlier), 0)
    left = tf.nest.map_structure(lambda old, new: tf.concat([old[done:], new[done_of_latest:]], 0), earlier, latest)
    return left, fresh, oldest


def _length(rows: Any) -> Any:
    tf = tensorflow()
    return tf.shape(tf.nest.flatten(rows)[0], out_type=tf.int64)[0]


def _gather(rows: Any, numbers: Any) -> Any:
    tf = tensorflow()
    return tf.nest.map_structure(lambda some: tf.gather(some, numbers), rows)


def _scan(dataset: Any, state: Any, function: Callable[[Any, Any], Any]) -> Any:
    scan = inspect.unwrap(tensorflow().data.experimental.scan)  # TensorFlow 1.15 has no method. No deprecation warning.
    return dataset.apply(scan(state, as_is(function)))


def _as_rows(batches: Any, row_spec: Any) -> Any:
    tf = tensorflow()
    pairs = zip(tf.nest.flatten(batches), tf.nest.flatten(row_spec))
    return tf.nest.pack_sequence_as(row_spec, [tf.reshape(some, [-1, *spec.shape]) for some, spec in pairs])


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

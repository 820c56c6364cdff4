"""Measuring the wait for input inside a tf.function that takes its own batches, as with `steps_per_execution`.

No Python stack shows that wait. But tf.data's autotuner notes each gap from handing over a batch to the request for the
next. The step computes during the gaps, so it spends the rest of its time waiting for input.

Newer TensorFlows give the gaps for a plain iterator, but not for one that a strategy has distributed.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from types import FrameType
from typing import Any, NamedTuple, Sequence

_SECONDS_BETWEEN_READINGS = 0.5
_MAX_GAP_SECONDS = 10.0  # The autotuner drops longer gaps.


class InputWait(NamedTuple):
    """Of `out_of` seconds, `waited` went into waiting for input."""

    waited: float
    out_of: float


class _Reading(NamedTuple):
    iterator_id: int
    batches: int  # How many the iterator has produced so far.
    taken_at: float

    def is_comparable_to(self, earlier: _Reading) -> bool:
        return self.iterator_id == earlier.iterator_id and self.taken_at - earlier.taken_at < _MAX_GAP_SECONDS


class IteratorGaps:
    """Reads the autotuner's figures now and then, and compares each reading with the one before."""

    def __init__(self) -> None:
        self.has_seen_iterator = False  # A tf.function has been called with an iterator.
        self._last_reading: _Reading | None = None
        self._tried_at = -_MAX_GAP_SECONDS
        self._succeeded_at = -_MAX_GAP_SECONDS

    @property
    def is_measuring(self) -> bool:
        """Whether the autotuner has given its figures of late."""
        return time.monotonic() - self._succeeded_at < _MAX_GAP_SECONDS

    def measure(self, frames: Sequence[FrameType]) -> InputWait | None:
        """The wait since the last reading. None if it is too soon for another, or if the wait cannot be measured."""
        now = time.monotonic()
        if now - self._tried_at <= _SECONDS_BETWEEN_READINGS:
            return None
        iterators = iterators_in(frames)
        if not iterators:
            return None
        self.has_seen_iterator = True
        self._tried_at = now
        with contextlib.suppress(AttributeError, ImportError, KeyError, statistics.StatisticsError):
            return self._take_reading(iterators[0], now)
        return None

    def _take_reading(self, iterator: Any, now: float) -> InputWait | None:
        model = _autotuner_model(iterator)
        self._succeeded_at = now
        reading = _Reading(id(iterator), model.nodes[model.output].num_elements, now)
        previous = self._last_reading
        if previous is None or not reading.is_comparable_to(previous):
            self._last_reading = reading
            return None

        new_batches = reading.batches - previous.batches
        if new_batches == 0:  # The previous reading stays, so that this time counts once a batch arrives.
            return None
        self._last_reading = reading
        if new_batches < 0:
            return None
        seconds = now - previous.taken_at
        mean_gap_microseconds = statistics.mean(model.gap_times[-new_batches:])
        computing = new_batches * mean_gap_microseconds / 1e6
        return InputWait(waited=seconds - computing, out_of=seconds)


def iterators_in(frames: Sequence[FrameType]) -> list[Any]:
    """The iterators among the arguments of the tf.functions that these frames are calling."""
    arguments = []
    for frame in frames:
        code = frame.f_code
        if "polymorphic" in code.co_filename and code.co_name == "__call__":
            arguments.extend(frame.f_locals["args"])
    return [argument for argument in arguments if hasattr(argument, "get_next_as_optional")]


def _autotuner_model(iterator: Any) -> Any:
    from tensorflow.core.framework.model_pb2 import ModelProto
    from tensorflow.python.ops.gen_experimental_dataset_ops import iterator_get_model_proto

    serialized = iterator_get_model_proto(iterator._iterator_resource)
    return ModelProto.FromString(serialized.numpy())

"""The wait for input inside a tf.function that takes its own batches, as with `steps_per_execution`.

tf.data's autotuner notes the gap from each batch to the next request. The rest of the time is spent waiting for it.
Newer TensorFlows give those gaps for a plain iterator; not for one that a strategy has distributed.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from types import FrameType
from typing import Any, NamedTuple, Sequence

_READ_SECONDS = 0.5
_LONGEST_GAP = 10.0  # The autotuner drops longer ones.


class _Reading(NamedTuple):
    iterator: int
    batches: int
    at: float


class IteratorGaps:
    def __init__(self) -> None:
        self.has_met_one = False  # Such a function has been called.
        self._last: _Reading | None = None
        self._tried_at = self._read_at = -_LONGEST_GAP

    @property
    def is_measuring(self) -> bool:
        return time.monotonic() - self._read_at < _LONGEST_GAP

    def measure(self, frames: Sequence[FrameType]) -> tuple[float, float] | None:
        """Now and then, the seconds that went into waiting, and the seconds that this is out of."""
        now = time.monotonic()
        iterators = iterators_in(frames) if now - self._tried_at > _READ_SECONDS else []
        if not iterators:
            return None
        self.has_met_one, self._tried_at = True, now
        with contextlib.suppress(AttributeError, ImportError, KeyError, statistics.StatisticsError):
            return self._read(iterators[0], now)
        return None

    def _read(self, iterator: Any, now: float) -> tuple[float, float] | None:
        model = _autotuners_model(iterator)
        self._read_at = now
        last, reading = self._last, _Reading(id(iterator), model.nodes[model.output].num_elements, now)
        is_comparable = last is not None and last.iterator == reading.iterator and now - last.at < _LONGEST_GAP
        if is_comparable and last is not None and reading.batches == last.batches:
            return None
        self._last = reading
        if last is None or not is_comparable or reading.batches < last.batches:
            return None
        batches, seconds = reading.batches - last.batches, now - last.at
        busy = batches * statistics.mean(model.gap_times[-batches:]) / 1e6
        return seconds - busy, seconds


def iterators_in(frames: Sequence[FrameType]) -> list[Any]:
    """The iterators among the arguments of the tf.functions that these frames are calling."""
    calls = [frame for frame in frames if "polymorphic" in frame.f_code.co_filename]
    arguments = [value for frame in calls if frame.f_code.co_name == "__call__" for value in frame.f_locals["args"]]
    return [value for value in arguments if hasattr(value, "get_next_as_optional")]


def _autotuners_model(iterator: Any) -> Any:
    from tensorflow.core.framework.model_pb2 import ModelProto
    from tensorflow.python.ops.gen_experimental_dataset_ops import iterator_get_model_proto

    return ModelProto.FromString(iterator_get_model_proto(iterator._iterator_resource).numpy())

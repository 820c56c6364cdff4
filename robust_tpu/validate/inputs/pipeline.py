"""An input pipeline as the checks see it: built and read on the CPU, where no call can block forever."""

from __future__ import annotations

import abc
import contextlib
import sys
import time
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Sequence, TypeVar

from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.extras import tensorflow
from ...errors import Problem, StallError
from .graphs import ShuffleSeeds

T = TypeVar("T")
Shapes = Dict[str, List[int]]  # Of one batch, by the names of its arrays.

_CLOSE_SECONDS = 3.0
_TUPLE_PARTS = ("features", "labels", "weights")


class ArraySpec(NamedTuple):
    """What is known of one array of every batch."""

    shape: list[int | None] | None  # None if even the rank is unknown.
    dtype: str


class Length(NamedTuple):
    batches: float  # It may be infinite.
    is_exact: bool  # Otherwise there are at least so many batches.


class Pipeline(abc.ABC):
    """Call `build`, then `pull`. Each may raise a StallError, or whatever the user's code raises."""

    sharding_fix: str  # How to give each host its own part of this kind of input.

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        self._make_input = make_input
        self._timeout = timeout
        self.is_dataset = False  # The input is a dataset of the kind that this class reads.
        self.element: Any = None  # The input itself, or for a tf.data.Dataset the structure of one batch.
        self.specs: dict[str, ArraySpec] = {}  # Of a batch's dense arrays, by name.
        self.first_batch: dict[str, Any] = {}
        self.pulled = 0
        self.has_ended = False

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(StallError):  # Closing cancels a spinning pipeline, but not blocked Python code.
            call_with_deadline(self._close, _CLOSE_SECONDS, phase="closing the input")

    # Reading.

    def build(self) -> None:
        self._call_with_deadline(self._build)

    def pull(self) -> Shapes | None:
        """Read the next batch, and return its shapes. None at the end of the input."""
        batch = self._call_with_deadline(self._next_batch)
        if batch is None:
            self.has_ended = True
            return None
        if not self.first_batch:
            self.first_batch = batch
        self.pulled += 1
        return {name: list(getattr(array, "shape", ())) for name, array in batch.items()}

    def pull_up_to(self, limit: float, seconds: float) -> None:
        """Read until `limit` batches have been read in all, the input ends, or the time is up."""
        deadline = Deadline(seconds, time.monotonic)
        while self.pulled < limit and not self.has_ended and not deadline.expired:
            self.pull()

    def measure_length(self, limit: float, seconds: float) -> Length:
        """If the input does not know its length, its batches are counted, up to `limit` and for at most `seconds`."""
        if self.is_dataset and not self.has_ended:
            cardinality = self._call_with_deadline(self._cardinality)
            if cardinality is not None:
                return Length(cardinality, is_exact=True)
        self.pull_up_to(limit, seconds)
        return Length(self.pulled, is_exact=self.has_ended)

    def _call_with_deadline(self, function: Callable[[], T]) -> T:
        return call_with_deadline(function, self._timeout, phase="input check")

    @abc.abstractmethod
    def _build(self) -> None:
        """Call `make_input`, and set `is_dataset` and `element`."""

    @abc.abstractmethod
    def _next_batch(self) -> dict[str, Any] | None:
        """The next batch's arrays by name, or None at the end of the input."""

    @abc.abstractmethod
    def _cardinality(self) -> float | None:
        """The number of batches, if the input knows it."""

    @abc.abstractmethod
    def _close(self) -> None:
        """Release whatever reads the input."""

    # What a TensorFlow pipeline shows without being read. These defaults are for an input that shows nothing.

    def has_no_dense_array(self) -> bool:
        """Whether it is already known that batches hold nothing that could be read."""
        return False

    def non_dense_parts(self) -> dict[str, Any]:
        """By name, the parts of a batch that are not dense tensors."""
        return {}

    def may_have_short_batch(self, name: str) -> bool:
        """Whether the array with this name may have fewer rows in the last batch."""
        return True

    def python_calls(self) -> list[str] | None:
        """The ways in which the pipeline's graph calls Python. None if it has a graph that cannot be searched."""
        return []

    def must_end(self) -> bool:
        """Whether the pipeline has nothing that could go on forever."""
        return False

    def may_shuffle_without_sharding(self) -> bool:
        return True

    def seeds_before_shard(self) -> list[ShuffleSeeds]:
        """The seeds of each shuffle whose result is then sharded."""
        return []

    def find_root_cause(self, failure: Exception, paths: Sequence[str]) -> list[Problem]:
        """What the pipeline's files show about its failure. `paths` are the files that the user has named, if any."""
        return []

    def find_empty_files(self) -> list[Problem]:
        return []


def is_tf_dataset(value: Any) -> bool:
    """This does not import TensorFlow: if the program has not, it has no such dataset."""
    if sys.modules.get("tensorflow") is None:
        return False
    return isinstance(value, tensorflow().compat.v2.data.Dataset)


def named_leaves(batch: Any) -> dict[str, Any]:
    """The parts of a batch, by names such as "features['ids']"."""
    has_labels = isinstance(batch, tuple) and 2 <= len(batch) <= len(_TUPLE_PARTS)
    parts = batch if has_labels else [batch]
    leaves: dict[str, Any] = {}
    for name, part in zip(_TUPLE_PARTS, parts):
        leaves.update(_leaves_under(name, part))
    return leaves


def _leaves_under(name: str, nest: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, Mapping):
        for key, child in nest.items():
            yield from _leaves_under(f"{name}[{key!r}]", child)
    elif isinstance(nest, (list, tuple)):
        for index, child in enumerate(nest):
            yield from _leaves_under(f"{name}[{index}]", child)
    elif nest is not None and type(nest).__name__ != "NoneTensorSpec":
        yield name, nest

"""An input pipeline run on the CPU, in a graph or eagerly, where no call can block forever."""

from __future__ import annotations

import abc
import contextlib
import math
import sys
import time
from typing import Any, Callable, Iterator, Mapping, NamedTuple, TypeVar

from ...base.blocking import call_with_deadline
from ...base.deadline import Deadline
from ...base.extras import tensorflow
from ...errors import StallError
from .. import tf_internals
from . import graphs

T = TypeVar("T")
_CLOSE_SECONDS = 3.0
_PARTS = ("features", "labels", "weights")


class Length(NamedTuple):
    batches: float  # It may be infinite.
    is_exact: bool  # Otherwise there are at least so many.


class Pipeline(abc.ABC):
    """Call `build`, then `pull`. Each may raise StallError, or whatever the user's code raises."""

    is_tensorflow = True

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        self._make_input = make_input
        self._timeout = timeout
        self.element: Any = None  # One batch or its specs, in the structure that the user gave it.
        self.tensors: dict[str, Any] = {}  # Its dense tensors, by name.
        self.first: dict[str, Any] = {}  # Their values in the first batch.
        self.is_dataset = self.has_ended = False
        self.pulled = 0

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(StallError):  # Closing cancels a spinning pipeline, but not blocked Python.
            call_with_deadline(self._close, _CLOSE_SECONDS, phase="closing the input")

    def build(self) -> None:
        self._call(self._build)

    def leaves(self) -> dict[str, Any]:
        return named_leaves(self.element)

    def pull(self) -> dict[str, list[int]] | None:
        """The shapes of the tensors of the next batch, or None at the end of the input."""
        values = self._call(self._pull)
        if values is None:
            self.has_ended = True
            return None
        self.first = self.first or values
        self.pulled += 1
        return {name: list(getattr(value, "shape", ())) for name, value in values.items()}

    def length(self, limit: float, seconds: float) -> Length:
        """If the input does not know it, the batches are counted, up to `limit` and for at most `seconds`."""
        count = self._call(self._cardinality) if self.is_dataset and not self.has_ended else None
        if count is not None:
            return Length(count, True)
        self.read_on(limit, seconds)
        return Length(self.pulled, self.has_ended)

    def read_on(self, limit: float, seconds: float) -> None:
        deadline = Deadline(seconds, time.monotonic)
        while not (self.has_ended or self.pulled >= limit or deadline.expired):
            self.pull()

    @abc.abstractmethod
    def definition(self) -> Any:
        """A GraphDef of the pipeline, which is empty if there can be none."""

    def _call(self, function: Callable[[], T]) -> T:
        return call_with_deadline(function, self._timeout, phase="input check")

    @abc.abstractmethod
    def _build(self) -> None: ...

    @abc.abstractmethod
    def _pull(self) -> dict[str, Any] | None: ...

    @abc.abstractmethod
    def _cardinality(self) -> float | None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...


class _TfPipeline(Pipeline):
    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        super().__init__(make_input, timeout)
        self._tf = tensorflow().compat.v1

    def _pull(self) -> dict[str, Any] | None:
        with contextlib.suppress(self._tf.errors.OutOfRangeError):
            return self._next_batch()
        return None

    def _cardinality(self) -> float | None:
        count = int(self._tf_cardinality())
        if count == self._tf.data.experimental.INFINITE_CARDINALITY:
            return math.inf
        return count if count >= 0 else None

    @abc.abstractmethod
    def _next_batch(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _tf_cardinality(self) -> Any: ...


class GraphPipeline(_TfPipeline):
    """In a new graph with a global step, unless the input already belongs to `graph`."""

    def __init__(self, make_input: Callable[[], Any], timeout: float, graph: Any = None) -> None:
        super().__init__(make_input, timeout)
        self._graph, self._is_new = graph or self._tf.Graph(), graph is None
        self._session: Any = None
        self._initializers: list[Any] = []

    def definition(self) -> Any:
        whole = self._graph.as_graph_def()
        return whole if self._is_new or not self.is_dataset else graphs.leading_to(whole, self._count.op.name)

    def _build(self) -> None:
        tf = self._tf
        with self._graph.as_default(), tf.device("/device:CPU:0"):
            if self._is_new:
                tf.train.create_global_step()
            self.element = self._make_input()
            self.is_dataset = is_dataset(self.element)
            if self.is_dataset:
                self._count = tf.data.experimental.cardinality(self.element)
                iterator = tf.data.make_initializable_iterator(self.element)
                self._initializers = [iterator.initializer]
                self.element = iterator.get_next()
            variables = [tf.global_variables_initializer(), tf.local_variables_initializer()]
            self._initializers[:0] = [variables, tf.tables_initializer()]
            self.tensors = {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, tf.Tensor)}

    def _next_batch(self) -> dict[str, Any]:
        if self._session is None:
            self._start()
        return self._session.run(self.tensors)

    def _tf_cardinality(self) -> Any:
        return self._session.run(self._count)

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()

    def _start(self) -> None:
        tf = self._tf
        # With threads of its own, a pipeline that never returns takes none from the user's later sessions.
        config = tf.ConfigProto(device_count={"GPU": 0, "TPU": 0}, use_per_session_threads=True)
        config.allow_soft_placement = True
        self._session = tf.Session(graph=self._graph, config=config)
        for initializer in self._initializers:
            self._session.run(initializer)
        if self._graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            with self._graph.as_default():
                tf.train.start_queue_runners(self._session, tf.train.Coordinator())


class EagerPipeline(_TfPipeline):
    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        super().__init__(make_input, timeout)
        self._calls = tf_internals.cancellation_manager()
        self._next: Callable[..., Any] | None = None
        self._definition: Any = None

    def definition(self) -> Any:
        if self._definition is None:
            self._definition = self._tf.GraphDef()
            if self.is_dataset:  # One that holds gigabytes, or reads a variable, cannot be serialized.
                with contextlib.suppress(self._tf.errors.OpError, StallError):
                    self._definition.ParseFromString(self._call(lambda: tf_internals.serialized(self._dataset)))
        return self._definition

    def _build(self) -> None:
        with self._tf.device("/device:CPU:0"):
            self.element = self._dataset = self._make_input()
        self.is_dataset = is_dataset(self._dataset)
        if self.is_dataset:
            self.element = self._dataset.element_spec
            self.tensors = {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, self._tf.TensorSpec)}

    def _next_batch(self) -> dict[str, Any]:
        with self._tf.device("/device:CPU:0"):
            if self._next is None:  # Unlike `next`, a function can be cancelled.
                self._iterator = iter(self._dataset)
                function = self._tf.function(self._dense_batch, autograph=False).get_concrete_function(self._iterator)
                self._next = self._calls.get_cancelable_function(function)
            batch = self._next(*tf_internals.as_arguments(self._iterator))
            return {name: tensor.numpy() for name, tensor in batch.items()}

    def _dense_batch(self, iterator: Any) -> dict[str, Any]:
        """A captured iterator would outlive `_close`, and destroying it later can block any thread for a minute."""
        return {name: leaf for name, leaf in named_leaves(iterator.get_next()).items() if name in self.tensors}

    def _tf_cardinality(self) -> Any:
        return self._tf.data.experimental.cardinality(self._dataset)

    def _close(self) -> None:
        self._calls.start_cancel()
        self._next = self._iterator = None


def is_dataset(value: Any) -> bool:
    return sys.modules.get("tensorflow") is not None and isinstance(value, tensorflow().compat.v2.data.Dataset)


def named_leaves(element: Any) -> dict[str, Any]:
    """The parts of a batch, by names such as "features['ids']"."""
    has_parts = isinstance(element, tuple) and 2 <= len(element) <= len(_PARTS)
    parts = zip(_PARTS, element if has_parts else [element])
    return {name: leaf for root, part in parts for name, leaf in _named(root, part)}


def _named(name: str, nest: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, (Mapping, list, tuple)):
        for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _named(f"{name}[{key!r}]", child)
    elif nest is not None and type(nest).__name__ != "NoneTensorSpec":
        yield name, nest

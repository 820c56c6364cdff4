"""An input_fn built in a graph of its own and run on the CPU, where no call can block for ever."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, TypeVar

from ...base.blocking import call_with_deadline
from ...base.extras import tensorflow
from ...errors import StallError

T = TypeVar("T")
_CLOSE_SECONDS = 3.0


@dataclass(frozen=True)
class OneHostContext:
    """Stands in for the TPUContext that TPUEstimator puts in params["context"]."""

    num_hosts: int = 1
    num_replicas: int = 1
    num_of_replicas_per_host: int = 1
    current_host: int = 0
    device_assignment: None = None

    def current_input_fn_deployment(self) -> tuple[str, int, int, int]:
        return "/device:CPU:0", 0, 1, 1

    def device_for_replica(self, replica_id: int) -> tuple[str, int]:
        return "/device:CPU:0", 0

    def tpu_host_placement_function(self, host_id: int) -> str:
        return "/device:CPU:0"


class Pipeline:
    """Call `build`, then `pull`. Each may raise StallError, or whatever the user's code raises."""

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        self._tf = tensorflow().compat.v1
        self._make_input = make_input
        self._timeout = timeout
        self._session: Any = None
        self._initializers: list[Any] = []
        self._cardinality: Any = None
        self.graph = self._tf.Graph()
        self.element: Any = None  # One batch, in the structure that input_fn gave it.
        self.tensors: dict[str, Any] = {}  # Its dense tensors, by name.
        self.is_dataset = False
        self.pulled = 0

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        if self._session is not None:
            with contextlib.suppress(StallError):  # Closing cancels a spinning pipeline, but not blocked Python.
                call_with_deadline(self._session.close, _CLOSE_SECONDS, phase="closing the input")

    def build(self) -> None:
        self._call(self._build)

    def leaves(self) -> dict[str, Any]:
        """The parts of a batch, by names such as "features['ids']"."""
        is_pair = isinstance(self.element, tuple) and len(self.element) == 2
        parts = zip(("features", "labels"), self.element if is_pair else [self.element])
        return {name: leaf for root, part in parts for name, leaf in _named(root, part)}

    def pull(self) -> dict[str, list[int]] | None:
        """The shapes of the tensors of the next batch, or None at the end of the input."""
        try:
            shapes = self._call(self._pull)
        except self._tf.errors.OutOfRangeError:
            return None
        self.pulled += 1
        return shapes

    def length(self) -> float | None:
        """The number of batches, which may be infinite, if TensorFlow can tell without reading them."""
        if self._cardinality is None:
            return None
        count = int(self._call(lambda: self._session.run(self._cardinality)))
        return (
            count if count >= 0 else float("inf") if count == self._tf.data.experimental.INFINITE_CARDINALITY else None
        )

    def _call(self, function: Callable[[], T]) -> T:
        return call_with_deadline(function, self._timeout, phase="input check")

    def _build(self) -> None:
        tf = self._tf
        with self.graph.as_default(), tf.device("/device:CPU:0"):
            tf.train.create_global_step()
            self.element = self._make_input()
            self.is_dataset = isinstance(self.element, tensorflow().compat.v2.data.Dataset)
            if self.is_dataset:
                self._cardinality = tf.data.experimental.cardinality(self.element)
                iterator = tf.data.make_initializable_iterator(self.element)
                self._initializers = [iterator.initializer]
                self.element = iterator.get_next()
            variables = [tf.global_variables_initializer(), tf.local_variables_initializer()]
            self._initializers[:0] = [variables, tf.tables_initializer()]
            self.tensors = {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, tf.Tensor)}

    def _pull(self) -> dict[str, list[int]]:
        if self._session is None:
            self._start()
        return {name: list(getattr(value, "shape", ())) for name, value in self._session.run(self.tensors).items()}

    def _start(self) -> None:
        tf = self._tf
        # With threads of its own, a pipeline that never returns takes none from the user's later sessions.
        config = tf.ConfigProto(device_count={"GPU": 0, "TPU": 0}, use_per_session_threads=True)
        config.allow_soft_placement = True
        self._session = tf.Session(graph=self.graph, config=config)
        for initializer in self._initializers:
            self._session.run(initializer)
        if self.graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            with self.graph.as_default():
                tf.train.start_queue_runners(self._session, tf.train.Coordinator())


def _named(name: str, nest: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, (Mapping, list, tuple)):
        for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _named(f"{name}[{key!r}]", child)
    elif nest is not None:
        yield name, nest

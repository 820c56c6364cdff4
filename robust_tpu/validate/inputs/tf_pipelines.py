"""TensorFlow's input pipelines, read in a graph or eagerly."""

from __future__ import annotations

import abc
import contextlib
import math
from typing import Any, Callable, Sequence

from ...base.extras import tensorflow
from ...errors import Problem, StallError
from .. import tf_internals
from . import file_rules, graphs, root_cause
from .pipeline import ArraySpec, Pipeline, is_tf_dataset, named_leaves

_CPU = "/device:CPU:0"


class TfPipeline(Pipeline):
    """A pipeline that has specs and a GraphDef, which show much about it before it is read."""

    sharding_fix = "Shard it: dataset.shard(context.num_input_pipelines, context.input_pipeline_id)."

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        super().__init__(make_input, timeout)
        self._tf = tensorflow().compat.v1

    def has_no_dense_array(self) -> bool:
        return not self.specs

    def non_dense_parts(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in named_leaves(self.element).items() if name not in self.specs}

    def may_have_short_batch(self, name: str) -> bool:
        shape = self.specs[name].shape
        return shape is None or shape[:1] == [None]

    def python_calls(self) -> list[str] | None:
        graph = self._graph_def()
        if not graph.node:
            return None
        return graphs.python_calls(graph)

    def must_end(self) -> bool:
        return graphs.must_end(self._graph_def())

    def may_shuffle_without_sharding(self) -> bool:
        return graphs.shuffles_without_sharding(self._graph_def())

    def seeds_before_shard(self) -> list[graphs.ShuffleSeeds]:
        return graphs.seeds_before_shard(self._graph_def())

    def find_root_cause(self, failure: Exception, paths: Sequence[str]) -> list[Problem]:
        def search(advance: Callable[[], None]) -> list[Problem]:
            return root_cause.find(failure, self._graph_def(), paths, advance)

        return root_cause.search_briefly(search, self._timeout)

    def find_empty_files(self) -> list[Problem]:
        def search(advance: Callable[[], None]) -> list[Problem]:
            paths = root_cause.files_in(self._graph_def())
            return list(file_rules.empty_files(paths, advance))

        return root_cause.search_briefly(search, self._timeout)

    def _next_batch(self) -> dict[str, Any] | None:
        try:
            return self._run_get_next()
        except self._tf.errors.OutOfRangeError:
            return None

    def _cardinality(self) -> float | None:
        count = int(self._run_cardinality())
        if count == self._tf.data.experimental.INFINITE_CARDINALITY:
            return math.inf
        if count < 0:
            return None
        return count

    @abc.abstractmethod
    def _graph_def(self) -> Any:
        """The GraphDef of the pipeline, which is empty if the pipeline cannot be serialized."""

    @abc.abstractmethod
    def _run_get_next(self) -> dict[str, Any]:
        """The next batch's dense arrays. At the end of the input, it raises an OutOfRangeError."""

    @abc.abstractmethod
    def _run_cardinality(self) -> Any:
        """The result of TensorFlow's `cardinality`."""


class GraphPipeline(TfPipeline):
    """A pipeline in a new graph with a global step, or in the user's `graph` if the input already belongs to one."""

    def __init__(self, make_input: Callable[[], Any], timeout: float, graph: Any = None) -> None:
        super().__init__(make_input, timeout)
        self._owns_graph = graph is None
        self._graph = graph or self._tf.Graph()
        self._session: Any = None
        self._initializers: list[Any] = []
        self._tensors: dict[str, Any] = {}
        self._cardinality_tensor: Any = None

    def _graph_def(self) -> Any:
        whole_graph = self._graph.as_graph_def()
        if self._owns_graph or not self.is_dataset:
            return whole_graph
        return graphs.subgraph_of(whole_graph, self._cardinality_tensor.op.name)

    def _build(self) -> None:
        tf = self._tf
        with self._graph.as_default(), tf.device(_CPU):
            if self._owns_graph:
                tf.train.create_global_step()
            self.element = self._make_input()
            self.is_dataset = is_tf_dataset(self.element)
            iterator_initializers = []
            if self.is_dataset:
                self._cardinality_tensor = tf.data.experimental.cardinality(self.element)
                iterator = tf.data.make_initializable_iterator(self.element)
                iterator_initializers.append(iterator.initializer)
                self.element = iterator.get_next()
            variable_initializers = [tf.global_variables_initializer(), tf.local_variables_initializer()]
            self._initializers = [variable_initializers, tf.tables_initializer(), *iterator_initializers]
        self._tensors = _leaves_of_type(self.element, tf.Tensor)
        self.specs = _specs_of(self._tensors)

    def _run_get_next(self) -> dict[str, Any]:
        if self._session is None:
            self._start_session()
        return self._session.run(self._tensors)

    def _run_cardinality(self) -> Any:
        return self._session.run(self._cardinality_tensor)

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()

    def _start_session(self) -> None:
        tf = self._tf
        config = tf.ConfigProto(
            device_count={"GPU": 0, "TPU": 0},
            allow_soft_placement=True,
            # Then a pipeline that never returns takes no thread from the user's later sessions.
            use_per_session_threads=True,
        )
        self._session = tf.Session(graph=self._graph, config=config)
        for initializer in self._initializers:
            self._session.run(initializer)
        if self._graph.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
            with self._graph.as_default():
                tf.train.start_queue_runners(self._session, tf.train.Coordinator())


class EagerPipeline(TfPipeline):
    """An eager dataset. It is read through a tf.function, because a function can be cancelled and `next` cannot."""

    def __init__(self, make_input: Callable[[], Any], timeout: float) -> None:
        super().__init__(make_input, timeout)
        self._cancellation = tf_internals.cancellation_manager()
        self._dataset: Any = None
        self._iterator: Any = None
        self._get_next: Callable[..., Any] | None = None
        self._cached_graph_def: Any = None

    def _graph_def(self) -> Any:
        if self._cached_graph_def is not None:
            return self._cached_graph_def
        self._cached_graph_def = self._tf.GraphDef()
        if self.is_dataset:
            # A dataset that holds gigabytes, or reads a variable, cannot be serialized.
            with contextlib.suppress(self._tf.errors.OpError, StallError):
                serialized = self._call_with_deadline(lambda: tf_internals.serialize_dataset(self._dataset))
                self._cached_graph_def.ParseFromString(serialized)
        return self._cached_graph_def

    def _build(self) -> None:
        with self._tf.device(_CPU):
            self.element = self._make_input()
        self.is_dataset = is_tf_dataset(self.element)
        if self.is_dataset:
            self._dataset = self.element
            self.element = self._dataset.element_spec
            self.specs = _specs_of(_leaves_of_type(self.element, self._tf.TensorSpec))

    def _run_get_next(self) -> dict[str, Any]:
        with self._tf.device(_CPU):
            if self._get_next is None:
                self._iterator = iter(self._dataset)
                function = self._tf.function(self._dense_batch, autograph=False).get_concrete_function(self._iterator)
                self._get_next = self._cancellation.get_cancelable_function(function)
            batch = self._get_next(*tf_internals.iterator_as_arguments(self._iterator))
            return {name: tensor.numpy() for name, tensor in batch.items()}

    def _dense_batch(self, iterator: Any) -> dict[str, Any]:
        """The iterator is an argument, because a captured one would outlive `_close`.

        Destroying it later can block any thread for a minute.
        """
        return {name: leaf for name, leaf in named_leaves(iterator.get_next()).items() if name in self.specs}

    def _run_cardinality(self) -> Any:
        return self._tf.data.experimental.cardinality(self._dataset)

    def _close(self) -> None:
        self._cancellation.start_cancel()
        self._get_next = None
        self._iterator = None


def _leaves_of_type(element: Any, cls: type) -> dict[str, Any]:
    return {name: leaf for name, leaf in named_leaves(element).items() if isinstance(leaf, cls)}


def _specs_of(tensors: dict[str, Any]) -> dict[str, ArraySpec]:
    specs = {}
    for name, tensor in tensors.items():
        shape = None if tensor.shape.ndims is None else tensor.shape.as_list()
        specs[name] = ArraySpec(shape, tensor.dtype.base_dtype.name)
    return specs

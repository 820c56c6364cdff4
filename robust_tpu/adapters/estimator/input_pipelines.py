"""A graph's input pipelines: which ops read them, whether they end, and how long runs wait for them."""

from __future__ import annotations

import collections
import re
import time
from typing import Any, Callable

from ...watch.pace import Pace
from .tf_internals import tf

_INPUT_OP_TYPE = re.compile(r"IteratorGetNext(Sync|AsOptional)?|MultiDeviceIteratorGetNext\w*|QueueDequeue\w*")
_ITERATOR_OP_TYPES = ("OneShotIterator", "Iterator", "IteratorV2")
_FUNCTION_CALL_OP_TYPES = ("While", "If", "StatefulPartitionedCall")
_LOOP_ENTRY_OP_TYPES = ("Enter", "RefEnter", "Switch")

_RUNS_PER_SAMPLE = 10  # They are consecutive, so that input which comes in bursts is seen.
_REST_FACTOR = 500  # The pause after a sample is this many times as long as reading the sample's traces took.


def input_ops(graph: Any) -> list[Any]:
    """The ops that take an element from an iterator or a queue."""
    return [op for op in graph.get_operations() if _INPUT_OP_TYPE.fullmatch(op.type)]


def iterators_read_in_functions(graph: Any) -> list[Any]:
    """The iterators that are read inside a function, such as the loop in which a TPU host feeds its steps."""
    return [op for op in graph.get_operations() if op.type in _ITERATOR_OP_TYPES and _is_passed_to_function(op)]


def _is_passed_to_function(iterator: Any) -> bool:
    return any(consumer.type in _FUNCTION_CALL_OP_TYPES for consumer in iterator.outputs[0].consumers())


def add_probe_ops(graph: Any) -> list[Any]:
    """Add ops to the graph, outside any loop, that take one element from each input."""
    readers_by_input = {_outside_loops(op.inputs[0]).name: op for op in input_ops(graph)}
    probes = [_copy_outside_loops(op) for op in readers_by_input.values()]
    probes += [_add_get_next(iterator) for iterator in iterators_read_in_functions(graph)]
    return probes


def _add_get_next(iterator: Any) -> Any:
    with tf.device(iterator.device):
        components = tf.raw_ops.IteratorGetNext(
            iterator=iterator.outputs[0],
            output_types=iterator.get_attr("output_types"),
            output_shapes=iterator.get_attr("output_shapes"),
        )
    return components[0].op


def _copy_outside_loops(op: Any) -> Any:
    inputs = [_outside_loops(tensor) for tensor in op.inputs]
    dtypes = [output.dtype for output in op.outputs]
    with tf.device(op.device):
        return op.graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))


def _outside_loops(tensor: Any) -> Any:
    """The tensor as it was before it entered any loop or branch."""
    while tensor.op.type in _LOOP_ENTRY_OP_TYPES:
        tensor = tensor.op.inputs[0]
    return tensor


def is_endless(graph: Any) -> bool:
    """Whether the graph has iterators, and all of their datasets repeat forever."""
    datasets = [op.inputs[0].op for op in graph.get_operations() if op.type == "MakeIterator"]
    return bool(datasets) and all(_repeats_forever(dataset) for dataset in datasets)


def _repeats_forever(dataset: Any) -> bool:
    sources = [tensor.op for tensor in dataset.inputs if tensor.dtype == tf.variant]
    if "Take" in dataset.type or not sources:
        return False
    if "Repeat" in dataset.type:
        count = _repeat_count(dataset)
        if count is not None and count <= 0:
            return bool(count < 0)  # A count of -1 means forever.
    if dataset.type == "ConcatenateDataset":
        return any(_repeats_forever(source) for source in sources)
    return all(_repeats_forever(source) for source in sources)


def _repeat_count(dataset: Any) -> Any:
    """None if the count is computed when the graph runs."""
    if dataset.type.startswith("Shuffle"):  # ShuffleAndRepeatDataset takes a buffer size and two seeds first.
        return tf.get_static_value(dataset.inputs[4])
    return tf.get_static_value(dataset.inputs[1])


class InputWaitSampler:
    """Measures how long a session's runs wait for input, by tracing a few of them.

    A trace changes nothing in the graph. Fetching a timestamp that depends on the iterator would use up a batch in
    runs that need no batch.
    """

    def __init__(self, input_op_names: set[str], pace: Pace, is_remote: bool) -> None:
        # Over gRPC, a software trace comes back empty.
        self._trace_level = tf.RunOptions.FULL_TRACE if is_remote else tf.RunOptions.SOFTWARE_TRACE
        self._input_op_names = input_op_names
        self._pace = pace
        self._runs_in_sample = 0
        self._overhead_of_sample = 0.0
        self._rest_until = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._rest_until

    def run(self, run: Callable[..., Any], fetches: Any, feed_dict: Any, options: Any, run_metadata: Any) -> Any:
        """Call `run` with a trace, unless the caller has passed RunOptions of its own."""
        began = time.monotonic()
        has_own_options = options is not None and options.ByteSize() > 0
        if has_own_options or not self._input_op_names:
            return run(fetches, feed_dict, options, run_metadata)
        trace = tf.RunMetadata()
        result = run(fetches, feed_dict, tf.RunOptions(trace_level=self._trace_level), trace)
        ended = time.monotonic()
        self._pace.add_input_wait(self._longest_wait(trace), out_of=ended - began)
        self._count_traced_run(overhead=time.monotonic() - ended)
        return result

    def _longest_wait(self, trace: Any) -> float:
        """The seconds that the slowest input op took. An op in a loop runs many times, and its times are added up."""
        waits: dict[str, float] = collections.defaultdict(float)
        for device in trace.step_stats.dev_stats:
            for node in device.node_stats:
                if node.node_name in self._input_op_names or "IteratorGetNext" in node.node_name:
                    waits[node.node_name] += node.op_end_rel_micros / 1e6
        return max(waits.values(), default=0.0)

    def _count_traced_run(self, overhead: float) -> None:
        self._runs_in_sample += 1
        self._overhead_of_sample += overhead
        if self._runs_in_sample == _RUNS_PER_SAMPLE:
            self._rest_until = time.monotonic() + _REST_FACTOR * self._overhead_of_sample
            self._runs_in_sample = 0
            self._overhead_of_sample = 0.0

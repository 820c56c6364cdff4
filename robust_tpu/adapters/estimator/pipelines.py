"""Reading a graph's input pipelines."""

from __future__ import annotations

import re
from typing import Any

from .tf_internals import tf

_INPUT_OP = re.compile(r"IteratorGetNext(Sync|AsOptional)?|MultiDeviceIteratorGetNext\w*|QueueDequeue\w*")
_ITERATORS = ("OneShotIterator", "Iterator", "IteratorV2")
_CALLS = ("While", "If", "StatefulPartitionedCall")


def input_ops(graph: Any) -> list[Any]:
    return [op for op in graph.get_operations() if _INPUT_OP.fullmatch(op.type)]


def hidden_iterators(graph: Any) -> list[Any]:
    """The iterators that are read inside a function, such as the loop in which a TPU host feeds its steps."""
    iterators = [op for op in graph.get_operations() if op.type in _ITERATORS]
    return [op for op in iterators if any(reader.type in _CALLS for reader in op.outputs[0].consumers())]


def take_next(graph: Any) -> list[Any]:
    """New ops, outside any loop, that take one element from each input."""
    takers = {_outside_loops(op.inputs[0]).name: op for op in input_ops(graph)}
    return [*map(_copy, takers.values()), *map(_get_next, hidden_iterators(graph))]


def is_endless(graph: Any) -> bool:
    """Whether the graph has iterators, and all of their datasets repeat forever."""
    datasets = [op.inputs[0].op for op in graph.get_operations() if op.type == "MakeIterator"]
    return bool(datasets) and all(map(_repeats, datasets))


def _get_next(iterator: Any) -> Any:
    spec = {name: iterator.get_attr(name) for name in ("output_types", "output_shapes")}
    with tf.device(iterator.device):
        return tf.raw_ops.IteratorGetNext(iterator=iterator.outputs[0], **spec)[0].op


def _copy(op: Any) -> Any:
    inputs, types = [_outside_loops(tensor) for tensor in op.inputs], [output.dtype for output in op.outputs]
    with tf.device(op.device):
        return op.graph.create_op(op.type, inputs, types, attrs=dict(op.node_def.attr))


def _outside_loops(tensor: Any) -> Any:
    while tensor.op.type in ("Enter", "RefEnter", "Switch"):
        tensor = tensor.op.inputs[0]
    return tensor


def _repeats(op: Any) -> bool:
    sources = [tensor.op for tensor in op.inputs if tensor.dtype == tf.variant]
    if "Take" in op.type or not sources:
        return False
    if "Repeat" in op.type:
        count = tf.get_static_value(op.inputs[4 if op.type.startswith("Shuffle") else 1])
        if count is not None and count <= 0:
            return bool(count)
    return (any if op.type == "ConcatenateDataset" else all)(map(_repeats, sources))

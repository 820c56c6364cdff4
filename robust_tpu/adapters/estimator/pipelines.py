"""Reading a graph's input pipelines."""

from __future__ import annotations

import re
from typing import Any

from ..tf_internals import tf

_INPUT_OP = re.compile(r"IteratorGetNext(Sync|AsOptional)?|MultiDeviceIteratorGetNext\w*|QueueDequeue\w*")
_MOST_PROBED = 64


def input_ops(graph: Any) -> list[Any]:
    return [op for op in graph.get_operations() if _INPUT_OP.fullmatch(op.type)]


def take_next(graph: Any) -> list[Any]:
    """New ops that take one element from each input. The graph's own may be in a loop, as a TPU's are."""
    takers = {_outside_loops(op.inputs[0]).name: op for op in input_ops(graph)}
    return [_copy(graph, op) for op in list(takers.values())[:_MOST_PROBED]]


def is_endless(graph: Any) -> bool:
    """Whether the graph has iterators, and all of their datasets repeat for ever."""
    datasets = [op.inputs[0].op for op in graph.get_operations() if op.type == "MakeIterator"]
    return bool(datasets) and all(map(_repeats, datasets))


def _copy(graph: Any, op: Any) -> Any:
    inputs, types = [_outside_loops(tensor) for tensor in op.inputs], [output.dtype for output in op.outputs]
    with tf.device(op.device):
        return graph.create_op(op.type, inputs, types, attrs=dict(op.node_def.attr))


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

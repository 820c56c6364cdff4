"""The ops that a traced TensorFlow step gives one replica, with those of the functions that it calls."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from .. import tf_internals


class Program:
    """The part of a graph that runs on a replica, and that the `roots` depend on."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.roots = list(roots)
        self.graph = self.roots[0].graph
        ancestors = _ancestors(self.roots, should_follow=_is_on_replica)
        self.top_level_ops = [op for op in ancestors if _is_on_replica(op)]  # Those in no function.
        self.inputs = _tensors_from_host(self.top_level_ops)
        self.functions: dict[str, Any] = {}  # By name.
        self.ops: list[Any] = []  # All of them, each followed by those of the functions that it is the first to call.
        self._add_ops(self.top_level_ops)

    def _add_ops(self, ops: Iterable[Any]) -> None:
        for op in ops:
            self.ops.append(op)
            for callee in called_functions(op.node_def):
                if callee.name not in self.functions:
                    function = tf_internals.function_of(self.graph, callee.name)
                    self.functions[callee.name] = function
                    self._add_ops(_needed_ops_of(function))


def called_functions(node: Any) -> list[Any]:
    """The values among a NodeDef's attributes that name a function."""
    callees = [value.func for value in node.attr.values() if value.HasField("func")]
    for value in node.attr.values():
        callees.extend(value.list.func)
    return callees


def ops_by_node_name(function: Any) -> dict[str, Any]:
    """A FunctionDef has its graph's ops in their order, but renames those that are named like a result."""
    argument_ops = {tensor.op for tensor in function.graph.inputs}
    ops = [op for op in function.graph.get_operations() if op not in argument_ops]
    return {node.name: op for node, op in zip(function.definition.node_def, ops)}


def is_resource(tensor: Any) -> bool:
    return tensor.dtype.name == "resource"


def _is_on_replica(op: Any) -> bool:
    if op.type == "Const":
        return True
    return tf_internals.is_replicated(op) and op.type != "Placeholder"


def _tensors_from_host(ops: list[Any]) -> list[Any]:
    """The inputs of these ops that the host feeds to the replica, each once."""
    tensors_by_name = {}
    for op in ops:
        for tensor in op.inputs:
            if not _is_on_replica(tensor.op):
                tensors_by_name[tensor.name] = tensor
    return list(tensors_by_name.values())


def _needed_ops_of(function: Any) -> list[Any]:
    """The ops that a function's results and side effects depend on, without the placeholders for its arguments."""
    ops = ops_by_node_name(function)
    results = [tensor.op for tensor in function.graph.outputs]
    side_effects = [ops[name] for name in function.definition.control_ret.values()]
    ancestors = _ancestors(results + side_effects, should_follow=lambda _: True)
    return [op for op in ancestors if op.type != "Placeholder"]


def _ancestors(roots: list[Any], should_follow: Callable[[Any], bool]) -> list[Any]:
    """The roots and the ops that they depend on, in the order of their creation.

    An op for which `should_follow` is false is included, but its inputs are not followed.
    """
    if not roots:
        return []
    found = set(roots)
    pending = list(roots)
    while pending:
        op = pending.pop()
        if should_follow(op):
            parents = {tensor.op for tensor in op.inputs} | set(op.control_inputs)
            pending += parents - found
            found |= parents
    return [op for op in roots[0].graph.get_operations() if op in found]

"""The operations that a traced TensorFlow step gives one replica, with those of the functions that it calls."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from .. import tf_internals


class Program:
    """Only what the `roots` depend on. `top` is in their own graph, and the host feeds it the `inputs`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.roots = list(roots)
        self.graph = self.roots[0].graph
        reached = _ancestors(self.roots, is_inside=_is_on_replica)
        self.top = [op for op in reached if _is_on_replica(op)]
        inputs = {tensor.name: tensor for op in self.top for tensor in op.inputs if not _is_on_replica(tensor.op)}
        self.inputs = list(inputs.values())
        self.functions: dict[str, Any] = {}
        self.ops = list(self._with_callees(self.top))

    def _with_callees(self, ops: Iterable[Any]) -> Iterator[Any]:
        for op in ops:
            yield op
            for name in (call.name for call in function_attributes(op.node_def)):
                if name not in self.functions:
                    self.functions[name] = function = tf_internals.function_of(self.graph, name)
                    yield from self._with_callees(_body(function))


def function_attributes(node: Any) -> list[Any]:
    """The attributes of a NodeDef that name a function."""
    single = [value.func for value in node.attr.values() if value.HasField("func")]
    return single + [function for value in node.attr.values() for function in value.list.func]


def ops_by_node_name(function: Any) -> dict[str, Any]:
    """A FunctionDef has its graph's operations in their order, but renames those that are named like a result."""
    arguments = {tensor.op for tensor in function.graph.inputs}
    ops = [op for op in function.graph.get_operations() if op not in arguments]
    return {node.name: op for node, op in zip(function.definition.node_def, ops)}


def _is_on_replica(op: Any) -> bool:
    return op.type == "Const" or (tf_internals.is_replicated(op) and op.type != "Placeholder")


def _body(function: Any) -> list[Any]:
    """In a function's graph, the arguments are placeholders."""
    ops = ops_by_node_name(function)
    effects = [ops[name] for name in function.definition.control_ret.values()]
    roots = [tensor.op for tensor in function.graph.outputs] + effects
    return [op for op in _ancestors(roots, is_inside=lambda _: True) if op.type != "Placeholder"]


def _ancestors(roots: list[Any], is_inside: Any) -> list[Any]:
    """In the order of their creation."""
    found, pending = set(roots), list(roots)
    while pending:
        op = pending.pop()
        parents = {*(tensor.op for tensor in op.inputs), *op.control_inputs} if is_inside(op) else set()
        pending += parents - found
        found |= parents
    return [op for op in roots[0].graph.get_operations() if op in found] if roots else []

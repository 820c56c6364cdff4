"""What a pipeline's GraphDef shows without running it."""

from __future__ import annotations

from typing import Any, Iterator

from ...base.extras import tensorflow

_PYTHON_OPS = {"PyFunc": "numpy_function", "PyFuncStateless": "numpy_function", "EagerPyFunc": "py_function"}
_OPEN_SOURCES = ("GeneratorDataset", "RandomDataset", "DataServiceDataset", "QueueDequeue")
_SHUFFLES = ("ShuffleDataset", "ShuffleAndRepeatDataset")
_DIVIDERS = ("ShardDataset", "DataServiceDataset")
_REPEATS = ("RepeatDataset", "ShuffleAndRepeatDataset")


def python_calls(graph: Any) -> list[str]:
    """The names under which users know the ops that call Python."""
    ops = {node.op for _, node in nodes(graph)}
    if "GeneratorDataset" in ops:  # It is made of the other ops.
        return ["from_generator"]
    return sorted({_PYTHON_OPS[op] for op in ops if op in _PYTHON_OPS})


def must_end(graph: Any) -> bool:
    """Whether the pipeline has nothing that could go on forever."""
    for scope, node in nodes(graph):
        if node.op.startswith(_OPEN_SOURCES):
            return False
        if node.op.startswith(_REPEATS):
            count = constant(scope, node.input[1 if node.op == "RepeatDataset" else 4])
            if count is None or count[0] < 0:
                return False
    return any("Dataset" in node.op for node in graph.node)


def shuffles_without_sharding(graph: Any) -> bool:
    ops = [node.op for _, node in nodes(graph)]
    return any(op.startswith(_SHUFFLES) for op in ops) and not any(op.startswith(_DIVIDERS) for op in ops)


def seeds_before_shard(graph: Any) -> list[tuple[int, int]]:
    """The global and the op's seed of each shuffle whose result is then sharded."""
    seeds = []
    for shard in (node for node in graph.node if node.op == "ShardDataset"):
        for scope, node in nodes(leading_to(graph, shard.name)):
            if node.op.startswith(_SHUFFLES) and len(node.input) > 3:
                pair = [constant(scope, name) for name in node.input[2:4]]
                seeds += [(pair[0][0], pair[1][0])] if pair[0] and pair[1] else []
    return seeds


def leading_to(graph: Any, name: str) -> Any:
    """The nodes and functions that the node `name` depends on."""
    by_name = {node.name: node for node in graph.node}
    functions = {function.signature.name: function for function in graph.library.function}
    part, pending = type(graph)(), [by_name.pop(name)]
    part.node.extend(pending)
    while pending:
        node = pending.pop()
        for called in (node.op, *(value.func.name for value in node.attr.values())):
            if called in functions:
                part.library.function.extend([functions.pop(called)])
                pending += part.library.function[-1].node_def
        inputs = [
            by_name.pop(one) for one in {text.lstrip("^").partition(":")[0] for text in node.input} if one in by_name
        ]
        part.node.extend(inputs)
        pending += inputs
    return part


def nodes(graph: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Every node of the graph and of its functions, with the nodes beside it by name."""
    for some in (graph.node, *(function.node_def for function in graph.library.function)):
        scope = {node.name: node for node in some}
        yield from ((scope, node) for node in some)


def constant(scope: dict[str, Any], name: str) -> list[Any] | None:
    """The flat values of a node's input, if they are written in the graph."""
    node = scope.get(name.partition(":")[0])
    if node is not None and node.op in ("Reshape", "Identity"):
        return constant(scope, node.input[0])
    if node is None or node.op != "Const":
        return None
    return tensorflow().make_ndarray(node.attr["value"].tensor).ravel().tolist()


def constants(graph: Any, *ops: str) -> list[str]:
    """The strings that are written in the graph as the first input of these ops."""
    inputs = [constant(scope, node.input[0]) or [] for scope, node in nodes(graph) if node.op in ops]
    return [value.decode(errors="replace") for values in inputs for value in values if isinstance(value, bytes)]

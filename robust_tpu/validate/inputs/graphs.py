"""What a pipeline's GraphDef shows without being run."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from ...base.extras import tensorflow

_PYTHON_OPS = {"PyFunc": "numpy_function", "PyFuncStateless": "numpy_function", "EagerPyFunc": "py_function"}
# These are prefixes, since TensorFlow adds a version to the name of an op.
_MAYBE_ENDLESS_SOURCES = ("GeneratorDataset", "RandomDataset", "DataServiceDataset", "QueueDequeue")
_SHUFFLES = ("ShuffleDataset", "ShuffleAndRepeatDataset")
_SHARDERS = ("ShardDataset", "DataServiceDataset")
_REPEATS = ("RepeatDataset", "ShuffleAndRepeatDataset")


class Node(NamedTuple):
    """A NodeDef, with the other nodes of its graph or function."""

    definition: Any
    siblings: dict[str, Any]  # By name.

    @property
    def op(self) -> str:
        return self.definition.op

    def constant_input(self, index: int) -> list[Any] | None:
        return self.constant(self.definition.input[index])

    def constant(self, input_name: str) -> list[Any] | None:
        """The flat values of one of the node's inputs, if they are written in the graph."""
        source = self.siblings.get(input_name.partition(":")[0])
        if source is None:
            return None
        if source.op in ("Reshape", "Identity"):
            return self.constant(source.input[0])
        if source.op != "Const":
            return None
        return tensorflow().make_ndarray(source.attr["value"].tensor).ravel().tolist()


class ShuffleSeeds(NamedTuple):
    global_seed: int
    op_seed: int


def all_nodes(graph: Any) -> Iterator[Node]:
    """Every node of the graph and of its functions."""
    function_bodies = [function.node_def for function in graph.library.function]
    for definitions in [graph.node, *function_bodies]:
        siblings = {definition.name: definition for definition in definitions}
        for definition in definitions:
            yield Node(definition, siblings)


def string_constants(graph: Any, *ops: str) -> list[str]:
    """The strings that are written in the graph as the first input of these ops."""
    strings = []
    for node in all_nodes(graph):
        if node.op in ops:
            values = node.constant_input(0) or []
            strings += [value.decode(errors="replace") for value in values if isinstance(value, bytes)]
    return strings


def python_calls(graph: Any) -> list[str]:
    """The names under which users know the graph's ops that call Python."""
    ops = {node.op for node in all_nodes(graph)}
    if "GeneratorDataset" in ops:  # It is built from the other Python ops.
        return ["from_generator"]
    return sorted({_PYTHON_OPS[op] for op in ops if op in _PYTHON_OPS})


def must_end(graph: Any) -> bool:
    """Whether the graph is a pipeline, and has nothing that could go on forever."""
    if any(_may_be_endless(node) for node in all_nodes(graph)):
        return False
    return any("Dataset" in definition.op for definition in graph.node)


def _may_be_endless(node: Node) -> bool:
    if not node.op.startswith(_REPEATS):
        return node.op.startswith(_MAYBE_ENDLESS_SOURCES)
    count_index = 1 if node.op == "RepeatDataset" else 4  # A shuffle takes a buffer size and two seeds first.
    count = node.constant_input(count_index)
    return count is None or count[0] < 0


def shuffles_without_sharding(graph: Any) -> bool:
    ops = [node.op for node in all_nodes(graph)]
    shuffles = any(op.startswith(_SHUFFLES) for op in ops)
    shards = any(op.startswith(_SHARDERS) for op in ops)
    return shuffles and not shards


def seeds_before_shard(graph: Any) -> list[ShuffleSeeds]:
    """The seeds of each shuffle whose result is then sharded."""
    seeds = []
    for definition in graph.node:
        if definition.op == "ShardDataset":
            seeds += _shuffle_seeds(subgraph_of(graph, definition.name))
    return seeds


def _shuffle_seeds(graph: Any) -> list[ShuffleSeeds]:
    seeds = []
    for node in all_nodes(graph):
        # A shuffle's inputs are a dataset, a buffer size and, in most versions of the op, the two seeds.
        if not node.op.startswith(_SHUFFLES) or len(node.definition.input) < 4:
            continue
        global_seed = node.constant_input(2)
        op_seed = node.constant_input(3)
        if global_seed and op_seed:
            seeds.append(ShuffleSeeds(global_seed[0], op_seed[0]))
    return seeds


def subgraph_of(graph: Any, name: str) -> Any:
    """A GraphDef of the node with this name, and of the nodes and functions that it depends on."""
    unvisited_nodes = {node.name: node for node in graph.node}
    unvisited_functions = {function.signature.name: function for function in graph.library.function}
    subgraph = type(graph)()
    pending = [unvisited_nodes.pop(name)]
    subgraph.node.extend(pending)
    while pending:
        node = pending.pop()
        called_names = [node.op] + [value.func.name for value in node.attr.values()]
        for called_name in called_names:
            if called_name in unvisited_functions:
                function = unvisited_functions.pop(called_name)
                subgraph.library.function.extend([function])
                pending += function.node_def
        input_names = {edge.lstrip("^").partition(":")[0] for edge in node.input}
        inputs = [unvisited_nodes.pop(input_name) for input_name in input_names if input_name in unvisited_nodes]
        subgraph.node.extend(inputs)
        pending += inputs
    return subgraph

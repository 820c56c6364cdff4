"""Lowers a copy of a Program to XLA's HLO with the CPU's kernels. The copy shares no variable with the user's."""

from __future__ import annotations

import copy
import itertools
import re
from typing import Any, Collection

from ...base.extras import tensorflow
from .. import tf_internals
from .findings import CannotJudge
from .tf_program import Program, function_attributes, ops_by_node_name

_PLACEMENT_ATTRIBUTES = ("_class", "_output_shapes", *tf_internals.TPU_ATTRIBUTES)
_SHAPE_PRESERVING = ("CrossReplicaSum", "CollectivePermute", "CollectiveReduceV2", "InplaceAdd", "InplaceUpdate")
_NODE_NAME = re.compile(r"[\w./-]*step_node_(\d+)")
_copies = itertools.count()  # TensorFlow keeps one function for each name, in the whole process.


class Lowering:
    """In the copy, each of the `replaced` operations gives values that the compiler knows nothing about."""

    def __init__(self, program: Program, replaced: Collection[Any]) -> None:
        self._tf = tensorflow()
        self._program, self._replaced = program, set(replaced)
        self._names = {op: f"step_node_{number}" for number, op in enumerate(program.ops)}
        self._suffix = f"_copy_{next(_copies)}"
        self._graph_def = self._tf.compat.v1.GraphDef(versions=program.graph.graph_def_versions)
        self._library: list[Any] = []
        self.has_guessed_shapes = False

    def hlo(self) -> str:
        """The program as text. XLA's refusals are raised."""
        self._copy_functions()
        self._copy_top()
        handles = [tensor for tensor in self._program.inputs if tensor.dtype.name == "resource"]
        with self._tf.device("/device:CPU:0"), tf_internals.registered(self._library):
            variables = {handle.name: _variable_like(handle) for handle in handles}
            function = self._tf.function(lambda: self._call(variables), jit_compile=True, autograph=False)
            return function.experimental_get_compiler_ir()(stage="hlo")

    def culprit(self, message: str) -> Any:
        """The innermost of the user's operations that an error names, or None."""
        ops = [self._program.ops[int(number)] for number in _NODE_NAME.findall(message)]
        return next((op for op in ops if not function_attributes(op.node_def)), next(iter(ops), None))

    def in_users_words(self, message: str) -> str:
        return _NODE_NAME.sub(lambda match: self._program.ops[int(match[1])].name, message)

    def _call(self, variables: dict[str, Any]) -> list[Any]:
        tf = self._tf
        inputs = {}
        for number, tensor in enumerate(self._program.inputs):
            value = variables[tensor.name] if tensor.name in variables else self._input(tensor)
            inputs[f"input_{number}:0"] = tf.convert_to_tensor(value)  # This captures an eager handle.
        names = [self._names[op] for op in self._program.roots if op in self._names]
        roots = tf.graph_util.import_graph_def(self._graph_def, inputs, names, name="")
        with tf.control_dependencies(roots):
            return [tf.constant(0), *(tensor for op in roots for tensor in op.outputs if _is_number(tensor))]

    def _input(self, tensor: Any) -> Any:
        if tensor.dtype.name == "string":  # XLA would fold whatever is computed from a constant.
            return self._tf.strings.as_string(self._tf.random.uniform(self._shape(tensor)))
        return self._unknown(tensor)

    def _copy_top(self) -> None:
        program = self._program
        renamed = {op.name: self._names[op] for op in program.top}
        fed = {tensor.name: f"input_{number}" for number, tensor in enumerate(program.inputs)}
        for name in fed.values():  # The import replaces these. TensorFlow 2.20 cannot lower unused placeholders.
            node = self._graph_def.node.add(name=name, op="Const")
            node.attr["dtype"].type = self._tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(self._tf.make_tensor_proto(0.0))
        for op in program.top:
            node = self._graph_def.node.add()
            self._copy_node(op, op.node_def, node)
            node.input[:] = [fed.get(one.name) or f"{renamed[one.op.name]}:{one.value_index}" for one in op.inputs]
            node.input.extend(f"^{renamed[one.name]}" for one in op.control_inputs if one.name in renamed)

    def _copy_functions(self) -> None:
        for name, function in self._program.functions.items():
            original = function.definition
            clone = type(original)(signature=original.signature, arg_attr=original.arg_attr)
            self._library.append(clone)
            clone.signature.name = name + self._suffix
            live = {node: op for node, op in ops_by_node_name(function).items() if op in self._names}
            for source in original.node_def:
                if source.name in live:
                    node = clone.node_def.add()
                    self._copy_node(live[source.name], source, node)
                    node.input[:] = [self._edge(edge, live) for edge in source.input]
            clone.ret.update({output: self._edge(edge, live) for output, edge in original.ret.items()})
            clone.control_ret.update({output: self._edge(edge, live) for output, edge in original.control_ret.items()})

    def _edge(self, edge: str, ops: dict[str, Any]) -> str:
        """In a function, an edge is "argument", "^node" or "node:output:index"."""
        prefix = "^" if edge.startswith("^") else ""
        name, *port = edge[len(prefix) :].split(":")
        if name not in ops:
            return edge
        if port and ops[name] in self._replaced:
            port = ["output", str(_first_index(ops[name], port[0]) + int(port[1]))]
        return prefix + ":".join([self._names[ops[name]], *port])

    def _copy_node(self, op: Any, source: Any, node: Any) -> None:
        node.name = self._names[op]
        if op in self._replaced:
            self._stand_in(op, node)
            return
        node.op = source.op
        for key in set(source.attr).difference(_PLACEMENT_ATTRIBUTES):
            node.attr[key].CopyFrom(source.attr[key])
        for function in function_attributes(node):
            function.name += self._suffix

    def _stand_in(self, op: Any, node: Any) -> None:
        """Make the node call a function that has the operation's inputs and outputs."""
        tf = self._tf

        def stand_in(*inputs: Any) -> list[Any]:
            if op.type in _SHAPE_PRESERVING:
                return [inputs[0] + tf.cast(tf.random.uniform([]), inputs[0].dtype)]
            with tf.control_dependencies([tf.identity(tensor) for tensor in inputs if _is_number(tensor)]):
                return [self._unknown(tensor) for tensor in op.outputs]

        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in op.inputs]
        definition = tf.function(stand_in, autograph=False).get_concrete_function(*specs).function_def
        definition = copy.deepcopy(definition)
        definition.signature.name += self._suffix
        self._library.append(definition)
        node.op = "StatefulPartitionedCall"
        node.attr["f"].func.name = definition.signature.name
        for key, tensors in (("Tin", op.inputs), ("Tout", op.outputs)):
            node.attr[key].list.SetInParent()
            node.attr[key].list.type.extend(tensor.dtype.base_dtype.as_datatype_enum for tensor in tensors)

    def _unknown(self, tensor: Any) -> Any:
        tf = self._tf
        if tensor.dtype.name == "string":
            return tf.constant("")
        if not _is_number(tensor):
            raise CannotJudge(f"its {tensor.op.type} gives the device a {tensor.dtype.name}", "Check it without that.")
        return tf.cast(tf.random.uniform(self._shape(tensor)), tensor.dtype.base_dtype)

    def _shape(self, tensor: Any) -> list[int]:
        if tensor.consumers() and not tensor.shape.is_fully_defined():
            self.has_guessed_shapes = True
        sizes = tensor.shape.as_list() if tensor.shape.ndims else []
        return [1 if size is None else size for size in sizes]


def _first_index(op: Any, output: str) -> int:
    """The position among an operation's outputs at which one of its named outputs begins."""
    index = 0
    for argument in itertools.takewhile(lambda argument: argument.name != output, op.op_def.output_arg):
        if argument.number_attr:
            index += op.get_attr(argument.number_attr)
        elif argument.type_list_attr:
            index += len(op.get_attr(argument.type_list_attr))
        else:
            index += 1
    return index


def _is_number(tensor: Any) -> bool:
    return tensor.dtype.name not in ("string", "resource", "variant")


def _variable_like(handle: Any) -> Any:
    """Its memory is never written, so the machine does not commit it. A table or a writer becomes a scalar."""
    tf = tensorflow()
    spec = tf_internals.variable_spec(handle) or tf.TensorSpec([])
    variable = tf_internals.new_handle(spec)
    tf.raw_ops.AssignVariableOp(resource=variable, value=_uninitialized(spec))
    return variable


def _uninitialized(spec: Any) -> Any:
    tf = tensorflow()
    if spec.dtype.is_floating:
        return tf.raw_ops.Empty(shape=spec.shape, dtype=spec.dtype)
    return tf.zeros(spec.shape, spec.dtype)

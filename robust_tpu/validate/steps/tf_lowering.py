"""Lowers a copy of a Program to XLA's HLO with the CPU's kernels. The copy shares no variable with the user's."""

from __future__ import annotations

import copy
import itertools
import re
from typing import Any, Collection

from ...base.extras import tensorflow
from .. import tf_internals
from .findings import CannotJudge
from .tf_program import Program, called_functions, is_resource, ops_by_node_name

_SHAPE_PRESERVING_OPS = ("CrossReplicaSum", "CollectivePermute", "CollectiveReduceV2", "InplaceAdd", "InplaceUpdate")
_COPIED_NODE_NAME = re.compile(r"[\w./-]*step_node_(\d+)")  # The number is an index into `Program.ops`.
_copy_numbers = itertools.count()  # TensorFlow keeps one function for each name, in the whole process.


class Lowering:
    """One copy of a program. In it, each of the `replaced` ops gives values that the compiler knows nothing about."""

    def __init__(self, program: Program, replaced: Collection[Any]) -> None:
        self.has_guessed_shapes = False  # A size of 1 has been put in place of an unknown size.
        self._tf = tensorflow()
        self._program = program
        self._replaced = set(replaced)
        self._node_names = {op: f"step_node_{index}" for index, op in enumerate(program.ops)}
        self._function_suffix = f"_copy_{next(_copy_numbers)}"
        self._graph_def = self._tf.compat.v1.GraphDef(versions=program.graph.graph_def_versions)
        self._function_defs: list[Any] = []

    def lower(self) -> str:
        """Make the copy, and return its HLO as text. XLA's errors are raised."""
        for name, function in self._program.functions.items():
            self._copy_function(name, function)
        self._copy_top_level()
        handles = [tensor for tensor in self._program.inputs if is_resource(tensor)]
        with self._tf.device("/device:CPU:0"), tf_internals.registered_functions(self._function_defs):
            variables = {handle.name: _new_variable_like(handle) for handle in handles}
            function = self._tf.function(lambda: self._import_copy(variables), jit_compile=True, autograph=False)
            return function.experimental_get_compiler_ir()(stage="hlo")

    def op_at_fault(self, message: str) -> Any:
        """The innermost of the user's ops that an error names, or None."""
        named_ops = [self._program.ops[int(index)] for index in _COPIED_NODE_NAME.findall(message)]
        if not named_ops:
            return None
        for op in named_ops:
            if not called_functions(op.node_def):
                return op
        return named_ops[0]

    def with_original_names(self, message: str) -> str:
        return _COPIED_NODE_NAME.sub(lambda match: self._program.ops[int(match[1])].name, message)

    # Copying the program.

    def _copy_top_level(self) -> None:
        program = self._program
        new_op_names = {op.name: self._node_names[op] for op in program.top_level_ops}
        input_names = {tensor.name: _input_name(index) for index, tensor in enumerate(program.inputs)}

        def edge_from(tensor: Any) -> str:
            if tensor.name in input_names:
                return input_names[tensor.name]
            return f"{new_op_names[tensor.op.name]}:{tensor.value_index}"

        # The import replaces the inputs. They are constants, because TensorFlow 2.20 cannot lower unused placeholders.
        for name in input_names.values():
            node = self._graph_def.node.add(name=name, op="Const")
            node.attr["dtype"].type = self._tf.float32.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(self._tf.make_tensor_proto(0.0))
        for op in program.top_level_ops:
            node = self._graph_def.node.add()
            self._copy_node(op, op.node_def, node)
            node.input.extend(edge_from(tensor) for tensor in op.inputs)
            for dependency in op.control_inputs:
                if dependency.name in new_op_names:
                    node.input.append(f"^{new_op_names[dependency.name]}")

    def _copy_function(self, name: str, function: Any) -> None:
        original = function.definition
        clone = type(original)(signature=original.signature, arg_attr=original.arg_attr)
        clone.signature.name = name + self._function_suffix
        self._function_defs.append(clone)
        needed_ops = {node_name: op for node_name, op in ops_by_node_name(function).items() if op in self._node_names}
        for source in original.node_def:
            if source.name in needed_ops:
                node = clone.node_def.add()
                self._copy_node(needed_ops[source.name], source, node)
                node.input.extend(self._rename_edge(edge, needed_ops) for edge in source.input)
        for output, edge in original.ret.items():
            clone.ret[output] = self._rename_edge(edge, needed_ops)
        for output, edge in original.control_ret.items():
            clone.control_ret[output] = self._rename_edge(edge, needed_ops)

    def _rename_edge(self, edge: str, ops_by_name: dict[str, Any]) -> str:
        """In a function, an edge is "argument", "^node" or "node:output:index"."""
        prefix = "^" if edge.startswith("^") else ""
        name, *port = edge[len(prefix) :].split(":")
        if name not in ops_by_name:
            return edge
        op = ops_by_name[name]
        if port and op in self._replaced:  # Its stand-in has all its outputs in one list, which is called "output".
            output_name, index = port
            port = ["output", str(_first_index_of_output(op, output_name) + int(index))]
        return prefix + ":".join([self._node_names[op], *port])

    def _copy_node(self, op: Any, source: Any, node: Any) -> None:
        """Fill in the NodeDef `node`, apart from its inputs, from the op's NodeDef `source`."""
        node.name = self._node_names[op]
        if op in self._replaced:
            self._make_stand_in(op, node)
            return
        node.op = source.op
        for key in source.attr:
            if key not in tf_internals.PLACEMENT_ATTRIBUTES:
                node.attr[key].CopyFrom(source.attr[key])
        for callee in called_functions(node):
            callee.name += self._function_suffix

    def _make_stand_in(self, op: Any, node: Any) -> None:
        """Make the node call a new function that has the op's inputs and outputs."""
        tf = self._tf

        def stand_in(*inputs: Any) -> list[Any]:
            if op.type in _SHAPE_PRESERVING_OPS:
                return [inputs[0] + tf.cast(tf.random.uniform([]), inputs[0].dtype)]
            with tf.control_dependencies([tf.identity(tensor) for tensor in inputs if _is_numeric(tensor)]):
                return [self._unknown_value_like(tensor) for tensor in op.outputs]

        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in op.inputs]
        concrete_function = tf.function(stand_in, autograph=False).get_concrete_function(*specs)
        definition = copy.deepcopy(concrete_function.function_def)
        definition.signature.name += self._function_suffix
        self._function_defs.append(definition)
        node.op = "StatefulPartitionedCall"
        node.attr["f"].func.name = definition.signature.name
        _set_dtype_list(node.attr["Tin"], op.inputs)
        _set_dtype_list(node.attr["Tout"], op.outputs)

    # Feeding the copy.

    def _import_copy(self, variables: dict[str, Any]) -> list[Any]:
        """The body of the function that is lowered. `variables` are new handles, by the names of the user's."""
        tf = self._tf
        inputs = {}
        for index, tensor in enumerate(self._program.inputs):
            value = variables[tensor.name] if tensor.name in variables else self._unknown_input_like(tensor)
            inputs[f"{_input_name(index)}:0"] = tf.convert_to_tensor(value)  # This captures an eager handle.
        root_names = [self._node_names[op] for op in self._program.roots if op in self._node_names]
        roots = tf.graph_util.import_graph_def(self._graph_def, inputs, root_names, name="")
        with tf.control_dependencies(roots):
            results = [tf.constant(0)]
        for op in roots:
            results += [tensor for tensor in op.outputs if _is_numeric(tensor)]
        return results

    def _unknown_input_like(self, tensor: Any) -> Any:
        if tensor.dtype.name == "string":  # XLA would fold whatever is computed from a constant.
            return self._tf.strings.as_string(self._tf.random.uniform(self._guess_shape(tensor)))
        return self._unknown_value_like(tensor)

    def _unknown_value_like(self, tensor: Any) -> Any:
        tf = self._tf
        if tensor.dtype.name == "string":
            return tf.constant("")
        if not _is_numeric(tensor):
            raise CannotJudge(f"its {tensor.op.type} gives the device a {tensor.dtype.name}", "Check it without that.")
        return tf.cast(tf.random.uniform(self._guess_shape(tensor)), tensor.dtype.base_dtype)

    def _guess_shape(self, tensor: Any) -> list[int]:
        """The tensor's shape, with 1 for each unknown size. A guess that an op depends on is recorded."""
        if tensor.consumers() and not tensor.shape.is_fully_defined():
            self.has_guessed_shapes = True
        if not tensor.shape.ndims:
            return []
        shape = tensor.shape.as_list()
        for axis, size in enumerate(shape):
            if size is None:
                shape[axis] = 1
        return shape


def _input_name(index: int) -> str:
    return f"input_{index}"


def _set_dtype_list(attribute: Any, tensors: Any) -> None:
    attribute.list.SetInParent()  # An empty list must be present too.
    attribute.list.type.extend(tensor.dtype.base_dtype.as_datatype_enum for tensor in tensors)


def _first_index_of_output(op: Any, output_name: str) -> int:
    """The position among an op's outputs at which one of its named outputs, which may be a list, begins."""
    index = 0
    for output in op.op_def.output_arg:
        if output.name == output_name:
            break
        if output.number_attr:
            index += op.get_attr(output.number_attr)
        elif output.type_list_attr:
            index += len(op.get_attr(output.type_list_attr))
        else:
            index += 1
    return index


def _is_numeric(tensor: Any) -> bool:
    return tensor.dtype.name not in ("string", "resource", "variant")


def _new_variable_like(handle: Any) -> Any:
    """The new variable's memory is never written, so the machine does not commit it.

    A resource that is no variable, such as a table or a summary writer, becomes a scalar.
    """
    tf = tensorflow()
    spec = tf_internals.variable_spec(handle) or tf.TensorSpec([])
    variable = tf_internals.new_variable_handle(spec)
    tf.raw_ops.AssignVariableOp(resource=variable, value=_uninitialized_tensor(spec))
    return variable


def _uninitialized_tensor(spec: Any) -> Any:
    tf = tensorflow()
    if spec.dtype.is_floating:
        return tf.raw_ops.Empty(shape=spec.shape, dtype=spec.dtype)
    return tf.zeros(spec.shape, spec.dtype)

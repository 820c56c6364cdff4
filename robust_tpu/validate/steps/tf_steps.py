"""A tf.function, traced for one replica inside a real `tpu.replicate`, where TensorFlow acts as it does on a TPU."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ...base.extras import is_tensorflow_2, tensorflow
from .. import tf_internals
from ..problems import product
from . import batch_specs, tf_rules
from .findings import CannotJudge, Findings


def check_function(step: Any, batch: Any, findings: Findings) -> None:
    tf = require_tensorflow_2()
    arrays = batch_specs.arrays_among(tf.nest.flatten(batch))
    shapes = batch_specs.require_static_arrays(arrays)
    rows = batch_specs.count_rows(shapes)
    if getattr(step, "input_signature", None):  # The signature may have the rows of the global batch.
        step = tf.function(step.python_function)
    batch_specs.require_divisible(rows, findings.devices)
    specs = []
    for array, shape in zip(arrays, shapes):
        batch_axis = 0 if shape[:1] == [rows] else None
        specs.append(replica_spec(array, batch_axis, findings.devices))

    def replica(tensors: list[Any]) -> None:
        args, kwargs = batch_specs.as_arguments(step, replace_arrays(batch, tensors))
        add_output_ops(step(*args, **kwargs))

    def program(tensors: list[Any]) -> None:
        replicate(lambda: replica(tensors), findings.devices)

    graph = tf.function(program, autograph=False).get_concrete_function(specs).graph
    findings.input_bytes = total_bytes(specs)
    replicated_ops = [op for op in graph.get_operations() if tf_internals.is_replicated(op)]
    tf_rules.check_program(replicated_ops, findings)


def require_tensorflow_2() -> Any:
    if not is_tensorflow_2():
        raise CannotJudge("TensorFlow 1 cannot lower a step without running it", "Check it under TensorFlow 2.15.")
    return tensorflow()


def replicate(computation: Callable[[], None], replicas: int) -> None:
    """The computation is traced once, whatever the number of replicas."""
    tensorflow().compat.v1.tpu.replicate(computation, [[]] * replicas)


def add_output_ops(results: Any) -> list[Any]:
    """Add an Identity op for each tensor among the results. Returns all ops that the device must run to give them."""
    tf = tensorflow()
    leaves = tf.nest.flatten(results, expand_composites=True)
    identities = [tf.identity(leaf).op for leaf in leaves if tf.is_tensor(leaf)]
    returned_ops = [leaf for leaf in leaves if isinstance(leaf, tf.Operation)]
    return identities + returned_ops


def replica_spec(array: Any, batch_axis: int | None, replicas: int) -> Any:
    """The TensorSpec of one replica's share of an array. Without a batch axis, each replica gets all of it."""
    tf = tensorflow()
    if isinstance(array, (tf.SparseTensor, tf.SparseTensorSpec)):
        raise CannotJudge("its batch holds a sparse tensor", "Pass a dense one.")
    shape = batch_specs.static_shape(array)
    if batch_axis is not None:
        shape[batch_axis] //= replicas
    return tf.TensorSpec(shape, batch_specs.dtype_name(array))


def replace_arrays(batch: Any, replacements: Iterable[Any]) -> Any:
    """A copy of the batch that has the replacements, in order, in place of its arrays."""
    remaining = iter(replacements)

    def replace(leaf: Any) -> Any:
        if batch_specs.is_array(leaf):
            return next(remaining)
        return leaf

    return tensorflow().nest.map_structure(replace, batch)


def total_bytes(specs: Iterable[Any]) -> int:
    return sum(product(spec.shape) * spec.dtype.size for spec in specs if spec.dtype.name != "string")

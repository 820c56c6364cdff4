"""A tf.function, traced for one replica inside a real `tpu.replicate`, where TensorFlow acts as it does on a TPU."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ...base.extras import is_tensorflow_2, tensorflow
from .. import tf_internals
from ..problems import product
from . import batches, tf_rules
from .findings import CannotJudge, Findings


def judge_function(step: Any, batch: Any, findings: Findings) -> None:
    tf = tensorflow_2()
    rows = batches.rows(tf.nest.flatten(batch))
    if getattr(step, "input_signature", None):  # It may have the global batch's rows.
        step = tf.function(step.python_function)
    batches.require_divisible(rows, findings.devices)
    arrays = batches.arrays(tf.nest.flatten(batch))
    axes = [0 if batches.static_shape(array)[:1] == [rows] else None for array in arrays]
    specs = [replica_spec(array, axis, findings.devices) for array, axis in zip(arrays, axes)]

    def replica(tensors: list[Any]) -> None:
        args, kwargs = batches.as_arguments(step, with_arrays(batch, tensors))
        keep(step(*args, **kwargs))

    def program(tensors: list[Any]) -> None:
        replicate(lambda: replica(tensors), findings.devices)

    graph = tf.function(program, autograph=False).get_concrete_function(specs).graph
    findings.input_bytes = size_of(specs)
    tf_rules.judge(filter(tf_internals.is_replicated, graph.get_operations()), findings)


def tensorflow_2() -> Any:
    if not is_tensorflow_2():
        raise CannotJudge("TensorFlow 1 cannot lower a step without running it", "Check it under TensorFlow 2.15.")
    return tensorflow()


def replicate(computation: Callable[[], None], replicas: int) -> None:
    """The computation is traced once, whatever the number of replicas."""
    tensorflow().compat.v1.tpu.replicate(computation, [[]] * replicas)


def keep(results: Any) -> list[Any]:
    """The operations that the device must run to give these results."""
    tf = tensorflow()
    leaves = tf.nest.flatten(results, expand_composites=True)
    copies = [tf.identity(leaf).op for leaf in leaves if tf.is_tensor(leaf)]
    return copies + [leaf for leaf in leaves if isinstance(leaf, tf.Operation)]


def replica_spec(array: Any, axis: int | None, replicas: int) -> Any:
    """One replica's share of an array that is divided along `axis`."""
    tf = tensorflow()
    if isinstance(array, (tf.SparseTensor, tf.SparseTensorSpec)):
        raise CannotJudge("its batch holds a sparse tensor", "Pass a dense one.")
    shape = batches.static_shape(array)
    if axis is not None:
        shape[axis] //= replicas
    return tf.TensorSpec(shape, batches.dtype_name(array))


def with_arrays(batch: Any, arrays: Iterable[Any]) -> Any:
    """The batch with these in place of its arrays."""
    remaining = iter(arrays)
    return tensorflow().nest.map_structure(lambda leaf: next(remaining) if batches.is_array(leaf) else leaf, batch)


def size_of(specs: Iterable[Any]) -> int:
    return sum(product(spec.shape) * spec.dtype.size for spec in specs if spec.dtype.name != "string")

"""A TPUEstimator's model_fn, called for training as TPUEstimator would call it on one replica."""

from __future__ import annotations

import copy
import sys
from typing import Any, Mapping, NamedTuple, NoReturn

from ...base import arguments
from ...base.patches import Patches
from .. import tf_internals
from ..inputs import batch_rules
from ..inputs.input_fn import OneHostContext, tpu_estimator_params
from ..inputs.pipeline import named_leaves
from ..settings import BROADCAST
from . import batch_specs, tf_rules, tf_steps
from .findings import CannotJudge, Findings

_MESH_FIX = "Use validate_mesh for its layout."


class _UnknownAssignment:
    """Stands in for the DeviceAssignment, which only the TPU can give."""

    def __getattr__(self, name: str) -> NoReturn:
        raise CannotJudge("it assigns its parts to the TPU's cores itself, as Mesh TensorFlow does", _MESH_FIX)


class _Infeed(NamedTuple):
    """What one replica is fed."""

    specs: list[Any]  # One for each array of the batch.
    batch_size: int


def check_estimator(estimator: Any, batch: Any, findings: Findings) -> None:
    tf = tf_steps.require_tensorflow_2()
    if tf_internals.has_tpu_embeddings(estimator):
        raise CannotJudge("its embedding_config_spec needs the TPU", "Check the model without it.")
    if isinstance(batch, tuple) and len(batch) != 2:
        arguments.refuse("batch", f"a tuple of {len(batch)}", "not features or a pair", "Pass (features, labels).")
    settings = tf_internals.read_settings(estimator)
    cores_per_replica = settings["num_cores_per_replica"] or 1
    replicas = _count_replicas(settings, findings.devices)

    infeed = _infeed_of_replica(tf.nest.flatten(batch), settings, replicas)
    named_specs = named_leaves(tf_steps.replace_arrays(batch, infeed.specs))
    dtypes = {name: spec.dtype.base_dtype.name for name, spec in named_specs.items()}
    findings.problems += batch_rules.check_infeed_dtypes(dtypes)

    context = _make_context(settings, findings.system.hosts, replicas)
    params = tpu_estimator_params(estimator.params, batch_size=infeed.batch_size, use_tpu=True, context=context)
    roots = _trace_model_fn(estimator, batch, infeed, params, replicas)
    findings.input_bytes = tf_steps.total_bytes(infeed.specs) // cores_per_replica
    tf_rules.check_program(roots, findings, cores_per_replica)


def _count_replicas(settings: Mapping[str, Any], devices: int) -> int:
    cores_per_replica = settings["num_cores_per_replica"]
    if cores_per_replica:
        return max(devices // cores_per_replica, 1)
    if settings["num_shards"] == 1:  # TensorFlow then uses one core.
        return 1
    return devices


def _infeed_of_replica(leaves: list[Any], settings: Mapping[str, Any], replicas: int) -> _Infeed:
    arrays = batch_specs.arrays_among(leaves)
    shapes = batch_specs.require_static_arrays(arrays)
    batch_axes = tf_steps.require_tensorflow_2().nest.flatten(settings["batch_axis"])
    if len(batch_axes) == len(arrays) and None not in batch_axes:
        rows = shapes[0][batch_axes[0]]
    else:
        rows = _guess_rows(shapes, train_batch_size=settings["batch_sizes"].get("train"))
        batch_axes = [_guess_batch_axis(shape, rows) for shape in shapes]
    shares = 1 if settings["per_host_input_for_training"] is BROADCAST else replicas
    batch_specs.require_divisible(rows, shares)
    specs = [tf_steps.replica_spec(array, axis, shares) for array, axis in zip(arrays, batch_axes)]
    return _Infeed(specs, batch_size=rows // shares)


def _guess_rows(shapes: list[list[int]], train_batch_size: Any) -> int:
    if any(shape[:1] == [train_batch_size] for shape in shapes):
        return train_batch_size
    return batch_specs.count_rows(shapes)


def _guess_batch_axis(shape: list[int], rows: int) -> int | None:
    """An input_fn may transpose or flatten its batch, to speed up the infeed."""
    if rows in shape:
        return shape.index(rows)
    if shape and shape[0] % rows == 0:
        return 0
    return None


def _make_context(settings: Mapping[str, Any], hosts: int, replicas: int) -> OneHostContext:
    hosts = min(hosts, replicas)
    assignment = _UnknownAssignment() if settings["num_cores_per_replica"] else None
    return OneHostContext(
        num_hosts=hosts,
        num_replicas=replicas,
        num_of_replicas_per_host=replicas // hosts,
        device_assignment=assignment,
    )


def _trace_model_fn(estimator: Any, batch: Any, infeed: _Infeed, params: Any, replicas: int) -> list[Any]:
    """Call the model_fn in a new graph. Returns the ops that a replica must run."""
    tf = tf_steps.require_tensorflow_2().compat.v1
    roots: list[Any] = []

    with tf.Graph().as_default(), _stopping_at_mesh_tensorflow():
        with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
            tf.train.create_global_step()
        placeholders = [tf.placeholder(spec.dtype, spec.shape) for spec in infeed.specs]
        inputs = tf_steps.replace_arrays(batch, placeholders)

        def replica() -> None:
            estimator_spec = _call_model_fn(estimator, inputs, params)
            host_call_arguments = None
            if getattr(estimator_spec, "host_call", None):
                _function, host_call_arguments = estimator_spec.host_call
            summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
            roots.extend(tf_steps.add_output_ops([estimator_spec.loss, estimator_spec.train_op, host_call_arguments]))
            roots.extend(summary.op for summary in summaries)

        tf_steps.replicate(replica, replicas)
    return roots


def _call_model_fn(estimator: Any, inputs: Any, params: Any) -> Any:
    model_fn = tf_internals.model_fn_of(estimator)
    if isinstance(inputs, tuple):
        features, labels = inputs
    else:
        features = inputs
        labels = None
    offered = {"labels": labels, "mode": "train", "params": params, "config": copy.copy(estimator.config)}
    argument_names = tf_internals.argument_names(model_fn)
    taken = {name: value for name, value in offered.items() if name in argument_names}
    return model_fn(features=features, **taken)


def _stopping_at_mesh_tensorflow() -> Patches:
    """A context in which making a Mesh TensorFlow graph ends the check."""

    def stop(*_: Any) -> NoReturn:
        raise CannotJudge("it is a Mesh TensorFlow model, whose program depends on the TPU's topology", _MESH_FIX)

    patches = Patches()
    mesh_tensorflow = sys.modules.get("mesh_tensorflow")
    if mesh_tensorflow is not None:
        patches.replace(mesh_tensorflow.Graph, __init__=stop)
    return patches

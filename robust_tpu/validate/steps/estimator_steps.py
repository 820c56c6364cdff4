"""A TPUEstimator's model_fn, called for training as TPUEstimator would call it on one replica."""

from __future__ import annotations

import copy
import sys
from typing import Any, Mapping, NoReturn

from ...base import arguments
from ...base.patches import Patches
from .. import tf_internals
from ..inputs import batch_rules
from ..inputs.input_fn import OneHostContext, filled_in
from ..inputs.pipeline import named_leaves
from ..settings import BROADCAST
from . import batches, tf_rules, tf_steps
from .findings import CannotJudge, Findings

_MESH_FIX = "Use validate_mesh for its layout."


class _UnknownAssignment:
    """Stands in for the DeviceAssignment, which only the TPU can give."""

    def __getattr__(self, name: str) -> NoReturn:
        raise CannotJudge("it assigns its parts to the TPU's cores itself, as Mesh TensorFlow does", _MESH_FIX)


def judge(estimator: Any, batch: Any, findings: Findings) -> None:
    tf = tf_steps.tensorflow_2()
    if tf_internals.has_tpu_embeddings(estimator):
        raise CannotJudge("its embedding_config_spec needs the TPU", "Check the model without it.")
    if isinstance(batch, tuple) and len(batch) != 2:
        arguments.refuse("batch", f"a tuple of {len(batch)}", "not features or a pair", "Pass (features, labels).")
    settings = tf_internals.read_settings(estimator)
    cores = settings["num_cores_per_replica"] or 1
    uses_one_core = settings["num_shards"] == 1 and not settings["num_cores_per_replica"]
    replicas = 1 if uses_one_core else max(findings.devices // cores, 1)
    specs, rows = _infeed(tf.nest.flatten(batch), settings, replicas)
    findings.problems += batch_rules.dtypes(named_leaves(tf_steps.with_arrays(batch, specs)))
    params = filled_in(estimator.params, batch_size=rows, use_tpu=True, context=_context(settings, findings, replicas))
    roots: list[Any] = []

    with tf.Graph().as_default(), _stopping_at_a_mesh():
        v1 = tf.compat.v1
        with v1.variable_scope(v1.get_variable_scope(), use_resource=True):
            v1.train.create_global_step()
        inputs = tf_steps.with_arrays(batch, [v1.placeholder(spec.dtype, spec.shape) for spec in specs])

        def replica() -> None:
            spec = _call_model_fn(estimator, inputs, params)
            _, host_arguments = getattr(spec, "host_call", None) or (None, None)
            summaries = v1.get_collection(v1.GraphKeys.SUMMARIES)
            roots.extend(tf_steps.keep([spec.loss, spec.train_op, host_arguments]))
            roots.extend(summary.op for summary in summaries)

        tf_steps.replicate(replica, replicas)
    findings.input_bytes = tf_steps.size_of(specs) // cores
    tf_rules.judge(roots, findings, cores)


def _infeed(leaves: list[Any], settings: Mapping[str, Any], replicas: int) -> tuple[list[Any], int]:
    """The specs of what one replica is fed, and its params["batch_size"]."""
    rows = batches.rows(leaves)
    arrays = batches.arrays(leaves)
    shapes = [batches.static_shape(array) for array in arrays]
    configured = settings["batch_sizes"].get("train")
    axes = tf_steps.tensorflow_2().nest.flatten(settings["batch_axis"])
    if len(axes) == len(arrays) and None not in axes:
        rows = shapes[0][axes[0]]
    else:
        rows = configured if any(shape[:1] == [configured] for shape in shapes) else rows
        axes = [_batch_axis(shape, rows) for shape in shapes]
    shares = 1 if settings["per_host_input_for_training"] is BROADCAST else replicas
    batches.require_divisible(rows, shares)
    return [tf_steps.replica_spec(array, axis, shares) for array, axis in zip(arrays, axes)], rows // shares


def _batch_axis(shape: list[int], rows: int) -> int | None:
    """An input_fn may transpose or flatten its batch, to speed up the infeed."""
    if rows in shape:
        return shape.index(rows)
    return 0 if shape and shape[0] % rows == 0 else None


def _context(settings: Mapping[str, Any], findings: Findings, replicas: int) -> OneHostContext:
    hosts = min(findings.system.hosts, replicas)
    assignment = _UnknownAssignment() if settings["num_cores_per_replica"] else None
    return OneHostContext(hosts, replicas, replicas // hosts, device_assignment=assignment)


def _call_model_fn(estimator: Any, inputs: Any, params: Any) -> Any:
    model_fn = tf_internals.model_fn_of(estimator)
    features, labels = inputs if isinstance(inputs, tuple) else (inputs, None)
    offered = {"labels": labels, "mode": "train", "params": params, "config": copy.copy(estimator.config)}
    names = tf_internals.argument_names(model_fn)
    return model_fn(features=features, **{name: value for name, value in offered.items() if name in names})


def _stopping_at_a_mesh() -> Patches:
    def stop(*_: Any) -> NoReturn:
        raise CannotJudge("it is a Mesh TensorFlow model, whose program depends on the TPU's topology", _MESH_FIX)

    mesh_tensorflow = sys.modules.get("mesh_tensorflow")
    return Patches().replace(mesh_tensorflow.Graph, __init__=stop) if mesh_tensorflow else Patches()

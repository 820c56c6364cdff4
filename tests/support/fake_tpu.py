"""Lets TPUEstimator(use_tpu=True) run on the CPU, as if on one core.

Its hooks, feed threads, on-device loop and error handling are the real ones. Infeed and outfeed become queues.
"""

import contextlib
import os
from unittest import mock

import tensorflow.compat.v1 as tf
from tensorflow.python.distribute.cluster_resolver import tpu_cluster_resolver
from tensorflow.python.ops import control_flow_util
from tensorflow.python.tpu import tpu, tpu_function, tpu_system_metadata
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow_estimator.python.estimator.tpu import tpu_estimator


@contextlib.contextmanager
def fake_tpu(initialize=tf.no_op):
    """`initialize()` makes the op that stands for initializing the TPU."""
    one_core = tpu_system_metadata._TPUSystemMetadata if tf.__version__ < "2" else tpu_system_metadata.TPUSystemMetadata
    stand_ins = [
        (tpu_system_metadata, "_query_tpu_system_metadata", lambda *_, **__: one_core(1, 1, 1, None, [])),
        (tpu, "split_compile_and_shard", _run_in_place),
        (control_flow_util, "ENABLE_CONTROL_FLOW_V2", False),
    ]
    for feed in ("infeed", "outfeed"):
        stand_ins += [
            (tpu_ops, f"{feed}_enqueue_tuple", _Feed(feed).put),
            (tpu_ops, f"{feed}_dequeue_tuple", _Feed(feed).get),
        ]
    for module in (tpu, tf.tpu):
        stand_ins += [
            (module, "initialize_system", lambda **_: initialize()),
            (module, "shutdown_system", lambda **_: tf.no_op()),
        ]
    if tf.__version__ < "2":  # It would ask the metadata server, and want a CrossShardOptimizer even on one core.
        stand_ins.append((tpu_cluster_resolver, "is_running_in_gce", lambda: False))
        stand_ins.append((tpu_estimator, "_validate_tpu_training_graph", lambda: None))
    with contextlib.ExitStack() as patches:
        # The op that asks a worker about preemption has no CPU kernel.
        patches.enter_context(mock.patch.dict(os.environ, TF_TPU_GRACEFUL_SHUTDOWN_MODE=""))
        for stand_in in stand_ins:
            patches.enter_context(mock.patch.object(*stand_in))
        yield


class _Feed:
    def __init__(self, name):
        self._name = name

    def put(self, inputs, **_):
        return self._queue([tensor.dtype for tensor in inputs]).enqueue(inputs)

    def get(self, dtypes, shapes, **_):
        tensors = tf.nest.flatten(self._queue(dtypes).dequeue())
        for tensor, shape in zip(tensors, shapes):
            tensor.set_shape(shape)
        return tensors

    def _queue(self, dtypes):
        with tf.device(None), tf.control_dependencies(None):  # Outside the training loop.
            return tf.FIFOQueue(2, list(dtypes), shared_name=self._name)


def _run_in_place(computation, inputs, **_):
    with tpu_function.tpu_shard_context(1), tf.variable_scope(tf.get_variable_scope(), use_resource=True):
        return tf.constant(""), tf.nest.flatten(computation(*(shards[0] for shards in inputs)))

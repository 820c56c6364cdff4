"""ELECTRA's "Malformed device specification" on the real TPUEstimator, and the line that catches it first.

Run it with TensorFlow 1.15 or 2.15: python examples/electra_job_name.py
The TPU's list of devices is stood in for, and the look-up of the cloud's metadata server is off.
"""

import sys
import tempfile
from unittest import mock

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import tpu_system_metadata
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

import robust_tpu

tpu = tf.estimator.tpu
tf.logging.set_verbosity(tf.logging.FATAL)
eight_cores = mock.Mock(num_cores=8, num_hosts=1, num_of_cores_per_host=8)
mock.patch.object(tpu_system_metadata, "_query_tpu_system_metadata", return_value=eight_cores).start()
mock.patch.object(tpu_estimator, "_check_add_preemption_hook", return_value=False).start()


def input_fn(params):
    return tf.data.Dataset.from_tensors([1.0]).repeat().batch(params["batch_size"], drop_remainder=True)


def model_fn(features, mode, params):
    print("  building the model")
    loss = tf.reduce_mean(tf.square(features - tf.get_variable("weight", [])))
    optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, tf.train.get_global_step()))


def electra(model_dir, tpu_job_name):
    """An estimator with the TPU settings of ELECTRA's run_pretraining.py."""
    tpu_config = tpu.TPUConfig(
        iterations_per_loop=200,
        num_shards=8,
        tpu_job_name=tpu_job_name,
        per_host_input_for_training=tpu.InputPipelineConfig.PER_HOST_V2,
    )
    config = tpu.RunConfig(tpu_config, model_dir=model_dir, save_checkpoints_steps=1000)
    return tpu.TPUEstimator(model_fn, config=config, train_batch_size=128, eval_batch_size=128)


with tempfile.TemporaryDirectory() as folder:
    print("Stock TensorFlow:")
    try:
        electra(folder, "my tpu job ").train(input_fn, max_steps=1000)
        sys.exit("TensorFlow did not fail")
    except tf.errors.InvalidArgumentError as error:
        if "Malformed device specification" not in error.message:
            raise
        print(" ", error.message[error.message.index("Malformed") :].partition(" in node")[0])

    print("With validate_tpu_config, before any model is built:")
    try:
        robust_tpu.validate_tpu_config(electra(folder, "my tpu job "), tpu_type="v3-8", tpu_vm=True)
        sys.exit("The job name was not caught")
    except robust_tpu.ConfigError as error:
        print(" ", error)

    print("With that fix:")
    warnings = robust_tpu.validate_tpu_config(electra(folder, None), tpu_type="v3-8", tpu_vm=True)
    warnings += robust_tpu.check_input_fn(input_fn, batch_size=128, steps=1000)
    print(f"  no errors, {len(warnings)} warnings")

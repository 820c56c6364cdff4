"""An ordinary Estimator script, with no import of robust_tpu. Its input hangs once, as a stalled disk would.

`make demo` runs it as: robust-tpu run --model-dir DIR --step-timeout 3 -- python unmodified_script.py DIR
"""

import itertools
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

MODEL_DIR = Path(sys.argv[1])


def batches():
    marker = MODEL_DIR.with_name(f"{MODEL_DIR.name}.hung")
    for number in itertools.count():
        if number == 120 and not marker.exists():
            marker.touch()
            time.sleep(3600)
        yield [1.0, 2.0], [3.0, 6.0]


def model_fn(features, labels, mode):
    loss = tf.losses.mean_squared_error(labels, features * tf.get_variable("slope", []))
    train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


tf.logging.set_verbosity(tf.logging.ERROR)
estimator = tf.estimator.Estimator(model_fn, str(MODEL_DIR), tf.estimator.RunConfig(save_checkpoints_steps=50))
start = 0
if estimator.latest_checkpoint():
    start = estimator.get_variable_value("global_step")
print("Starting at step", start, flush=True)
estimator.train(lambda: tf.data.Dataset.from_generator(batches, (tf.float32, tf.float32)), max_steps=200)
print("Finished at step", estimator.get_variable_value("global_step"))

"""Ordinary scripts that save rarely: `python trainers.py TRAINER FOLDER`. Each writes its last weights to the folder.

A file `fault-STEP` in the folder names what befalls the job after that step, once.
"""

import importlib
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

STEPS = 120
OWN_INTERVAL = 1000  # Steps between the script's own saves.
TRAINER = sys.argv[1]
FOLDER = Path(sys.argv[2])
MODEL_DIR = FOLDER / "model"


def meet_fault(step):
    """Log the step, and suffer its fault if it has one. Returns the factor for the weights: 1, or NaN."""
    with open(FOLDER / "steps", "a") as log:
        print(step, file=log)
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    file = FOLDER / f"fault-{step}"
    fault = None
    if file.exists():
        fault = file.read_text()
        file.unlink()
    if fault == "notice":
        os.kill(os.getpid(), signal.SIGTERM)
    if fault == "corrupt":
        corrupt_newest()
    if fault in ("kill", "corrupt"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "nan":
        return np.float32("nan")
    return np.float32(1)


def corrupt_newest():
    """Fill the newest checkpoint's data with zeros. As after a power loss, the files keep their sizes."""
    time.sleep(1)  # For a save in the background.
    if TRAINER == "orbax":
        newest = max((path for path in MODEL_DIR.iterdir() if path.name.isdigit()), key=lambda path: int(path.name))
        files = [max(newest.rglob("d/*"), key=lambda path: path.stat().st_size)]
    else:
        newest = sys.modules["tensorflow"].train.latest_checkpoint(str(MODEL_DIR))
        files = MODEL_DIR.glob(f"{Path(newest).name}.data-*")
    for file in files:
        file.write_bytes(bytes(file.stat().st_size))


def batch(step):
    return np.random.RandomState(step).normal(size=2000).astype("float32")


def orbax():
    import jax
    import orbax.checkpoint as ocp

    @jax.jit
    def train_step(weights, target):
        loss, gradient = jax.value_and_grad(lambda weights: ((weights - target) ** 2).sum())(weights)
        return weights - 0.01 * gradient, loss

    options = ocp.CheckpointManagerOptions(save_interval_steps=OWN_INTERVAL, max_to_keep=1)
    with ocp.CheckpointManager(MODEL_DIR, options=options) as manager:
        state = {"weights": jax.numpy.zeros(2000)}
        last = manager.latest_step()
        if last is not None:
            state = manager.restore(last, args=ocp.args.StandardRestore(state))
        for step in range((last or 0) + 1, STEPS + 1):
            weights, _ = train_step(state["weights"], batch(step))
            state = {"weights": weights * meet_fault(step)}
            manager.save(step, args=ocp.args.StandardSave(state))
    return state["weights"]


def tensorflow():
    import tensorflow as tf

    weights = tf.Variable(tf.zeros(2000))
    step = tf.Variable(0)

    @tf.function
    def train_step(target):
        loss = tf.reduce_sum((weights - target) ** 2)
        weights.assign_sub(0.02 * (weights - target))
        step.assign_add(1)
        return loss

    checkpoint = tf.train.Checkpoint(weights=weights, step=step)
    manager = tf.train.CheckpointManager(checkpoint, MODEL_DIR, 1, step_counter=step, checkpoint_interval=OWN_INTERVAL)
    manager.restore_or_initialize()
    while int(step) < STEPS:
        train_step(batch(int(step)))
        weights.assign(weights * meet_fault(int(step)))
        manager.save(step)
    return weights


def keras_fit():
    import robust_tpu

    keras = importlib.import_module(TRAINER)

    class Faults(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            factor = meet_fault(int(self.model.optimizer.iterations.numpy()))
            self.model.set_weights([weights * factor for weights in self.model.get_weights()])

    (FOLDER / "text").write_text("".join(f"{number * 7919 % 1000:03}\n" for number in range(241)))
    tokenizer = robust_tpu.Tokenizer(lambda text: list(text.encode()), eos=0)
    data = robust_tpu.ShardedLMDataset(str(FOLDER / "text"), tokenizer, shuffle_on_load=True, epochs=2, seed=0)
    table = keras.layers.Embedding(64, 64, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([None], dtype="int32"), table])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    save_freq = "epoch" if TRAINER == "keras" else OWN_INTERVAL
    backup = keras.callbacks.BackupAndRestore(str(MODEL_DIR / "backup"), save_freq=save_freq)
    model.fit(**data.fit_arguments(model, 4, 4, callbacks=[backup, Faults()]), verbose=0)
    return model.get_weights()[0]


def tpu_estimator():
    """Two steps make a loop on the stand-in for a TPU."""
    import tensorflow.compat.v1 as tf

    from tests.support.fake_tpu import fake_tpu

    def input_fn(params):
        first = 0
        if tf.train.latest_checkpoint(str(MODEL_DIR)):
            first = tf.train.load_variable(str(MODEL_DIR), "global_step")
        batches = np.stack([batch(step) for step in range(first, STEPS + 10)])
        return tf.data.Dataset.from_tensor_slices(batches).batch(1, drop_remainder=True)

    def model_fn(features, mode, params):
        weights = tf.get_variable("weights", [2000], initializer=tf.zeros_initializer())
        loss = tf.reduce_sum((weights - features) ** 2)
        train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, tf.train.get_global_step())
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    class Faults(tf.train.SessionRunHook):
        def begin(self):
            self._factor = tf.placeholder(tf.float32, [])
            (weights,) = tf.trainable_variables()
            self._scale = weights.assign(weights * self._factor)

        def after_run(self, run_context, run_values):
            step = run_context.session.run(tf.train.get_global_step())
            meet_fault(step - 1)
            run_context.session.run(self._scale, {self._factor: meet_fault(step)})

    config = tf.estimator.tpu.RunConfig(
        model_dir=str(MODEL_DIR),
        save_checkpoints_steps=OWN_INTERVAL,
        keep_checkpoint_max=1,
        tpu_config=tf.estimator.tpu.TPUConfig(iterations_per_loop=2),
    )
    estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, train_batch_size=1)
    with fake_tpu():
        estimator.train(input_fn, hooks=[Faults()], max_steps=STEPS)
    return estimator.get_variable_value("weights")


if __name__ == "__main__":
    train = keras_fit if "keras" in TRAINER else globals()[TRAINER]
    np.save(FOLDER / "weights.npy", np.asarray(train()))

"""Ordinary resumable training scripts: `python trainers.py NAME FOLDER`. None of them sets up a watchdog."""

import itertools
import os
import sys

import faults
import numpy as np

EPOCH = 10  # Steps.
STEPS = 170
MODEL_DIR = faults.FOLDER / "model"
X = np.random.RandomState(0).normal(size=(EPOCH, 4, 3)).astype("float32")
Y = X.sum(axis=2, keepdims=True)


def batch(step):
    faults.on_input()
    return X[step % EPOCH], Y[step % EPOCH]


def batches(start=0):
    for step in itertools.count(start):
        yield batch(step)


def tf_data(tf, start=0):
    signature = tf.TensorSpec([4, 3]), tf.TensorSpec([4, 1])
    return tf.data.Dataset.from_generator(lambda: batches(start), output_signature=signature)


def fit(keras, model, data, **options):
    made = itertools.count(1)

    class Faults(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            faults.on_step(next(made))

        def on_epoch_end(self, *_):
            faults.evaluate()

    model.compile(keras.optimizers.SGD(0.001, momentum=0.9), "mse")
    backup_options = {}
    if keras.__name__ == "keras":
        backup_options["double_checkpoint"] = True  # Otherwise a save overwrites the only copy.
    callbacks = [Faults(), keras.callbacks.BackupAndRestore(str(MODEL_DIR / "backup"), **backup_options)]
    model.fit(data, epochs=STEPS // EPOCH, callbacks=callbacks, shuffle=False, verbose=0, **options)
    return model.get_weights()


def keras_3(backend):
    os.environ["KERAS_BACKEND"] = backend
    import keras

    class Dense(keras.layers.Dense):
        def save_own_variables(self, store):
            faults.on_write()
            super().save_own_variables(store)

    class Batches(keras.utils.PyDataset):
        num_batches = EPOCH

        def __getitem__(self, index):
            return batch(index)

    keras.utils.set_random_seed(0)
    return fit(keras, keras.Sequential([keras.Input([3]), Dense(1)]), Batches())


def python_state(tf):
    class State(tf.train.experimental.PythonState):
        def serialize(self):
            faults.on_write()
            return ""

        def deserialize(self, _):
            pass

    return State()


def tf_keras():
    import tensorflow as tf
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.state = python_state(tf)
    return fit(keras, model, tf_data(tf), steps_per_epoch=EPOCH)


def tf_function():
    import tensorflow as tf

    weights = tf.Variable(tf.zeros([3, 1]))
    step = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(weights=weights, step=step, state=python_state(tf))
    manager = tf.train.CheckpointManager(checkpoint, MODEL_DIR, 2)
    manager.restore_or_initialize()

    @tf.function
    def train_step(iterator):
        x, y = next(iterator)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ weights - y) ** 2)
        weights.assign_sub(0.01 * tape.gradient(loss, weights))
        step.assign_add(1)
        return loss

    iterator = iter(tf_data(tf, int(step)))
    for made in range(1, STEPS - int(step) + 1):
        train_step(iterator)
        faults.on_step(made)
        if made % EPOCH == 0:
            manager.save(step)
            faults.evaluate()
    return [weights.numpy()]


def jax_loop(weights, start, data, save):
    import jax

    @jax.jit
    def train_step(weights, x, y):
        loss, gradient = jax.value_and_grad(lambda w: ((x @ w - y) ** 2).mean())(weights)
        return weights - 0.01 * gradient, loss

    for step, (x, y) in zip(range(start + 1, STEPS + 1), data):
        weights, _ = train_step(weights, x, y)
        faults.on_step(step - start)
        save(step, weights)
        if step % EPOCH == 0:
            faults.evaluate()
    return [weights]


def jax_alone():
    def save(step, weights):
        if step % EPOCH == 0:
            faults.on_write()
            np.save(faults.FOLDER / "partial.npy", weights)
            os.rename(faults.FOLDER / "partial.npy", MODEL_DIR / f"step_{step}.npy")

    start = max((int(path.stem[5:]) for path in MODEL_DIR.glob("step_*")), default=0)
    weights = np.load(MODEL_DIR / f"step_{start}.npy") if start else np.zeros([3, 1], "float32")
    return jax_loop(weights, start, batches(start), save)


def jax_orbax():
    import grain
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        save_interval_steps=EPOCH, async_options=ocp.AsyncOptions(post_finalization_callback=faults.on_write)
    )
    with ocp.CheckpointManager(MODEL_DIR, options=options) as manager:
        start = manager.latest_step() or 0
        state = {"weights": np.zeros([3, 1], "float32")}
        if start:
            state = manager.restore(start, args=ocp.args.StandardRestore(state))
        data = grain.MapDataset.range(start, STEPS).map(batch).to_iter_dataset(grain.ReadOptions(1, 1))

        def keep(step, weights):
            if step % EPOCH == 0:
                manager.save(step, args=ocp.args.StandardSave({"weights": weights}))

        return jax_loop(state["weights"], start, data, keep)


def raw_session():
    import tensorflow.compat.v1 as tf

    import robust_tpu

    class Saver(tf.train.Saver):
        def export_meta_graph(self, *_, **__):
            faults.on_write()

    def checked(source):
        for one in source:
            faults.on_input()
            yield one

    text = faults.FOLDER / "text"
    vocabulary = faults.FOLDER / "vocabulary"
    text.write_text("a b c\nb b\nc a a b\n" * 200)
    vocabulary.write_text("<S>\n</S>\n<UNK>\na\nb\nc\n")
    data = robust_tpu.ShardedLMDataset(text, robust_tpu.Vocabulary(vocabulary), epochs=1)
    ids = tf.placeholder(tf.float32, [2, 3])
    step = tf.train.get_or_create_global_step()
    weights = tf.Variable(tf.zeros([3]))
    train = tf.train.GradientDescentOptimizer(0.01).minimize(tf.reduce_mean((ids - weights) ** 2), step)
    saver = Saver()
    session = tf.Session()
    latest = tf.train.latest_checkpoint(str(MODEL_DIR))
    if latest:
        saver.restore(session, latest)
    else:
        session.run(tf.global_variables_initializer())
    start = session.run(step)
    for made, one in zip(range(1, STEPS - start + 1), checked(data.iter_batches(2, 3, start_step=start))):
        session.run(train, {ids: one["token_ids"]})
        faults.on_step(made)
        if made % EPOCH == 0:
            saver.save(session, str(MODEL_DIR / "model.ckpt"), step)
            faults.evaluate()
    return [session.run(weights)]


if __name__ == "__main__":
    MODEL_DIR.mkdir(exist_ok=True)
    name, *arguments = sys.argv[1].split("/")
    trained = globals()[name](*arguments)
    faults.own_work()
    np.save(faults.FOLDER / "weights.npy", np.concatenate([np.ravel(array) for array in trained]))
    os._exit(0)  # TensorFlow can hang at exit while a generator is being prefetched.

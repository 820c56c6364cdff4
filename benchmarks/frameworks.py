"""What the watch of an unmodified script adds to a step, in each framework.

Run it with `python -m benchmarks.frameworks`, on the current stack. The target is under 20 µs. A watched and an
unwatched process take turns at short bursts of steps, so that both meet the same load.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS, STEPS = 41, 1000
TARGET_MICROSECONDS = 20


def keras_fit(module, backend):
    os.environ["KERAS_BACKEND"] = backend
    import numpy as np

    keras = __import__(module)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    ones = np.ones([STEPS, 1], "float32")
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: turn.begin(), on_epoch_end=lambda *_: turn.end()
    )
    model.fit(ones, ones, batch_size=1, epochs=ROUNDS, shuffle=False, verbose=0, callbacks=[callback])


def loop(step):
    for _ in range(ROUNDS):
        turn.begin()
        for number in range(STEPS):
            step(number)
        turn.end()


def tf_function():
    import tensorflow as tf

    weight = tf.Variable(0.0)

    @tf.function
    def train_step():
        return weight.assign_add(1.0)

    loop(lambda _: train_step())


def jax_jit(with_orbax=""):
    import jax
    import orbax.checkpoint as ocp

    @jax.jit
    def train_step(weights):
        return weights + 1, weights.sum()

    weights = jax.numpy.ones(2)
    state = ocp.args.StandardSave({"weights": weights})
    options = ocp.CheckpointManagerOptions(should_save_fn=lambda *_: False)
    with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder, options=options) as manager:
        loop(lambda number: (train_step(weights), with_orbax and manager.save(number, args=state)))


def our_batches():
    import robust_tpu

    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("text", "a a a\n" * ROUNDS * STEPS), ("vocabulary", "<S>\n</S>\n<UNK>\na\n")):
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)
        data = robust_tpu.ShardedLMDataset(f"{folder}/text", robust_tpu.Vocabulary(f"{folder}/vocabulary"), epochs=1)
        batches = data.iter_batches(1, 2)
        loop(lambda _: next(batches))


def one_line():
    import robust_tpu

    loop(lambda number: robust_tpu.beat(number, loss=0.5))


class Turn:
    def begin(self):
        sys.stdin.readline()
        self._began = time.perf_counter()

    def end(self):
        print((time.perf_counter() - self._began) / STEPS * 1e6, flush=True)


turn = Turn()
JOBS = {
    "Keras 3 on TensorFlow": "keras_fit keras tensorflow",
    "Keras 3 on JAX": "keras_fit keras jax",
    "tf-keras": "keras_fit tf_keras tensorflow",
    "tf.function": "tf_function",
    "jax.jit": "jax_jit",
    "jax.jit with Orbax": "jax_jit yes",
    "ShardedLMDataset": "our_batches",
    "beat": "one_line",
}


def take_turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(name, job):
    def start(watch):
        command = [sys.executable, "-m", "benchmarks.frameworks", watch, *job.split()]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with start("stock") as stock, start("watched") as watched:
        rounds = [(take_turn(stock), take_turn(watched)) for _ in range(ROUNDS)][1:]
    without = statistics.median(before for before, _ in rounds)
    added = statistics.median(after - before for before, after in rounds)
    print(f"{name}: {without:.1f} µs a step without, {added:.1f} µs added ({1 + added / without:.2f}x)", flush=True)
    return added < TARGET_MICROSECONDS


if __name__ == "__main__":
    if len(sys.argv) == 1:
        results = [compare(name, job) for name, job in JOBS.items()]
        sys.exit(0 if all(results) else f"Over the target of {TARGET_MICROSECONDS} µs")
    if sys.argv[1] == "watched":
        __import__("robust_tpu").guard_all()
    globals()[sys.argv[2]](*sys.argv[3:])

"""What the watch of an unmodified script adds to a step, in each framework.

Run it with `python -m benchmarks.frameworks`, on the current stack. The target is under 20 µs. Two processes differ
by more than that, so one process takes bursts of steps with the hooks and the watchdog on and off in turn.
"""

import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time

import robust_tpu
from robust_tpu.adapters import implicit, requested
from robust_tpu.base.patches import Patches

ROUNDS, STEPS = 122, 2000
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


def one_line():
    loop(lambda number: robust_tpu.beat(number, loss=0.5))


class Turn:
    """Times each burst, and switches the watch on or off between them."""

    def __init__(self):
        self.times, self._patched = [], []

    def record_patches(self):
        def replace(stock, patches, target, **attributes):
            self._patched += [(target, name, getattr(target, name), ours) for name, ours in attributes.items()]
            return stock(patches, target, **attributes)

        Patches().wrap(Patches, "replace", replace)

    def begin(self):
        self._switch(on=len(self.times) % 2 == 1)
        self._began = time.perf_counter()

    def end(self):
        self.times.append((time.perf_counter() - self._began) / STEPS * 1e6)

    def _switch(self, on):
        for target, name, stock, ours in self._patched:
            setattr(target, name, ours if on else stock)
        if "jax" in sys.modules:
            slot = sys.modules["jax._src.api"]._post_hook_state
            self._post_hook = getattr(self, "_post_hook", slot.get_global())
            slot.set_global(self._post_hook if on else None)
            slot.set_local(self._post_hook if on else None)
        implicit.watchdog.disarm()
        self._options = getattr(self, "_options", requested.options)
        requested.options = self._options if on else None
        implicit.watchdog.arm()


turn = Turn()
JOBS = {
    "Keras 3 on TensorFlow": "keras_fit keras tensorflow",
    "Keras 3 on JAX": "keras_fit keras jax",
    "tf-keras": "keras_fit tf_keras tensorflow",
    "tf.function": "tf_function",
    "jax.jit": "jax_jit",
    "jax.jit with Orbax": "jax_jit yes",
    "beat": "one_line",
}


def measure(name):
    function, *arguments = JOBS[name].split()
    turn.record_patches()
    robust_tpu.guard_all()
    globals()[function](*arguments)
    without, watched = turn.times[2::2], turn.times[3::2]
    usual, added = statistics.median(without), statistics.median(map(operator.sub, watched, without))
    print(f"{name}: {usual:.1f} µs a step without, {added:.1f} µs added ({1 + added / usual:.2f}x)", flush=True)
    return added < TARGET_MICROSECONDS


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not measure(sys.argv[1]))
    codes = [subprocess.call([sys.executable, "-m", "benchmarks.frameworks", name]) for name in JOBS]
    sys.exit(f"Over the target of {TARGET_MICROSECONDS} µs" if any(codes) else 0)

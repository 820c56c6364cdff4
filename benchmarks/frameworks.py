"""What the watch of an unmodified script adds to a step, in each framework.

Run it with `python -m benchmarks.frameworks`, on the current stack. The target is under 20 µs. A machine's speed
drifts by more than that within a second, so the hooks are switched on and off in turn for a few steps at a time, in one
process. The CPU time of the watchdog's own threads, which run all along, is added to the difference.
"""

import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time

import robust_tpu
from robust_tpu.base.patches import Patches
from robust_tpu.watch.implicit.sampler import Sampler
from robust_tpu.watch.loss import LossCheck
from robust_tpu.watch.monitor import Monitor

BURST, STEPS, WARM_UP = 20, 40_000, 2000
TARGET_MICROSECONDS = 20


class Stopwatch:
    def __init__(self):
        self.is_on, self.bursts, self.background = True, [], 0.0
        self._hooks, self._post_hook, self._began = [], None, None
        Patches().wrap(Monitor, "_tick", self._count_cpu)
        Patches().wrap(Sampler, "_sample", self._count_cpu)
        Patches().wrap(LossCheck, "_read_and_check", self._count_cpu)
        Patches().wrap(Patches, "replace", self._record_hooks)

    def before_step(self, number):
        if number >= WARM_UP and number % BURST == 0:
            if self._began is not None:
                self.bursts.append((time.perf_counter() - self._began) / BURST)
            self._switch()
            self._began = time.perf_counter()

    def _switch(self):
        self.is_on = not self.is_on
        for target, name, stock, ours in self._hooks:
            setattr(target, name, ours if self.is_on else stock)
        if "jax" in sys.modules:
            slot = sys.modules["jax._src.api"]._post_hook_state
            self._post_hook = self._post_hook or slot.get_global()
            slot.set_local(self._post_hook if self.is_on else None)

    def _record_hooks(self, stock, patches, target, **attributes):
        self._hooks += [(target, name, getattr(target, name), ours) for name, ours in attributes.items()]
        return stock(patches, target, **attributes)

    def _count_cpu(self, stock, *args):
        began = time.thread_time()
        stock(*args)
        self.background += (time.thread_time() - began) * (self._began is not None)


def keras_fit(stopwatch, module, backend):
    os.environ["KERAS_BACKEND"] = backend
    import numpy as np

    keras = __import__(module)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    ones = np.ones([STEPS, 1], "float32")
    timer = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: stopwatch.before_step(batch))
    model.fit(ones, ones, batch_size=1, shuffle=False, verbose=0, callbacks=[timer])


def loop(stopwatch, step):
    for number in range(STEPS):
        stopwatch.before_step(number)
        step(number)


def tf_function(stopwatch):
    import tensorflow as tf

    weight = tf.Variable(0.0)

    @tf.function
    def train_step():
        return weight.assign_add(1.0)

    loop(stopwatch, lambda _: train_step())


def jax_jit(stopwatch, with_orbax=""):
    import jax
    import orbax.checkpoint as ocp

    @jax.jit
    def train_step(weights):
        return weights + 1, weights.sum()

    weights = jax.numpy.ones(2)
    state = ocp.args.StandardSave({"weights": weights})
    options = ocp.CheckpointManagerOptions(should_save_fn=lambda *_: False)
    with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder, options=options) as manager:
        loop(stopwatch, lambda number: (train_step(weights), with_orbax and manager.save(number, args=state)))


def our_batches(stopwatch):
    """The hook is around the iterator, so there is one with it and one without."""
    from robust_tpu.data import batches

    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("text", "a a a\n" * STEPS), ("vocabulary", "<S>\n</S>\n<UNK>\na\n")):
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)
        data = robust_tpu.ShardedLMDataset(f"{folder}/text", robust_tpu.Vocabulary(f"{folder}/vocabulary"), epochs=1)
        watched = data.iter_batches(1, 2)
        batches.hand_out = iter
        unwatched = data.iter_batches(1, 2)
        loop(stopwatch, lambda _: next(watched if stopwatch.is_on else unwatched))


def one_line(stopwatch):
    loop(stopwatch, lambda number: stopwatch.is_on and robust_tpu.beat(number, loss=0.5))


JOBS = {
    "Keras 3 on TensorFlow": (keras_fit, "keras", "tensorflow"),
    "Keras 3 on JAX": (keras_fit, "keras", "jax"),
    "tf-keras": (keras_fit, "tf_keras", "tensorflow"),
    "tf.function": (tf_function,),
    "jax.jit": (jax_jit,),
    "jax.jit with Orbax": (jax_jit, "yes"),
    "ShardedLMDataset": (our_batches,),
    "beat": (one_line,),
}


def measure(name):
    stopwatch, (job, *arguments) = Stopwatch(), JOBS[name]
    robust_tpu.guard_all()
    job(stopwatch, *arguments)
    without, watched = stopwatch.bursts[0::2], stopwatch.bursts[1::2]
    usual, hooks = 1e6 * statistics.median(without), 1e6 * statistics.median(map(operator.sub, watched, without))
    threads = 1e6 * stopwatch.background / (STEPS - WARM_UP)
    ratio = 1 + (hooks + threads) / usual
    print(f"{name}: {usual:.1f} µs a step; hooks add {hooks:.1f} µs and threads {threads:.1f} µs ({ratio:.2f}x)")
    return hooks + threads < TARGET_MICROSECONDS


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not measure(sys.argv[1]))
    codes = [subprocess.call([sys.executable, "-m", "benchmarks.frameworks", name]) for name in JOBS]
    sys.exit(f"Over the target of {TARGET_MICROSECONDS} µs" if any(codes) else 0)

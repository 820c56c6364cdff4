"""StallCallback on Keras 3, and Watchdog around TensorFlow 2 and JAX."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import StallCallback, StallError, Watchdog
from robust_tpu.watch import monitor
from tests.support import processes

pytestmark = pytest.mark.stacks("current")

TIMEOUT = 1.0
SLOW = 1.6


def make_model(**options):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", jit_compile=False, **options)
    return model


def batches(count, pause=lambda number: None):
    def generate():
        for number in range(count):
            pause(number)
            yield [[1.0]], [[2.0]]

    return tf.data.Dataset.from_generator(generate, output_signature=(tf.TensorSpec([1, 1]),) * 2)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_a_step_that_is_blocked_in_native_code_raises(method, block):
    data = batches(20, lambda number: number == 5 and block())
    with pytest.raises(StallError, match="waiting for input") as stall:
        getattr(make_model(), method)(data, callbacks=[StallCallback(TIMEOUT, 60)], verbose=0)
    assert stall.value.report.phase == "step"


def test_a_validation_that_blocks_raises(block):
    validation = batches(20, lambda number: number == 5 and block())
    with pytest.raises(StallError, match="phase 'step'"):
        make_model().fit(batches(3), validation_data=validation, callbacks=[StallCallback(TIMEOUT, 60)], verbose=0)


@pytest.mark.parametrize(("known_length", "steps_per_execution"), [(False, 1), (True, 1), (True, 3)])
def test_slow_turns_of_an_epoch_are_no_stall_and_training_is_unchanged(known_length, steps_per_execution):
    def fit(callbacks, pause):
        data = batches(4, lambda number: time.sleep(pause * (number == 0)))
        data = data.apply(tf.data.experimental.assert_cardinality(4)) if known_length else data
        slow_save = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(pause))
        model = make_model(steps_per_execution=steps_per_execution)
        validation = (np.ones([2, 1]), np.ones([2, 1])) if steps_per_execution > 1 else None
        return model.fit(
            data, epochs=2, validation_data=validation, callbacks=[slow_save, *callbacks], verbose=0
        ).history

    assert fit([StallCallback(TIMEOUT, 60)], SLOW) == fit([], 0)


def test_after_the_users_own_error_nothing_stays_armed_and_the_callback_serves_again(block):
    model, callback = make_model(), StallCallback(TIMEOUT, 60)
    failing = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(batches(5), callbacks=[callback, failing], verbose=0)
    processes.wait_until(lambda: not monitor.running)
    model.fit(batches(5), verbose=0)
    with pytest.raises(StallError):
        model.fit(batches(9, lambda number: number == 5 and block()), callbacks=[callback], verbose=0)


def test_a_model_can_be_saved_while_it_is_watched(tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=2)
    make_model().fit(batches(4), callbacks=[StallCallback(), saver], verbose=0)
    assert keras.models.load_model(tmp_path / "model.keras").optimizer.iterations == 4


def test_watchdog_raises_out_of_a_blocked_tf_function():
    queue = tf.queue.FIFOQueue(1, tf.int32)
    with pytest.raises(StallError), Watchdog(startup_timeout=TIMEOUT) as watchdog:
        watchdog.call(tf.function(queue.dequeue))
    queue.enqueue(1)


def test_a_call_keeps_the_callers_strategy_and_dtype_policy():
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    keras.config.set_dtype_policy("float64")
    try:
        with strategy.scope(), Watchdog() as watchdog:
            seen = watchdog.call(lambda: (tf.distribute.get_strategy(), keras.config.dtype_policy().name))
    finally:
        keras.config.set_dtype_policy("float32")
    assert seen == (strategy, "float64")


def test_watchdog_raises_out_of_a_jax_loop_that_never_ends_and_the_process_exits():
    script = """
import jax, robust_tpu
endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, lambda x: x * x, x))
try:
    with robust_tpu.Watchdog(startup_timeout=3) as watchdog:
        watchdog.call(lambda: endless(1.0).block_until_ready())
except robust_tpu.StallError:
    print("raised")
"""
    result = processes.python("-c", script, timeout=60)
    assert (result.returncode, result.stdout) == (0, "raised\n"), result.stderr

"""A Keras 3 fit whose input stops, and a JAX loop that never ends: each hangs, and then raises instead.

Run it with Keras 3 and JAX: python examples/keras_stall.py
"""

import sys
import threading
import time

import jax
import keras
import tensorflow as tf

import robust_tpu


def fit(callbacks):
    def batches():
        yield from [([[1.0]], [[2.0]])] * 5
        time.sleep(3600)  # Say, a network disk has gone away.

    data = tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec([1, 1]),) * 2)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data, callbacks=callbacks, shuffle=False, verbose=0)


@jax.jit
def solve(x):
    """Ends for any x above 1."""
    return jax.lax.while_loop(lambda x: x < 100, lambda x: x * x, x)


def jax_loop():
    with robust_tpu.Watchdog(step_timeout=2) as watchdog:
        for step, x in enumerate([3.0, 2.0, 1.0]):
            watchdog.call(lambda x=x: solve(x).block_until_ready())
            watchdog.beat(step)


def show_stall(title, function):
    print(title)
    try:
        function()
        sys.exit("It did not raise")
    except robust_tpu.StallError as error:
        print(f"  StallError: {error}")


print("Stock Keras:")
stock = threading.Thread(target=fit, args=([],), daemon=True)
stock.start()
stock.join(8)
if not stock.is_alive():
    sys.exit("It did not hang")
print("  still waiting after 8 s, without a word")

show_stall("With StallCallback:", lambda: fit([robust_tpu.StallCallback(step_timeout=2)]))
show_stall("A JAX loop with Watchdog:", jax_loop)

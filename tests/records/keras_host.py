"""One of two JAX processes that train under Keras's DataParallel. Its arguments: host, port, folder, step to die at."""

import json
import os
import signal
import sys

import jax
import keras
import numpy as np
import pytest

from robust_tpu import ConfigError, ShardedLMDataset, Tokenizer

ROWS, LENGTH, TOKENS = 4, 8, 384
host, port, folder, last_step = int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(f"127.0.0.1:{port}", 2, host, coordinator_bind_address=f"127.0.0.1:{port}")
keras.distribution.set_distribution(keras.distribution.DataParallel())


class Count(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(shape=(TOKENS,), initializer="zeros", trainable=False)

    def call(self, ids, training=False):
        if training:
            self.seen.assign_add(keras.ops.sum(keras.ops.one_hot(ids, TOKENS), axis=(0, 1)))
        return ids


class Die(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)


def corpus(host_count):
    tokenizer = Tokenizer(lambda text: [int(word) for word in text.split()], eos=0, name="numbers")
    return ShardedLMDataset("text", tokenizer, epochs=3, host_index=host, host_count=host_count, progress="none")


keras.utils.set_random_seed(0)
count = Count()
model = keras.Sequential([keras.Input([LENGTH], dtype="int32"), count, keras.layers.Embedding(TOKENS, TOKENS)])
model.compile(keras.optimizers.SGD(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
callbacks = [
    keras.callbacks.BackupAndRestore(f"{folder}/{host}", save_freq=4),
    keras.callbacks.LearningRateScheduler(lambda epoch: 0.5**epoch),
    Die(),
]
model.fit(**corpus(2).fit_arguments(model, ROWS, LENGTH, callbacks=callbacks), verbose=0)

with pytest.raises(ConfigError, match=f"Pass host_index={host} and host_count=2"):
    model.evaluate(corpus(3).as_tf_dataset(ROWS, LENGTH, as_supervised=True).take(1))
print(json.dumps({"seen": count.seen.numpy().tolist(), "weights": float(np.square(model.get_weights()[-1]).sum())}))

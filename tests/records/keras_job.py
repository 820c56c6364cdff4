"""Trains on both datasets with `fit`: undisturbed, and through crashes with BackupAndRestore. Prints the results."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from robust_tpu import CorpusError, Mixture, ShardedLMDataset, Tokenizer

from . import samples

keras = importlib.import_module(sys.argv[1])


class Crash(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_begin(self, batch, logs=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt


def parse(records):
    numbers = samples.parse(records)["id"][:, None]
    return numbers, numbers % 7


def on_records(model, callbacks, seed=0):
    data = samples.dataset("records/*", epochs=3, seed=seed)
    return data.fit_arguments(model, 8, parse=parse, callbacks=callbacks)


def on_text(model, callbacks, seed=0):
    tokenizer = Tokenizer(lambda text: list(text.encode()), eos=0)
    data = ShardedLMDataset("text", tokenizer, shuffle_on_load=True, epochs=3, seed=seed, pad_last_batch=True)
    return data.fit_arguments(model, 8, 4, callbacks=callbacks)


def on_mixture(model, callbacks, seed=0):
    sources = [samples.dataset(f"records/part-00{number}", epochs=9, seed=seed) for number in range(2)]
    return Mixture(sources, [2, 1], steps=30, progress="none").fit_arguments(model, 8, parse=parse, callbacks=callbacks)


def train(arguments, save_freq="epoch", crash_after=-1, per_execution=1, **options):
    """The steps and the weights, or None after a crash."""
    table = keras.layers.Embedding(128, 128, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([None], dtype="int32"), table])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.1), loss, steps_per_execution=per_execution)
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    backup = keras.callbacks.BackupAndRestore(str(Path("backup").resolve()), save_freq=save_freq)
    try:
        model.fit(**arguments(model, [backup, halving, Crash(crash_after // per_execution)], **options), verbose=0)
    except KeyboardInterrupt:
        return None
    weights = model.get_weights()[0]
    return int(model.optimizer.iterations.numpy()), float(abs(weights).sum()), float((weights**2).sum())


def resumed(arguments, save_freq, **options):
    for steps in (14, 9):
        assert train(arguments, save_freq, steps, **options) is None
    with pytest.raises(CorpusError, match="seed"):
        train(arguments, save_freq, seed=1, **options)
    return train(arguments, save_freq, **options)


samples.write(Path("records"), [50, 33])
Path("text").write_text("".join(f"{number * 7919 % 1000:03}\n" for number in range(77)))
tf.get_logger().setLevel("ERROR")
WAYS = [(on_records, 4, 1), (on_text, "epoch", 1), (on_text, 3, 3), (on_mixture, 4, 1)]
print(json.dumps([[train(way, per_execution=k), resumed(way, freq, per_execution=k)] for way, freq, k in WAYS]))

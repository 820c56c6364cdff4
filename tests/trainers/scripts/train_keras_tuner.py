"""Searches for the width of a tiny language model. Without `overwrite`, KerasTuner resumes the search."""

import sys
from pathlib import Path

import keras
import keras_tuner
import numpy as np


def batches(data):
    for shard in sorted(Path(data).glob("shard-*.txt")):
        for tokens in np.loadtxt(shard, dtype="int32").reshape(-1, 8, 64):
            yield tokens[:, :-1], tokens[:, 1:]


class LanguageModel(keras_tuner.HyperModel):
    def __init__(self, learning_rate):
        super().__init__()
        self.learning_rate = learning_rate

    def build(self, hp):
        keras.utils.set_random_seed(0)
        hidden = keras.layers.Dense(hp.Choice("width", [384, 448, 512]), activation="relu")
        model = keras.Sequential([keras.layers.Embedding(256, 64), hidden, keras.layers.Dense(256)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer=keras.optimizers.AdamW(self.learning_rate), loss=loss)
        return model

    def fit(self, hp, model, data, **options):
        return model.fit(batches(data), epochs=6, steps_per_epoch=100, **options)


class Tuner(keras_tuner.RandomSearch):
    def run_trial(self, trial, data):
        board = keras.callbacks.TensorBoard(f"{self.directory}/logs/{trial.trial_id}")
        return super().run_trial(trial, data, callbacks=[board])


def main(data, model_dir, learning_rate):
    hypermodel = LanguageModel(float(learning_rate))
    tuner = Tuner(hypermodel, objective="loss", max_trials=3, seed=1, directory=model_dir, project_name="search")
    tuner.search(data)
    tuner.results_summary()


if __name__ == "__main__":
    main(*sys.argv[1:])

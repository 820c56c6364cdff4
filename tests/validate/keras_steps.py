"""Checks Keras 3 models on the backend that the environment names: one passes, one cannot compile, one cannot fit."""

import keras
import numpy as np
import pytest

from robust_tpu import ConfigError, check_step

BATCH = np.ones((32, 16), "float32"), np.ones((32, 4), "float32")


class Spectrum(keras.layers.Layer):
    def call(self, rows):
        return keras.ops.real(keras.ops.eig(keras.ops.reshape(rows, (-1, 4, 4)))[0])


def compiled(*layers):
    model = keras.Sequential([*layers, keras.layers.Dense(4)])
    model.compile("adam", "mse")
    return model


model = compiled(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
assert check_step(model, BATCH, tpu_type="v2-8") == []
model.fit(*BATCH, verbose=0)
before = [np.array(variable) for variable in [*model.variables, *model.optimizer.variables]]
report = check_step(model, BATCH, tpu_type="v2-8")
assert "lowered for XLA" in str(report)
assert 0 <= report.min_bytes - sum(array.nbytes for array in before) - 4 * 20 * 4 <= 32  # A metric, and constants.
assert all(map(np.array_equal, before, [*model.variables, *model.optimizer.variables]))

with pytest.raises(ConfigError, match=r"(?i)op='eig'.*keras_steps.py:\d+ \(`return keras.ops.real.*eigh"):
    check_step(compiled(Spectrum()), BATCH, tpu_type="v2-8")

wide = keras.KerasTensor((2**20, 2**15)), keras.KerasTensor((2**20, 4))
with pytest.raises(ConfigError, match=r"at least 16.0 GiB .* one of a v2-8 has 8.0 GiB"):
    check_step(compiled(), wide, tpu_type="v2-8")

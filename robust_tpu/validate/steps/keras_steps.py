"""A compiled Keras model's train_step, on the backend that it has."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ...base import arguments
from . import batches, jax_steps, tf_steps
from .findings import CannotJudge, Findings


def backend(model: Any) -> str:
    return sys.modules["keras"].backend.backend() if _is_keras_3(model) else "tensorflow"


def judge(model: Any, batch: Any, findings: Findings) -> None:
    if getattr(model, "optimizer", None) is None:
        arguments.refuse("step", findings.name, "the model has no optimizer", "Call model.compile first.")
    if backend(model) == "tensorflow":
        _judge_on_tensorflow(model, batch, findings)
    elif backend(model) == "jax":
        _judge_on_jax(model, batch, findings)
    else:
        raise CannotJudge(f"Keras's backend is {backend(model)}", "Set KERAS_BACKEND to jax or tensorflow.")


def _judge_on_tensorflow(model: Any, batch: Any, findings: Findings) -> None:
    tf = importlib.import_module("tensorflow")
    if model.distribute_strategy is not _default_strategy(tf):
        raise CannotJudge("it was built under a distribution strategy", "Check a copy that is built outside the scope.")
    if _is_keras_3(model):
        batch = _build(model, batch)
    tf_steps.judge_function(tf.function(lambda data: model.train_step(data)), batch, findings)


def _default_strategy(tf: Any) -> Any:
    return None if tf.distribute.has_strategy() else tf.distribute.get_strategy()


def _judge_on_jax(model: Any, batch: Any, findings: Findings) -> None:
    batch = _build(model, batch)
    groups = (model.trainable_variables, model.non_trainable_variables, model.optimizer.variables)
    state = tuple([variable.value for variable in group] for group in (*groups, model.metrics_variables))
    jax_steps.judge_with_state(model.train_step, state, batch, findings)


def _build(model: Any, batch: Any) -> Any:
    """Build whatever `fit` would build before its first step. Return the batch as `fit` would hand it on."""
    keras = sys.modules["keras"]

    def symbolic(leaf: Any) -> Any:
        if not batches.is_array(leaf):
            return leaf
        dtype = batches.dtype_name(leaf)
        return keras.KerasTensor(batches.static_shape(leaf), keras.config.floatx() if dtype == "float64" else dtype)

    batches.rows(keras.tree.flatten(batch))
    batch = keras.tree.map_structure(symbolic, batch)
    model._symbolic_build(data_batch=batch)
    return batch


def _is_keras_3(model: Any) -> bool:
    return hasattr(model, "stateless_call")

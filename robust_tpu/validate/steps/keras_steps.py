"""A compiled Keras model's train_step, on the backend that the model has."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ...base import arguments
from . import batch_specs, jax_steps, tf_steps
from .findings import CannotJudge, Findings


def backend_of(model: Any) -> str:
    if _is_keras_3(model):
        return sys.modules["keras"].backend.backend()
    return "tensorflow"


def check_model(model: Any, batch: Any, findings: Findings) -> None:
    if getattr(model, "optimizer", None) is None:
        arguments.refuse("step", findings.name, "the model has no optimizer", "Call model.compile first.")
    backend = backend_of(model)
    if backend == "tensorflow":
        _check_on_tensorflow(model, batch, findings)
    elif backend == "jax":
        _check_on_jax(model, batch, findings)
    else:
        raise CannotJudge(f"Keras's backend is {backend}", "Set KERAS_BACKEND to jax or tensorflow.")


def _check_on_tensorflow(model: Any, batch: Any, findings: Findings) -> None:
    tf = importlib.import_module("tensorflow")
    default_strategy = None if tf.distribute.has_strategy() else tf.distribute.get_strategy()
    if model.distribute_strategy is not default_strategy:
        raise CannotJudge("it was built under a distribution strategy", "Check a copy that is built outside the scope.")
    if _is_keras_3(model):
        batch = _build_as_fit_would(model, batch)
    tf_steps.check_function(tf.function(lambda data: model.train_step(data)), batch, findings)


def _check_on_jax(model: Any, batch: Any, findings: Findings) -> None:
    batch = _build_as_fit_would(model, batch)
    state = (
        _values_of(model.trainable_variables),
        _values_of(model.non_trainable_variables),
        _values_of(model.optimizer.variables),
        _values_of(model.metrics_variables),
    )
    jax_steps.check_function_with_state(model.train_step, state, batch, findings)


def _values_of(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _build_as_fit_would(model: Any, batch: Any) -> Any:
    """Build whatever `fit` would build before its first step. Return the batch as `fit` would hand it on."""
    keras = sys.modules["keras"]

    def as_symbolic(leaf: Any) -> Any:
        if not batch_specs.is_array(leaf):
            return leaf
        dtype = batch_specs.dtype_name(leaf)
        if dtype == "float64":
            dtype = keras.config.floatx()
        return keras.KerasTensor(batch_specs.static_shape(leaf), dtype)

    batch_specs.require_static_arrays(keras.tree.flatten(batch))
    batch = keras.tree.map_structure(as_symbolic, batch)
    model._symbolic_build(data_batch=batch)
    return batch


def _is_keras_3(model: Any) -> bool:
    return hasattr(model, "stateless_call")

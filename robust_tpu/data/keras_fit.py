"""The arguments with which Keras's `fit` trains on a dataset, from the step that the model has reached."""

from __future__ import annotations

import importlib
import math
import os
import weakref
from typing import Any, Callable, Iterable, Sequence

from ..base import arguments
from . import keras_internals, resume
from .batches import Batches, Share

resumable_models: weakref.WeakSet[Any] = weakref.WeakSet()  # Their input goes on from whichever step they restore.


def fit_arguments(
    batches: Batches,
    share: Share,
    dataset_from: Callable[[int], Any],
    model: Any,
    callbacks: Iterable[Any],
    first_step: int,
) -> dict[str, Any]:
    """Keras restores a backup only inside `fit`, which is after it has taken the data. So that is done here first."""
    if getattr(model, "optimizer", None) is None:
        arguments.refuse("model", type(model).__name__, "must be a compiled Keras model", "Call model.compile() first.")
    resumable_models.add(model)
    callbacks = list(callbacks)
    folder = _restore_backup(model, callbacks)
    step = keras_internals.batches_taken(model.optimizer)
    first_step = arguments.integer("first_step", first_step, minimum=0)
    resume.guard(batches, share, folder, step, first_step, may_write=True)
    start = step - first_step
    per_epoch = batches.per_epoch(share)
    left = batches.count(share) - start
    epoch_length = _epoch_length(model, per_epoch)
    epoch, batch = divmod(start, epoch_length)
    if start:
        callbacks.append(_begin_at(epoch, batch, model, callbacks))
    if start or epoch_length != per_epoch:
        callbacks.append(_stop_after(left, model))
    return {
        "x": dataset_from(start),
        "epochs": batches.epochs if left else 0,
        "initial_epoch": epoch,
        "steps_per_epoch": per_epoch,  # With it, Keras keeps one iterator through all epochs.
        "shuffle": False,
        "callbacks": callbacks,
    }


def _restore_backup(model: Any, callbacks: Sequence[Any]) -> str | None:
    """Restore the model from the first BackupAndRestore among the callbacks, and return that callback's folder."""
    for callback in callbacks:
        if hasattr(callback, "backup_dir"):
            callback.set_model(model)
            callback.set_params({})
            callback.on_train_begin()
            return os.fspath(callback.backup_dir)
    return None


def _epoch_length(model: Any, per_epoch: int) -> int:
    """Keras 3 rounds an epoch up to whole executions."""
    if keras_internals.is_tf_keras(model):
        return per_epoch
    execution = getattr(model, "steps_per_execution", 1)
    return math.ceil(per_epoch / execution) * execution


def _begin_at(epoch: int, batch: int, model: Any, callbacks: Sequence[Any]) -> Any:
    """A callback with which the first epoch is the rest of the one that was interrupted."""
    keras = _keras_of(model)
    is_scheduled = any(isinstance(callback, keras.callbacks.LearningRateScheduler) for callback in callbacks)
    rate = model.optimizer.learning_rate.numpy() if is_scheduled else None

    def begin_training(logs: Any = None) -> None:
        keras_internals.overrule_backup(model, epoch, batch)

    def begin_epoch(number: int, logs: Any = None) -> None:
        if number != epoch or not batch:
            return
        if is_scheduled:  # A schedule that builds on the current rate has been applied to this epoch before.
            model.optimizer.learning_rate.assign(rate)
        if not keras_internals.is_tf_keras(model):
            keras_internals.begin_epoch_at(batch)

    return keras.callbacks.LambdaCallback(on_train_begin=begin_training, on_epoch_begin=begin_epoch)


def _stop_after(steps: int, model: Any) -> Any:
    """A callback that ends the fit after `steps`. If Keras 3's epochs outlast the data, it reads the data again."""

    def begin(batch: int, logs: Any = None) -> None:
        nonlocal steps
        steps += batch

    def end(batch: int, logs: Any = None) -> None:
        nonlocal steps
        steps -= batch + 1  # One call may stand for several steps.
        model.stop_training = model.stop_training or steps <= 0

    return _keras_of(model).callbacks.LambdaCallback(on_train_batch_begin=begin, on_train_batch_end=end)


def _keras_of(model: Any) -> Any:
    """The module `keras` or `tf_keras`."""
    base = [cls for cls in type(model).__mro__ if cls.__name__ == "Model"][-1]
    return importlib.import_module(base.__module__.partition(".")[0])

"""The arguments with which Keras's `fit` trains on a dataset, from the step that the model has reached."""

from __future__ import annotations

import importlib
import os
import weakref
from typing import Any, Callable, Iterable

from ..base import arguments
from . import resume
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
    backup = next((callback for callback in callbacks if hasattr(callback, "backup_dir")), None)
    if backup is not None:
        backup.set_model(model)
        backup.set_params({})
        backup.on_train_begin()
    step, folder = _batches_taken(model.optimizer), backup and os.fspath(backup.backup_dir)
    resume.guard(batches, share, folder, step, arguments.integer("first_step", first_step, minimum=0), True)
    start, per_epoch = step - first_step, batches.per_epoch(share)
    left = batches.count(share) - start
    return {
        "x": dataset_from(start),
        "epochs": batches.epochs if left else 0,
        "initial_epoch": start // per_epoch,
        "steps_per_epoch": per_epoch,  # With it, Keras keeps one iterator through all epochs.
        "shuffle": False,
        "callbacks": [*callbacks, *([_stop_after(left, model)] if start else [])],
    }


def _batches_taken(optimizer: Any) -> int:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # With gradient accumulation, Keras 3's public `iterations` counts updates instead of batches.
    return int(getattr(optimizer, "_iterations", optimizer.iterations).numpy())


def _stop_after(steps: int, model: Any) -> Any:
    """After a backup from the middle of an epoch, Keras 3 would make all of that epoch's steps again."""

    def begin(batch: int, logs: Any = None) -> None:
        nonlocal steps
        steps += batch

    def end(batch: int, logs: Any = None) -> None:
        nonlocal steps
        steps -= batch + 1  # One call may stand for several steps.
        model.stop_training = model.stop_training or steps <= 0

    base = [cls for cls in type(model).__mro__ if cls.__name__ == "Model"][-1]
    keras = importlib.import_module(base.__module__.partition(".")[0])
    return keras.callbacks.LambdaCallback(on_train_batch_begin=begin, on_train_batch_end=end)

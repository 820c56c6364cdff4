"""The private names of Keras 3 and tf-keras that this package relies on, apart from those that a callback defines."""

from __future__ import annotations

import inspect
import sys
from types import FrameType, ModuleType
from typing import Any, Callable

from ...base.patches import Patches

# The attributes of a model that hold its step functions.
TRAIN_FUNCTION = "train_function"
TEST_FUNCTION = "test_function"
PREDICT_FUNCTION = "predict_function"
STEP_FUNCTIONS = {"fit": TRAIN_FUNCTION, "evaluate": TEST_FUNCTION, "predict": PREDICT_FUNCTION}  # By entry point.

_NEXT_METHODS = ("_next_internal", "get_next")  # What `next` calls on a plain iterator, and on a distributed one.


# Calls of fit, evaluate and predict.


def entry_frame() -> FrameType | None:
    """The frame of the innermost fit, evaluate or predict that this thread is in."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in STEP_FUNCTIONS:
        frame = frame.f_back
    return frame


def wrap_opening_of_input(keras: ModuleType, wrapper: Callable[..., Any]) -> None:
    """Wrap the function with which Keras 3 opens its input. It reads batches before any callback is called."""
    data_adapters = sys.modules.get(f"{keras.__name__}.src.trainers.data_adapters")
    if data_adapters is not None:
        Patches().wrap(data_adapters, "get_data_adapter", wrapper)


def wrap_next_batch(patches: Patches, frame: FrameType, wrapper: Callable[..., Any]) -> None:
    """Wrap the method that gives the next batch, if this frame of `predict` has a TensorFlow iterator."""
    iterator = frame.f_locals.get("iterator")
    for method in _NEXT_METHODS:
        if hasattr(iterator, method):
            patches.wrap(iterator, method, wrapper)
            return


# Variables.


def backend_variable(variable: Any) -> Any:
    """The backend's variable inside a variable of Keras 3. In tf-keras, the two are the same."""
    return getattr(variable, "_value", variable)


def accumulated_batches(optimizer: Any) -> int:
    """The batches that an optimizer with gradient accumulation has seen. Its public `iterations` counts updates."""
    return int(optimizer._iterations.numpy())


# ModelCheckpoint and BackupAndRestore.


def is_tf_keras_backup(callback: Any) -> bool:
    return hasattr(callback, "_backup")


def batches_since_save(callback: Any) -> int:
    """Only a callback whose `save_freq` is a number of batches keeps this count."""
    if is_tf_keras_backup(callback):
        return callback._batches_count
    return callback._batches_seen_since_last_saving


def save_backup(backup: Any, epoch: int, batch: int, is_epoch_end: bool) -> None:
    """Make a BackupAndRestore save now."""
    if is_tf_keras_backup(backup):
        backup._backup(epoch, batch)
        return
    # After a resume, Keras 3 leaves this attribute at 0 for an epoch.
    backup._current_epoch = epoch + 1 if is_epoch_end else epoch
    backup._save_model()


def can_fill_in_filepath(checkpoint: Any, logs: dict[str, Any]) -> bool:
    """Whether the logs have every value that a ModelCheckpoint's `filepath` asks for."""
    try:
        checkpoint._get_file_path(0, 0, logs)
    except KeyError:
        return False
    return True


def save_checkpoint(checkpoint: Any, epoch: int, batch: int, logs: dict[str, Any]) -> None:
    """Make a ModelCheckpoint save now."""
    checkpoint._save_model(epoch, batch, logs)

"""Instruments every fit, evaluate and predict of Keras 3 and tf-keras, by wrapping the methods of CallbackList."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from types import ModuleType
from typing import Any, Callable

from ...base import heartbeat, loss_names
from ...base.patches import Patches
from ...watch import extra_saves, requested, shortfall
from ...watch.implicit import KERAS, watchdog
from .. import jax
from ..tf2 import eager
from . import keras_internals
from .checkpoints import ExtraSaves
from .step_count import StepCount

_installed: set[str] = set()  # "keras", "tf_keras" or both.
_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()  # By CallbackList.


def install(keras: ModuleType, _options: object = None) -> None:
    if keras.__name__ in _installed:
        return
    _installed.add(keras.__name__)
    patches = Patches()
    callback_list = keras.callbacks.CallbackList
    patches.wrap(callback_list, "on_train_begin", functools.partial(_begin_training, keras))
    patches.wrap(callback_list, "on_epoch_begin", _begin_epoch)
    patches.wrap(callback_list, "on_epoch_end", _end_epoch)
    patches.wrap(callback_list, "on_train_end", _end_training)
    patches.wrap(callback_list, "on_test_begin", _begin_evaluation)
    patches.wrap(callback_list, "on_test_batch_end", _end_other_batch)
    patches.wrap(callback_list, "on_predict_batch_end", _end_other_batch)
    patches.replace(callback_list, on_train_batch_end=_reporting_steps(callback_list.on_train_batch_end))
    if requested.options is not None and requested.options.rollback_on_nan:
        patches.wrap(keras.Model, "save", _save_unless_nan)
        patches.wrap(keras.Model, "save_weights", _save_unless_nan)
    keras_internals.wrap_opening_of_input(keras, _open_input)
    patches.replace(keras.metrics.Mean, result=_offering_losses(keras.metrics.Mean.result))


def _stall_callbacks(callbacks: Any) -> list[Any]:
    """The StallCallbacks in a CallbackList or in the `callbacks` argument of fit, which may be one callback or None."""
    listed = getattr(callbacks, "callbacks", callbacks)
    if not isinstance(listed, (list, tuple)):
        listed = [listed]
    # StallCallback's module imports this one, so the class is recognized by a method.
    return [callback for callback in listed if hasattr(callback, "_ensure_watch")]


def _open_input(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Start watching early, because Keras reads batches before it calls any callback."""
    frame = keras_internals.entry_frame()
    if frame is not None:
        step_function = keras_internals.STEP_FUNCTIONS[frame.f_code.co_name]
        for callback in _stall_callbacks(frame.f_locals.get("callbacks")):
            callback._ensure_watch(step_function)
    watchdog.arm()
    return stock(*args, **kwargs)


# Training.


class _Fit:
    """Reports the steps and the loss of one fit."""

    def __init__(self, saves: ExtraSaves | None) -> None:
        self.saves = saves  # None unless the supervisor asks for extra saves.
        self.count: StepCount | None = None  # None until the first epoch begins.
        self.loss_key: str | None = None  # None until the first logs are seen, and "" if they have no loss.
        self.loss_name = ""

    def begin_epoch(self, epoch: int, callbacks: Any) -> StepCount:
        if self.count is None:  # By now, every callback has had its chance to restore the model.
            self.count = StepCount(callbacks, epoch)
            watchdog.stepped(self.count.step, KERAS)
            watchdog.has_named_loss = True  # A guess from the first step's results would name the step before it.
        self.count.begin_epoch()
        if self.saves is not None:
            self.saves.epoch = epoch
        return self.count

    def sync_step(self) -> None:
        if self.count is not None and self.count.sync_with_optimizer():
            watchdog.stepped(self.count.step, KERAS)

    def report_final_step(self) -> None:
        if self.count is not None:
            self.count.finish()
            watchdog.stepped(self.count.step, KERAS)

    def choose_loss(self, logs: dict[str, Any]) -> None:
        """A custom train_step may log its loss under any name."""
        candidates = [name for name in logs if isinstance(name, str) and loss_names.may_be_loss(name)]
        key = loss_names.choose(sorted(candidates, key=len))
        if not key and len(logs) == 1 and candidates:
            key = candidates[0]
        self.loss_key = key or ""
        self.loss_name = f"logs[{self.loss_key!r}] of Keras"

    def report_shortfall(self, model: Any) -> None:
        if self.count is None:
            shortfall.warn_of_no_steps("the first epoch to run was already past `epochs`")
        elif not model.stop_training:
            self.count.report_shortfall()


def _begin_training(keras: Any, stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if requested.options is not None:
        heartbeat.report_lifecycle(evaluator=False, trained=False)
        if "require_device" in requested.unchecked:
            _check_device(keras.backend.backend())
        watchdog.arm()
    if requested.options is not None or _stall_callbacks(callbacks):
        saves = ExtraSaves(keras, callbacks) if extra_saves.follower else None
        _fits[callbacks] = _Fit(saves)
    stock(callbacks, *args, **kwargs)


def _check_device(backend: str) -> None:
    if backend == "jax":
        jax.check_device()
    elif backend == "tensorflow":
        eager.check_device()


def _begin_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
    stock(callbacks, epoch, *args, **kwargs)
    if callbacks in _fits:
        _fits[callbacks].begin_epoch(epoch, callbacks)


def _reporting_steps(stock: Callable[..., None]) -> Callable[..., None]:
    """This is on the path of every step, so it is one frame and does little."""

    @functools.wraps(stock)
    def on_train_batch_end(callbacks: Any, batch: int, logs: Any = None) -> None:
        fit = _fits.get(callbacks)
        if fit is None:
            stock(callbacks, batch, logs)
            return
        count = fit.count
        if count is None:  # A loop of the user's own may have no epochs.
            count = fit.begin_epoch(0, callbacks)
        loss = None
        if isinstance(logs, dict):
            if fit.loss_key is None:
                fit.choose_loss(logs)
            loss = logs.get(fit.loss_key)
        batch_index = int(batch)  # tf-keras may give a NumPy integer.
        watchdog.stepped(count.advance_to(batch_index + 1), KERAS, loss, fit.loss_name)
        stock(callbacks, batch, logs)
        if fit.saves is not None:
            fit.saves.after_batch(count.step, batch_index, logs)

    return on_train_batch_end


def _end_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, logs: Any = None) -> None:
    fit = _fits.get(callbacks)
    if fit is None:
        stock(callbacks, epoch, logs)
        return
    fit.sync_step()
    stock(callbacks, epoch, logs)
    if fit.saves is not None and fit.count is not None:
        fit.saves.after_epoch(fit.count.step, logs)


def _end_training(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    fit = _fits.pop(callbacks, None)
    has_failed = sys.exc_info()[0] is not None  # On JAX, Keras calls `on_train_end` in a `finally`.
    if fit is None or has_failed:
        stock(callbacks, *args, **kwargs)
        return
    # The checks come before the callbacks, because BackupAndRestore deletes its backup in `on_train_end`.
    watchdog.losses.finish()
    fit.report_final_step()
    if _is_called_by_keras():
        fit.report_shortfall(callbacks.model)
    stock(callbacks, *args, **kwargs)
    watchdog.finish_training()


def _is_called_by_keras() -> bool:
    """False in a loop of the user's own, which may call the callbacks in any order."""
    frame = keras_internals.entry_frame()
    if frame is None:
        return False
    package = frame.f_globals["__name__"].partition(".")[0]
    return "keras" in package


# Losses outside a fit's logs.


def _offering_losses(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A step that returns nothing, as Orbit's does, keeps its loss in a metric that the loop reads."""

    @functools.wraps(stock)
    def result(metric: Any) -> Any:
        value = stock(metric)
        if requested.options is not None and not watchdog.has_named_loss and loss_names.is_plain(metric.name):
            eager.offer_metric(metric.name, keras_internals.backend_variable(metric.total), value)
        return value

    return result


def _save_unless_nan(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    values = [_value_of(weight) for weight in model.trainable_weights]
    nonempty_values = [value for value in values if 0 not in value.shape]
    watchdog.losses.check_weights(nonempty_values, watchdog.step)
    return watchdog.losses.before_save(save, model, *args, **kwargs)


def _value_of(weight: Any) -> Any:
    if callable(weight.value):  # In tf-keras, a weight is a tf.Variable.
        return weight
    return weight.value


# Evaluation and prediction.


def _begin_evaluation(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    frame = keras_internals.entry_frame()
    stall_callbacks = _stall_callbacks(callbacks)
    if callbacks in _fits:
        _fits[callbacks].sync_step()
    stock(callbacks, *args, **kwargs)
    is_watched = requested.options is not None or bool(stall_callbacks)
    if frame is None or not is_watched:
        return
    watchdog.arm()
    if frame.f_code.co_name == "evaluate" and _is_endless(frame.f_locals.get("x"), frame.f_locals.get("steps")):
        missing_argument = "validation_steps" if callbacks in _fits else "steps"
        shortfall.warn_of_endless_evaluation(missing_argument)
        watchdog.endless_evaluation = frame.f_code
        for callback in stall_callbacks:
            callback._mark_endless()


def _is_endless(data: Any, steps: int | None) -> bool:
    if steps is not None and steps >= 0:
        return False
    try:
        return _repeats_forever(data)
    except Exception:  # Data of any type must pass.
        return False


def _repeats_forever(data: Any) -> bool:
    if hasattr(data, "cardinality"):  # A tf.data dataset has a method, and a distributed one has a property.
        tf = sys.modules["tensorflow"]
        cardinality = data.cardinality
        if callable(cardinality):
            cardinality = cardinality()
        return tf.executing_eagerly() and int(cardinality) == tf.data.INFINITE_CARDINALITY
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data) == sys.maxsize  # That is the length of an endless Grain dataset.
    if type(data).__name__ == "cycle":  # From itertools.
        return True
    return getattr(data, "num_batches", 0) is None  # An endless PyDataset says None.


def _end_other_batch(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """A batch of evaluation or prediction is a sign of life, and no step."""
    watchdog.called()
    stock(callbacks, *args, **kwargs)

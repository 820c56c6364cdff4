"""Instruments every fit, evaluate and predict of Keras 3 and tf-keras, through the list that calls their callbacks."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from types import FrameType, ModuleType
from typing import Any, Callable

from ...base import heartbeat, losses
from ...base.patches import Patches
from ...watch import extra_saves, requested, shortfall
from ...watch.implicit import KERAS, watchdog
from .. import jax
from ..tf2 import eager
from .checkpoints import Checkpoints
from .steps import StepCount

ENTRY_POINTS = {"fit": "train_function", "evaluate": "test_function", "predict": "predict_function"}
_DEVICE_CHECKS = {"jax": jax.check_device, "tensorflow": eager.check_device}
_installed: set[str] = set()
_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()  # By list of callbacks.


def install(keras: ModuleType, _options: object = None) -> None:
    if keras.__name__ in _installed:
        return
    _installed.add(keras.__name__)
    hooks: dict[str, Callable[..., None]] = {
        "on_train_begin": functools.partial(_begin_training, keras),
        "on_epoch_begin": _begin_epoch,
        "on_epoch_end": _end_epoch,
        "on_train_end": _end_training,
        "on_test_begin": _begin_evaluation,
        "on_test_batch_end": _end_other_batch,
        "on_predict_batch_end": _end_other_batch,
    }
    for name, hook in hooks.items():
        Patches().wrap(keras.callbacks.CallbackList, name, hook)
    cls = keras.callbacks.CallbackList
    Patches().replace(cls, on_train_batch_end=_counting(cls.on_train_batch_end))
    if requested.options is not None and requested.options.rollback_on_nan:
        for method in ("save", "save_weights"):
            Patches().wrap(keras.Model, method, _save_unless_nan)
    adapters = sys.modules.get(f"{keras.__name__}.src.trainers.data_adapters")
    if adapters is not None:
        Patches().wrap(adapters, "get_data_adapter", _open_input)
    Patches().replace(keras.metrics.Mean, result=_offering(keras.metrics.Mean.result))


def entry_frame() -> FrameType | None:
    """The frame of the fit, evaluate or predict that this thread is in."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ENTRY_POINTS:
        frame = frame.f_back
    return frame


class _Fit:
    """Reports the steps and the loss of one fit."""

    def __init__(self, checkpoints: Checkpoints | None) -> None:
        self.checkpoints = checkpoints  # Set if the supervisor asks for saves.
        self.count: StepCount | None = None
        self.loss_key: str | None = None
        self.loss_name = ""

    def begin_epoch(self, epoch: int, callbacks: Any) -> StepCount:
        if self.count is None:  # Every callback has had its chance to restore the model.
            self.count = StepCount(callbacks, epoch)
            watchdog.stepped(self.count.step, KERAS)
            watchdog.has_named_loss = True  # A guess from the first step's results would name the step before it.
        self.count.begin_epoch()
        if self.checkpoints is not None:
            self.checkpoints.epoch = epoch
        return self.count

    def settle(self) -> None:
        if self.count is not None and self.count.settle():
            watchdog.stepped(self.count.step, KERAS)

    def finish(self) -> None:
        if self.count is not None:
            self.count.finish()
            watchdog.stepped(self.count.step, KERAS)

    def choose_loss(self, logs: dict[str, Any]) -> None:
        """A custom train_step may log it under any name."""
        names = [name for name in logs if isinstance(name, str) and losses.may_be_loss(name)]
        only = names[0] if len(logs) == len(names) == 1 else ""
        self.loss_key = losses.choose(sorted(names, key=len)) or only
        self.loss_name = f"logs[{self.loss_key!r}] of Keras"

    def judge(self, callbacks: Any) -> None:
        if self.count is None:
            shortfall.nothing_to_do("the first epoch to run was already past `epochs`")
        elif not callbacks.model.stop_training:
            self.count.report_shortfall()


def _stall_callbacks(callbacks: Any) -> list[Any]:
    listed = getattr(callbacks, "callbacks", callbacks)
    return [one for one in (listed if isinstance(listed, (list, tuple)) else [listed]) if hasattr(one, "_watch_call")]


def _open_input(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keras reads batches before it calls any callback."""
    frame = entry_frame()
    if frame is not None:
        for callback in _stall_callbacks(frame.f_locals.get("callbacks")):
            callback._watch_call(ENTRY_POINTS[frame.f_code.co_name])
    watchdog.arm()
    return stock(*args, **kwargs)


def _begin_training(keras: Any, stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    if requested.options is not None:
        heartbeat.report_lifecycle(evaluator=False, trained=False)
        if "require_device" in requested.unchecked:
            _DEVICE_CHECKS.get(keras.backend.backend(), lambda: None)()
        watchdog.arm()
    if requested.options is not None or _stall_callbacks(callbacks):
        _fits[callbacks] = _Fit(Checkpoints(keras, callbacks) if extra_saves.follower else None)
    stock(callbacks, *args, **kwargs)


def _begin_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
    stock(callbacks, epoch, *args, **kwargs)
    if callbacks in _fits:
        _fits[callbacks].begin_epoch(epoch, callbacks)


def _end_epoch(stock: Callable[..., None], callbacks: Any, epoch: int, logs: Any = None) -> None:
    fit = _fits.get(callbacks)
    if fit is not None:
        fit.settle()
    stock(callbacks, epoch, logs)
    if fit is not None and fit.checkpoints is not None and fit.count is not None:
        fit.checkpoints.after_epoch(fit.count.step, logs)


def _counting(stock: Callable[..., None]) -> Callable[..., None]:
    """This is on the path of every step, so it is one frame and does little. tf-keras may give a NumPy `batch`."""

    @functools.wraps(stock)
    def on_train_batch_end(callbacks: Any, batch: int, logs: Any = None) -> None:
        fit = _fits.get(callbacks)
        if fit is not None:
            count = fit.count or fit.begin_epoch(0, callbacks)  # A loop of the user's own may have no epochs.
            loss = None
            if isinstance(logs, dict):
                if fit.loss_key is None:
                    fit.choose_loss(logs)
                loss = logs.get(fit.loss_key)
            watchdog.stepped(count.reach(int(batch) + 1), KERAS, loss, fit.loss_name)
        stock(callbacks, batch, logs)
        if fit is not None and fit.checkpoints is not None:
            fit.checkpoints.after_batch(count.step, int(batch), logs)

    return on_train_batch_end


def _offering(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A step that returns nothing, as Orbit's does, keeps its loss in a metric that the loop reads."""

    @functools.wraps(stock)
    def result(metric: Any) -> Any:
        value = stock(metric)
        if requested.options is not None and not watchdog.has_named_loss and losses.is_plain(metric.name):
            eager.offer_metric(metric.name, getattr(metric.total, "_value", metric.total), value)
        return value

    return result


def _save_unless_nan(save: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    weights = model.trainable_weights
    values = [weight if callable(weight.value) else weight.value for weight in weights]  # tf-keras, or Keras 3.
    watchdog.losses.check_weights([value for value in values if 0 not in value.shape], watchdog.step)
    return watchdog.losses.before_save(save, model, *args, **kwargs)


def _end_training(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Check for failures first, because BackupAndRestore deletes its backup here."""
    fit = _fits.pop(callbacks, None)
    has_failed = sys.exc_info()[0] is not None  # On JAX, Keras calls this in a `finally`.
    if fit is not None and not has_failed:
        watchdog.losses.finish()
        fit.finish()
        if _is_in_fit():
            fit.judge(callbacks)
    stock(callbacks, *args, **kwargs)
    if fit is not None and not has_failed:
        watchdog.finish_training()


def _is_in_fit() -> bool:
    """A loop of the user's own may call the callbacks in any order."""
    frame = entry_frame()
    return frame is not None and "keras" in frame.f_globals["__name__"].partition(".")[0]


def _begin_evaluation(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    frame, watchers = entry_frame(), _stall_callbacks(callbacks)
    if callbacks in _fits:
        _fits[callbacks].settle()
    stock(callbacks, *args, **kwargs)
    if frame is None or (requested.options is None and not watchers):
        return
    watchdog.arm()
    if frame.f_code.co_name == "evaluate" and _is_endless(frame.f_locals.get("x"), frame.f_locals.get("steps")):
        shortfall.endless_evaluation("validation_steps" if callbacks in _fits else "steps")
        watchdog.endless = frame.f_code
        for callback in watchers:
            callback._distrust_batches()


def _is_endless(data: Any, steps: int | None) -> bool:
    if steps is not None and steps >= 0:
        return False
    with contextlib.suppress(Exception):  # Data of any type must pass.
        return _repeats_forever(data)
    return False


def _repeats_forever(data: Any) -> bool:
    if hasattr(data, "cardinality"):
        tf = sys.modules["tensorflow"]
        cardinality = data.cardinality() if callable(data.cardinality) else data.cardinality
        return tf.executing_eagerly() and int(cardinality) == tf.data.INFINITE_CARDINALITY
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(data) == sys.maxsize  # Grain's way.
    return type(data).__name__ == "cycle" or getattr(data, "num_batches", 0) is None  # A PyDataset's way.


def _end_other_batch(stock: Callable[..., None], callbacks: Any, *args: Any, **kwargs: Any) -> None:
    watchdog.called()
    stock(callbacks, *args, **kwargs)

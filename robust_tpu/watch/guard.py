"""Watching a whole Estimator call, including what comes before any hook runs."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import types
import weakref
from typing import Any, Callable, Generator, Iterable, Iterator, TypeVar

from .. import arguments
from ..checkpoints import latest_checkpoint
from . import tf_internals, thread_state, workers
from .hooks import GuardHook, RequireDeviceHook
from .monitor import Monitor
from .options import STARTUP_TIMEOUT, STEP_TIMEOUT, Options

E = TypeVar("E")
T = TypeVar("T")

# The parameters that each method takes first, up to the last one that matters here.
_PARAMETERS = {
    "train": ("input_fn", "hooks", "steps", "max_steps"),
    "evaluate": ("input_fn", "steps", "hooks"),
    "predict": ("input_fn", "predict_keys", "hooks"),
}
_MODES = {"train": "train", "evaluate": "eval", "predict": "predict"}
_END = object()
_open_predictions: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def guard(
    estimator: E,
    step_timeout: float = STEP_TIMEOUT,
    startup_timeout: float = STARTUP_TIMEOUT,
    *,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
    **options: Any,
) -> E:
    """Validate an estimator, and make its train, evaluate and predict raise instead of hanging. Returns it.

    Unlike `StallHook`, this also covers `input_fn`, `model_fn`, the search for the TPU, and hooks blocked in native
    code, because each call runs on another thread while the caller waits. `require_device` is for
    `RequireDeviceHook`, `tpu_type` and `ignore` are for `validate_tpu_config`, and the rest are those of `Watchdog`.
    """
    if not all(callable(getattr(type(estimator), name, None)) for name in _PARAMETERS):
        arguments.refuse("estimator", estimator, "not an Estimator", "For any other loop, use Watchdog.")
    settings = _Settings(Options(step_timeout, startup_timeout, **options), require_device, tpu_type, ignore)
    settings.validate(estimator, mode="any")
    for name in _PARAMETERS:
        # A bound method, because train_and_evaluate may copy the estimator.
        setattr(estimator, name, types.MethodType(_guarded(getattr(type(estimator), name), name, settings), estimator))
    return estimator


def guard_class(
    cls: type,
    *,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
    **options: Any,
) -> None:
    """Guard every instance of an Estimator class. Where guards nest, all check, and the outermost's timeouts hold."""
    settings = _Settings(Options(**options), require_device, tpu_type, ignore)
    for name in _PARAMETERS:
        setattr(cls, name, _guarded(getattr(cls, name), name, settings))


class _Settings:
    def __init__(
        self, options: Options, require_device: str | None, tpu_type: str | None, ignore: Iterable[str]
    ) -> None:
        self.options = options
        self._device_hooks = [] if require_device is None else [RequireDeviceHook(require_device)]
        self._tpu_type = tpu_type
        self.ignore = [ignore] if isinstance(ignore, str) else list(ignore)

    def validate(self, estimator: Any, also_ignore: Iterable[str] = (), **call: Any) -> None:
        if tf_internals.is_tpu_estimator(estimator):
            from ..validate.config import validate_tpu_config

            validate_tpu_config(estimator, tpu_type=self._tpu_type, ignore=[*self.ignore, *also_ignore], **call)

    def device_hooks(self, estimator: Any, name: str) -> list[RequireDeviceHook]:
        return [] if name == "evaluate" and tf_internals.evaluates_off_tpu(estimator) else self._device_hooks


def _guarded(method: Callable[..., Any], name: str, settings: _Settings) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        call = _Call(method, name, estimator, settings, args, kwargs)
        outer = next((hook for hook in call.hooks if isinstance(hook, GuardHook)), None)
        if outer is not None:
            return call.join(outer)
        if name != "predict":
            return call.run()
        predictions = call.iterate()
        _open_predictions.add(predictions)
        return predictions

    return guarded


class _Call:
    """One call of train, evaluate or predict."""

    def __init__(
        self,
        method: Callable[..., Any],
        name: str,
        estimator: Any,
        settings: _Settings,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._method, self._name, self._estimator, self._settings = method, name, estimator, settings
        self._args, self._kwargs = args, kwargs
        self._given = {**dict(zip(_PARAMETERS[name], args)), **kwargs}
        self.hooks = list(self._given.get("hooks") or [])

    def make(self, hooks: list[Any]) -> Any:
        """Call the stock method with these hooks in place of the user's."""
        at = _PARAMETERS[self._name].index("hooks")
        if len(self._args) > at:
            return self._method(self._estimator, *self._args[:at], hooks, *self._args[at + 1 :], **self._kwargs)
        return self._method(self._estimator, *self._args, **{**self._kwargs, "hooks": hooks})

    def join(self, outer: GuardHook) -> Any:
        """Inside another guard, which does the watching, add only the checks."""
        self._validate(also_ignore=outer.ignore)
        return self.make([*self._settings.device_hooks(self._estimator, self._name), *self.hooks])

    def run(self) -> Any:
        with self._monitored() as monitor:
            return _wait_for(thread_state.carry(lambda: self._begin(monitor)), monitor)

    def iterate(self) -> Generator[Any, None, None]:
        state = thread_state.capture()

        def on_call_thread() -> Generator[Any, None, None]:
            with state:
                yield from self._begin(monitor)

        with self._monitored() as monitor:
            predictions = on_call_thread()
            while True:
                prediction = _wait_for(lambda: next(predictions, _END), monitor)
                if prediction is _END:
                    return
                monitor.pause()
                try:
                    yield prediction
                except BaseException:
                    monitor.resume()
                    _wait_for(predictions.close, monitor)
                    raise
                monitor.resume()

    def _validate(self, also_ignore: Iterable[str] = ()) -> None:
        steps = {key: self._given.get(key) for key in ("steps", "max_steps")}
        self._settings.validate(self._estimator, also_ignore, mode=_MODES[self._name], **steps)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[Monitor]:
        self._validate()
        options = self._settings.options
        monitor = Monitor(dataclasses.replace(options, model_dir=options.model_dir or self._estimator.model_dir))
        restore_ctrl_c = thread_state.remember_ctrl_c()
        try:
            yield monitor
        finally:
            monitor.stop()
            restore_ctrl_c()

    def _begin(self, monitor: Monitor) -> Any:
        config = self._estimator.config
        master = config.evaluation_master if self._name == "evaluate" else config.master
        if tf_internals.uses_tpu(self._estimator) and workers.is_remote(master) and not self._already_trained():
            # TPUEstimator's own search for the TPU holds the GIL while it waits, so no error could be raised.
            workers.wait_for(master, config.session_config, monitor)
        watcher = GuardHook(monitor, self._settings.ignore)
        return self.make([watcher, *self._settings.device_hooks(self._estimator, self._name), *self.hooks])

    def _already_trained(self) -> bool:
        """Then train returns without needing the TPU."""
        max_steps = self._given.get("max_steps")
        checkpoint = latest_checkpoint(self._estimator.model_dir) if max_steps else None
        return bool(checkpoint and checkpoint.step and max_steps and checkpoint.step >= max_steps)


def _wait_for(function: Callable[[], T], monitor: Monitor) -> T:
    with thread_state.signal_handlers_settable():
        return monitor.call(function)


@atexit.register
def _close_predictions() -> None:
    """While their threads still run."""
    for predictions in list(_open_predictions):
        with contextlib.suppress(ValueError):  # Another thread is inside it.
            predictions.close()

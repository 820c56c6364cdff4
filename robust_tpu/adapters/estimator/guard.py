"""Watching an entire Estimator call, including what comes before any hook runs."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import types
import weakref
from typing import Any, Callable, Generator, Iterable, Iterator, TypeVar

from ...base import arguments, heartbeat, scopes
from ...base.storage import PathLike
from ...model_dir.checkpoints import latest_checkpoint
from ...watch import requested, shortfall
from ...watch.monitor import Monitor
from ...watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout
from . import signal_handlers, tf_internals, workers
from .hooks import GuardHook, RequireDeviceHook, StallHook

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
    step_timeout: StepTimeout = STEP_TIMEOUT,
    startup_timeout: float = STARTUP_TIMEOUT,
    *,
    grace: float | None = GRACE,
    report_every: float = REPORT_EVERY,
    model_dir: PathLike | None = None,
    on_stall: OnStall | None = None,
    require_device: str | None = None,
    tpu_type: str | None = None,
    ignore: Iterable[str] = (),
) -> E:
    """Validate an estimator, and make its train, evaluate and predict raise a StallError instead of hanging.

    Each call runs on another thread while the caller waits. So unlike `StallHook`, this also covers `input_fn`,
    `model_fn`, connecting to the TPU, and hooks that are blocked in native code.

    Args:
        estimator: An Estimator or a TPUEstimator.
        step_timeout: Seconds allowed between two steps, or "auto", as for `Watchdog`.
        startup_timeout: Seconds allowed until the first step is done.
        grace: Seconds after a deadline until the process exits, if no error could be raised. None turns that off.
        report_every: Seconds between the log lines about a slow run or a long wait.
        model_dir: Where the stall report is saved. By default the estimator's.
        on_stall: Called with the report, on another thread.
        require_device: "GPU" or "TPU", as for `RequireDeviceHook`.
        tpu_type: The TPU to check the config against, such as "v3-8".
        ignore: Problem codes to silence.

    Returns:
        The same estimator.

    Raises:
        ConfigError: An argument or the estimator's TPU config is invalid.

    Examples:
        >>> estimator = robust_tpu.guard(estimator, step_timeout=600)
        >>> estimator = estimator.train(input_fn, max_steps=10)
    """
    if not all(callable(getattr(type(estimator), name, None)) for name in _PARAMETERS):
        arguments.refuse("estimator", estimator, "not an Estimator", "For any other loop, use Watchdog.")
    options = Options.of(locals())
    _validate(estimator, options, mode="any")
    for name in _PARAMETERS:
        # A bound method, because train_and_evaluate may copy the estimator.
        guarded = _guarded(getattr(type(estimator), name), name, options, automatic=False)
        setattr(estimator, name, types.MethodType(guarded, estimator))
    return estimator


def guard_estimators(module: types.ModuleType, options: Options) -> None:
    """Guard every instance of the module's class. Where guards nest, all check, and the outermost's timeouts hold."""
    requested.uses_sessions = True
    cls = getattr(module, "TPUEstimator", None) or module.Estimator
    for name in _PARAMETERS:
        setattr(cls, name, _guarded(getattr(cls, name), name, options, automatic=True))


def _validate(estimator: Any, options: Options, also_ignore: Iterable[str] = (), **call: Any) -> None:
    if tf_internals.is_tpu_estimator(estimator):
        from ...validate.config import validate_tpu_config

        requested.unchecked.discard("tpu_type")
        validate_tpu_config(estimator, tpu_type=options.tpu_type, ignore=[*options.ignore, *also_ignore], **call)


def _guarded(method: Callable[..., Any], name: str, options: Options, automatic: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        call = _Call(method, name, estimator, options, automatic, args, kwargs)
        outer = next((hook for hook in call.hooks if isinstance(hook, GuardHook)), None)
        if outer is not None:
            return call.join(outer)
        if name != "predict":
            return call.run()
        predictions = call.iterate()
        _open_predictions.add(predictions)
        return predictions

    return guarded


@dataclasses.dataclass
class _Call:
    """One call of train, evaluate or predict."""

    method: Callable[..., Any]
    name: str
    estimator: Any
    options: Options
    automatic: bool  # The script has not called `guard` itself.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        self._given = {**dict(zip(_PARAMETERS[self.name], self.args)), **self.kwargs}
        self.hooks = list(self._given.get("hooks") or [])

    def make(self, *ours: Any) -> Any:
        """Call the stock method, with these hooks and the device check ahead of the user's."""
        device = self.options.require_device
        unchecked = device is None or (self.name == "evaluate" and tf_internals.evaluates_off_tpu(self.estimator))
        hooks = [*ours, *([] if unchecked else [RequireDeviceHook(str(device))]), *self.hooks]
        requested.unchecked.discard("require_device")
        if self.name == "train":
            requested.announce_loss("the Estimator's loss")
        at = _PARAMETERS[self.name].index("hooks")
        if len(self.args) > at:
            return self.method(self.estimator, *self.args[:at], hooks, *self.args[at + 1 :], **self.kwargs)
        return self.method(self.estimator, *self.args, **{**self.kwargs, "hooks": hooks})

    def join(self, outer: GuardHook) -> Any:
        """Inside another guard, which does the watching, add only the checks."""
        self._validate(also_ignore=outer.ignore)
        return self.make()

    def run(self) -> Any:
        with self._monitored() as monitor:
            return _wait_for(scopes.carry(lambda: self._begin(monitor)), monitor)

    def iterate(self) -> Generator[Any, None, None]:
        state = scopes.capture()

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
        _validate(self.estimator, self.options, also_ignore, mode=_MODES[self.name], **steps)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[Monitor]:
        self._validate()
        if self.name == "train":
            heartbeat.report_lifecycle(evaluator=False, relative_steps=self._given.get("steps") is not None)
        options = dataclasses.replace(self.options, model_dir=self.options.model_dir or self.estimator.model_dir)
        is_automatic = self.automatic and not any(isinstance(hook, StallHook) for hook in self.hooks)
        monitor = Monitor(options, work=self.name, automatic=is_automatic)
        restore_ctrl_c = signal_handlers.remember_ctrl_c()
        try:
            yield monitor
            monitor.stop(finished=True)
        finally:
            monitor.stop()
            restore_ctrl_c()

    def _begin(self, monitor: Monitor) -> Any:
        config = self.estimator.config
        master = config.evaluation_master if self.name == "evaluate" else config.master
        if tf_internals.uses_tpu(self.estimator) and workers.is_remote(master) and not self._already_trained():
            # TPUEstimator's own search for the TPU holds the GIL while it waits, so no error could be raised.
            workers.wait_for(master, config.session_config, monitor)
        hook = GuardHook(monitor)
        result = self.make(hook)
        if self.name == "train" and not hook.has_begun and self._already_trained():
            shortfall.nothing_to_do(
                f"the checkpoint in the model folder has reached max_steps={self._given['max_steps']}"
            )
        return result

    def _already_trained(self) -> bool:
        """Whether the checkpoint is at max_steps, so that train returns without needing the TPU."""
        max_steps = self._given.get("max_steps")
        checkpoint = latest_checkpoint(self.estimator.model_dir) if max_steps else None
        return bool(checkpoint and checkpoint.step and max_steps and checkpoint.step >= max_steps)


def _wait_for(function: Callable[[], T], monitor: Monitor) -> T:
    with signal_handlers.signal_handlers_settable():
        return monitor.call(function)


@atexit.register
def _close_predictions() -> None:
    """Close unfinished predict generators while their threads still run."""
    for predictions in list(_open_predictions):
        with contextlib.suppress(ValueError):  # Another thread is inside it.
            predictions.close()

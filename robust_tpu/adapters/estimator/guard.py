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

# For each guarded method, its leading parameters, up to the last one that is read here.
_PARAMETERS = {
    "train": ("input_fn", "hooks", "steps", "max_steps"),
    "evaluate": ("input_fn", "steps", "hooks"),
    "predict": ("input_fn", "predict_keys", "hooks"),
}
_MODES = {"train": "train", "evaluate": "eval", "predict": "predict"}  # As `validate_tpu_config` names them.
_END = object()  # Stands for the end of the predictions.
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
    options = Options.pick_from(locals())
    _validate(estimator, options, mode="any")
    for name in _PARAMETERS:
        # A bound method, because train_and_evaluate may copy the estimator.
        guarded = _guarded(getattr(type(estimator), name), name, options, automatic=False)
        setattr(estimator, name, types.MethodType(guarded, estimator))
    return estimator


def guard_estimators(module: types.ModuleType, options: Options) -> None:
    """Guard every instance of the module's Estimator or TPUEstimator class.

    Where guards nest, each makes its checks, and the timeouts of the outermost apply.
    """
    requested.uses_sessions = True
    cls = getattr(module, "TPUEstimator", None) or module.Estimator
    for name in _PARAMETERS:
        setattr(cls, name, _guarded(getattr(cls, name), name, options, automatic=True))


def _validate(estimator: Any, options: Options, also_ignore: Iterable[str] = (), **call_settings: Any) -> None:
    if not tf_internals.is_tpu_estimator(estimator):
        return
    from ...validate.config import validate_tpu_config

    requested.unchecked.discard("tpu_type")
    ignore = [*options.ignore, *also_ignore]
    validate_tpu_config(estimator, tpu_type=options.tpu_type, ignore=ignore, **call_settings)


def _guarded(method: Callable[..., Any], name: str, options: Options, automatic: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        call = _GuardedCall(method, name, estimator, options, automatic, args, kwargs)
        for hook in call.user_hooks:
            if isinstance(hook, GuardHook):
                return call.run_inside_guard(hook)
        if name != "predict":
            return call.run()
        predictions = call.iterate()
        _open_predictions.add(predictions)
        return predictions

    return guarded


@dataclasses.dataclass
class _GuardedCall:
    """One call of train, evaluate or predict."""

    method: Callable[..., Any]
    name: str
    estimator: Any
    options: Options
    automatic: bool  # The script has not called `guard` itself.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        arguments_by_name = dict(zip(_PARAMETERS[self.name], self.args))
        arguments_by_name.update(self.kwargs)
        self.user_hooks = list(arguments_by_name.get("hooks") or [])
        self._steps = arguments_by_name.get("steps")
        self._max_steps = arguments_by_name.get("max_steps")

    def run(self) -> Any:
        """Train or evaluate on the monitor's call thread."""
        with self._monitored() as monitor:
            return _wait_for(scopes.carry(lambda: self._call_with_guard_hook(monitor)), monitor)

    def iterate(self) -> Generator[Any, None, None]:
        """Predict on the monitor's call thread. The clock is paused while the caller handles a prediction."""
        callers_scopes = scopes.capture()

        def on_call_thread(monitor: Monitor) -> Generator[Any, None, None]:
            with callers_scopes:
                yield from self._call_with_guard_hook(monitor)

        with self._monitored() as monitor:
            predictions = on_call_thread(monitor)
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

    def run_inside_guard(self, outer: GuardHook) -> Any:
        """Add only this guard's checks, since the outer guard does the watching."""
        self._validate(also_ignore=outer.ignore)
        return self._call_stock_method(first_hooks=[])

    def _validate(self, also_ignore: Iterable[str] = ()) -> None:
        mode = _MODES[self.name]
        _validate(self.estimator, self.options, also_ignore, mode=mode, steps=self._steps, max_steps=self._max_steps)

    @contextlib.contextmanager
    def _monitored(self) -> Iterator[Monitor]:
        """Validate the call, and keep a monitor running for the length of the block."""
        self._validate()
        if self.name == "train":
            heartbeat.report_lifecycle(evaluator=False, relative_steps=self._steps is not None)
        options = dataclasses.replace(self.options, model_dir=self.options.model_dir or self.estimator.model_dir)
        has_stall_hook = any(isinstance(hook, StallHook) for hook in self.user_hooks)
        monitor = Monitor(options, work=self.name, automatic=self.automatic and not has_stall_hook)
        restore_ctrl_c = signal_handlers.remember_ctrl_c()
        try:
            yield monitor
            monitor.stop(finished=True)
        finally:
            monitor.stop()
            restore_ctrl_c()

    def _call_with_guard_hook(self, monitor: Monitor) -> Any:
        self._wait_for_tpu(monitor)
        hook = GuardHook(monitor)
        result = self._call_stock_method(first_hooks=[hook])
        if self.name == "train" and not hook.has_begun and self._has_reached_max_steps():
            shortfall.warn_of_no_steps(f"the checkpoint in the model folder has reached max_steps={self._max_steps}")
        return result

    def _wait_for_tpu(self, monitor: Monitor) -> None:
        """TPUEstimator's own search for the TPU holds the GIL while it waits, so no error could be raised there."""
        config = self.estimator.config
        master = config.evaluation_master if self.name == "evaluate" else config.master
        has_remote_tpu = tf_internals.uses_tpu(self.estimator) and workers.is_remote(master)
        if has_remote_tpu and not self._has_reached_max_steps():
            workers.wait_for(master, config.session_config, monitor)

    def _has_reached_max_steps(self) -> bool:
        """Whether the checkpoint is at max_steps, so that train returns without needing the TPU."""
        if not self._max_steps:
            return False
        checkpoint = latest_checkpoint(self.estimator.model_dir)
        if not checkpoint or not checkpoint.step:
            return False
        return bool(checkpoint.step >= self._max_steps)

    def _call_stock_method(self, first_hooks: list[Any]) -> Any:
        """Call the Estimator's own method, with `first_hooks` and the device check ahead of the user's hooks."""
        hooks = first_hooks + self._device_hooks() + self.user_hooks
        requested.unchecked.discard("require_device")
        if self.name == "train":
            requested.announce_loss("the Estimator's loss")
        args = list(self.args)
        kwargs = dict(self.kwargs)
        position = _PARAMETERS[self.name].index("hooks")
        if position < len(args):
            args[position] = hooks
        else:
            kwargs["hooks"] = hooks
        return self.method(self.estimator, *args, **kwargs)

    def _device_hooks(self) -> list[Any]:
        if self.options.require_device is None:
            return []
        if self.name == "evaluate" and tf_internals.evaluates_off_tpu(self.estimator):
            return []
        return [RequireDeviceHook(self.options.require_device)]


def _wait_for(function: Callable[[], T], monitor: Monitor) -> T:
    """Call `function` on the monitor's call thread, and return its result."""
    with signal_handlers.signal_handlers_settable():
        return monitor.call(function)


@atexit.register
def _close_predictions() -> None:
    """Close unfinished predict generators while their threads still run."""
    for predictions in list(_open_predictions):
        with contextlib.suppress(ValueError):  # Another thread is running the generator.
            predictions.close()

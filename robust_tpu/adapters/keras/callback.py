"""The watchdog as a Keras callback."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable

from ...base import scopes
from ...base.extras import require
from ...base.imports import after_import
from ...base.patches import Patches
from ...base.stacks import read_frames
from ...base.storage import PathLike
from ...errors import StallError
from ...watch.diagnosis import CALLBACKS, EVALUATION, Evidence
from ...watch.libraries import Libraries
from ...watch.monitor import Adapter, Monitor
from ...watch.options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout
from ...watch.timers import FIRST_STEP, STEP
from . import hooks
from .steps import StepCount

_Callback: Any = require("keras", extra="tensorflow", feature="StallCallback").callbacks.Callback
_NEXT_METHODS = ("_next_internal", "get_next")  # Under `next` of a plain and of a distributed iterator.


class StallCallback(_Callback):
    """A Keras callback that makes fit, evaluate or predict raise a StallError instead of hanging.

    It raises even out of a step that is blocked in native code. The first batch of each epoch or evaluation, which may
    compile or refill a shuffle buffer, gets `startup_timeout`. So does the time between steps, in which callbacks save
    and evaluate.

    Args:
        step_timeout: Seconds allowed between two steps, or "auto", as for `Watchdog`.
        startup_timeout: Seconds allowed until the first step is done.
        grace: Seconds after a deadline until the process exits, if no error could be raised. None turns that off.
        report_every: Seconds between the log lines about a slow run or a long wait.
        model_dir: Where the stall report is saved.
        on_stall: Called with the report, on another thread.

    Raises:
        ConfigError: An argument is invalid.
        StallError: From the model's call, when a deadline passes.

    Examples:
        >>> history = model.fit(dataset, callbacks=[robust_tpu.StallCallback(step_timeout=600)], verbose=0)
    """

    def __init__(
        self,
        step_timeout: StepTimeout = STEP_TIMEOUT,
        startup_timeout: float = STARTUP_TIMEOUT,
        *,
        grace: float | None = GRACE,
        report_every: float = REPORT_EVERY,
        model_dir: PathLike | None = None,
        on_stall: OnStall | None = None,
    ) -> None:
        super().__init__()
        self._options = Options.of(locals())
        self._run: _Run | None = None
        self._supports_tf_logs = True  # Or tf-keras would wait for each step's logs.

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("train_function")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("test_function")
        self._watch_call("test_function").settle()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict_function")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._run is not None:
            self._run.begin_epoch(self, epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._run is not None:
            self._run.settle()

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._run is not None and batch == 0:
            self._run.watch_input()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._run is not None:
            self._run.begin_test_batch()

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train_function")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("test_function")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict_function")

    def _implements_train_batch_hooks(self) -> bool:
        """tf-keras asks this and the next two of every callback."""
        return False

    def _implements_test_batch_hooks(self) -> bool:
        return True

    def _implements_predict_batch_hooks(self) -> bool:
        return True

    def _watch_call(self, function: str) -> _Run:
        if self._run is not None and not self._run.is_running():
            self._run.stop()
            self._run = None
        self._run = self._run or _Run(self._options, function)
        return self._run

    def _distrust_batches(self) -> None:
        """The evaluation that has begun is endless."""
        self._watch_call("test_function").endless = True

    def _begin(self, function: str) -> None:
        self._watch_call(function).watch(self.model, function)

    def _end(self, function: str) -> None:
        if self._run is not None:
            self._run.endless = False
        if self._run is not None and self._run.function == function:
            self._run.stop(finished=function == "train_function")
            self._run = None


class _Run(Adapter):
    """One call of fit, evaluate or predict. Keras does not notify callbacks of errors, so this polls for its end."""

    def __init__(self, options: Options, function: str) -> None:
        self.function = function
        self.last_function: str | None = None  # The next step is a first one, unless it calls this again.
        self._frame = hooks.entry_frame()
        self.endless = False
        self._patches = Patches()
        self._count: StepCount | None = None  # Only a fit has one.
        self._calls = 0
        self._watched: set[str] = set()
        self._owner = threading.get_ident()
        self._monitor = Monitor(options, self, Libraries())

    def is_running(self) -> bool:
        frames = read_frames(self._owner).get(self._owner, [])
        if self._frame is not None and not any(frame is self._frame for frame, _ in frames):
            self.stop()
        return not self._monitor.stopped

    def add_evidence(self, evidence: Evidence) -> None:
        evidence.endless = self.endless

    def begin_epoch(self, callback: Any, epoch: int) -> None:
        self.last_function = None
        self._count = self._count or StepCount(callback, epoch)
        self._count.begin_epoch()
        self._monitor.resumed_at(self._count.step)

    def settle(self) -> None:
        if self._count is not None and self._count.settle():
            self._report(self._count.step)

    def begin_test_batch(self) -> None:
        """tf-keras takes its test function before any callback can wrap it."""
        if not self.endless:
            self._monitor.touch()

    def watch(self, model: Any, function: str) -> None:
        if function not in self._watched:
            self._watched.add(function)
            self._patches.wrap(model, function, lambda *call: self._step(function, *call))

    def watch_input(self) -> None:
        """On TensorFlow, predict takes its batches outside the step function."""
        iterator = self._frame.f_locals.get("iterator") if self._frame else None
        method = next((name for name in _NEXT_METHODS if hasattr(iterator, name)), None)
        if method is not None:
            self._patches.wrap(iterator, method, lambda *call: self._call(self.function, *call))

    def stop(self, finished: bool = False) -> None:
        if finished and self._count is not None:
            self._count.finish()
            self._report(self._count.step)
        self._monitor.stop(finished)
        self._patches.undo()
        self._frame = None

    def _step(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        result = self._call(name, function, *args)
        if self.endless:
            return result
        self.last_function = name
        self._report(self._next_step() if name == self.function else None)
        return result

    def _next_step(self) -> int:
        if self._count is not None:
            return self._count.add_execution()
        self._calls += 1
        return self._calls

    def _report(self, step: int | None) -> None:
        if step is not None and step == self._monitor.timers.step:  # Gradients are being accumulated.
            self._monitor.touch()
        else:
            self._monitor.beat(step)
        self._monitor.expect(CALLBACKS, self._monitor.options.slow_timeout)

    def _call(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        monitor, slow = self._monitor, self._monitor.options.slow_timeout
        if not self.is_running():
            return function(*args)
        if self.endless:
            monitor.expect(EVALUATION, slow)
        else:
            monitor.touch()
            monitor.expect(*((STEP, None) if name == self.last_function else (FIRST_STEP, slow)))
        try:
            return monitor.call(scopes.carry(lambda: function(*args)))
        except StallError:
            self.stop()
            raise
        except Exception:  # Perhaps only the end of an epoch's data.
            monitor.expect(CALLBACKS, slow)
            raise


def _install_hooks(keras: Any) -> None:
    with contextlib.suppress(AttributeError):  # In another version, the callback still does its own part.
        hooks.install(keras)


after_import("keras", _install_hooks)
after_import("tf_keras", _install_hooks)

"""The watchdog as a Keras callback."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any, Callable

from ..extras import require
from . import thread_state
from .monitor import Monitor
from .options import STARTUP_TIMEOUT, STEP_TIMEOUT, Options
from .patches import Patches

keras = require("keras", extra="tensorflow", feature="StallCallback")
_ENTRY_POINTS = ("fit", "evaluate", "predict")


class StallCallback(keras.callbacks.Callback):  # type: ignore[name-defined]
    """Makes fit, evaluate or predict raise a StallError instead of hanging, even in a step blocked in native code.

    The arguments are those of `Watchdog`. The first batch of each epoch or evaluation, which may compile or refill a
    shuffle buffer, and the callbacks at an epoch's end get `startup_timeout`.
    """

    def __init__(
        self, step_timeout: float = STEP_TIMEOUT, startup_timeout: float = STARTUP_TIMEOUT, **options: Any
    ) -> None:
        super().__init__()
        self._options = Options(step_timeout, startup_timeout, **options)
        self._run: _Run | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin("train_function")

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin("test_function")

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin("predict_function")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._run is not None:
            self._run.expect("first step")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._run is not None and batch + 1 == self.params.get("steps"):
            self._run.expect("epoch end")  # Now, since other callbacks' on_epoch_end may come before ours.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._run is not None:
            self._run.expect("epoch end")

    def on_train_end(self, logs: Any = None) -> None:
        self._end("train_function")

    def on_test_end(self, logs: Any = None) -> None:
        self._end("test_function")

    def on_predict_end(self, logs: Any = None) -> None:
        self._end("predict_function")

    def _begin(self, function: str) -> None:
        if self._run is not None and not self._run.is_going():
            self._run.stop()
            self._run = None
        self._run = self._run or _Run(self._options, function)
        self._run.watch(self.model, function)

    def _end(self, function: str) -> None:
        if self._run is not None and self._run.function == function:
            self._run.stop()
            self._run = None
        elif self._run is not None:
            self._run.expect("epoch end")


class _Run:
    """One call of fit, evaluate or predict. Keras tells no callback of an error, so this looks for the call's end."""

    def __init__(self, options: Options, function: str) -> None:
        self.function = function
        self._frame = _find_frame(inspect.currentframe(), lambda frame: frame.f_code.co_name in _ENTRY_POINTS)
        self._patches = Patches()
        self._steps = 0
        self._watched: set[str] = set()
        self._monitor = Monitor(options)
        self._monitor.before_tick = lambda: None if self.is_going() else self.stop()

    def is_going(self) -> bool:
        innermost = sys._current_frames().get(self._monitor.owner)
        in_call = self._frame is None or _find_frame(innermost, lambda frame: frame is self._frame) is not None
        return in_call and not self._monitor.stopped

    def watch(self, model: Any, function: str) -> None:
        self.expect("first step")
        if function not in self._watched:
            self._watched.add(function)
            self._patches.wrap(model, function, lambda *call: self._step(function, *call))

    def expect(self, phase: str) -> None:
        self._monitor.timers.expect(phase, self._monitor.options.slow_timeout)

    def stop(self) -> None:
        self._monitor.stop()
        self._patches.undo()
        self._frame = None

    def _step(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        if not self.is_going():
            return function(*args)
        try:
            result = self._monitor.call(thread_state.carry(lambda: function(*args)))
        except _end_of_data_errors():
            self.expect("epoch end")
            raise
        if name == self.function:
            self._steps += 1
        self._monitor.beat(self._steps if name == self.function else None)
        return result


def _end_of_data_errors() -> tuple[type[Exception], ...]:
    tf = sys.modules.get("tensorflow")
    return (StopIteration,) if tf is None else (StopIteration, tf.errors.OutOfRangeError)


def _find_frame(frame: FrameType | None, wanted: Callable[[FrameType], bool]) -> FrameType | None:
    while frame is not None and not wanted(frame):
        frame = frame.f_back
    return frame

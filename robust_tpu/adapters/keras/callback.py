"""The watchdog as a Keras callback."""

from __future__ import annotations

import contextlib
import functools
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
from . import hooks, keras_internals
from .keras_internals import PREDICT_FUNCTION, TEST_FUNCTION, TRAIN_FUNCTION
from .step_count import StepCount

_Callback: Any = require("keras", extra="tensorflow", feature="StallCallback").callbacks.Callback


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
        self._options = Options.pick_from(locals())
        self._watch: _CallWatch | None = None
        self._supports_tf_logs = True  # Otherwise tf-keras would wait for each step's logs.

    def on_train_begin(self, logs: Any = None) -> None:
        self._begin(TRAIN_FUNCTION)

    def on_test_begin(self, logs: Any = None) -> None:
        self._begin(TEST_FUNCTION)
        self._ensure_watch(TEST_FUNCTION).sync_step()

    def on_predict_begin(self, logs: Any = None) -> None:
        self._begin(PREDICT_FUNCTION)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._watch is not None:
            self._watch.begin_epoch(self, epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._watch is not None:
            self._watch.sync_step()

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._watch is not None and batch == 0:
            self._watch.wrap_iterator()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._watch is not None:
            self._watch.begin_test_batch()

    def on_train_end(self, logs: Any = None) -> None:
        self._end(TRAIN_FUNCTION)

    def on_test_end(self, logs: Any = None) -> None:
        self._end(TEST_FUNCTION)

    def on_predict_end(self, logs: Any = None) -> None:
        self._end(PREDICT_FUNCTION)

    def _implements_train_batch_hooks(self) -> bool:
        """tf-keras calls this method and the next two on every callback."""
        return False

    def _implements_test_batch_hooks(self) -> bool:
        return True

    def _implements_predict_batch_hooks(self) -> bool:
        return True

    def _ensure_watch(self, step_function: str) -> _CallWatch:
        """Return the watch of the call that is under way, or start one. `hooks.py` calls this too."""
        if self._watch is not None and not self._watch.is_running():
            self._watch.stop()
            self._watch = None
        if self._watch is None:
            self._watch = _CallWatch(self._options, step_function)
        return self._watch

    def _mark_endless(self) -> None:
        """`hooks.py` calls this when an endless evaluation has begun, whose batches are no progress."""
        self._ensure_watch(TEST_FUNCTION).is_endless = True

    def _begin(self, step_function: str) -> None:
        self._ensure_watch(step_function).wrap_step_function(self.model, step_function)

    def _end(self, step_function: str) -> None:
        if self._watch is None:
            return
        self._watch.is_endless = False
        if self._watch.main_function == step_function:  # Otherwise an evaluation inside a fit has ended.
            self._watch.stop(finished=step_function == TRAIN_FUNCTION)
            self._watch = None


class _CallWatch(Adapter):
    """Watches one call of fit, evaluate or predict, and any evaluation inside it.

    A step function is known by its attribute on the model, such as "train_function".
    """

    def __init__(self, options: Options, main_function: str) -> None:
        self.main_function = main_function
        self.is_endless = False
        self._previous_function: str | None = None  # A step of any other function is a first step, which may compile.
        self._wrapped_functions: set[str] = set()
        self._patches = Patches()
        self._count: StepCount | None = None  # Only a fit has one.
        self._executions = 0  # For evaluate and predict, this stands for the step.
        self._entry_frame = keras_internals.entry_frame()
        self._owner = threading.get_ident()
        self._monitor = Monitor(options, self, Libraries())

    def is_running(self) -> bool:
        """Keras does not notify callbacks of errors, so this stops the watch once the call has left the stack."""
        if self._has_call_ended():
            self.stop()
        return not self._monitor.stopped

    def _has_call_ended(self) -> bool:
        frames = read_frames(self._owner).get(self._owner, [])
        if self._entry_frame is None:
            return False
        return not any(frame is self._entry_frame for frame, _line in frames)

    def add_evidence(self, evidence: Evidence) -> None:
        evidence.endless = self.is_endless

    def begin_epoch(self, callback: Any, epoch: int) -> None:
        self._previous_function = None
        if self._count is None:
            self._count = StepCount(callback, epoch)
        self._count.begin_epoch()
        self._monitor.resumed_at(self._count.step)

    def sync_step(self) -> None:
        if self._count is not None and self._count.sync_with_optimizer():
            self._report_step(self._count.step)

    def begin_test_batch(self) -> None:
        """Count the batch as progress here, since tf-keras takes its test function before a callback can wrap it."""
        if not self.is_endless:
            self._monitor.touch()

    def wrap_step_function(self, model: Any, name: str) -> None:
        if name not in self._wrapped_functions:
            self._wrapped_functions.add(name)
            self._patches.wrap(model, name, functools.partial(self._run_step, name))

    def wrap_iterator(self) -> None:
        """On TensorFlow, predict takes its batches outside the step function."""
        frame = self._entry_frame
        if frame is not None:
            take_batch = functools.partial(self._call_watched, self.main_function)
            keras_internals.wrap_next_batch(self._patches, frame, take_batch)

    def stop(self, finished: bool = False) -> None:
        if finished and self._count is not None:
            self._count.finish()
            self._report_step(self._count.step)
        self._monitor.stop(finished)
        self._patches.undo()
        self._entry_frame = None

    def _run_step(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        result = self._call_watched(name, function, *args)
        if self.is_endless:
            return result
        self._previous_function = name
        step = self._advance_step() if name == self.main_function else None
        self._report_step(step)
        return result

    def _advance_step(self) -> int:
        if self._count is not None:
            return self._count.advance_one_execution()
        self._executions += 1
        return self._executions

    def _report_step(self, step: int | None) -> None:
        if step is not None and step == self._monitor.timers.step:  # Gradients are being accumulated.
            self._monitor.touch()
        else:
            self._monitor.beat(step)
        self._monitor.expect(CALLBACKS, self._monitor.options.slow_timeout)

    def _call_watched(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        """Make the call on the monitor's call thread, under the deadline of the step function with this name."""
        if not self.is_running():
            return function(*args)
        self._set_deadline(name)
        try:
            return self._monitor.call(scopes.carry(lambda: function(*args)))
        except StallError:
            self.stop()
            raise
        except Exception:  # It may only be the end of an epoch's data.
            self._monitor.expect(CALLBACKS, self._monitor.options.slow_timeout)
            raise

    def _set_deadline(self, name: str) -> None:
        monitor = self._monitor
        if self.is_endless:
            monitor.expect(EVALUATION, monitor.options.slow_timeout)
            return
        monitor.touch()
        if name == self._previous_function:
            monitor.expect(STEP, None)
        else:
            monitor.expect(FIRST_STEP, monitor.options.slow_timeout)


def _install_hooks(keras: Any) -> None:
    with contextlib.suppress(AttributeError):  # In a version that the hooks do not fit, the callback works alone.
        hooks.install(keras)


after_import("keras", _install_hooks)
after_import("tf_keras", _install_hooks)

"""The script's side of the implicit watchdog: the adapters report calls, steps and losses here.

`called` and `stepped` run in every step of the script, so their usual path must stay short.
"""

from __future__ import annotations

import atexit
import itertools
import math
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, TypeVar

from ...base import heartbeat
from ...base.failures import exit_at_once, summary_line
from ...base.messages import Failure
from ...base.patches import at_script_end
from ...errors import RobustTPUError
from .. import interrupt, monitor, requested, saves
from ..loss import LossCheck
from ..options import Options
from ..setbacks import TRAINING, setbacks
from . import places
from .counters import CallCounters
from .inspector import ANY_STEP_LOOP, Inspector
from .step_loops import MIN_REPEATS, OUTER_LOOP_STEPS, Call, walk

T = TypeVar("T")

# The sources of step numbers, from the least reliable to the most. Once a source has given a number, reports from the
# less reliable ones count only as calls.
SAVER = 0  # The step that the script passes to a checkpoint manager.
OPTIMIZER = 1  # The count that a PyTorch optimizer keeps.
PROFILER = 2  # JAX's StepTraceAnnotation.
KERAS = 3  # The batches of `fit`.
BEAT = 4  # `robust_tpu.beat`.

_BEAT_LOSS = "the loss given to robust_tpu.beat"


class _NonOwnerCalls(threading.local):
    """The calls that the current thread has made while it was not the owner."""

    count = 0
    owner_calls_before = 0  # How many calls the owner had made when this thread made its first.


class ImplicitWatchdog(CallCounters):
    """The interface through which the adapters report calls, steps and losses."""

    def __init__(self) -> None:
        super().__init__()
        self.losses = LossCheck()
        self.has_named_loss = False  # The script or Keras says which value is the loss, so none needs to be guessed.
        self._best_source = SAVER
        self._is_closed = False
        self._this_thread = _NonOwnerCalls()

    # Arming

    def arm(self) -> None:
        """Start the deadlines, unless the script has a watchdog of its own. Call this before a call that may block."""
        if self.armed is not None or self._is_closed or requested.options is None:
            return
        if monitor.running:
            monitor.note_activity()
            return
        with heartbeat.lock:
            if self.step is None and requested.is_worker_process():  # A healthy worker may wait indefinitely.
                return
            if self.armed is None:
                self.armed = Inspector(self, requested.options)

    def arm_and_call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Arm the watchdog, and call a function that may block."""
        self.arm()
        return function(*args, **kwargs)

    def disarm(self) -> None:
        """Stop the deadlines until the next call."""
        inspector = self.armed
        self.armed = None
        if inspector is not None:
            inspector.close()

    def close(self) -> None:
        """Disarm for good, because the process is exiting."""
        self._is_closed = True
        self.disarm()

    def reset(self) -> None:
        """Start afresh in a forked child, which has none of the threads and has made none of the steps."""
        vars(self).update(vars(ImplicitWatchdog()))

    # Calls

    def called(self) -> None:
        """Record that this thread has called a compiled function, or taken a batch."""
        if threading.get_ident() != self.owner:
            self._count_non_owner_call()
        else:
            self.calls += 1
            self.is_tracing = False
            if self.call_searches_left > 0:
                caller = sys._getframe(1)
                call = self._trace_to_loop(caller)
                self._withdraw_setback_if_recovered(call, caller)
        if self.armed is None:
            self.arm()

    def took_batch(self) -> None:
        """Like `called`, except that taking batches does not make this thread the one that trains."""
        self.called()
        self._this_thread.count = 0

    def is_only_caller(self) -> bool:
        """Whether this thread has made the script's calls, while the owner has only waited or set things up."""
        owner_calls_meanwhile = self.calls - self._this_thread.owner_calls_before
        if self.has_training_steps or owner_calls_meanwhile >= MIN_REPEATS:
            return False
        return self._this_thread.count >= max(MIN_REPEATS, self.calls_in_steps)

    def note_compilations(self, count: int) -> None:
        """Record that one function has been compiled `count` times. The highest count is reported."""
        if count > heartbeat.current().liveness.compilations:
            heartbeat.report_liveness(compilations=count)

    def _count_non_owner_call(self) -> None:
        self.non_owner_calls += 1
        this_thread = self._this_thread
        if this_thread.count == 0:
            this_thread.owner_calls_before = self.calls
        this_thread.count += 1
        if setbacks.awaited and this_thread.count >= MIN_REPEATS:
            for loop in self.loops.around(walk(sys._getframe(1))):
                setbacks.note_progress(loop)

    def _trace_to_loop(self, caller: FrameType) -> Call | None:
        """Credit the latest call to the loop that made it. This uses up one of the tick's searches of the stack."""
        self.call_searches_left -= 1
        call = self.loops.note_call(caller, self.calls)
        if call is not None and call.loop in self.loops.step_loops:
            self.routine.note_sites(call.path, self.iteration_of(call.loop))
        return call

    def _withdraw_setback_if_recovered(self, call: Call | None, caller: FrameType) -> None:
        """Only the usual calls of a step loop show a recovery. With any other call, the script may be cleaning up."""
        if not setbacks.awaited or call is None or not call.is_repeated:
            return
        setbacks.note_progress(call.loop)
        frames = itertools.islice(walk(caller), len(call.path) + 1)  # Up to the caller of the loop's function.
        if not any(places.is_named_as_slow(frame) for frame in frames):
            setbacks.note_progress(ANY_STEP_LOOP)

    # Steps

    def stepped(self, step: int | None, source: int, loss: Any = None, loss_name: str = _BEAT_LOSS) -> None:
        """Record a step, which counts as a call too. `step` is None if its number is not known."""
        # The fast path, for an ordinary step once the first few of this tick have been examined.
        needs_no_search = self.step_searches_left <= 0 and source == self._best_source and self.armed is not None
        is_nan = isinstance(loss, float) and math.isnan(loss)
        if needs_no_search and step and step != self.step and not is_nan:
            self.step = step
            self.calls += 1
            if loss is not None:
                self.losses.note(loss, step)
            return

        if source >= KERAS:
            self.owner = threading.get_ident()
        if self._is_training(step, source):
            setbacks.note_trainer(TRAINING)
        is_new_step = self._update_step(step, source)
        if threading.get_ident() != self.owner:
            self._count_non_owner_call()
        else:
            self.calls += 1
            self.is_tracing = False
            if self.step_searches_left > 0:
                self._trace_step_to_loop(sys._getframe(1), step, source, is_new_step)
        self.step_searches_left -= 1
        self.arm()
        if loss is not None:
            self.check_loss(loss, step, loss_name)

    def finish_training(self) -> None:
        """Report that training has come to its end."""
        if self.armed is not None:
            self.armed.publish_step()
            heartbeat.report_lifecycle(trained=True)

    def _is_training(self, step: int | None, source: int) -> bool:
        """Whether a report stands for a training step. Where steps have numbers, one without is only a sign of life."""
        if source == SAVER:
            return False
        return step is not None or not self.has_training_steps

    def _update_step(self, step: int | None, source: int) -> bool:
        """Take the number unless a more reliable source gives them. Returns whether the step has changed."""
        if step is None or source < self._best_source:
            return False
        if self.step is None or source > self._best_source:
            self._switch_source(source, first_step=step)
        if step == self.step:
            if source == BEAT:
                self.repeated_beats += 1
            return False
        self.step = step
        setbacks.note_new_step()
        return True

    def _switch_source(self, source: int, first_step: int) -> None:
        self._best_source = source
        self.has_training_steps = source != SAVER
        has_own_watchdog = self.armed is None and bool(monitor.running)
        if requested.options is not None and not has_own_watchdog:
            heartbeat.report_training_from(first_step, is_inferred=source in (OPTIMIZER, KERAS))

    def _trace_step_to_loop(self, caller: FrameType, step: int | None, source: int, is_new_step: bool) -> None:
        """Like `_trace_to_loop`, but also mark the loop as the one that trains."""
        call = self._trace_to_loop(caller)
        if call is None:
            return
        if source == SAVER:  # Any loop may call a checkpoint manager, and so may a script on its way out.
            return
        if self._is_training(step, source):
            # A loop around `fit` is no step loop, even if the fit makes only one step.
            new_steps = OUTER_LOOP_STEPS if source == KERAS else int(is_new_step)
            self.loops.note_report(call, new_steps)
        if is_new_step and call.is_repeated:
            setbacks.note_progress(TRAINING)
        elif step is None:
            self._withdraw_setback_if_recovered(call, caller)

    # Losses, and the script's end

    def check_loss(self, loss: Any, step: int | None, name: str = _BEAT_LOSS, is_guess: bool = False) -> None:
        """Have a loss checked for NaN. Pass a guess, as from a function's results, only if not `has_named_loss`."""
        self.has_named_loss = not is_guess
        requested.announce_loss(name)
        options = requested.options
        stops_on_nan = options is not None and options.stop_on_nan
        self.losses.is_exact = options is not None and options.rollback_on_nan
        self.losses.offer(loss, step, stop=stops_on_nan)

    def end_script(self) -> None:
        """Wait for saves and check the last loss, so that neither a cut-off save nor a NaN counts as success."""
        try:
            self.disarm()
            saves.wait(requested.options or Options())
            uncaught = getattr(sys, "last_value", None)
            if not hasattr(sys, "last_value"):
                saves.warn_of_caught_failure()
            # Other errors do not skip the check: a script that saw the NaN itself may have raised one of its own.
            if not isinstance(uncaught, (RobustTPUError, KeyboardInterrupt)):
                self.losses.end_script()
        except RobustTPUError as error:
            _exit_as_if_uncaught(error)


def _exit_as_if_uncaught(error: RobustTPUError) -> None:
    """Print the error and exit with its code, although the script has already ended."""
    if hasattr(sys, "last_value"):  # The script's own error has been reported, but `error` is its cause.
        heartbeat.report_failure(Failure(summary_line(error), exit_code=error.exit_code))
    sys.last_value = error
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        exit_at_once(error.exit_code)


def _on_script_end() -> None:
    if requested.options is not None:
        watchdog.end_script()


watchdog = ImplicitWatchdog()
interrupt.prepare_this_thread()
at_script_end(_on_script_end)
atexit.register(watchdog.close)
os.register_at_fork(after_in_child=watchdog.reset)

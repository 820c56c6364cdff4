"""The watchdog of a script that sets up none: it is armed by the first call that an adapter observes.

A call only increments a counter. Ten times a second, the monitor's thread reads the counters and the stack, and
tells the timers. While the program has a watchdog of its own, this one is off.
"""

from __future__ import annotations

import atexit
import itertools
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
from .call_sites import INNER_STEPS, ITERATIONS, Call, walk
from .counters import ANY_STEP_LOOP, CallCounters
from .watch import Watch

T = TypeVar("T")
# Where step numbers come from. Once a source has given one, the earlier sources count only as activity.
SAVER, OPTIMIZER, PROFILER, KERAS, BEAT = range(5)
_BEAT_LOSS = "the loss given to robust_tpu.beat"


class _OtherThread(threading.local):
    calls = 0
    calls_of_owner = 0  # When this thread made its first.


class ImplicitWatchdog(CallCounters):
    """The interface through which the adapters report calls, steps and losses."""

    def __init__(self) -> None:
        super().__init__()
        self.losses = LossCheck()
        self.has_named_loss = False
        self._source = SAVER
        self._exiting = False
        self._other_thread = _OtherThread()

    def arm(self) -> None:
        """A call begins that may block."""
        if self.armed is not None or self._exiting or requested.options is None:
            return
        if monitor.running:
            monitor.note_activity()
            return
        with heartbeat.lock:
            if self.step is None and requested.is_worker_process():  # A healthy one may wait indefinitely.
                return
            if self.armed is None:
                self.armed = Watch(self, requested.options)

    def armed_call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.arm()
        return function(*args, **kwargs)

    def disarm(self) -> None:
        armed, self.armed = self.armed, None
        if armed is not None:
            armed.close()

    def called(self) -> None:
        """This thread has called a compiled function, or taken a batch."""
        if threading.get_ident() != self.owner:
            self._called_elsewhere()
        else:
            self.calls += 1
            self.tracing = False
            if self.stacks_left > 0:
                self._note_progress(self._note_call(sys._getframe(1)), sys._getframe(1))
        if self.armed is None:
            self.arm()

    def took_batch(self) -> None:
        """Like `called`, except that a thread which only takes batches is not the one that trains."""
        self.called()
        self._other_thread.calls = 0

    def stepped(self, step: int | None, source: int, loss: Any = None, loss_name: str = _BEAT_LOSS) -> None:
        """Only the first few calls after a tick do more than keep the step and the loss."""
        is_routine = self.steps_left <= 0 and source == self._source and self.armed is not None
        if is_routine and step and step != self.step and not (isinstance(loss, float) and loss != loss):
            self.step = step
            self.calls += 1
            if loss is not None:
                self.losses.note(loss, step)
            return
        is_new = self._note_step(step, source)
        if threading.get_ident() != self.owner:
            self._called_elsewhere()
        else:
            self.calls += 1
            self.tracing = False
            if self.steps_left > 0:
                self._note_report(sys._getframe(1), step, source, is_new)
        self.steps_left -= 1
        self.arm()
        if loss is not None:
            self.saw_loss(loss, step, loss_name)

    def is_only_caller(self) -> bool:
        """Whether this thread has made the script's calls, while the main one has only waited or set things up."""
        thread = self._other_thread
        if self.has_own_steps or self.calls - thread.calls_of_owner >= ITERATIONS:
            return False
        return thread.calls >= max(ITERATIONS, self.calls_in_steps)

    def _is_training(self, step: int | None, source: int) -> bool:
        """Where steps have numbers, a report without one is only a sign of life."""
        return source != SAVER and (step is not None or not self.has_own_steps)

    def _note_step(self, step: int | None, source: int) -> bool:
        """Whether the step's number has changed."""
        if source >= KERAS:
            self.owner = threading.get_ident()
        if self._is_training(step, source):
            setbacks.note_trainer(TRAINING)
        if step is None or source < self._source:
            return False
        if self.step is None or source > self._source:
            self._source, self.has_own_steps = source, source != SAVER
            if requested.options is not None and (self.armed is not None or not monitor.running):
                heartbeat.report_training_from(step, is_inferred=source in (OPTIMIZER, KERAS))
        if step == self.step:
            if source == BEAT:
                self.repeats += 1
            return False
        self.step = step
        setbacks.note_new_step()
        return True

    def _note_report(self, frame: FrameType, step: int | None, source: int, is_new: bool) -> None:
        """An offer to save marks no loop as the one that trains, and may be made on the way out."""
        call = self._note_call(frame)
        if call is None or source == SAVER:
            return
        if self._is_training(step, source):
            self.loops.note_report(call, INNER_STEPS if source == KERAS else int(is_new))  # Even a fit of one step.
        if is_new and call.is_repeated:
            setbacks.note_progress(TRAINING)
        elif step is None:
            self._note_progress(call, frame)

    def _note_call(self, frame: FrameType) -> Call | None:
        self.stacks_left -= 1
        call = self.loops.note_call(frame, self.calls)
        if call is not None and call.loop in self.loops.found:
            self.routine.saw(call.path, self.turn_of(call.loop))
        return call

    def _note_progress(self, call: Call | None, frame: FrameType) -> None:
        """After a setback, only a step loop's usual calls count: the others may be cleaning up."""
        if setbacks.awaited and call is not None and call.is_repeated:
            setbacks.note_progress(call.loop)
            if not any(map(places.is_named_as_slow, itertools.islice(walk(frame), len(call.path) + 1))):
                setbacks.note_progress(ANY_STEP_LOOP)

    def _called_elsewhere(self) -> None:
        self.calls_elsewhere += 1
        thread = self._other_thread
        if not thread.calls:
            thread.calls_of_owner = self.calls
        thread.calls += 1
        if setbacks.awaited and thread.calls >= ITERATIONS:
            for loop in self.loops.around(walk(sys._getframe(1))):
                setbacks.note_progress(loop)

    def saw_loss(self, loss: Any, step: int | None, name: str = _BEAT_LOSS, is_guess: bool = False) -> None:
        """A guess, from the results of a compiled function, counts only where no loss comes by name."""
        self.has_named_loss = not is_guess
        requested.announce_loss(name)
        options = requested.options
        self.losses.is_exact = options is not None and options.rollback_on_nan
        self.losses.offer(loss, step, stop=options is not None and options.stop_on_nan)

    def note_compilations(self, count: int) -> None:
        """One function has been compiled so many times."""
        if count > heartbeat.current().liveness.compilations:
            heartbeat.report_liveness(compilations=count)

    def finish_training(self) -> None:
        if self.armed is not None:
            self.armed.publish_step()
            heartbeat.report_lifecycle(trained=True)

    def end_script(self) -> None:
        """A save that is still under way, or a last loss of NaN, must not count as success."""
        try:
            self.disarm()
            saves.wait(requested.options or Options())
            if not hasattr(sys, "last_value"):
                saves.warn_of_caught_failure()
            if not isinstance(getattr(sys, "last_value", None), (RobustTPUError, KeyboardInterrupt)):
                self.losses.end_script()  # A script that saw the NaN itself may have raised an error of its own.
        except RobustTPUError as error:
            _end_with(error)

    def close(self) -> None:
        self._exiting = True
        self.disarm()

    def forget(self) -> None:
        """A forked child has none of the threads, and has made none of the steps."""
        vars(self).update(vars(ImplicitWatchdog()))


def _end_with(error: RobustTPUError) -> None:
    """Exit as an uncaught error would, although the script has already ended."""
    if hasattr(sys, "last_value"):  # The script's own error has been reported, and this one is its cause.
        heartbeat.report_failure(Failure(summary_line(error), exit_code=error.exit_code))
    sys.last_value = error
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        exit_at_once(error.exit_code)


watchdog = ImplicitWatchdog()
interrupt.prepare_this_thread()
at_script_end(lambda: watchdog.end_script() if requested.options else None)
atexit.register(watchdog.close)
os.register_at_fork(after_in_child=watchdog.forget)

"""The watchdog of a script that sets up none: it is armed by the first call that an adapter observes.

A call only increments a counter. Ten times a second, the monitor's thread turns the counters into heartbeats, and
chooses the deadline from the stack. While the program has a watchdog of its own, this one is off.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any, Callable, TypeVar

from ...base import heartbeat
from ...base.failures import exit_at_once
from ...base.patches import at_script_end
from ...base.stacks import thread_stacks
from ...errors import RobustTPUError
from ...watch import diagnosis, interrupt, monitor
from ...watch.loss import LossCheck
from ...watch.options import Options
from .. import requested
from .counters import CallCounters
from .watch import Watch

T = TypeVar("T")
# Where step numbers come from. Once a source has given one, the earlier sources count only as activity.
SAVER, PROFILER, KERAS, BEAT = range(4)


class ImplicitWatchdog(CallCounters):
    """The interface through which the adapters report calls, steps and losses."""

    def __init__(self) -> None:
        super().__init__()
        self.losses = LossCheck()
        self.has_named_loss = False
        self._source = SAVER
        self._exiting = False

    def arm(self) -> None:
        """A call begins that may block."""
        if self.armed is not None or monitor.running or self._exiting or requested.options is None:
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
        """This thread has taken a batch, or called a compiled function."""
        if threading.get_ident() != self.owner:
            self.calls_elsewhere += 1
        else:
            self.calls += 1
            self.tracing = False
            if self.stacks_left > 0:
                self.stacks_left -= 1
                self.loops.note_call(sys._getframe(1))
        if self.armed is None:
            self.arm()

    def stepped(self, step: int | None, source: int, loss: Any = None) -> None:
        """Only the first few calls after a tick do more than keep the step and the loss."""
        is_routine = self.steps_left <= 0 and source == self._source and self.armed is not None
        if is_routine and step and step != self.step and not (isinstance(loss, float) and loss != loss):
            self.step, self.repeats = step, 0
            if loss is not None:
                self.losses.latest = loss, step
            return
        self._note_step(step, source)
        self.called()
        self.steps_left -= 1
        if loss is not None:
            self.saw_loss(loss, step)
        elif source == KERAS:
            self.has_named_loss = False

    def _note_step(self, step: int | None, source: int) -> None:
        if source >= KERAS:
            self.owner = threading.get_ident()
        if step is not None and source >= self._source:
            if self.step is None or source > self._source:
                self._source = source
                if requested.options is not None and (self.armed is not None or not monitor.running):
                    heartbeat.update(first_step=step, step=step, trained=False)
            self.repeats = self.repeats + 1 if step == self.step and source == BEAT else 0
            self.repeating_in = self.loops.innermost(sys._getframe(1)) if self.repeats else None
            self.step = step

    def saw_loss(self, loss: Any, step: int | None, is_guess: bool = False) -> None:
        """A guess, from the results of a compiled function, counts only where no loss comes by name."""
        self.has_named_loss = not is_guess
        requested.unchecked.discard("stop_on_nan")
        self.losses.offer(loss, step, stop=requested.options is not None and requested.options.stop_on_nan)

    def finish_training(self) -> None:
        if self.armed is not None:
            self.armed.publish_step()
            heartbeat.update(trained=True)

    def end_script(self) -> None:
        """A save that is still under way, or a last loss of NaN, must not count as success."""
        try:
            if not hasattr(sys, "last_value"):
                self._wait_for_saves()
                self.losses.finish()
        except RobustTPUError as error:
            _end_with(error)
        finally:
            self.disarm()

    def close(self) -> None:
        self._exiting = True
        self.disarm()

    def forget(self) -> None:
        """A forked child has none of the threads, and has made none of the steps."""
        vars(self).update(vars(ImplicitWatchdog()))

    def _wait_for_saves(self) -> None:
        for thread in _saving_threads():
            self.disarm()
            with monitor.Monitor(requested.options or Options()) as saving:
                saving.expect("checkpoint", saving.options.slow_timeout)
                while thread.is_alive() and thread in _saving_threads():
                    thread.join(monitor.TICK_SECONDS)


def _saving_threads() -> list[threading.Thread]:
    """The non-daemon threads that are saving a checkpoint."""
    others = [t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread()]
    return [t for t in others if diagnosis.is_library_saving(next(iter(thread_stacks(t.ident).values())))]


def _end_with(error: RobustTPUError) -> None:
    """Exit as an uncaught error would, although the script has already ended."""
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

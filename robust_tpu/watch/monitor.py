"""The core under every hook: a thread that watches one run's timers, and gets a StallError to its owner."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import itertools
import logging
import math
import os
import threading
import time
from typing import Any, Callable, Hashable, Iterator, TypeVar

from ..base import causes, heartbeat, progress, storage, threads
from ..base.blocking import CallThread
from ..base.deadline import AwakeClock
from ..base.failures import printable
from ..base.heartbeat import lock
from ..base.messages import Liveness, PhaseKind
from ..base.output import WarnOnce, log_later, logs
from ..base.patches import at_script_end
from ..base.stacks import thread_stacks
from ..errors import StallError
from ..model_dir import reports
from ..report import StallReport
from . import cleanup, diagnosis, escalation, interrupt, observers, reporting
from .options import Options
from .pace import Pace
from .setbacks import TRAINING, setbacks
from .timers import STEP, Calls, IdleTime, Place, Timers

T = TypeVar("T")
OWN_STEPS = "own steps"  # The work under a Watchdog.
TICK_SECONDS = 0.1
UNWIND_SECONDS = 0.3  # The time that an abandoned call is given to end.
_NOBODY_LEARNS = (
    'step_timeout="auto" keeps the fixed deadlines here. It learns shorter ones only under `robust-tpu run`, which can '
    "restart a job that was ended too soon."
)

_warn_once = WarnOnce()
_ids = itertools.count(1)
running: dict[int, Monitor] = {}
_is_active = False  # The script has done some work since the last heartbeat.
_enclosing: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("robust_tpu_watchdogs", default=())


class Adapter:
    """All that the core asks of a framework. The other way, an adapter calls the methods of its Monitor."""

    def is_running(self) -> bool:
        """Asked several times a second. False stops the monitor, for a framework that does not signal the end."""
        return True

    def awaits_input(self) -> bool:
        """Whether the owner waits for a batch, in a way that the names in its stack may not show."""
        return False

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        """Add what the framework knows about a stall."""

    def deliver(self) -> bool:
        """Make the owner call `Monitor.check` in the framework's own way. If that returns False, a signal does."""
        return False

    def cancel(self) -> None:
        """Cancel an abandoned call, if the framework can."""


class Monitor:
    """Armed from its creation until `stop`. The owner is the thread whose work it watches.

    Its beats are progress of `work`, as `setbacks` names it. If it is `automatic`, the script has not asked for its
    errors, so a stall is a setback even if the script catches it.
    """

    def __init__(
        self, options: Options, *adapters: Adapter, owner: int = 0, work: str | None = None, automatic: bool = False
    ) -> None:
        self._work, self.automatic = work, automatic
        self._id, self._adapters = next(_ids), list(adapters)
        self._outer = tuple(filter(running.__contains__, _enclosing.get()))
        self._threads = [owner or threading.get_ident(), 0]  # The owner and, during a call, the thread that makes it.
        self._calls: CallThread | None = None
        self._calling = self._stalling = False  # Stalling lasts from a deadline until its error is raised.
        self._given_up: IdleTime | None = None
        self._interrupted: Hashable = None  # The work that the latest stall has interrupted.
        self._stepped_at: float | None = None
        self._reported = False  # Not an Event, whose lock would deadlock an interrupt that re-enters `check`.
        self._stopped = threading.Event()
        self.clock = AwakeClock()
        self.timers = Timers(options, self.clock, self._threads)
        self.pace = Pace(self.clock)
        self.error: StallError | None = None  # The latest one.
        self._thread = threads.Thread(target=self._watch, name="robust_tpu watchdog", daemon=True)
        if options.learns_deadlines and not reports.supervised_dir:
            _warn_once(_NOBODY_LEARNS)
        threads.reserve()
        interrupt.prepare_this_thread()
        _enclosing.set((*self._outer, self._id))
        with lock:
            running[self._id] = self
            self._send_heartbeat()
            self.timers.restart()  # Starting the sentinel is not the run's time.
        self._thread.start()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def options(self) -> Options:
        return self.timers.options

    @property
    def owner(self) -> int:
        return self._threads[0]

    @property
    def stopped(self) -> bool:
        return self._id not in running

    def stop(self, finished: bool = False) -> None:
        """`finished` says that the run came to its end, with no error."""
        with lock:
            if running.pop(self._id, None) is None:
                return
            if self._stalling:
                interrupt.withdraw(self.owner)
            self._stalling = False
            if self._stepped_at is not None and threading.get_ident() == self.owner:
                self._note_trainer(self.timers.step)
            escalation.streak.end(self._position(), self.error is not None, finished)
            self._publish()
            heartbeat.report_liveness(stalls=escalation.streak.count, stall=None)
            if finished and self.timers.step is not None:
                heartbeat.report_lifecycle(trained=True)
        self._stopped.set()
        if threading.get_ident() != self._thread.ident and self._thread.is_alive():
            self._thread.join()
        if self._calls is not None:
            for adapter in self._adapters if self._calls.busy and self.error is None else ():
                adapter.cancel()
            self._calls.close(UNWIND_SECONDS)
        logs.flush(TICK_SECONDS)

    def attach(self, adapter: Adapter, options: Options | None = None) -> None:
        self._adapters.append(adapter)
        self.timers.options = options or self.options

    def detach(self, adapter: Adapter) -> None:
        self._adapters.remove(adapter)

    def carry_on(self, step: int | None, longest_turns: dict[Hashable, float]) -> None:
        with lock:
            self.timers.carry_on(step, longest_turns)

    def resumed_at(self, step: int | None) -> None:
        if self.timers.step is None and step is not None:
            self.timers.step = step
            heartbeat.report_training_from(step)

    def beat(self, step: int | None = None, runs: int = 1) -> None:
        """Runs returned. That is progress, unless `step` is the same as last time."""
        thread = threading.get_ident()
        with lock:
            before = self.timers.step
            took = self.timers.beat(step, self._threads if thread in self._threads else [thread], runs)
            if before is None and step is not None:
                heartbeat.report_training_from(step)
            if took is not None:
                self.pace.add_steps(1 if step is None or before is None else max(step - before, 1), took)
            if not self.timers.unmoved_steps:
                self._stepped_at = time.time()
                self._note_progress(step)
            self._announce()

    def touch(self) -> None:
        """Record progress that is less than a step."""
        note_activity()
        with lock:
            self.timers.restart()

    def observe(self, thread: int, place: Place, calls: Calls) -> None:
        """For a script that declares no phases. `thread` is the owner from now on."""
        with lock:
            self._threads[0] = thread
            self.timers.observe(place, calls)
            self._announce()

    def read(self) -> IdleTime:
        with lock:
            reading = self.timers.read()
        return reading._replace(deadline=math.inf) if self.clock.paused else reading

    def give_up(self, phase: str, idle: float, deadline: float) -> None:
        """Declare a stall that the timers cannot see."""
        self._given_up = IdleTime(phase, idle, deadline)

    def expect(self, phase: str, timeout: float | None) -> None:
        with lock:
            self.timers.expect(phase, timeout)
            self._announce()

    def warmed_up(self) -> None:
        with lock:
            self.timers.warmed_up()
            self._announce()

    @contextlib.contextmanager
    def phase(self, name: str, timeout: float | None, endless: bool = False) -> Iterator[None]:
        with lock:
            phase = self.timers.enter(name, timeout, threading.get_ident(), endless)
        try:
            self._announce()
            yield
        finally:
            with lock:
                self.timers.leave(phase)
                self._announce()

    def pause(self) -> None:
        """Pause the clock. This and `resume` go around each `session.run`, so they do little."""
        self.clock.paused = True
        if not self._announced.settled:
            self._announce()

    def resume(self) -> None:
        """The thread that calls this is the owner from now on."""
        self._threads[0] = threading.get_ident()
        self.clock.paused = False
        if not self._announced.settled:
            self._announce()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, made on another thread so that a stall raises here even if it never returns."""
        if threading.get_ident() != self.owner or self._calling or self.stopped:
            return function(*args)
        if self._calls is not None and self._calls.busy:
            self._calls.close()
            self._calls = None
        calls = self._calls = self._calls or CallThread("call")
        self._threads[1], self._calling = calls.ident, True
        try:
            return calls.call(function, self.check, *args)
        finally:
            self._threads[1], self._calling = 0, False  # An abandoned call's phases are no longer the run's.
            self.check()  # Gathering evidence may have cancelled the call: raise the stall, not that error.

    def check(self) -> None:
        """On the owner's thread, raise the stall if there is one. The deadline then starts again."""
        if not self._stalling or threading.get_ident() != self.owner or self.stopped:
            return
        while self._stalling and not self._reported:
            time.sleep(TICK_SECONDS / 10)
        with lock:
            if self._stalling and self.error is not None:
                interrupt.withdraw(self.owner)
                self._stalling, self._reported, self._given_up = False, False, None
                self.timers.stalled()
                if self.automatic:  # Not at the deadline: steps made before the error arrives would withdraw it.
                    setbacks.report_stall(self.error.report, self._interrupted)
                heartbeat.report_liveness(stall=None)
                if reports.supervised_dir:
                    cleanup.follow(self.error)
                raise self.error from None

    def _follow_work(self, thread: int, began_at: float) -> None:
        """An advancing prepare or scan is progress. Beside running steps, it counts only for a limited time."""
        stepped_at = self._stepped_at or 0.0
        beside_steps = thread not in self._threads and stepped_at > began_at
        if not self._stalling and not (beside_steps and time.time() - stepped_at > self.options.slow_timeout):
            self.touch()

    def _note_progress(self, step: int | None) -> None:
        note_activity()
        self._note_trainer(step)
        if self._work is not None:
            setbacks.note_progress(self._work if step is None else TRAINING)

    def _note_trainer(self, step: int | None) -> None:
        """A run with no step numbers trains only if the script counts its steps itself."""
        if self._work is not None and (step is not None or (self._work == OWN_STEPS and self.timers.step is None)):
            setbacks.note_trainer(self._work)

    def _position(self) -> object:
        return self.timers.step, self.timers.unnumbered_steps

    def _announce(self) -> None:
        with lock:
            deadline = math.inf if self.clock.paused else self.timers.read_as_of_last_call().deadline
            if self._announced.change(deadline) and not self.stopped:
                self._publish()

    def _send_heartbeat(self) -> None:
        with lock:
            self._announced = observers.AnnouncedDeadline(self.read().deadline)
            self._publish()

    def _publish(self) -> None:
        """While an inner watchdog's clock runs, only its deadline applies."""
        global _is_active
        is_active, _is_active = _is_active, False
        waiting = {outer for inner in running.values() if not inner.clock.paused for outer in inner._outer}
        armed = [monitor for number, monitor in running.items() if number not in waiting]
        observers.publish([(one._liveness(), one.options.grace) for one in armed], self.timers.step, is_active)

    def _liveness(self) -> Liveness:
        phase, idle, _ = self.read()
        deadline = self._announced.seconds
        folder = self.options.model_dir or reports.supervised_dir
        return Liveness(
            phase=printable(phase[:100]),
            phase_kind=PhaseKind.of(phase),
            paused=self.clock.paused and deadline == math.inf,  # A fast loop does not announce each pause.
            seconds_left=deadline - idle,
            idle=idle,
            deadline=deadline,
            step_deadline=self.timers.step_deadline,
            step=self.timers.step,
            stall=self.error.report.summary if self._reported and self.error else None,
            input_share=self.pace.input_share,
            learns=self.options.learns_deadlines,
            report_dir=storage.absolute(folder) if folder else None,
        )

    def _watch(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            try:
                self._tick()
            except Exception as error:
                log_later(logging.ERROR, "the watchdog hit an error, and keeps watching", error=error)

    def _tick(self) -> None:
        if not all(adapter.is_running() for adapter in self._adapters):
            return self.stop()
        phase, idle, deadline = self.read()
        if idle > min(deadline / 10, 1.0) and (diagnosis.is_debugging() or self._awaits_a_busy_host(phase)):
            self.touch()
        with lock:
            for outer in () if self.clock.paused else filter(None, map(running.get, self._outer)):
                outer.touch()
            self._send_heartbeat()
            reading = self._given_up or self.read()
            is_due = reading.idle > reading.deadline or self._given_up is not None
            if self._stalling or self.stopped:
                return None
            if not is_due:
                return self.pace.report(reading, self.timers.step, self.options)
            self._stalling = True
        return self._stall(reading)

    def _awaits_a_busy_host(self, phase: str) -> bool:
        """Whether this step waits for a host that compiles or saves, under that host's longer deadline."""
        if phase != STEP or self._stalling or not heartbeat.is_a_peer_busy():
            return False
        stacks = thread_stacks(self.owner, self._threads[1] if self._calling else None)
        return not (diagnosis.awaits_input(stacks) or any(adapter.awaits_input() for adapter in self._adapters))

    def _stall(self, reading: IdleTime) -> None:
        self.error = error = StallError(StallReport(*reading))
        try:
            seen = self._gather_evidence(reading)
            # Filled in place: gathering evidence cancels the session, whose next run then raises this very error.
            vars(error.report).update(vars(self._diagnose(reading, seen)))
            self._interrupted = seen.work
            reporting.start(error.report, self.options)
            escalation.count_stall(self._id, self._position(), error.report, self.options.grace)
        finally:
            self._reported = True
            if not self._calling and not any(adapter.deliver() for adapter in self._adapters):
                with lock:
                    if self._stalling:
                        interrupt.interrupt(self.owner, error, self.check)

    def _gather_evidence(self, reading: IdleTime) -> diagnosis.Evidence:
        caller = self._threads[1] if self._calling else None
        seen = diagnosis.Evidence(reading.phase, thread_stacks(self.owner, caller), caller or self.owner)
        seen.work = self._work
        if self.timers.repeating_for > reading.idle / 3:  # One skipped update before a hang is not its cause.
            seen.unmoved_steps = seen.details["steps since the count moved"] = self.timers.unmoved_steps
        for adapter in list(self._adapters):
            adapter.add_evidence(seen)
        return seen

    def _diagnose(self, reading: IdleTime, seen: diagnosis.Evidence) -> StallReport:
        cause, feeder = diagnosis.likely_cause(seen), diagnosis.input_thread(seen.stacks)
        stacks = {feeder: [], **seen.stacks} if feeder and cause is causes.INPUT else seen.stacks
        report = cause.report(*reading, stacks, details=seen.details, usual_step_seconds=self.pace.usual_step_seconds)
        report.last_step, report.last_step_at = self.timers.step, self._stepped_at
        return report


def note_activity() -> None:
    """The script is at work, which the supervisor must hear of while every watchdog is paused."""
    global _is_active
    _is_active = True


def _follow_work(thread: int, began_at: float) -> None:
    for monitor in list(running.values()):
        monitor._follow_work(thread, began_at)


@atexit.register
def _stop_all() -> None:
    for monitor in list(running.values()):
        monitor.stop()


progress.listeners.append(_follow_work)
at_script_end(lambda: None if running else escalation.bound_the_exit())
os.register_at_fork(after_in_child=running.clear)  # A forked child has none of the threads.

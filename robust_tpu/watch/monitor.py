"""The core under every hook: a thread that watches one run's timers, and gets a StallError to the run's thread.

A stall goes through three stages:

1. The watchdog's thread finds a deadline passed, and marks the monitor as stalling.
2. It gathers evidence, fills in the error's report, and interrupts the owner.
3. The owner calls `Monitor.check`, which raises the error and starts the deadlines again.

The interrupt can make the owner call `check` between any two lines, including those of `check` itself.
"""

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

from ..base import heartbeat, progress, storage, threads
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
from .inferred_deadline import Calls, Place
from .options import Options
from .pace import Pace
from .setbacks import TRAINING, setbacks
from .timers import STEP, IdleTime, Timers

T = TypeVar("T")
OWN_STEPS = "own steps"  # The work under a Watchdog.
TICK_SECONDS = 0.1
_UNWIND_SECONDS = 0.3  # The time that an abandoned call is given to end.
_OWNER, _CALL_THREAD = 0, 1  # Indexes into `Monitor._run_threads`.
_AUTO_NEEDS_A_SUPERVISOR = (
    'step_timeout="auto" keeps the fixed deadlines here. It learns shorter ones only under `robust-tpu run`, which can '
    "restart a job that was ended too soon."
)

running: dict[int, Monitor] = {}  # By id.
_ids = itertools.count(1)
_enclosing_ids: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("robust_tpu_watchdogs", default=())
_is_active = False  # The script has done some work since the last heartbeat.
_warn_once = WarnOnce()


class Adapter:
    """All that the core asks of a framework. The other way, an adapter calls the methods of its Monitor."""

    def on_tick(self) -> None:
        """Called on the monitor's thread several times a second, before any deadline is checked."""

    def is_running(self) -> bool:
        """Asked several times a second. False stops the monitor, for a framework that does not signal the end."""
        return True

    def awaits_input(self) -> bool:
        """Whether the owner waits for a batch, in a way that the names in its stack may not show."""
        return False

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        """Add what the framework knows about a stall."""

    def deliver(self) -> bool:
        """Make the owner call `Monitor.check` in the framework's own way. If this returns False, a signal does so."""
        return False

    def cancel(self) -> None:
        """Cancel an abandoned call, if the framework can."""


class Monitor:
    """Watches one run, from its creation until `stop`.

    Args:
        options: The timeouts, and what to do at a stall.
        *adapters: The frameworks that take part.
        owner: The thread whose work is watched, and in which a stall is raised. By default the current thread.
        work: What the beats are progress of, as `setbacks` names it.
        automatic: The script has not asked for StallErrors, so a stall is a setback even if the script catches it.
    """

    def __init__(
        self, options: Options, *adapters: Adapter, owner: int = 0, work: str | None = None, automatic: bool = False
    ) -> None:
        self.automatic = automatic
        self._id = next(_ids)
        self._outer_ids = tuple(outer for outer in _enclosing_ids.get() if outer in running)
        self._adapters = list(adapters)
        self._work = work
        self._stepped_at: float | None = None  # The Unix time of the latest step.

        # The ids of the owner and, during `call`, of the call thread. The timers share this list.
        self._run_threads = [owner or threading.get_ident(), 0]
        self._call_thread: CallThread | None = None
        self._is_in_call = False

        self.error: StallError | None = None  # That of the latest stall.
        self._is_stalling = False  # True from a deadline until its error is raised.
        self._has_report = False  # Not an Event, whose lock would deadlock an interrupt that re-enters `check`.
        self._declared_stall: IdleTime | None = None
        self._interrupted_work: Hashable = None

        self.clock = AwakeClock()
        self.timers = Timers(options, self.clock, self._run_threads)
        self.pace = Pace(self.clock)
        self._stop_requested = threading.Event()
        self._thread = threads.Thread(target=self._watch, name="robust_tpu watchdog", daemon=True)
        self._start()

    def _start(self) -> None:
        if self.options.learns_deadlines and not reports.supervised_dir:
            _warn_once(_AUTO_NEEDS_A_SUPERVISOR)
        threads.reserve()
        interrupt.prepare_this_thread()
        _enclosing_ids.set((*self._outer_ids, self._id))
        with lock:
            running[self._id] = self
            self._send_heartbeat()
            self.timers.restart()  # The first heartbeat starts the sentinel, which must not use up the run's time.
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
        return self._run_threads[_OWNER]

    @property
    def stopped(self) -> bool:
        return self._id not in running

    def attach(self, adapter: Adapter, options: Options | None = None) -> None:
        """Add an adapter. Its `options`, if any, replace the monitor's."""
        self._adapters.append(adapter)
        self.timers.options = options or self.options

    def detach(self, adapter: Adapter) -> None:
        self._adapters.remove(adapter)

    def stop(self, finished: bool = False) -> None:
        """Disarm, and end the monitor's threads. `finished` says that the run came to its end, with no error."""
        with lock:
            if running.pop(self._id, None) is None:
                return
            if self._is_stalling:
                interrupt.withdraw(self.owner)
            self._is_stalling = False
            self._hand_back_to_outer_monitors()
            self._report_end(finished)

        self._stop_requested.set()
        if threading.get_ident() != self._thread.ident and self._thread.is_alive():
            self._thread.join()
        if self._call_thread is not None:
            if self._call_thread.busy and self.error is None:
                for adapter in self._adapters:
                    adapter.cancel()
            self._call_thread.close(_UNWIND_SECONDS)
        logs.flush(TICK_SECONDS)

    def _report_end(self, finished: bool) -> None:
        if self._stepped_at is not None and threading.get_ident() == self.owner:
            self._note_training_thread(self.timers.step)
        escalation.streak.end(self._position(), stalled=self.error is not None, finished=finished)
        self._publish()
        heartbeat.report_liveness(stalls=escalation.streak.count, stall=None)
        if finished and self.timers.step is not None:
            heartbeat.report_lifecycle(trained=True)

    # Progress.

    def carry_on(self, step: int | None, longest_turns: dict[Hashable, float]) -> None:
        """Go on from an earlier monitor of the same script. See `Timers.carry_on`."""
        with lock:
            self.timers.carry_on(step, longest_turns)

    def resumed_at(self, step: int | None) -> None:
        """Record the step from which training starts, unless a step is known already."""
        if self.timers.step is None and step is not None:
            self.timers.step = step
            heartbeat.report_training_from(step)

    def beat(self, step: int | None = None, runs: int = 1) -> None:
        """Record that `runs` steps have returned. That is progress, unless `step` is the same as last time."""
        thread = threading.get_ident()
        with lock:
            previous_step = self.timers.step
            stepping_threads = self._run_threads if thread in self._run_threads else [thread]
            duration = self.timers.beat(step, stepping_threads, runs)
            if previous_step is None and step is not None:
                heartbeat.report_training_from(step)
            if duration is not None:
                self.pace.add_steps(_steps_between(previous_step, step), duration)
            if not self.timers.unmoved_steps:
                self._note_progress(step)
            self._announce_deadline()

    def touch(self) -> None:
        """Record progress that is less than a step."""
        note_activity()
        with lock:
            self.timers.restart()

    def observe(self, thread: int, place: Place, calls: Calls) -> None:
        """Record a sample of a script that declares no phases. `thread` is the owner from now on."""
        with lock:
            self._run_threads[_OWNER] = thread
            self.timers.observe(place, calls)
            self._announce_deadline()

    def _note_progress(self, step: int | None) -> None:
        self._stepped_at = time.time()
        note_activity()
        if self._work is not None:
            self._note_training_thread(step)
            progressed = self._work if step is None else TRAINING
            setbacks.note_progress(progressed)

    def _note_training_thread(self, step: int | None) -> None:
        """A run with no step numbers counts as training only if the script reports its steps itself."""
        if self._work is None:
            return
        has_own_unnumbered_steps = self._work == OWN_STEPS and self.timers.step is None
        if step is not None or has_own_unnumbered_steps:
            setbacks.note_trainer(self._work)

    def _note_data_progress(self, thread: int, began_at: float) -> None:
        """An advancing prepare or scan is progress. Beside running steps, it counts only for a limited time."""
        stepped_at = self._stepped_at or 0.0
        is_beside_steps = thread not in self._run_threads and stepped_at > began_at
        if is_beside_steps and time.time() - stepped_at > self.options.slow_timeout:
            return
        if not self._is_stalling:
            self.touch()

    def _position(self) -> object:
        """A value that changes whenever the run gets further."""
        return self.timers.step, self.timers.unnumbered_steps

    # Deadlines.

    def read(self) -> IdleTime:
        with lock:
            reading = self.timers.read()
        if self.clock.paused:
            return reading._replace(deadline=math.inf)
        return reading

    def expect(self, phase: str, timeout: float | None) -> None:
        """Rename the wait for the next step, and change its timeout."""
        with lock:
            self.timers.expect(phase, timeout)
            self._announce_deadline()

    def warmed_up(self) -> None:
        """Compiling is over, so the step deadline applies from now on."""
        with lock:
            self.timers.warmed_up()
            self._announce_deadline()

    @contextlib.contextmanager
    def phase(self, name: str, timeout: float | None, endless: bool = False) -> Iterator[None]:
        with lock:
            phase = self.timers.enter(name, timeout, threading.get_ident(), endless)
        try:
            self._announce_deadline()
            yield
        finally:
            with lock:
                self.timers.leave(phase)
                self._announce_deadline()

    def pause(self) -> None:
        """Pause the clock. This and `resume` go around each `session.run`, so they must be fast."""
        if self._outer_ids:
            self._hand_back_to_outer_monitors()
        self.clock.paused = True
        if not self._announced.settled:
            self._announce_deadline()

    def resume(self) -> None:
        """Let the clock run again. The thread that calls this is the owner from now on."""
        self._run_threads[_OWNER] = threading.get_ident()
        self.clock.paused = False
        if not self._announced.settled:
            self._announce_deadline()

    def _hand_back_to_outer_monitors(self) -> None:
        """Start the outer deadlines anew. Each tick does that too, but a held GIL prevents ticks."""
        if self.clock() < TICK_SECONDS:  # A retry loop of such brief runs must still reach the outer deadline.
            return
        for outer_id in self._outer_ids:
            outer = running.get(outer_id)
            if outer is not None:
                outer.touch()

    def declare_stall(self, phase: str, idle: float, deadline: float) -> None:
        """Declare a stall that the timers cannot see."""
        self._declared_stall = IdleTime(phase, idle, deadline)

    # Raising a stall on the owner's thread.

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, made on another thread so that a stall raises here even if it never returns."""
        if threading.get_ident() != self.owner or self._is_in_call or self.stopped:
            return function(*args)

        if self._call_thread is not None and self._call_thread.busy:  # It is still in a call that was abandoned.
            self._call_thread.close()
            self._call_thread = None
        call_thread = self._call_thread or CallThread("call")
        self._call_thread = call_thread

        self._run_threads[_CALL_THREAD] = call_thread.ident
        self._is_in_call = True
        try:
            return call_thread.call(function, self.check, *args)
        finally:
            self._run_threads[_CALL_THREAD] = 0  # An abandoned call's phases are no longer the run's.
            self._is_in_call = False
            self.check()  # Gathering evidence may have cancelled the call: raise the stall, not the cancellation.

    def check(self) -> None:
        """On the owner's thread, raise the stall if there is one. The deadline then starts again."""
        if not self._is_stalling or threading.get_ident() != self.owner or self.stopped:
            return
        while self._is_stalling and not self._has_report:
            time.sleep(TICK_SECONDS / 10)
        with lock:
            if not self._is_stalling or self.error is None:
                return
            interrupt.withdraw(self.owner)
            self._is_stalling = False
            self._has_report = False
            self._declared_stall = None
            self.timers.restart_after_stall()
            if self.automatic:  # Not done at the deadline: a step before the error arrives would withdraw the setback.
                setbacks.report_stall(self.error.report, self._interrupted_work)
            heartbeat.report_liveness(stall=None)
            if reports.supervised_dir:
                cleanup.report_while_held_up(self.error)
            raise self.error from None

    # Heartbeats.

    def _send_heartbeat(self) -> None:
        with lock:
            self._announced = observers.AnnouncedDeadline(self.read().deadline)
            self._publish()

    def _announce_deadline(self) -> None:
        """Send a heartbeat at once if the deadline has changed."""
        with lock:
            deadline = math.inf if self.clock.paused else self.timers.read_as_of_last_call().deadline
            if self._announced.change(deadline) and not self.stopped:
                self._publish()

    def _publish(self) -> None:
        global _is_active
        was_active = _is_active
        _is_active = False
        watchdogs = [observers.Armed(monitor._liveness(), monitor.options.grace) for monitor in _innermost_monitors()]
        observers.publish(watchdogs, self.timers.step, was_active)

    def _liveness(self) -> Liveness:
        phase, idle, _ = self.read()
        deadline = self._announced.seconds
        unraised_stall = self.error.report.summary if self._has_report and self.error else None
        folder = self.options.model_dir or reports.supervised_dir
        report_dir = storage.absolute(folder) if folder else None
        return Liveness(
            phase=printable(phase[:100]),
            phase_kind=PhaseKind.from_name(phase),
            paused=self.clock.paused and deadline == math.inf,  # A fast loop does not announce each pause.
            seconds_left=deadline - idle,
            idle=idle,
            deadline=deadline,
            step_deadline=self.timers.step_deadline,
            step=self.timers.step,
            stall=unraised_stall,
            input_share=self.pace.input_share,
            learns=self.options.learns_deadlines,
            report_dir=report_dir,
        )

    # The watchdog's thread.

    def _watch(self) -> None:
        while not self._stop_requested.wait(TICK_SECONDS):
            try:
                self._tick()
            except Exception as error:
                log_later(logging.ERROR, "the watchdog hit an error, and keeps watching", error=error)

    def _tick(self) -> None:
        for adapter in list(self._adapters):
            adapter.on_tick()
        if not all(adapter.is_running() for adapter in self._adapters):
            self.stop()
            return
        if self._is_wait_excused():
            self.touch()

        with lock:
            for overridden in _overridden_monitors():  # It may be this one, whose thread has woken first.
                overridden.touch()
            self._send_heartbeat()
            reading = self._declared_stall or self.read()
            is_overdue = reading.idle > reading.deadline or self._declared_stall is not None
            if self._is_stalling or self.stopped:
                return
            if not is_overdue:
                self.pace.log_if_due(reading, self.timers.step, self.options)
                return
            self._is_stalling = True
        self._handle_stall(reading)

    def _is_wait_excused(self) -> bool:
        """Whether the run waits at a debugger's prompt, or for another host."""
        phase, idle, deadline = self.read()
        if idle <= min(deadline / 10, 1.0):  # Too early to be worth reading the stacks.
            return False
        return diagnosis.is_debugging() or self._awaits_a_busy_host(phase)

    def _awaits_a_busy_host(self, phase: str) -> bool:
        """Whether this step waits for a host that compiles or saves, under that host's longer deadline."""
        if phase != STEP or self._is_stalling or not heartbeat.is_a_peer_busy():
            return False
        if diagnosis.awaits_input(thread_stacks(self.owner, self._thread_in_call())):
            return False
        return not any(adapter.awaits_input() for adapter in self._adapters)

    def _thread_in_call(self) -> int | None:
        """The thread that makes a call for the owner, if there is one now."""
        return self._run_threads[_CALL_THREAD] if self._is_in_call else None

    def _handle_stall(self, reading: IdleTime) -> None:
        error = StallError(StallReport(*reading))
        self.error = error
        try:
            evidence = self._gather_evidence(reading)
            report = reporting.build(reading, evidence, self.pace.usual_step_seconds)
            report.last_step = self.timers.step
            report.last_step_at = self._stepped_at
            # Filled in place: gathering evidence cancels the session, whose next run then raises this very error.
            vars(error.report).update(vars(report))
            self._interrupted_work = evidence.work
            reporting.start(error.report, self.options)
            escalation.count_stall(self._id, self._position(), error.report, self.options.grace)
        finally:
            self._has_report = True
            self._make_owner_check(error)

    def _gather_evidence(self, reading: IdleTime) -> diagnosis.Evidence:
        call_thread = self._thread_in_call()
        stacks = thread_stacks(self.owner, call_thread)
        evidence = diagnosis.Evidence(reading.phase, stacks, thread=call_thread or self.owner, work=self._work)
        if self.timers.repeating_for > reading.idle / 3:  # One skipped update before a hang is not its cause.
            evidence.unmoved_steps = self.timers.unmoved_steps
            evidence.details["steps since the count moved"] = evidence.unmoved_steps
        for adapter in list(self._adapters):
            adapter.add_evidence(evidence)
        return evidence

    def _make_owner_check(self, error: StallError) -> None:
        if self._is_in_call:  # The owner checks regularly while it waits for the call.
            return
        if any(adapter.deliver() for adapter in self._adapters):
            return
        with lock:
            if self._is_stalling:
                interrupt.interrupt(self.owner, error, self.check)


def note_activity() -> None:
    """The script is at work, which the supervisor must hear of while every watchdog is paused."""
    global _is_active
    _is_active = True


def _steps_between(previous_step: int | None, step: int | None) -> int:
    if previous_step is None or step is None:
        return 1
    return max(step - previous_step, 1)


def _overridden_monitors() -> list[Monitor]:
    """The monitors that have no deadline now, because the clock of one inside them is running."""
    outer_ids: set[int] = set()
    for monitor in running.values():
        if not monitor.clock.paused:
            outer_ids.update(monitor._outer_ids)
    return [monitor for monitor in running.values() if monitor._id in outer_ids]


def _innermost_monitors() -> list[Monitor]:
    """The monitors whose deadlines apply."""
    overridden = _overridden_monitors()
    return [monitor for monitor in running.values() if monitor not in overridden]


def _note_data_progress(thread: int, began_at: float) -> None:
    for monitor in list(running.values()):
        monitor._note_data_progress(thread, began_at)


def _on_script_end() -> None:
    if not running:
        escalation.limit_time_to_exit()


@atexit.register
def _stop_all() -> None:
    for monitor in list(running.values()):
        monitor.stop()


progress.listeners.append(_note_data_progress)
at_script_end(_on_script_end)
os.register_at_fork(after_in_child=running.clear)  # A forked child has none of the threads.

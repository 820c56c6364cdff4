"""The core under every hook: a thread that watches one run's timers, and gets a StallError to its owner."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import math
import os
import threading
import time
from typing import Any, Callable, Iterator, TypeVar

from .. import progress
from ..blocking import CallThread
from ..clock import AwakeClock, format_seconds
from ..errors import StallError
from ..report import StallReport, thread_stacks
from . import causes, heartbeat, interrupt, reporting
from .last_resort import last_resort
from .options import Options
from .pace import Pace, Period
from .timers import Timers

T = TypeVar("T")
TICK_SECONDS = 0.1
UNWIND_SECONDS = 0.3  # What an abandoned call gets to end.

log = logging.getLogger("robust_tpu")
_ids = itertools.count(1)
_running: list[Monitor] = []


class Monitor:
    """Armed from its creation until `stop`. The owner is the thread whose work it watches."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.clock = AwakeClock()
        self.timers = Timers(options.step_timeout, options.startup_timeout, self.clock())
        self.pace = Pace()
        self.owner = threading.get_ident()
        self.step: int | None = None
        self.unmoved_steps = 0
        self.stopped = False
        self.stalling = False  # From when a deadline passes until its error is raised.
        self.error: StallError | None = None  # The latest one.
        self.period: Period | None = None  # The latest one.
        self.gather_evidence: Callable[[causes.Evidence], None] = lambda evidence: None
        self.cancel: Callable[[], None] = lambda: None  # Helps an abandoned call to end.
        self.awaited_master: str | None = None
        self.before_tick: Callable[[], None] = lambda: None
        self._id = next(_ids)
        self._lock = threading.RLock()
        self._stepped_at: float | None = None
        self._moved_at = self._unmoved_at = self._period_began = 0.0
        self._warned = False
        self._given_up: tuple[str, float, float] | None = None
        self._advances = progress.advances()
        self._reported = threading.Event()
        self._stopped = threading.Event()
        self._calls: CallThread | None = None
        self._calling = False
        self._outer = [monitor for monitor in _running if self.owner in (monitor.owner, monitor.call_thread)]
        interrupt.prepare_this_thread()
        self._send_heartbeat()
        self._thread = threading.Thread(target=self._watch, name="robust_tpu watchdog", daemon=True)
        self._thread.start()
        _running.append(self)

    @property
    def deadline(self) -> float:
        return math.inf if self.clock.paused else self.timers.deadline

    @property
    def call_thread(self) -> int | None:
        return self._calls.ident if self._calls else None

    def stop(self) -> None:
        with self._lock:
            if self.stopped:
                return
            self.stopped = True
            self._stopped.set()
            if self.stalling:
                interrupt.withdraw(self.owner)
            self.stalling = False
        _running.remove(self)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._send_heartbeat()
        if self._calls is not None:
            if self._calls.busy and self.error is None:
                self.cancel()
            self._calls.close(UNWIND_SECONDS)

    def adopt(self, options: Options) -> None:
        self.options = options
        self.timers.step_timeout = options.step_timeout

    def beat(self, step: int | None = None, runs: int = 1) -> None:
        """Runs returned. That is progress, unless `step` is the same as last time."""
        with self._lock:
            now = self.clock()
            if step is not None and step == self.step and self._stepped_at is not None:
                self.unmoved_steps += runs
                self._unmoved_at = now
                return
            took = self.timers.step_done(now)
            if took is not None:
                self.pace.add_steps(1 if step is None or self.step is None else max(step - self.step, 1), took)
            self.step = self.step if step is None else step
            self.unmoved_steps = 0
            self._stepped_at, self._moved_at = time.time(), now
            self._tell_new_deadline()

    def touch(self) -> None:
        """Something short of a step advanced."""
        with self._lock:
            self.timers.restart(self.clock())

    def give_up(self, phase: str, idle: float, deadline: float) -> None:
        """Declare a stall that the timers cannot see."""
        self._given_up = (phase, idle, deadline)

    def expect(self, phase: str, timeout: float | None) -> None:
        with self._lock:
            self.timers.expect(phase, timeout)
            self._tell_new_deadline()

    def warmed_up(self) -> None:
        with self._lock:
            self.timers.warmed_up()
            self._tell_new_deadline()

    @contextlib.contextmanager
    def phase(self, name: str, timeout: float | None) -> Iterator[None]:
        with self._lock:
            self.timers.enter(name, timeout, self.clock())
            self._tell_new_deadline()
        try:
            yield
        finally:
            with self._lock:
                self.timers.leave(self.clock())
                self._tell_new_deadline()

    def pause(self) -> None:
        """Time does not count from now on. This and `resume` go around each `session.run`, so they do little."""
        self.clock.paused = True
        if not self._news.settled:
            self._tell_new_deadline()

    def resume(self) -> None:
        """The thread that calls this is the owner from now on."""
        self.owner = threading.get_ident()
        self.clock.paused = False
        if not self._news.settled:
            self._tell_new_deadline()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Return `function(*args)`, made on another thread so that a stall raises here even if it never returns."""
        if threading.get_ident() != self.owner or self._calling or self.stopped:
            return function(*args)
        if self._calls is not None and self._calls.busy:
            self._calls.close()
            self._calls = None
        self._calls = self._calls or CallThread("call")
        self._calling = True
        try:
            return self._calls.call(function, self.check, *args)
        finally:
            self._calling = False
            self.check()  # Gathering evidence may have cancelled the call: raise the stall, not that error.

    def check(self) -> None:
        """On the owner's thread, raise the stall if there is one. The deadline then starts again."""
        if not self.stalling or threading.get_ident() != self.owner:
            return
        self._reported.wait()
        with self._lock:
            if self.stalling and self.error is not None:
                interrupt.withdraw(self.owner)
                self.stalling = False
                self._reported.clear()
                self.touch()
                raise self.error from None

    def _watch(self) -> None:
        while not self._stopped.wait(TICK_SECONDS):
            for duty in (self.before_tick, self._follow_other_work, self._send_heartbeat, self._judge):
                try:
                    if not self.stopped:
                        duty()
                except Exception:
                    log.exception("robust_tpu's watchdog met an error, and goes on watching")

    def _follow_other_work(self) -> None:
        """An advancing prepare or scan is progress. So is this run, to a watchdog that was started around it."""
        if self._advances != progress.advances() and not self.stalling:
            self._advances = progress.advances()
            self.touch()
        if math.isfinite(self.deadline):
            for outer in self._outer:
                outer.touch()

    def _read_timer(self) -> tuple[str, float, float]:
        with self._lock:
            return self.timers.phase, self.timers.idle(self.clock()), self.deadline

    def _send_heartbeat(self) -> None:
        with self._lock:
            self._news = heartbeat.DeadlineNews(self.deadline)
            self._tell(self.deadline)

    def _tell_new_deadline(self) -> None:
        with self._lock:
            deadline = self._news.to_tell(self.deadline)
            if deadline is not None and not self.stopped:
                self._tell(deadline)

    def _tell(self, deadline: float) -> None:
        phase, idle, _ = self._read_timer()
        beat = heartbeat.Heartbeat(self._id, not self.stopped, phase, self.step, deadline - idle)
        for send in [lambda beat: last_resort.update(beat, deadline, self.options), *heartbeat.subscribers]:
            try:
                send(beat)
            except StallError:  # It arrived on the owner's thread just now.
                raise
            except Exception as error:
                log.warning("robust_tpu could not pass on a heartbeat: %r", error)

    def _judge(self) -> None:
        if self.stalling:
            return
        phase, idle, deadline = self._given_up or self._read_timer()
        if idle > deadline or self.unmoved_steps >= causes.STEPS_STANDING_STILL:
            self._stall(phase, idle, deadline)
            return
        period_over = self.clock() - self._period_began >= min(self.options.report_every, self.options.step_timeout)
        half_way = idle > deadline / 2
        long_wait = period_over and idle >= self.options.report_every and math.isfinite(deadline)
        if long_wait or (half_way and not self._warned):
            waited, limit = format_seconds(idle), format_seconds(deadline)
            log.warning("robust_tpu: no progress for %s in phase '%s'; StallError at %s", waited, phase, limit)
        self._warned = half_way
        if period_over:
            self._report_pace()

    def _report_pace(self) -> None:
        with self._lock:
            self._period_began = self.clock()
            period = self.pace.end_period(self.options.step_timeout)
        if period is not None:
            self.period = period
            where = "" if self.step is None else f" at step {self.step}"
            log.log(logging.WARNING if period.slow else logging.INFO, "robust_tpu%s: %s", where, period)

    def _stall(self, phase: str, idle: float, deadline: float) -> None:
        report = StallReport(phase, idle, deadline, last_step=self.step, last_step_at=self._stepped_at)
        error = StallError(report)
        with self._lock:
            if self.stopped:
                return
            self.error, self.stalling = error, True
            report.usual_step_seconds = self.pace.usual_step_seconds
        try:
            self._diagnose(report)
            reporting.publish(report, self.options)
            log.error("robust_tpu: %s; likely cause: %s", report.headline, report.cause)
        finally:
            with self._lock:
                self.unmoved_steps, self._given_up = 0, None
                self._reported.set()
                if self.stalling and not self._calling:
                    interrupt.interrupt(self.owner, error, self.check)

    def _diagnose(self, report: StallReport) -> None:
        report.stacks = thread_stacks(self.owner, self.call_thread if self._calling else None)
        # One skipped update before a hang is not the cause: steps must have kept returning.
        standing_still = self._unmoved_at - self._moved_at > report.idle_seconds / 3
        evidence = causes.Evidence(report.phase, report.stacks, self.unmoved_steps if standing_still else 0)
        self.gather_evidence(evidence)
        if self.awaited_master is not None:
            evidence.worker_silent, evidence.details["master"] = True, self.awaited_master
        causes.explain(report, evidence)


@atexit.register
def _stop_all() -> None:
    for monitor in list(_running):
        monitor.stop()


def _forget_all() -> None:
    """A forked child has none of the threads."""
    while _running:
        _running.pop().stopped = True


os.register_at_fork(after_in_child=_forget_all)

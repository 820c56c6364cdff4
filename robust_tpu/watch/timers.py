"""When a run has stalled. No I/O, no threads and no clock of its own.

The run's threads are those that make the steps. Of their phases, only the innermost one's time runs. A phase on any
other thread is background work, which the run may be waiting for: it holds the run's time until its own is up.

A script that declares no phases is observed instead: the timers are told where it was found, and what it has called.
"""

from __future__ import annotations

import collections
import math
from typing import Container, Hashable, NamedTuple, Sequence

from ..base.deadline import Clock, Deadline
from .diagnosis import CHECKPOINT
from .options import GRACE, Options

STEP, FIRST_STEP, RECOVERY = "step", "first step", "recovery"
GROWTH = 3.0  # The step deadline is at least this many times the longest step seen.
ALLOWANCE = 3.0  # Between two steps, the phases of one name hold the time around them for this many of their timeouts.
NAMES = 16  # Between two steps, any further names share one allowance.
LATE_CALL_SECONDS = 1.0  # A call on another thread that comes this long after a step is more than a prefetch.


class IdleTime(NamedTuple):
    phase: str
    idle: float
    deadline: float


class Place(NamedTuple):
    """Where an observed thread was found."""

    phase: str
    turning: Sequence[Hashable] = ()  # The loops to whose usual turn this time belongs.
    step_loop: Hashable = None  # The innermost one around it.
    reports_steps: bool = False  # That loop does.
    is_rare: bool = False  # This is work that may take long, and that only a few steps do.

    @property
    def is_step(self) -> bool:
        return self.step_loop is not None and not self.is_rare


class Calls(NamedTuple):
    """What an observed script has done since it was last observed."""

    own: bool = False  # On the observed thread.
    elsewhere: bool = False
    has_repeated: bool = False  # It has reported the same step again.
    has_stepped: bool = False
    is_endless: bool = False  # They belong to an evaluation that has no end.


class Phase(Deadline):
    def __init__(self, name: str, given: float | None, clock: Clock, thread: int = 0, endless: bool = False) -> None:
        super().__init__(math.inf, clock)
        self.name, self.thread = name, thread
        self.given = given  # The timeout, or None for the default.
        self.endless = endless  # It may be entered any number of times between two steps.


class Timers:
    """Leaving a phase is not progress: regular checkpoints must not hide a stuck step count."""

    def __init__(self, options: Options, clock: Clock, threads: Container[int]) -> None:
        self.options = options
        self.step: int | None = None
        self.unnumbered_steps = self.unmoved_steps = 0
        self._clock, self._threads = clock, threads
        self._now = clock()
        self._moved_at: float | None = None
        self._unmoved_at = self._longest_step = self._step_work = 0.0
        self._wait = Phase("startup", options.startup_timeout, self._time)  # For the next step.
        self._phases: list[Phase] = []  # The open ones, oldest first.
        self._used: dict[object, float] = {}  # Of each allowance.
        self._place = Place("startup")
        self._turns: dict[Hashable, float] = collections.defaultdict(float)  # Each loop's time since the last progress.
        self._longest_turns: dict[Hashable, float] = {}
        self._awaits_others = self._has_bystanders = False
        self._stalled_in: str | None = None
        self._set_timeouts()

    @property
    def step_deadline(self) -> float:
        return max(self.options.step_timeout, GROWTH * self._longest_step)

    @property
    def repeating_for(self) -> float:
        """For how long steps have kept returning without changing the step count."""
        return self._unmoved_at - (self._moved_at or 0) if self.unmoved_steps else 0.0

    def read(self) -> IdleTime:
        """The run has stalled if `idle` is past `deadline`."""
        self._catch_up()
        return self.read_as_of_last_call()

    def read_as_of_last_call(self) -> IdleTime:
        if not self._phases:
            return IdleTime(self._wait.name, self._wait.idle, self._wait.timeout)
        own, holders = self._running(self._threads), list(filter(self._holds, self._background()))
        nearest = own[0] if len(own) == 1 else min(own, key=lambda phase: phase.timeout - phase.idle)
        if not holders:
            return IdleTime(own[0].name, nearest.idle, nearest.timeout)
        holder = max(holders, key=lambda phase: phase.timeout - phase.idle)
        return IdleTime(holder.name, holder.idle, holder.timeout + nearest.timeout)

    def expect(self, name: str, timeout: float | None) -> None:
        """Rename the wait for the next step, and change its timeout. The time already waited still counts."""
        self._wait.name, self._wait.given = name, timeout
        self._set_timeouts()

    def carry_on(self, step: int | None, longest_turns: dict[Hashable, float]) -> None:
        """Go on from earlier timers of the same script. What is learned is added to `longest_turns`."""
        self.step, self._longest_turns = step, longest_turns

    def observe(self, place: Place, calls: Calls) -> None:
        """Count the calls if they are progress, and set the deadline that holds at this place."""
        self._catch_up()
        if calls.elsewhere and place.is_step:
            self._has_bystanders |= self._place.is_step
            self._awaits_others |= self._wait.idle > LATE_CALL_SECONDS
        if calls.has_stepped or self._is_progress(place, calls):
            self.unnumbered_steps += not calls.has_stepped
            self._stalled_in = None
            self._restart()
        self._place = place
        is_brief = calls.has_stepped and place.step_loop is not None  # So it goes into the step's time.
        self.expect(STEP if is_brief else place.phase, self._timeout_at(place))

    def warmed_up(self) -> None:
        """A TPU has made a step, so the rest of its first run needs no time for compiling."""
        if self._wait.name in (FIRST_STEP, RECOVERY):
            self.expect("first run", None)

    def enter(self, name: str, timeout: float | None, thread: int, endless: bool = False) -> Phase:
        self._catch_up()
        phase = Phase(name, timeout, self._time, thread, endless)
        phase.timeout = timeout or self._default_timeout()
        self._phases.append(phase)
        return phase

    def leave(self, phase: Phase) -> None:
        self._catch_up()
        self._phases.remove(phase)

    def restart(self) -> None:
        """Start the run's deadlines again."""
        self._catch_up()
        self._restart()

    def beat(self, step: int | None, threads: Container[int], runs: int = 1) -> float | None:
        """Runs returned on one of `threads`. Returns the step's duration, unless it is a first step or a repeat."""
        self._catch_up()
        if step is not None and step == self.step and self._moved_at is not None:
            self.unmoved_steps, self._unmoved_at = self.unmoved_steps + runs, self._now
            return None
        took = self._now - self._moved_at if self._moved_at is not None and self._wait.name == STEP else None
        if took is not None:
            self._longest_step = max(self._longest_step, self._step_work)
        self.step = self.step if step is None else step
        self.unnumbered_steps += step is None
        self.unmoved_steps, self._moved_at, self._threads = 0, self._now, threads
        self._restart()
        self.expect(STEP, None)
        for phase in self._phases:
            if phase.given == math.inf and phase.thread not in threads:  # Steps go on beside it, perhaps forever.
                phase.timeout = self.options.slow_timeout
        return took

    def stalled(self) -> None:
        """The error was raised. If it is caught, the run gets its deadlines anew."""
        self._catch_up()
        self.unmoved_steps, self._stalled_in = 0, self._place.phase
        self._turns.clear()  # A stall stretches no deadline.
        self._restart()

    def _is_progress(self, place: Place, calls: Calls) -> bool:
        stands_still = calls.has_repeated or (self.unmoved_steps and place.reports_steps)
        if stands_still or calls.is_endless:
            return False
        # The thread may be waiting for others that work, but not for those that also call during its steps.
        is_beside_steps = place.is_step or (place.step_loop is not None and self._has_bystanders)
        return calls.own or (calls.elsewhere and not is_beside_steps and place.phase != CHECKPOINT)

    def _timeout_at(self, place: Place) -> float:
        """In a step loop, only the time of its usual work uses up the step deadline."""
        long = self.options.slow_timeout
        timeout = max(self.options.step_timeout, GROWTH * self._longest_turns.get(place.step_loop, 0.0))
        if place.is_step and not self._awaits_others:
            other_work = self._wait.idle - self._turns[place.step_loop]
            timeout += round(min(other_work, long), 3)
        else:
            timeout = max(timeout, long)
        if place.phase == self._stalled_in:  # On its way out, the script may well wait for the same thing again.
            return min(timeout, GRACE)
        return timeout

    def _restart(self) -> None:
        for loop, seconds in self._turns.items():
            self._longest_turns[loop] = max(seconds, self._longest_turns.get(loop, 0.0))
        self._turns.clear()
        self._awaits_others = False
        self._used.clear()
        self._step_work = 0.0
        for phase in [self._wait, *self._phases]:
            if phase is self._wait or phase.thread in self._threads or phase.given == math.inf:
                phase.restart()

    def _time(self) -> float:
        return self._now

    def _default_timeout(self) -> float:
        return max(self.step_deadline, self._wait.timeout)

    def _set_timeouts(self) -> None:
        self._wait.timeout = self._wait.given or self.step_deadline
        for phase in self._phases:
            if phase.thread in self._threads or phase.given != math.inf:
                phase.timeout = phase.given or self._default_timeout()

    def _catch_up(self) -> None:
        """Charge the time since the last call to the deadlines that were running."""
        now = self._clock()
        elapsed = now - self._now
        for loop in self._place.turning:
            self._turns[loop] += elapsed
        if not self._phases:
            self._step_work += elapsed
        elif elapsed:
            self._spend(elapsed)
        self._now = now

    def _spend(self, elapsed: float) -> None:
        running = self._background()
        running += [] if any(map(self._holds, running)) else self._running(self._threads)
        for allowance in {self._allowance(phase) for phase in running if phase is not self._wait}:
            self._used[allowance] = self._used.get(allowance, 0.0) + elapsed
        for phase in (self._wait, *self._phases):
            if phase not in running:
                phase.excuse(elapsed)
        if self._wait in running or any(map(self._is_part_of_the_step, running)):
            self._step_work += elapsed

    def _is_part_of_the_step(self, phase: Phase) -> bool:
        return phase.given is None and phase.thread in self._threads and not phase.endless

    def _running(self, threads: Container[int]) -> list[Phase]:
        """The innermost phase of `threads`, and those around it as far as it no longer holds their time."""
        running = []
        for phase in reversed(self._phases):
            if phase.thread in threads:
                running.append(phase)
                if self._holds(phase):
                    return running
        return [*running, self._wait] if threads is self._threads else running

    def _background(self) -> list[Phase]:
        others = {phase.thread for phase in self._phases if phase.thread not in self._threads}
        return [phase for thread in others for phase in self._running([thread])] if others else []

    def _holds(self, phase: Phase) -> bool:
        used = 0.0 if phase.endless else self._used.get(self._allowance(phase), 0.0)
        return not phase.expired and used <= ALLOWANCE * phase.timeout

    def _allowance(self, phase: Phase) -> object:
        key = phase.name, phase.given
        return key if key in self._used or len(self._used) < NAMES else None

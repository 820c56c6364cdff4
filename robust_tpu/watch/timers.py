"""When a run has stalled. No I/O, no threads and no clock of its own.

A run always waits for its next step, under a deadline. Inside that wait it may open phases, which can nest. Each has a
deadline of its own, and pauses the deadlines around it. So that a retry loop cannot pause them forever, the phases of
one name have an allowance of time between two steps.

The run's threads are those that make the steps. A phase on any other thread is background work, which the run may be
waiting for: it pauses the run's deadlines until its own has passed.
"""

from __future__ import annotations

import math
from typing import Container, Hashable, NamedTuple

from ..base.deadline import Clock, Deadline
from .inferred_deadline import GROWTH, Calls, InferredDeadline, Place
from .options import Options

STEP = "step"
FIRST_STEP = "first step"
RECOVERY = "recovery"

_ALLOWANCE_IN_TIMEOUTS = 3.0  # The allowance of a phase's name, as a multiple of the phase's timeout.
_MAX_ALLOWANCES = 16  # Between two steps, any further names share one allowance.


class IdleTime(NamedTuple):
    """A reading of the timers. The run has stalled if `idle` is past `deadline`."""

    phase: str
    idle: float
    deadline: float


class Phase(Deadline):
    """A named part of a run, with its deadline."""

    def __init__(
        self, name: str, given_timeout: float | None, clock: Clock, thread: int = 0, endless: bool = False
    ) -> None:
        super().__init__(math.inf, clock)
        self.name = name
        self.given_timeout = given_timeout  # None for the default.
        self.thread = thread
        self.endless = endless  # It may be entered any number of times between two steps, and needs no allowance.


class Timers:
    """The deadlines of one run. Leaving a phase is not progress: regular checkpoints must not hide a stuck step."""

    def __init__(self, options: Options, clock: Clock, threads: Container[int]) -> None:
        self.options = options
        self.step: int | None = None
        self.unnumbered_steps = 0
        self.unmoved_steps = 0  # Steps that have returned since the step count last changed.

        self._clock = clock
        self._now = clock()  # The time as of the last call, which is the only time that the phases see.
        self._run_threads = threads
        self._moved_at: float | None = None  # When the latest step was made.
        self._repeated_at = 0.0  # When a step last returned without changing the count.
        self._step_seconds = 0.0  # Of the current step, without the phases that have timeouts of their own.
        self._longest_step = 0.0

        self._step_wait = Phase("startup", options.startup_timeout, self._frozen_clock)
        self._phases: list[Phase] = []  # The open ones, oldest first.
        self._used_allowances: dict[Hashable, float] = {}  # Seconds, by `_allowance_key`.
        self._inferred = InferredDeadline()
        self._update_timeouts()

    @property
    def step_deadline(self) -> float:
        return max(self.options.step_timeout, GROWTH * self._longest_step)

    @property
    def repeating_for(self) -> float:
        """For how long steps have kept returning without changing the step count."""
        if not self.unmoved_steps:
            return 0.0
        return self._repeated_at - (self._moved_at or 0)

    def read(self) -> IdleTime:
        self._catch_up()
        return self.read_as_of_last_call()

    def read_as_of_last_call(self) -> IdleTime:
        if not self._phases:
            return IdleTime(self._step_wait.name, self._step_wait.idle, self._step_wait.timeout)

        running = self._running_in_foreground()
        innermost = running[0]
        nearest = innermost if len(running) == 1 else min(running, key=_seconds_left)
        awaited = [phase for phase in self._running_in_background() if self._pauses_others(phase)]
        if not awaited:
            return IdleTime(innermost.name, nearest.idle, nearest.timeout)
        last_to_expire = max(awaited, key=_seconds_left)
        return IdleTime(last_to_expire.name, last_to_expire.idle, last_to_expire.timeout + nearest.timeout)

    def beat(self, step: int | None, threads: Container[int], runs: int = 1) -> float | None:
        """Record that `runs` steps returned on one of `threads`, which are the run's threads from now on.

        Returns the step's duration, unless it is a first step or a repeat.
        """
        self._catch_up()
        is_repeat = step is not None and step == self.step and self._moved_at is not None
        if is_repeat:
            self.unmoved_steps += runs
            self._repeated_at = self._now
            return None

        duration = None
        if self._moved_at is not None and self._step_wait.name == STEP:
            duration = self._now - self._moved_at
            self._longest_step = max(self._longest_step, self._step_seconds)

        if step is None:
            self.unnumbered_steps += 1
        else:
            self.step = step
        self.unmoved_steps = 0
        self._moved_at = self._now
        self._run_threads = threads
        self._restart_deadlines()
        self.expect(STEP, None)
        for phase in self._phases:
            if self._is_unlimited_background(phase):  # Steps go on beside this phase, which may never end.
                phase.timeout = self.options.slow_timeout
        return duration

    def observe(self, place: Place, calls: Calls) -> None:
        """For a script that declares no phases: count its calls if they are progress, and set the place's deadline."""
        self._catch_up()
        if self._inferred.add_sample(place, calls, self._step_wait.idle, step_is_stuck=self.unmoved_steps > 0):
            if not calls.has_stepped:
                self.unnumbered_steps += 1
            self._restart_deadlines()

        # Whatever a step loop does between two steps that come this quickly is brief, and counts as the step's time.
        is_brief = calls.has_stepped and place.step_loop is not None
        name = STEP if is_brief else place.phase
        self.expect(name, self._inferred.timeout(self.options, self._step_wait.idle))

    def expect(self, name: str, timeout: float | None) -> None:
        """Rename the wait for the next step, and change its timeout. The time already waited still counts."""
        self._step_wait.name = name
        self._step_wait.given_timeout = timeout
        self._update_timeouts()

    def carry_on(self, step: int | None, longest_iterations: dict[Hashable, float]) -> None:
        """Go on from earlier timers of the same script. What is learned is added to `longest_iterations`."""
        self.step = step
        self._inferred.longest_iterations = longest_iterations

    def warmed_up(self) -> None:
        """A TPU has made a step, so the rest of its first run needs no time for compiling."""
        if self._step_wait.name in (FIRST_STEP, RECOVERY):
            self.expect("first run", None)

    def enter(self, name: str, timeout: float | None, thread: int, endless: bool = False) -> Phase:
        self._catch_up()
        phase = Phase(name, timeout, self._frozen_clock, thread, endless)
        phase.timeout = timeout or self._default_timeout()
        self._phases.append(phase)
        return phase

    def leave(self, phase: Phase) -> None:
        self._catch_up()
        self._phases.remove(phase)

    def restart(self) -> None:
        """Start the run's deadlines again."""
        self._catch_up()
        self._restart_deadlines()

    def restart_after_stall(self) -> None:
        """The error is being raised. If the script catches it, the run gets its deadlines anew."""
        self._catch_up()
        self.unmoved_steps = 0
        self._inferred.note_stall()
        self._restart_deadlines()

    # Setting the deadlines.

    def _restart_deadlines(self) -> None:
        self._inferred.end_iterations()
        self._used_allowances.clear()
        self._step_seconds = 0.0
        self._step_wait.restart()
        for phase in self._phases:
            if phase.thread in self._run_threads or phase.given_timeout == math.inf:
                phase.restart()

    def _update_timeouts(self) -> None:
        self._step_wait.timeout = self._step_wait.given_timeout or self.step_deadline
        for phase in self._phases:
            if not self._is_unlimited_background(phase):  # `beat` may have given such a phase a limit.
                phase.timeout = phase.given_timeout or self._default_timeout()

    def _default_timeout(self) -> float:
        return max(self.step_deadline, self._step_wait.timeout)

    def _is_unlimited_background(self, phase: Phase) -> bool:
        return phase.given_timeout == math.inf and phase.thread not in self._run_threads

    # Charging time to the deadlines.

    def _frozen_clock(self) -> float:
        return self._now

    def _catch_up(self) -> None:
        """Charge the time since the last call to the deadlines that were running."""
        now = self._clock()
        elapsed = now - self._now
        self._inferred.add_time(elapsed)
        if not self._phases:
            self._step_seconds += elapsed
        elif elapsed:
            self._charge_phases(elapsed)
        self._now = now

    def _charge_phases(self, elapsed: float) -> None:
        running = self._running_in_background()
        if not any(self._pauses_others(phase) for phase in running):
            running += self._running_in_foreground()

        keys = {self._allowance_key(phase) for phase in running if phase is not self._step_wait}
        for key in keys:
            self._used_allowances[key] = self._used_allowances.get(key, 0.0) + elapsed
        for phase in (self._step_wait, *self._phases):
            if phase not in running:
                phase.excuse(elapsed)
        if any(self._counts_as_step_time(phase) for phase in running):
            self._step_seconds += elapsed

    def _counts_as_step_time(self, phase: Phase) -> bool:
        if phase is self._step_wait:
            return True
        return phase.given_timeout is None and phase.thread in self._run_threads and not phase.endless

    # Which deadlines are running.

    def _running_in_foreground(self) -> list[Phase]:
        """Never empty, and the innermost comes first. Background work may yet pause these."""
        phases = [phase for phase in self._phases if phase.thread in self._run_threads]
        return self._running_among([self._step_wait, *phases])

    def _running_in_background(self) -> list[Phase]:
        other_threads = {phase.thread for phase in self._phases if phase.thread not in self._run_threads}
        running = []
        for thread in other_threads:
            running += self._running_among([phase for phase in self._phases if phase.thread == thread])
        return running

    def _running_among(self, nested: list[Phase]) -> list[Phase]:
        """The phases from the innermost outwards, up to and including the first that pauses those around it."""
        running = []
        for phase in reversed(nested):
            running.append(phase)
            if phase is self._step_wait or self._pauses_others(phase):
                break
        return running

    def _pauses_others(self, phase: Phase) -> bool:
        """A phase pauses other deadlines until it expires, or its name has used up its allowance."""
        if phase.expired:
            return False
        if phase.endless:
            return True
        used = self._used_allowances.get(self._allowance_key(phase), 0.0)
        return used <= _ALLOWANCE_IN_TIMEOUTS * phase.timeout

    def _allowance_key(self, phase: Phase) -> Hashable:
        """None stands for the allowance that is shared once there are too many."""
        key = (phase.name, phase.given_timeout)
        if key in self._used_allowances or len(self._used_allowances) < _MAX_ALLOWANCES:
            return key
        return None


def _seconds_left(phase: Phase) -> float:
    return phase.left

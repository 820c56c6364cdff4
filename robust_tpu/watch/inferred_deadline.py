"""The deadline of a script that declares no phases. No I/O, no threads and no clock.

Such a script is sampled instead. Each sample says where its thread was found, and what it has called since the last.
"""

from __future__ import annotations

import collections
from typing import Hashable, NamedTuple, Sequence

from .diagnosis import CHECKPOINT
from .options import GRACE, Options

GROWTH = 3.0  # The step deadline is at least this many times the longest step seen.
LATE_CALL_SECONDS = 1.0  # A call on another thread that comes this long after a step is more than a prefetch.


class Place(NamedTuple):
    """Where a sampled thread was found."""

    phase: str
    turning: Sequence[Hashable] = ()  # The loops for which this time is part of a usual iteration.
    step_loop: Hashable = None  # The innermost step loop around this place.
    reports_steps: bool = False  # That loop reports step numbers.
    is_rare: bool = False  # This is work that may take long, and that only a few steps do.

    @property
    def is_step(self) -> bool:
        return self.step_loop is not None and not self.is_rare


class Calls(NamedTuple):
    """What a script has done since the last sample."""

    own: bool = False  # It has made calls on the sampled thread.
    elsewhere: bool = False  # It has made calls on other threads.
    has_repeated: bool = False  # It has reported the same step again.
    has_stepped: bool = False  # It has reported a new step.
    is_endless: bool = False  # The calls belong to an evaluation that has no end.


class InferredDeadline:
    """Decides from the samples what counts as progress, and how long the script may go without it."""

    def __init__(self) -> None:
        self.place = Place("startup")  # That of the latest sample.
        self.longest_iterations: dict[Hashable, float] = {}  # Seconds, by loop.
        # Each loop's seconds since the last progress.
        self._current_iterations: dict[Hashable, float] = collections.defaultdict(float)
        self._others_call_during_steps = False
        self._step_awaits_others = False  # The current step seems to wait for work on other threads.
        self._stalled_phase: str | None = None  # That of a stall which no progress has followed.

    def add_time(self, seconds: float) -> None:
        """The script has spent `seconds` at `place`."""
        for loop in self.place.turning:
            self._current_iterations[loop] += seconds

    def add_sample(self, place: Place, calls: Calls, idle: float, step_is_stuck: bool) -> bool:
        """Move to `place`, and return whether the calls are progress."""
        if calls.elsewhere and place.is_step:
            if self.place.is_step:
                self._others_call_during_steps = True
            if idle > LATE_CALL_SECONDS:
                self._step_awaits_others = True
        self.place = place

        is_progress = self._is_progress(calls, step_is_stuck)
        if is_progress:
            self._stalled_phase = None
        return is_progress

    def timeout(self, options: Options, idle: float) -> float:
        """The timeout at `place`. In a step loop, only the time of the loop's usual work uses up the step deadline."""
        place = self.place
        longest_iteration = self.longest_iterations.get(place.step_loop, 0.0)
        timeout = max(options.step_timeout, GROWTH * longest_iteration)
        if place.is_step and not self._step_awaits_others:
            other_work = idle - self._current_iterations[place.step_loop]
            timeout += round(min(other_work, options.slow_timeout), 3)
        else:
            timeout = max(timeout, options.slow_timeout)

        if place.phase == self._stalled_phase:  # On its way out, the script may well wait for the same thing again.
            return min(timeout, GRACE)
        return timeout

    def end_iterations(self) -> None:
        """The deadline starts again, so learn how long each loop's iteration took."""
        for loop, seconds in self._current_iterations.items():
            self.longest_iterations[loop] = max(seconds, self.longest_iterations.get(loop, 0.0))
        self._current_iterations.clear()
        self._step_awaits_others = False

    def note_stall(self) -> None:
        self._stalled_phase = self.place.phase
        self._current_iterations.clear()  # A stall stretches no deadline.

    def _is_progress(self, calls: Calls, step_is_stuck: bool) -> bool:
        if calls.has_stepped:
            return True
        if calls.has_repeated or calls.is_endless:
            return False
        if step_is_stuck and self.place.reports_steps:
            return False
        if calls.own:
            return True
        return calls.elsewhere and self._may_wait_for_other_threads()

    def _may_wait_for_other_threads(self) -> bool:
        """The sampled thread may be waiting for others that work, but not for any that also call during its steps."""
        if self.place.is_step or self.place.phase == CHECKPOINT:
            return False
        is_in_step_loop = self.place.step_loop is not None
        return not (is_in_step_loop and self._others_call_during_steps)

"""How fast a run goes, and the log lines about a slow run or a long wait."""

from __future__ import annotations

import collections
import logging
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from ..base.deadline import Clock, Deadline
from ..base.output import log_later
from ..units import format_seconds
from .options import Options
from .timers import IdleTime

SLOW_INPUT_SHARE = 0.5
_SLOW_STEP_SECONDS = 5.0
_SLOWDOWN = 3.0  # A period is slow if its steps take this many times as long as those of the fastest so far.


class Period(NamedTuple):
    """The run's speed between two reports."""

    step_seconds: float
    input_share: float | None  # None if it was not measured.
    slow: bool

    def __str__(self) -> str:
        verdict = "slow, not stuck" if self.slow else "advancing"
        text = f"{verdict}: {format_seconds(self.step_seconds)} a step"
        if self.input_share is not None:
            text += f", {self.input_share:.0%} of the time waiting for input"
        return text


@dataclass
class _InputWait:
    """Seconds spent waiting for input, out of those in which a wait would have been seen."""

    waited: float = 0.0
    observed: float = 0.0


class Pace:
    """Measures one run's steps and its waits for input, in periods of `report_every` seconds."""

    def __init__(self, clock: Clock) -> None:
        self.period: Period | None = None  # The latest that was logged.
        self.sees_input = False  # Any wait for input would be noticed, so a wait of 0 is a measurement too.

        self._recent_step_seconds: collections.deque[float] = collections.deque(maxlen=101)
        self._fastest_step_seconds = math.inf  # The mean of the fastest period.
        self._total_input = _InputWait()
        self._has_warned_half_way = False

        self._period_timer = Deadline(math.inf, clock)
        self._period_steps = 0
        self._period_seconds = 0.0
        self._period_input = _InputWait()

    @property
    def input_share(self) -> float | None:
        """The share of the time since the start that went into waiting for input. None if it is not measured."""
        total = self._total_input
        if not total.observed:
            return None
        if not total.waited and not self.sees_input:
            return None
        share = total.waited / total.observed
        return round(min(max(share, 0.0), 1.0), 3)

    @property
    def usual_step_seconds(self) -> float | None:
        if not self._recent_step_seconds:
            return None
        return statistics.median(self._recent_step_seconds)

    def add_steps(self, steps: int, seconds: float) -> None:
        self._recent_step_seconds.append(seconds / steps)
        self._period_steps += steps
        self._period_seconds += seconds

    def add_input_wait(self, waited: float, out_of: float) -> None:
        for tally in (self._period_input, self._total_input):
            tally.waited += waited
            tally.observed += out_of

    def log_if_due(self, reading: IdleTime, step: int | None, options: Options) -> None:
        """Warn of a long wait, and log the speed at the end of each period. Call this often."""
        is_period_over = self._period_timer.idle >= min(options.report_every, options.step_timeout)
        is_half_way = reading.idle > reading.deadline / 2
        has_just_passed_half_way = is_half_way and not self._has_warned_half_way
        has_idled_for_a_period = reading.idle >= options.report_every and reading.deadline < math.inf
        if has_just_passed_half_way or (is_period_over and has_idled_for_a_period):
            _log_wait(reading)
        self._has_warned_half_way = is_half_way

        if is_period_over:
            self._period_timer.restart()
            period = self.end_period(options.step_timeout)
            if period is not None and not is_half_way:  # During a hang, the line must not say "not stuck".
                self.period = period
                _log_period(period, step)

    def end_period(self, step_timeout: float) -> Period | None:
        """Sum up the steps since the last call, if there were any, and begin a new period."""
        if not self._period_steps:
            return None
        step_seconds = self._period_seconds / self._period_steps
        input_wait = self._period_input
        self._period_steps = 0
        self._period_seconds = 0.0
        self._period_input = _InputWait()

        input_share = None
        if input_wait.waited > 0 and input_wait.observed:
            input_share = min(input_wait.waited / input_wait.observed, 1.0)
        is_starved = input_share is not None and input_share >= SLOW_INPUT_SHARE

        self._fastest_step_seconds = min(self._fastest_step_seconds, step_seconds)
        too_long = min(_SLOW_STEP_SECONDS, step_timeout / 10, _SLOWDOWN * self._fastest_step_seconds)
        return Period(step_seconds, input_share, slow=step_seconds > too_long or is_starved)


def _log_wait(reading: IdleTime) -> None:
    idle = format_seconds(reading.idle)
    deadline = format_seconds(reading.deadline)
    log_later(logging.WARNING, "no progress for %s in phase '%s'; StallError at %s", idle, reading.phase, deadline)


def _log_period(period: Period, step: int | None) -> None:
    level = logging.WARNING if period.slow else logging.INFO
    prefix = "" if step is None else f"step {step}: "
    log_later(level, "%s%s", prefix, period)

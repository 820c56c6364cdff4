"""How fast a run goes, and the log lines about a slow run or a long wait."""

from __future__ import annotations

import collections
import logging
import math
import statistics
from typing import NamedTuple

from ..base.deadline import Clock, Deadline
from ..base.output import log_later
from ..units import format_seconds
from .options import Options
from .timers import IdleTime

SLOW_STEP_SECONDS = 5.0
SLOW_INPUT_SHARE = 0.5
SLOWDOWN = 3.0  # Against the fastest period so far.


class Period(NamedTuple):
    """The run's speed between two reports."""

    step_seconds: float
    input_share: float | None  # None if it was not measured.
    slow: bool

    def __str__(self) -> str:
        verdict = "slow, not stuck" if self.slow else "advancing"
        share = "" if self.input_share is None else f", {self.input_share:.0%} of the time waiting for input"
        return f"{verdict}: {format_seconds(self.step_seconds)} a step{share}"


class Pace:
    def __init__(self, clock: Clock) -> None:
        self.period: Period | None = None  # The latest one.
        self._since_report = Deadline(math.inf, clock)
        self.sees_input = False  # Any wait for input would be noticed, so none is a measurement too.
        self._warned = False
        self._recent: collections.deque[float] = collections.deque(maxlen=101)
        self._fastest = float("inf")
        self._steps = 0
        self._seconds = self._waited = self._observed = self._all_waited = self._all_observed = 0.0

    @property
    def input_share(self) -> float | None:
        """Since the start. None if it is not measured."""
        is_measured = self._all_observed and (self._all_waited or self.sees_input)
        return round(min(max(self._all_waited / self._all_observed, 0.0), 1.0), 3) if is_measured else None

    @property
    def usual_step_seconds(self) -> float | None:
        return statistics.median(self._recent) if self._recent else None

    def add_steps(self, steps: int, seconds: float) -> None:
        self._recent.append(seconds / steps)
        self._steps += steps
        self._seconds += seconds

    def add_input_wait(self, waited: float, out_of: float) -> None:
        self._waited += waited
        self._observed += out_of
        self._all_waited += waited
        self._all_observed += out_of

    def report(self, reading: IdleTime, step: int | None, options: Options) -> None:
        """Log what is due. Call this often."""
        phase, idle, deadline = reading
        period_over = self._since_report.idle >= min(options.report_every, options.step_timeout)
        half_way = idle > deadline / 2
        if (half_way and not self._warned) or (period_over and options.report_every <= idle and deadline < math.inf):
            message = "no progress for %s in phase '%s'; StallError at %s"
            log_later(logging.WARNING, message, format_seconds(idle), phase, format_seconds(deadline))
        self._warned = half_way
        if period_over:
            self._since_report.restart()
            period = self.end_period(options.step_timeout)
            if period is not None and not half_way:  # Or it would say "not stuck" during a hang.
                self.period, where = period, "" if step is None else f"step {step}: "
                log_later(logging.WARNING if period.slow else logging.INFO, "%s%s", where, period)

    def end_period(self, step_timeout: float) -> Period | None:
        """Sum up the steps since the last call, if there were any."""
        if not self._steps:
            return None
        step_seconds = self._seconds / self._steps
        share = min(self._waited / self._observed, 1.0) if self._waited > 0 and self._observed else None
        self._fastest = min(self._fastest, step_seconds)
        self._steps = 0
        self._seconds = self._waited = self._observed = 0.0
        too_long = min(SLOW_STEP_SECONDS, step_timeout / 10, SLOWDOWN * self._fastest)
        return Period(step_seconds, share, slow=step_seconds > too_long or (share or 0) >= SLOW_INPUT_SHARE)

"""Ending a process that a raised StallError has not ended: a retry loop caught it, or the exit is blocked too."""

from __future__ import annotations

import logging
import math
import os
import sys
import time

from ..base import heartbeat
from ..base.deadline import Deadline
from ..base.failures import exit_at_once
from ..base.messages import Failure, Heartbeat, Liveness
from ..base.output import log_later
from ..errors import EXIT_STALLED, StallError
from ..report import StallReport
from . import reporting
from .last_resort import last_resort

MAX_STALLS = 5
# The least idle time for which a streak across several watchdogs ends the process. A test suite provokes many short
# stalls, each under a watchdog of its own.
_MIN_SECONDS_ACROSS_WATCHDOGS = 20.0


class Streak:
    """The stalls in a row that came at one position in training, under one watchdog or several."""

    def __init__(self) -> None:
        self.count = 0
        self._position: object = None
        self._idle_seconds = 0.0  # Of all the stalls together.
        self._first_watchdog = 0
        self._is_across_watchdogs = False

    def add(self, watchdog: int, position: object, idle: float) -> None:
        starts_a_streak = self.count == 0 or position != self._position
        if starts_a_streak:
            self.count = 0
            self._position = position
            self._idle_seconds = 0.0
            self._first_watchdog = watchdog
        self.count += 1
        self._idle_seconds += idle
        self._is_across_watchdogs = watchdog != self._first_watchdog

    def clear(self) -> None:
        self.count = 0

    def end(self, position: object, stalled: bool, finished: bool) -> None:
        """A watchdog was stopped. The streak ends if its run got past its stall, or finished without one."""
        got_past_the_stall = stalled and position != self._position
        finished_without_one = finished and not stalled
        if got_past_the_stall or finished_without_one:
            self.clear()

    def should_exit(self, grace: float) -> bool:
        if self._is_across_watchdogs:
            grace = max(grace, _MIN_SECONDS_ACROSS_WATCHDOGS)
        return self.count >= MAX_STALLS and self._idle_seconds > grace


streak = Streak()
_grace = Deadline(math.inf, time.monotonic)  # Runs from the latest stall.


def count_stall(watchdog: int, position: object, report: StallReport, grace: float | None) -> None:
    """Add a stall to the streak, and end the process if the streak has grown too long."""
    _grace.timeout = grace or math.inf
    _grace.restart()
    streak.add(watchdog, position, report.idle_seconds)
    heartbeat.report_liveness(stalls=streak.count, cause=report.code, stall=report.summary)

    # If nothing caught an earlier StallError and the process is still here, it is interactive.
    is_in_notebook = isinstance(getattr(sys, "last_value", None), StallError)
    if streak.should_exit(_grace.timeout) and not is_in_notebook:
        log_later(logging.ERROR, "%d stalls in a row were caught. Ending the process.", streak.count)
        reporting.finish(report)
        exit_at_once(EXIT_STALLED)


def limit_time_to_exit() -> None:
    """If the script has ended over a stall, have the sentinel end the process after the grace period.

    Exit handlers and other threads may well be waiting for the thing that has hung.
    """
    if streak.count == 0 or not math.isfinite(_grace.timeout):
        return
    has_uncaught_error = hasattr(sys, "last_value")
    if has_uncaught_error or not _grace.expired:
        liveness = Liveness("exit", seconds_left=_grace.timeout)
        failure = Failure("a thread or an exit handler keeps the process alive after its StallError")
        last_resort.send(Heartbeat(os.getpid(), liveness, failure=failure))


os.register_at_fork(after_in_child=streak.clear)

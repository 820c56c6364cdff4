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
from .streak import Streak

streak = Streak()
_grace = Deadline(math.inf, time.monotonic)  # Runs from the latest stall.


def count_stall(watchdog: int, position: object, report: StallReport, grace: float | None) -> None:
    _grace.timeout = grace or math.inf
    _grace.restart()
    streak.add(watchdog, position, report.idle_seconds)
    heartbeat.report_liveness(stalls=streak.count, cause=report.code, stall=report.summary)
    in_notebook = isinstance(getattr(sys, "last_value", None), StallError)  # Nothing caught an earlier one.
    if streak.should_exit(_grace.timeout) and not in_notebook:
        log_later(logging.ERROR, "%d stalls in a row were caught. Ending the process.", streak.count)
        reporting.finish(report)
        exit_at_once(EXIT_STALLED)


def bound_the_exit() -> None:
    """After a stall, exit handlers and other threads may well be waiting for the same thing."""
    if streak.count and math.isfinite(_grace.timeout) and (hasattr(sys, "last_value") or not _grace.expired):
        failure = Failure("a thread or an exit handler keeps the process alive after its StallError")
        last_resort.send(Heartbeat(os.getpid(), Liveness("exit", seconds_left=_grace.timeout), failure=failure))


os.register_at_fork(after_in_child=streak.clear)

"""Tells the observers of this process, its sentinel and its supervisor, how long its watchdogs will wait."""

from __future__ import annotations

import math
import os
from typing import NamedTuple, Sequence

from ..base import heartbeat
from ..base.messages import Heartbeat, Liveness
from .last_resort import last_resort

_EXACT_CHANGES = 6  # Between two regular heartbeats, this many changes of a deadline are each announced.
# What the supervisor hears of the most urgent watchdog. The other fields of its Liveness are reported elsewhere.
_SUPERVISOR_FIELDS = (
    "phase",
    "phase_kind",
    "paused",
    "seconds_left",
    "idle",
    "deadline",
    "step_deadline",
    "input_share",
    "learns",
)


class Armed(NamedTuple):
    """A watchdog whose deadline applies."""

    liveness: Liveness
    grace: float | None  # None if the sentinel must not end the process for this watchdog.


def publish(watchdogs: Sequence[Armed], step: int | None, is_active: bool) -> None:
    """Tell each observer of the most urgent watchdog.

    While all are paused the supervisor's deadline runs, and only a script that `is_active` restarts it.
    """
    _tell_sentinel(watchdogs)
    _tell_supervisor(watchdogs, step, is_active)


def _tell_sentinel(watchdogs: Sequence[Armed]) -> None:
    with_grace = []
    for liveness, grace in watchdogs:
        if grace is not None:
            with_grace.append(liveness._replace(seconds_left=liveness.seconds_left + grace))
    if with_grace:
        last_resort.send(Heartbeat(os.getpid(), _most_urgent(with_grace)))
    else:
        last_resort.send(None)


def _tell_supervisor(watchdogs: Sequence[Armed], step: int | None, is_active: bool) -> None:
    most_urgent = _most_urgent([watchdog.liveness for watchdog in watchdogs])
    fields = {name: getattr(most_urgent, name) for name in _SUPERVISOR_FIELDS}
    if step is not None:
        fields["step"] = step
    heartbeat.report_liveness(active=is_active or not most_urgent.paused, **fields)


def _most_urgent(candidates: Sequence[Liveness]) -> Liveness:
    return min(candidates, key=lambda liveness: (liveness.seconds_left, liveness.paused), default=Liveness())


class AnnouncedDeadline:
    """The deadline that observers know of. A change cannot wait for the next heartbeat, which a held GIL prevents.

    A fast loop may alternate between deadlines too often to announce each. The longest finite one then stands for all.
    """

    def __init__(self, deadline: float) -> None:
        self.seconds = deadline
        self.settled = False  # Alternating between the deadlines seen so far no longer changes `seconds`.
        self._actual = deadline
        self._seen = {deadline}
        self._changes = 0

    def change(self, deadline: float) -> bool:
        """Record the actual deadline, and return whether observers must be told."""
        if deadline == self._actual:
            return False
        self._actual = deadline
        self._changes += 1
        self.settled = deadline in self._seen and self._changes > _EXACT_CHANGES
        self._seen.add(deadline)

        announced_before = self.seconds
        if self.settled:
            self.seconds = max(filter(math.isfinite, self._seen))
        else:
            self.seconds = deadline
        return self.seconds != announced_before

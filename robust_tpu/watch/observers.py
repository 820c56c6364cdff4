"""Publishes to the sentinel and the supervisor how long the watchdogs of this process will wait."""

from __future__ import annotations

import math
import os
from typing import Sequence

from ..base import heartbeat
from ..base.messages import Heartbeat, Liveness
from .last_resort import last_resort

_EXACT_CHANGES = 6  # Between two regular heartbeats.
_OF_THE_NEAREST = (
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


def publish(armed: Sequence[tuple[Liveness, float | None]], step: int | None, is_active: bool) -> None:
    """Each observer hears of the most urgent of the armed watchdogs, which come with their grace periods.

    While all are paused the supervisor's deadline runs, and only a script that `is_active` restarts it.
    """
    extended = [one._replace(seconds_left=one.seconds_left + grace) for one, grace in armed if grace is not None]
    last_resort.send(Heartbeat(os.getpid(), _most_urgent(extended)) if extended else None)
    nearest = _most_urgent([one for one, _ in armed])
    fields = {name: getattr(nearest, name) for name in _OF_THE_NEAREST}
    if step is not None:
        fields["step"] = step
    heartbeat.report_liveness(active=is_active or not nearest.paused, **fields)


def _most_urgent(watchdogs: Sequence[Liveness]) -> Liveness:
    return min(watchdogs, key=lambda one: (one.seconds_left, one.paused), default=Liveness())


class AnnouncedDeadline:
    """The deadline that observers know of. A change cannot wait for the next heartbeat, which a held GIL prevents.

    A fast loop may alternate between deadlines too often to announce each. It then announces the longest finite one.
    """

    def __init__(self, deadline: float) -> None:
        self.seconds = self._current = deadline
        self.settled = False  # Alternating between the deadlines seen so far changes nothing.
        self._seen = {deadline}
        self._changes = 0

    def change(self, deadline: float) -> bool:
        """Whether observers must be told."""
        if deadline == self._current:
            return False
        self._current, self._changes = deadline, self._changes + 1
        self.settled = deadline in self._seen and self._changes > _EXACT_CHANGES
        self._seen.add(deadline)
        before, self.seconds = self.seconds, max(filter(math.isfinite, self._seen)) if self.settled else deadline
        return self.seconds != before

"""Publishes to the sentinel and the supervisor how long the watchdogs of this process will wait."""

from __future__ import annotations

import math
from typing import Sequence

from ..base import heartbeat
from ..base.heartbeat import Heartbeat
from .last_resort import last_resort

_EXACT_CHANGES = 6  # Between two regular heartbeats.


def publish(beats: Sequence[tuple[Heartbeat, float | None]], step: int | None) -> None:
    """Each observer gets the most urgent of the armed watchdogs' heartbeats, which come with their grace periods."""
    extended = [beat._replace(seconds_left=beat.seconds_left + grace) for beat, grace in beats if grace is not None]
    last_resort.send(min(extended, key=lambda beat: beat.seconds_left, default=None))
    nearest = min((beat for beat, _ in beats), key=lambda beat: beat.seconds_left, default=Heartbeat(0))
    fields = {name: getattr(nearest, name) for name in ("phase", "seconds_left", "idle", "deadline", "input_share")}
    heartbeat.update(active=True, **fields, **({} if step is None else {"step": step}))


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

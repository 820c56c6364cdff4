"""How a watchdog tells observers outside the process that it is alive, and how long it will wait."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

_EXACT_CHANGES = 6  # Between two regular heartbeats.


class Heartbeat(NamedTuple):
    """Sent several times a second by an armed watchdog. They stop when the process is frozen or the GIL is held."""

    watchdog: int  # Tells apart the watchdogs of one process.
    armed: bool  # False in a watchdog's last heartbeat.
    phase: str
    step: int | None
    seconds_left: float  # Until the deadline: negative past it, and infinite while time does not count.


# Each is called on the watchdog's thread or on the one that it watches, and must not block.
subscribers: list[Callable[[Heartbeat], None]] = []


class DeadlineNews:
    """Decides when a change of deadline cannot wait for the next heartbeat, which a held GIL would prevent.

    A fast loop may go to and fro between deadlines, too often to tell each time. Observers then get the longest
    finite one.
    """

    def __init__(self, deadline: float) -> None:
        self._current = self._told = deadline
        self._seen = {deadline}
        self._changes = 0
        self.settled = False  # Going to and fro has nothing more to tell.

    def to_tell(self, deadline: float) -> float | None:
        if deadline == self._current:
            return None
        self._current = deadline
        self._changes += 1
        if deadline not in self._seen:
            self._seen.add(deadline)
            self.settled = False
        elif self._changes > _EXACT_CHANGES:
            deadline, self.settled = max(filter(math.isfinite, self._seen)), True
        if deadline == self._told:
            return None
        self._told = deadline
        return deadline

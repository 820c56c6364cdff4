"""The one deadline type, and its clock."""

from __future__ import annotations

import time
from typing import Callable

Clock = Callable[[], float]


class AwakeClock:
    """Seconds for which this process has been running, so that Ctrl-Z or a paused VM uses up no deadline.

    Read it often: a gap between readings counts for at most `max_gap` seconds, and for nothing if the later one
    finds the clock `paused`.
    """

    def __init__(self, max_gap: float = 1.0, source: Clock = time.monotonic) -> None:
        self._max_gap = max_gap
        self._source = source
        # The source's time and the seconds awake, at the last reading. One tuple, so that threads need no lock.
        self._reading = (source(), 0.0)
        self.paused = False

    def __call__(self) -> float:
        read_at, awake = self._reading
        now = self._source()
        if not self.paused:
            awake += min(now - read_at, self._max_gap)
        self._reading = (now, awake)
        return awake


class Deadline:
    """Expires after `timeout` seconds without a `restart`. The default clock must be read at least once a second."""

    def __init__(self, timeout: float, clock: Clock | None = None) -> None:
        self.timeout = timeout
        self._clock = clock or AwakeClock()
        self._since = self._clock()

    @property
    def idle(self) -> float:
        return self._clock() - self._since

    @property
    def left(self) -> float:
        return self.timeout - self.idle

    @property
    def expired(self) -> bool:
        return self.idle > self.timeout

    def restart(self) -> None:
        self._since = self._clock()

    def excuse(self, seconds: float) -> None:
        """Take `seconds` off the idle time."""
        self._since += seconds


def wait_until(condition: Callable[[], object], timeout: float, clock: Clock | None = None) -> bool:
    """Whether `condition()` becomes true within `timeout` seconds."""
    deadline = Deadline(timeout, clock)
    while not condition():
        if deadline.expired:
            return False
        time.sleep(0.05)
    return True

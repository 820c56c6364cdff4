"""Time for deadlines, and for people."""

from __future__ import annotations

import threading
import time
from typing import Callable


class AwakeClock:
    """Seconds for which this process has been running, so that Ctrl-Z or a paused VM uses up no deadline.

    Read it often: a gap between readings counts for at most `max_gap` seconds, and for nothing if the later one
    finds the clock `paused`.
    """

    def __init__(self, max_gap: float = 1.0, source: Callable[[], float] = time.monotonic) -> None:
        self._max_gap = max_gap
        self._source = source
        self._lock = threading.RLock()
        self._read_at = source()
        self._awake = 0.0
        self.paused = False

    def __call__(self) -> float:
        with self._lock:
            now = self._source()
            if not self.paused:
                self._awake += min(now - self._read_at, self._max_gap)
            self._read_at = now
            return self._awake


def format_seconds(seconds: float) -> str:
    """A short duration.

    >>> [format_seconds(s) for s in (0.0123, 2.5, 61, 7260)]
    ['12 ms', '2.5 s', '1 min 1 s', '2 h 1 min']
    """
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    if seconds == float("inf"):
        return "no limit"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"

"""Noticing a program that catches StallError and stalls again, forever. No I/O."""

from __future__ import annotations

MAX_STALLS = 5
_SECONDS_ACROSS_WATCHDOGS = 20.0  # A test suite provokes many short stalls, each under a watchdog of its own.


class Streak:
    """The stalls in a row that came at one position in training, under one watchdog or several."""

    def __init__(self) -> None:
        self.count = 0
        self._position: object = None
        self._first_watchdog, self._idle, self._across = 0, 0.0, False

    def add(self, watchdog: int, position: object, idle: float) -> None:
        if not self.count or position != self._position:
            self.count, self._position, self._first_watchdog, self._idle = 0, position, watchdog, 0.0
        self.count += 1
        self._idle += idle
        self._across = watchdog != self._first_watchdog

    def clear(self) -> None:
        self.count = 0

    def end(self, position: object, stalled: bool, finished: bool) -> None:
        """A watchdog was stopped. The streak ends if its run got past its stall, or finished without one."""
        if position != self._position if stalled else finished:
            self.clear()

    def should_exit(self, grace: float) -> bool:
        return self.count >= MAX_STALLS and self._idle > max(grace, _SECONDS_ACROSS_WATCHDOGS * self._across)

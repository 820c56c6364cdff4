"""When an attempt has stalled, judged from outside. No I/O: the caller gives the time."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from ..clock import format_seconds
from .link import Status

SILENCE_SECONDS = 5.0  # Heartbeats come several times a second, but a watchdog pauses to diagnose a stall.
_GROWTH = 3  # A checkpoint may take this many times the longest interval so far.


class Timeouts(NamedTuple):
    step: float = 600.0
    startup: float = 1800.0
    checkpoint: float = 1800.0
    grace: float = 30.0


class Deadlines:
    """While a process has an armed watchdog, its deadline holds. Otherwise some sign of progress must come in time."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._heard: dict[int, tuple[Status, float]] = {}
        self.has_heartbeats = False
        self._progress_at = 0.0
        self._checkpoint_at: float | None = None
        self._longest_interval = 0.0

    @property
    def pids(self) -> list[int]:
        """The connected processes."""
        return list(self._heard)

    def hear(self, status: Status, now: float) -> None:
        before = self._heard[status.pid][0].activity if status.pid in self._heard else 0
        if status.activity != before:
            self._progress_at = now
        self.has_heartbeats |= status.phase is not None
        self._heard[status.pid] = status, now

    def see_checkpoint(self, now: float) -> None:
        if self._checkpoint_at is not None:
            self._longest_interval = max(self._longest_interval, now - self._checkpoint_at)
        self._checkpoint_at = self._progress_at = now

    def forget_ended(self, is_alive: Callable[[int], bool]) -> None:
        """A process that has ended is not frozen: the shell script that started it may go on."""
        self._heard = {pid: heard for pid, heard in self._heard.items() if is_alive(pid)}

    def overdue(self, now: float) -> str | None:
        """What is wrong, if the attempt must be ended now."""
        for status, heard_at in self._heard.values():
            fault = self._fault(status, now - heard_at, now - max(heard_at, self._progress_at))
            if fault:
                return fault
        if self.patience_used(now) > 1:
            return f"no heartbeat and no new checkpoint for {format_seconds(now - self._progress_at)}"
        return None

    def patience_used(self, now: float) -> float:
        """The share of the time allowed without a watchdog that has passed."""
        if any(status.phase is not None for status, _ in self._heard.values()):
            return 0.0
        allowed = self._timeouts.startup
        if self._checkpoint_at == self._progress_at:
            allowed = max(self._timeouts.checkpoint, _GROWTH * self._longest_interval)
            if self.has_heartbeats:  # Between two guarded calls, the next one is starting up.
                allowed = max(allowed, self._timeouts.startup)
        return (now - self._progress_at) / allowed

    def _fault(self, status: Status, silent_for: float, idle_for: float) -> str | None:
        if status.error is not None:
            # After an error that is not the library's, other threads or exit handlers may still have work to do.
            allowed = self._timeouts.grace if status.exit_code else self._timeouts.step
            if idle_for > allowed:
                return f"the process did not exit after {status.error}"
        if status.phase is None:
            return None
        left = status.seconds_left
        if math.isinf(left):
            left = max(self._timeouts.step, self._timeouts.startup)
        if silent_for > max(left, SILENCE_SECONDS):
            return f"frozen or holding the GIL, in phase '{status.phase}'"
        if silent_for > left + max(self._timeouts.grace, SILENCE_SECONDS):
            return f"blocked where no error can be raised, in phase '{status.phase}'"
        return None

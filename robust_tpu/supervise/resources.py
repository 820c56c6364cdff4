"""Whether the host's memory or the model folder's disk is running out. No I/O."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from ..units import format_amount, format_seconds
from . import events

MEMORY, DISK = "host-memory", "disk-space"
_MIB = 1 << 20
_WINDOW_SECONDS, _SHORTEST_TREND_SECONDS, _SOON_SECONDS = 600.0, 60.0, 3600.0
_LEAST_GROWTH = 256 * _MIB
_FULL_DISK = _MIB


class _Reading(NamedTuple):
    at: float
    used: int
    free: int


class Gauge:
    """The readings of the last ten minutes."""

    def __init__(self) -> None:
        self.readings: collections.deque[_Reading] = collections.deque()

    def add(self, now: float, used: int, free: int) -> None:
        self.readings.append(_Reading(now, used, free))
        while now - self.readings[0].at > _WINDOW_SECONDS:
            self.readings.popleft()

    @property
    def is_growing(self) -> bool:
        """Whether its use has risen in each third of the time, which a buffer that has filled does not."""
        count = len(self.readings)
        if count < 4:
            return False
        marks = [self.readings[third * (count - 1) // 3].used for third in range(4)]
        growth = marks[-1] - marks[0]
        return growth > _LEAST_GROWTH and all(after - before > growth / 10 for before, after in zip(marks, marks[1:]))

    @property
    def seconds_left(self) -> float:
        if not self.is_growing or self.readings[-1].at - self.readings[0].at < _SHORTEST_TREND_SECONDS:
            return math.inf
        first, last = self.readings[0], self.readings[-1]
        return max(last.free, 0) * (last.at - first.at) / (last.used - first.used)


class Resources:
    def __init__(self) -> None:
        self._memory, self._disk = Gauge(), Gauge()
        self._usage: events.Usage | None = None
        self._space: events.DiskSpace | None = None

    def on_usage(self, usage: events.Usage, is_training: bool, now: float) -> None:
        """Memory grows during any start-up, so only training shows a trend."""
        if usage.free_memory is None or not usage.memory:
            return
        self._usage = usage
        if is_training:
            self._memory.add(now, usage.memory, usage.free_memory)

    def on_disk_space(self, space: events.DiskSpace, now: float) -> None:
        self._space = space
        self._disk.add(now, -space.free, space.free)

    @property
    def shortages(self) -> dict[str, str]:
        """The evidence, by code."""
        found = {MEMORY: self._memory_shortage(), DISK: self._disk_shortage()}
        return {code: text for code, text in found.items() if text is not None}

    @property
    def is_disk_full(self) -> bool:
        return self._space is not None and self._space.free < _FULL_DISK

    @property
    def memory_before_a_kill(self) -> str | None:
        """What suggests that a KILL was for lack of memory."""
        if not self._memory.is_growing:
            return self._memory_shortage()
        first, last = self._memory.readings[0], self._memory.readings[-1]
        return f"its memory had kept growing, from {_bytes(first.used)} to {_bytes(last.used)}"

    def _memory_shortage(self) -> str | None:
        if self._usage is None or self._usage.free_memory is None:
            return None
        used, free = self._usage.memory, max(self._usage.free_memory, 0)
        if self._memory.seconds_left < _SOON_SECONDS:
            soon = format_seconds(self._memory.seconds_left)
            return f"it uses {_bytes(used)} and keeps growing, so the last {_bytes(free)} will be gone in {soon}"
        return f"it uses {_bytes(used)}, and only {_bytes(free)} is left" if free < used / 20 else None

    def _disk_shortage(self) -> str | None:
        if self._space is None:
            return None
        free, needed = self._space.free, self._space.checkpoint
        if free < max(1.5 * needed, _FULL_DISK):
            return f"{_bytes(free)} is left, and a checkpoint takes {_bytes(needed)}"
        if self._disk.seconds_left < _SOON_SECONDS:
            return f"the last {_bytes(free)} will be gone in {format_seconds(self._disk.seconds_left)}"
        return None


def _bytes(amount: int) -> str:
    return format_amount(amount, "bytes")

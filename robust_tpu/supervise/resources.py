"""The command's use of the CPU, and whether the host's memory or the model folder's disk is running out. No I/O.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from ..units import format_amount, format_seconds
from . import events

# The codes of the two shortages.
MEMORY = "host-memory"
DISK = "disk-space"

_BUSY_SHARE = 0.1  # Of a core. Over a single second, a watchdog alone may use half of this.
_WINDOW_SECONDS = 600.0
_SHORTEST_TREND_SECONDS = 60.0
_SOON_SECONDS = 3600.0
_MIB = 1 << 20
_LEAST_GROWTH_BYTES = 256 * _MIB
_FULL_DISK_BYTES = _MIB  # A disk with less free space than this is full.


class CpuUse:
    """When the command last used the CPU, and which of its processes are stopped."""

    def __init__(self) -> None:
        self.busy_at = 0.0
        self.stopped_at: dict[int, float] = {}  # By process.
        self._cpu_seconds = 0.0
        self._read_at = 0.0

    def on_usage(self, usage: events.Usage, now: float) -> None:
        change = abs(usage.cpu_seconds - self._cpu_seconds)  # The total falls when a process ends.
        if change > _BUSY_SHARE * (now - self._read_at):
            self.busy_at = now
        self._cpu_seconds = usage.cpu_seconds
        self._read_at = now
        self.stopped_at = {pid: self.stopped_at.get(pid, now) for pid in usage.stopped}


class _Reading(NamedTuple):
    at: float
    used: int
    free: int


class _Trend:
    """How the use of the memory or the disk has changed in the last ten minutes."""

    def __init__(self) -> None:
        self.readings: collections.deque[_Reading] = collections.deque()

    def add(self, reading: _Reading) -> None:
        self.readings.append(reading)
        while reading.at - self.readings[0].at > _WINDOW_SECONDS:
            self.readings.popleft()

    @property
    def is_growing(self) -> bool:
        """Whether the use has risen in each third of the time. A buffer that has filled up shows no such rise."""
        count = len(self.readings)
        if count < 4:
            return False
        marks = [self.readings[third * (count - 1) // 3].used for third in range(4)]
        growth = marks[-1] - marks[0]
        rises = [after - before for before, after in zip(marks, marks[1:])]
        return growth > _LEAST_GROWTH_BYTES and min(rises) > growth / 10

    @property
    def seconds_left(self) -> float:
        """The time until nothing is free, if the growth goes on."""
        if not self.is_growing:
            return math.inf
        first = self.readings[0]
        last = self.readings[-1]
        seconds = last.at - first.at
        if seconds < _SHORTEST_TREND_SECONDS:
            return math.inf
        return max(last.free, 0) * seconds / (last.used - first.used)


class Resources:
    """The host's memory and the model folder's disk."""

    def __init__(self) -> None:
        self._memory = _Trend()
        self._disk = _Trend()
        self._last_memory: _Reading | None = None
        self._last_space: events.DiskSpace | None = None

    def on_usage(self, usage: events.Usage, is_training: bool, now: float) -> None:
        if usage.free_memory is None or not usage.memory:
            return
        self._last_memory = _Reading(now, used=usage.memory, free=usage.free_memory)
        if is_training:  # Memory grows during any start-up, so only training shows a trend.
            self._memory.add(self._last_memory)

    def on_disk_space(self, space: events.DiskSpace, now: float) -> None:
        self._last_space = space
        self._disk.add(_Reading(now, used=-space.free, free=space.free))  # Only differences in `used` matter.

    @property
    def shortages(self) -> dict[str, str]:
        """The evidence for each shortage, by its code."""
        found = {MEMORY: self._memory_shortage(), DISK: self._disk_shortage()}
        return {code: evidence for code, evidence in found.items() if evidence is not None}

    @property
    def is_disk_full(self) -> bool:
        return self._last_space is not None and self._last_space.free < _FULL_DISK_BYTES

    @property
    def sign_of_oom_kill(self) -> str | None:
        """What would suggest that a KILL now was for lack of memory."""
        if not self._memory.is_growing:
            return self._memory_shortage()
        first = self._memory.readings[0]
        last = self._memory.readings[-1]
        return f"its memory had kept growing, from {_bytes(first.used)} to {_bytes(last.used)}"

    def _memory_shortage(self) -> str | None:
        if self._last_memory is None:
            return None
        used = self._last_memory.used
        free = max(self._last_memory.free, 0)
        if self._memory.seconds_left < _SOON_SECONDS:
            soon = format_seconds(self._memory.seconds_left)
            return f"it uses {_bytes(used)} and keeps growing, so the last {_bytes(free)} will be gone in {soon}"
        if free < used / 20:
            return f"it uses {_bytes(used)}, and only {_bytes(free)} is left"
        return None

    def _disk_shortage(self) -> str | None:
        space = self._last_space
        if space is None:
            return None
        if space.free < max(1.5 * space.checkpoint, _FULL_DISK_BYTES):
            return f"{_bytes(space.free)} is left, and a checkpoint takes {_bytes(space.checkpoint)}"
        if self._disk.seconds_left < _SOON_SECONDS:
            return f"the last {_bytes(space.free)} will be gone in {format_seconds(self._disk.seconds_left)}"
        return None


def _bytes(amount: int) -> str:
    return format_amount(amount, "bytes")

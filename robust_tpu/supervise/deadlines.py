"""When an attempt has stalled, judged from outside. No I/O."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from ..base import causes
from ..base.deadline import Clock, Deadline
from ..base.heartbeat import Heartbeat
from ..units import format_seconds
from ..watch.streak import MAX_STALLS
from ..watch.timers import GROWTH
from .settings import RunSettings

SILENCE_SECONDS = 5.0  # Heartbeats come several times a second, but a watchdog pauses to diagnose a stall.


class Fault(NamedTuple):
    cause: causes.Cause
    text: str
    phase: str
    deadline: Deadline


class Deadlines:
    """While a process has an armed watchdog, its deadline holds. Otherwise some sign of progress must come in time."""

    def __init__(self, settings: RunSettings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self.heard: dict[int, tuple[Heartbeat, Deadline]] = {}  # By process: its last word, and its silence since.
        self.has_heartbeats = False
        self._progress = Deadline(settings.options.startup_timeout, clock)
        self._since_checkpoint: Deadline | None = None
        self._longest_interval = 0.0

    def hear(self, beat: Heartbeat) -> None:
        options = self._settings.options
        if beat.activity != (self.heard[beat.pid][0].activity if beat.pid in self.heard else 0):
            self._progress = Deadline(options.startup_timeout, self._clock)
        self.has_heartbeats |= beat.phase is not None
        left = options.slow_timeout if math.isinf(beat.seconds_left) else beat.seconds_left
        self.heard[beat.pid] = beat, Deadline(max(left, SILENCE_SECONDS), self._clock)

    def see_checkpoint(self) -> None:
        if self._since_checkpoint is not None:
            self._longest_interval = max(self._longest_interval, self._since_checkpoint.idle)
        timeout = max(self._settings.checkpoint_timeout, GROWTH * self._longest_interval)
        if self.has_heartbeats:  # Between two guarded calls, the next one is starting up.
            timeout = max(timeout, self._settings.options.startup_timeout)
        self._since_checkpoint = self._progress = Deadline(timeout, self._clock)

    def forget_ended(self, is_alive: Callable[[int], bool]) -> None:
        """A process that has ended is not frozen: the shell script that started it may go on."""
        self.heard = {pid: heard for pid, heard in self.heard.items() if is_alive(pid)}

    def overdue(self) -> Fault | None:
        """What is wrong, if the attempt must be ended now."""
        fault = next(filter(None, (self._fault(*heard) for heard in self.heard.values())), None)
        if fault is None and self.patience_used() > 1:
            text = f"{causes.NO_PROGRESS.text} for {format_seconds(self._progress.idle)}"
            return Fault(causes.NO_PROGRESS, text, "unwatched", self._progress)
        return fault

    def patience_used(self) -> float:
        """The share of the time allowed without a watchdog that has passed."""
        is_watched = any(beat.phase is not None for beat, _ in self.heard.values())
        return 0.0 if is_watched else self._progress.idle / self._progress.timeout

    def _fault(self, beat: Heartbeat, silence: Deadline) -> Fault | None:
        # After an error that is not the library's, other threads or exit handlers may still have work to do.
        allowed = self._settings.exit_timeout if beat.exit_code else self._settings.options.step_timeout
        if beat.error is not None and min(silence.idle, self._progress.idle) > allowed:
            return Fault(causes.UNKNOWN, f"the process did not exit after {beat.error}", "exit", silence)
        if beat.phase is None:
            return None
        faults = [
            (silence.expired, causes.FROZEN, causes.FROZEN.text),
            (beat.stalls >= MAX_STALLS, causes.UNKNOWN, f"{beat.stalls} stalls in a row were caught"),
            (
                silence.idle > beat.seconds_left + max(self._settings.exit_timeout, SILENCE_SECONDS),
                causes.NATIVE_CODE,
                "blocked where no error can be raised",
            ),
        ]
        found = (
            Fault(cause, f"{text}, in phase '{beat.phase}'", beat.phase, silence) for due, cause, text in faults if due
        )
        return next(found, None)

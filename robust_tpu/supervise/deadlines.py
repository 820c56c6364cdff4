"""When an attempt has stalled, judged from outside. No I/O."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from ..base import causes
from ..base.deadline import Clock, Deadline
from ..base.heartbeat import Heartbeat
from ..model_dir.status import HostStatus, Timing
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
    """While a process has an armed watchdog, its deadline holds. Otherwise some sign of life must come in time."""

    def __init__(self, settings: RunSettings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self.latest: dict[int, tuple[Heartbeat, Deadline]] = {}  # By process: its latest heartbeat, and the time since.
        self.has_heartbeats = False
        self.progress = Deadline(settings.options.startup_timeout, clock)
        self._since_file: Deadline | None = None
        self._longest_interval = 0.0

    @property
    def is_watched(self) -> bool:
        """Whether a watchdog keeps the deadline, or the command waits for another job and so has none."""
        beats = [beat for beat, _ in self.latest.values()]
        return any(beat.phase is not None for beat in beats) or {beat.waiting for beat in beats} == {True}

    def on_heartbeat(self, beat: Heartbeat) -> None:
        options = self._settings.options
        if beat.activity != (self.latest[beat.pid][0].activity if beat.pid in self.latest else 0):
            self.progress = Deadline(options.startup_timeout, self._clock)
        self.has_heartbeats |= beat.phase is not None
        left = options.slow_timeout if math.isinf(beat.seconds_left) else beat.seconds_left
        self.latest[beat.pid] = beat, Deadline(max(left, SILENCE_SECONDS), self._clock)

    def on_file_change(self, is_training: bool) -> None:
        """Unless the file shows that training is under way, it takes no time from start-up."""
        if self._since_file is not None and is_training:
            self._longest_interval = max(self._longest_interval, self._since_file.idle)
        timeout = max(self._settings.checkpoint_timeout, GROWTH * self._longest_interval)
        if self.has_heartbeats:  # Between two guarded calls, the next one is starting up.
            timeout = max(timeout, self._settings.options.startup_timeout)
        if not is_training:
            timeout = max(timeout, self.progress.timeout - self.progress.idle)
        self.progress = Deadline(timeout, self._clock)
        self._since_file = self.progress if is_training else self._since_file

    def on_remote_status(self, remote: HostStatus, has_stepped: bool) -> None:
        """A supervisor or an armed watchdog on the command's own machine keeps the deadline while it writes."""
        options = self._settings.options
        if has_stepped or remote.supervised or (remote.phase is not None and not remote.is_stepping):
            allowed = options.step_timeout if remote.is_stepping else options.slow_timeout
            self.progress = Deadline(allowed + Timing.of(self._settings.model_dir).silence, self._clock)
        elif remote.is_stepping and remote.idle < options.step_timeout:
            self.progress.restart()

    def forget(self, is_connected: Callable[[Heartbeat], bool]) -> None:
        """A process that has ended is not frozen: the shell script that started it may go on."""
        self.latest = {pid: entry for pid, entry in self.latest.items() if is_connected(entry[0])}

    def overdue(self) -> Fault | None:
        """What is wrong, if the attempt must be ended now."""
        fault = next(filter(None, (self._fault(*entry) for entry in self.latest.values())), None)
        if fault is None and self.share_of_deadline_used() > 1:
            text = f"{causes.NO_PROGRESS.text} for {format_seconds(self.progress.idle)}"
            return Fault(causes.NO_PROGRESS, text, "unwatched", self.progress)
        return fault

    def share_of_deadline_used(self) -> float:
        """The share of the time allowed without a watchdog that has passed."""
        return 0.0 if self.is_watched else self.progress.idle / self.progress.timeout

    def _fault(self, beat: Heartbeat, silence: Deadline) -> Fault | None:
        if beat.phase is None:
            return None
        if silence.expired:
            cause, text = causes.FROZEN, causes.FROZEN.text
        elif beat.stalls >= MAX_STALLS:
            cause, text = causes.UNKNOWN, f"{beat.stalls} stalls in a row were caught"
        elif silence.idle > beat.seconds_left + max(self._settings.exit_timeout, SILENCE_SECONDS):
            cause, text = causes.NATIVE_CODE, "blocked where no error can be raised"
            if beat.stall is not None and beat.cause != causes.UNKNOWN.code:
                return Fault(cause, beat.stall, beat.phase, silence)
        else:
            return None
        return Fault(cause, f"{text}, in phase '{beat.phase}'", beat.phase, silence)

"""From an attempt's heartbeats to what its status says: the phase, the rate, and where the time went. No I/O."""

from __future__ import annotations

import collections
from typing import Any

from ..base.messages import Heartbeat, Liveness, PhaseKind
from . import time_split
from .time_split import TimeSplit

STUCK_SECONDS = 1.0  # Short of any deadline, but long enough to tell a blocked host from a busy one.
_RATE_SECONDS = 30.0
_KINDS = {
    PhaseKind.STARTUP: time_split.STARTUP,
    PhaseKind.COMPILATION: time_split.COMPILATION,
    PhaseKind.INPUT: time_split.INPUT,
    PhaseKind.SAVING: time_split.SAVING,
    PhaseKind.OTHER_WORK: time_split.OTHER,
}
_KINDS_BEFORE_THE_STEPS = {
    None: time_split.STARTUP,
    PhaseKind.OTHER_WORK: time_split.STARTUP,
    PhaseKind.UNKNOWN: time_split.STARTUP,
    PhaseKind.FIRST_STEP: time_split.COMPILATION,
}


class Rate:
    """How fast a count has grown in the last half minute, or between its last two values."""

    def __init__(self) -> None:
        self._readings: collections.deque[tuple[float, int]] = collections.deque(maxlen=1000)

    @property
    def per_second(self) -> float | None:
        if len(self._readings) < 2:
            return None
        (began, first), (ended, last) = self._readings[0], self._readings[-1]
        return (last - first) / (ended - began) if ended > began else None

    def add(self, count: int | None, now: float) -> None:
        readings = self._readings
        if count is None or (readings and count == readings[-1][1]):
            return
        if readings and count < readings[-1][1]:
            readings.clear()
        readings.append((now, count))
        while len(readings) > 2 and now - readings[0][0] > _RATE_SECONDS:
            readings.popleft()


class Vitals:
    """Steps up to `reached` were made by an earlier attempt. Times are seconds from the start of this one."""

    def __init__(self, reached: int | None = None) -> None:
        self.beat = Heartbeat(0)  # The latest of the process that trains.
        self.step: int | None = None
        self.step_rate, self._call_rate = Rate(), Rate()
        self.moved_at = self.heard_at = 0.0
        self.began_at: float | None = None  # When heartbeats or files first showed training.
        self._has_stepped = self._has_stalled = False
        self._last_armed = Liveness()
        self._reached = reached
        self._split = TimeSplit()
        self._counted_until = self._stepping_at = 0.0

    @property
    def stall_code(self) -> str | None:
        return self.beat.liveness.cause if self._has_stalled else None

    @property
    def is_still_starting(self) -> bool:
        """Whether a watchdog has seen only start-up, and no training."""
        last = self._last_armed
        is_starting = last.phase_kind in (PhaseKind.STARTUP, PhaseKind.COMPILATION, PhaseKind.FIRST_STEP)
        return is_starting and not self._has_stepped and last.idle > STUCK_SECONDS

    def last_work(self, now: float) -> Liveness:
        """The current phase, or else the one that the script was in when it stalled, failed or ended."""
        beat = self.beat
        is_ending = beat.failure or beat.lifecycle.held_by or self._has_stalled or now - self.moved_at < STUCK_SECONDS
        return self._last_armed if is_ending else beat.liveness

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        new, old = beat.liveness, self.beat.liveness
        is_helper = beat.pid != self.beat.pid and new.phase is None and new.step is None
        if is_helper and (old.phase is not None or old.step is not None):
            return
        self._catch_up(now)
        self.beat, self.heard_at = beat, now
        if new.stalls > old.stalls or new.step != old.step:  # A script may catch the error, and go on.
            self._has_stalled = new.stalls > old.stalls
        if new.phase is not None:
            self._last_armed = new
        if new.has_deadline and not self._has_stalled:
            self.moved_at = now - new.idle
        if new.step is not None:
            self.on_step(new.step, now)
        self._call_rate.add(new.calls, now)
        self._has_stepped |= new.phase_kind is PhaseKind.STEP or new.step != new.first_step
        if self.began_at is None and self._has_stepped:
            self.began_at = now

    def on_step(self, step: int, now: float) -> None:
        self.step = step
        self.step_rate.add(step, now)

    def on_file_change(self, is_training: bool, now: float) -> None:
        if self.beat.liveness.phase is None:
            self._catch_up(now)
            self.moved_at = now
            if self.began_at is None and is_training:
                self.began_at = now

    def end_in_stall(self, now: float) -> None:
        self._catch_up(now)
        self._split.relabel_last(now - self.moved_at, time_split.STALLS)

    def fields(self, now: float) -> dict[str, Any]:
        """The fields to copy into a HostStatus."""
        self._catch_up(now)
        liveness, lifecycle = self.beat.liveness, self.beat.lifecycle
        return {
            "phase": liveness.phase,
            "step": self.step,
            "first_step": liveness.first_step,
            "trained": lifecycle.trained,
            "wait_share": liveness.wait_share,
            "rate": self.step_rate.per_second,
            "call_rate": self._call_rate.per_second if self.step is None else None,
            "idle": round(now - self.moved_at, 1),
            "between_steps": round(now - self._stepping_at, 1),
            "script_ended": lifecycle.held_by is not None and liveness.phase is None,
            "stall_code": self.stall_code,
            "split": self._split.totals(),
            "spans": self._split.spans(),
        }

    def _catch_up(self, now: float) -> None:
        seconds, self._counted_until = now - self._counted_until, now
        liveness = self.beat.liveness
        if liveness.is_stepping:
            self._stepping_at = now
        if liveness.is_stepping and liveness.input_share is not None:
            waited = seconds * liveness.input_share
            self._split.add(time_split.INPUT, waited)
            self._split.add(self._step_kind(), seconds - waited)
        else:
            self._split.add(self._kind(), seconds)

    def _kind(self) -> str:
        liveness = self.beat.liveness
        if self.began_at is None and liveness.phase_kind in _KINDS_BEFORE_THE_STEPS:
            return _KINDS_BEFORE_THE_STEPS[liveness.phase_kind]
        if liveness.phase_kind is None:  # With no heartbeats at all, only files show the steps.
            return time_split.OTHER if liveness.activity else time_split.STEPS
        return _KINDS.get(liveness.phase_kind) or self._step_kind()

    def _step_kind(self) -> str:
        is_redone = self.step is not None and self._reached is not None and self.step < self._reached
        return time_split.REDONE if is_redone else time_split.STEPS

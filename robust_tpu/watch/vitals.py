"""From an attempt's heartbeats to what its status says: the phase, the rate, and where the time went. No I/O."""

from __future__ import annotations

import collections
import re
from typing import Any

from ..base.deadline import Clock
from ..base.heartbeat import Heartbeat
from . import time_split
from .time_split import TimeSplit
from .timers import FIRST_STEP

_RATE_SECONDS = 30.0  # The rate is that of the steps in this long, or of the last two.
# Users name phases too. Any other name is a part of a step.
_KINDS = {
    re.compile("checkpoint|sav(e|ing)"): time_split.SAVING,
    re.compile("compil"): time_split.COMPILATION,
    re.compile("^input$"): time_split.INPUT,
    re.compile("^(startup|session creation|recovery)$"): time_split.STARTUP,
    re.compile("eval|valid|^(script|end|close|run)$"): time_split.OTHER,
}


class Vitals:
    """Steps up to `reached` were made by the attempt before. Times are those of `clock`, which starts at 0."""

    def __init__(self, clock: Clock, reached: int | None = None) -> None:
        self.beat = Heartbeat(0)  # The latest of the process that trains.
        self._clock, self._reached = clock, reached
        self._split = TimeSplit()
        self._steps: collections.deque[tuple[float, int]] = collections.deque(maxlen=1000)
        self._counted_until = self._stepping_at = self._moved_at = self._heard_at = 0.0
        self._has_begun = self.has_stalled = False

    @property
    def idle(self) -> float:
        return self._clock() - self._moved_at

    @property
    def silence(self) -> float:
        return self._clock() - self._heard_at

    @property
    def rate(self) -> float | None:
        if len(self._steps) < 2:
            return None
        (began, first), (ended, last) = self._steps[0], self._steps[-1]
        return (last - first) / (ended - began) if ended > began else None

    def on_heartbeat(self, beat: Heartbeat) -> None:
        is_helper = beat.pid != self.beat.pid and beat.phase is None and beat.step is None
        if is_helper and (self.beat.phase is not None or self.beat.step is not None):
            return
        self.catch_up()
        now = self._heard_at = self._clock()
        if beat.stalls > self.beat.stalls or beat.step != self.beat.step:  # A script may catch the error, and go on.
            self.has_stalled = beat.stalls > self.beat.stalls
        if beat.phase is not None and not self.has_stalled:
            self._moved_at = now - beat.idle
        if beat.step is not None and beat.step != self.beat.step:
            self._add_step(now, beat.step)
        self._has_begun |= beat.phase == "step" or beat.step != beat.first_step
        self.beat = beat

    def on_file_change(self, is_training: bool) -> None:
        if self.beat.phase is None:
            self.catch_up()
            self._moved_at = self._clock()
            self._has_begun |= is_training

    def catch_up(self) -> None:
        now, kind = self._clock(), self._kind()
        seconds, self._counted_until = now - self._counted_until, now
        is_stepping = self.beat.phase in ("step", "input")
        self._stepping_at = now if is_stepping else self._stepping_at
        is_step = is_stepping and self.beat.input_share is not None
        waited = seconds * (self.beat.input_share or 0.0) if is_step else 0.0
        self._split.add(time_split.INPUT, waited)
        self._split.add(self._step_kind() if is_step else kind, seconds - waited)

    def end_in_stall(self) -> None:
        self.catch_up()
        self._split.relabel_last(self.idle, time_split.STALLS)

    def fields(self) -> dict[str, Any]:
        """The fields to copy into a HostStatus."""
        self.catch_up()
        beat = self.beat
        return {
            **{name: getattr(beat, name) for name in ("phase", "step", "first_step", "trained", "wait_share")},
            "rate": self.rate,
            "idle": round(self.idle, 1),
            "between_steps": round(self._counted_until - self._stepping_at, 1),
            "script_ended": beat.held_by is not None and beat.phase is None,
            "stall_code": beat.cause if self.has_stalled else None,
            "split": self._split.totals(),
            "spans": self._split.spans(),
        }

    def _add_step(self, now: float, step: int) -> None:
        if self._steps and step < self._steps[-1][1]:
            self._steps.clear()
        self._steps.append((now, step))
        while len(self._steps) > 2 and now - self._steps[0][0] > _RATE_SECONDS:
            self._steps.popleft()

    def _kind(self) -> str:
        phase = self.beat.phase
        if phase is None and self._has_begun:  # With no heartbeats at all, only checkpoints show the steps.
            return time_split.OTHER if self.beat.activity else time_split.STEPS
        if not self._has_begun and phase in (None, "script", "first steps", FIRST_STEP):
            return time_split.COMPILATION if phase == FIRST_STEP else time_split.STARTUP
        return next((kind for pattern, kind in _KINDS.items() if pattern.search(str(phase))), self._step_kind())

    def _step_kind(self) -> str:
        is_redone = self.beat.step is not None and self._reached is not None and self.beat.step < self._reached
        return time_split.REDONE if is_redone else time_split.STEPS

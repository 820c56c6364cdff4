"""From an attempt's heartbeats to what its status says: the phase, the rate, and where the time went. No I/O."""

from __future__ import annotations

import collections
import math
import statistics
from typing import Any

from ..base.messages import Heartbeat, Liveness, Occupation, PhaseKind
from . import time_split
from .course import Course
from .time_split import TimeSplit
from .timers import GROWTH, STEP

STUCK_SECONDS = 1.0  # Short of any deadline, but long enough to tell a blocked host from a busy one.
_RATE_SECONDS = 30.0
_STALE_SECONDS = 10.0  # A rate stands for at least this long after the last step.
_AFTER_TRAINING_SECONDS = 0.3
_STARTING = (PhaseKind.STARTUP, PhaseKind.COMPILATION, PhaseKind.FIRST_STEP)
_KINDS = {
    PhaseKind.STARTUP: time_split.STARTUP,
    PhaseKind.COMPILATION: time_split.COMPILATION,
    PhaseKind.SAVING: time_split.SAVING,
    PhaseKind.OTHER_WORK: time_split.OTHER,
}
_KINDS_BEFORE_THE_STEPS = {
    None: time_split.STARTUP,
    PhaseKind.OTHER_WORK: time_split.STARTUP,
    PhaseKind.UNKNOWN: time_split.STARTUP,
    PhaseKind.FIRST_STEP: time_split.COMPILATION,
    PhaseKind.INPUT: time_split.INPUT,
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

    def current(self, now: float) -> float | None:
        """None once the count has stood still for much longer than usual."""
        if self._readings and now - self._readings[-1][0] > _STALE_SECONDS:
            times = [moment for moment, _ in self._readings]
            longest = max((after - before for before, after in zip(times, times[1:])), default=0.0)
            if now - times[-1] > GROWTH * longest:
                return None
        return self.per_second

    def add(self, count: int | None, now: float) -> None:
        readings = self._readings
        if count is None or (readings and count == readings[-1][1]):
            return
        if readings and count < readings[-1][1]:
            readings.clear()
        readings.append((now, count))
        while len(readings) > 2 and now - readings[0][0] > _RATE_SECONDS:
            readings.popleft()


class Gaps:
    """The recent times from one sign of progress in the steps to the next."""

    def __init__(self) -> None:
        self._recent: collections.deque[float] = collections.deque(maxlen=200)

    def add(self, seconds: float) -> None:
        self._recent.append(seconds)

    def is_unheard_of(self, seconds: float) -> bool:
        """A long gap that recurs may be a wait for many steps that the device has queued."""
        return seconds > STUCK_SECONDS and len(self._recent) > 2 and seconds > GROWTH * sorted(self._recent)[-2]

    def is_unusual(self, seconds: float) -> bool:
        return seconds > STUCK_SECONDS and len(self._recent) > 2 and seconds > 5 * statistics.median(self._recent)


class Vitals:
    """Times are seconds from the start of the attempt.

    Time in the steps is booked only once progress has followed it. Until then it may turn out to be a hang.
    """

    def __init__(self) -> None:
        self.beat = Heartbeat(0)  # The latest of the process that trains.
        self.step: int | None = None
        self.loss: float | None = None
        self.step_rate, self._call_rate = Rate(), Rate()
        self.moved_at = self.heard_at = 0.0
        self.began_at: float | None = None  # When heartbeats or files first showed training.
        self._has_stepped = self._has_stalled = False
        self._last_armed = Liveness()
        self._split, self._course, self._gaps = TimeSplit(), Course(), Gaps()
        self._counted_until = self._stepping_at = 0.0
        self._unbooked = 0.0
        self._in_steps = self._in_input = 0.0  # Under the current watchdog, whose share of input covers just those.
        self._measured = self._unmeasured = 0.0  # The steps' time, by whether their wait for input is known.

    @property
    def stall_code(self) -> str | None:
        return self.beat.liveness.cause if self._has_stalled else None

    @property
    def is_still_starting(self) -> bool:
        """Whether a watchdog has seen only start-up, and no training."""
        last = self._last_armed
        return last.phase_kind in _STARTING and not self._has_stepped and last.idle > STUCK_SECONDS

    def last_work(self, now: float) -> Liveness:
        """The current phase, or else the one that the script was in when it stalled, failed or ended."""
        beat, last = self.beat, self._last_armed
        is_ending = beat.failure or beat.lifecycle.held_by or self._has_stalled or now - self.moved_at < STUCK_SECONDS
        if not is_ending:
            return beat.liveness
        has_outrun_the_samples = last.phase_kind in _STARTING and beat.liveness.step not in (last.step, last.first_step)
        is_mislabelled = has_outrun_the_samples or (last.phase_kind is PhaseKind.STARTUP and self._has_stepped)
        return last._replace(phase=STEP, phase_kind=PhaseKind.STEP) if is_mislabelled else last

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        new, old = beat.liveness, self.beat.liveness
        is_helper = beat.pid != self.beat.pid and new.phase is None and new.step is None
        if is_helper and (old.phase is not None or old.step is not None):
            return
        self._catch_up(now)
        self._settle(new)
        self.beat, self.heard_at = beat, now
        if new.stalls > old.stalls or new.step != old.step:  # A script may catch the error, and go on.
            self._has_stalled = new.stalls > old.stalls
        if new.phase is not None:
            self._last_armed = new
        if new.has_deadline and not self._has_stalled:
            self.moved_at = now - new.idle
        if new.step is not None:
            self.on_step(new.step, now, new.first_step)
        if beat.losses.finite or beat.losses.is_nan:
            self.loss = math.nan if beat.losses.is_nan else beat.losses.value
        self._call_rate.add(new.calls, now)
        self._has_stepped |= new.phase_kind is PhaseKind.STEP or new.step != new.first_step
        if self.began_at is None and self._has_stepped:
            self.began_at = now

    def on_step(self, step: int, now: float, first: int | None = None) -> None:
        self.step = step
        self.step_rate.add(step, now)
        self._course.add_step(step, now, first)

    def on_file_change(self, is_training: bool, now: float) -> None:
        if self.beat.liveness.phase is None:
            self._catch_up(now)
            self.moved_at = now
            if self.began_at is None and is_training:
                self.began_at = now

    def on_checkpoint(self, now: float) -> None:
        self._catch_up(now)
        self._course.unsaved_seconds = 0.0

    def end_in_stall(self, now: float) -> None:
        self._catch_up(now)
        steps = self._split.totals().get(time_split.STEPS, 0.0)
        self._split.relabel_last(now - self.moved_at - self._unbooked, time_split.STALLS)
        self._course.add_seconds(self._split.totals().get(time_split.STEPS, 0.0) - steps)
        self._split.add(time_split.STALLS, self._unbooked)
        self._unbooked = 0.0

    def fields(self, now: float) -> dict[str, Any]:
        """The fields to copy into a HostStatus."""
        self._catch_up(now)
        liveness, lifecycle = self.beat.liveness, self.beat.lifecycle
        is_idle = self._has_stalled or self._gaps.is_unheard_of(self._unbooked)
        split = self._split.followed_by(time_split.STALLS if is_idle else self._kind_of_gap(), self._unbooked)
        has_loss = self.loss is not None and math.isfinite(self.loss)
        return {
            "phase": liveness.phase,
            "step": self.step,
            "first_step": liveness.first_step,
            "trained": lifecycle.trained,
            "wait_share": liveness.wait_share,
            "rate": self.step_rate.current(now),
            "call_rate": self._call_rate.current(now) if self.step is None else None,
            "loss": self.loss if has_loss else None,
            "loss_is_nan": self.loss is not None and not has_loss,
            "idle": round(now - self.moved_at, 1),
            "silent": round(now - self.heard_at, 1) if liveness.phase is not None else None,
            "between_steps": round(now - self._stepping_at, 1),
            "script_ended": lifecycle.held_by is not None and liveness.phase is None,
            "stall_code": self.stall_code,
            "split": split.totals(),
            "spans": split.spans(),
            "unmeasured": self._unmeasured_kinds(),
            "course": self._course.to_record(),
        }

    def _catch_up(self, now: float) -> None:
        seconds, self._counted_until = now - self._counted_until, now
        liveness, kind = self.beat.liveness, self._kind()
        if liveness.is_stepping:
            self._stepping_at = now
        if kind == time_split.STEPS and liveness.phase is not None:
            self._unbooked += seconds
        else:
            self._book(kind, seconds)

    def _kind(self) -> str:
        liveness = self.beat.liveness
        if self.began_at is None and liveness.phase_kind in _KINDS_BEFORE_THE_STEPS:
            return _KINDS_BEFORE_THE_STEPS[liveness.phase_kind]
        if liveness.phase_kind is None:  # With no heartbeats at all, only files show the steps.
            return time_split.OTHER if liveness.activity else time_split.STEPS
        return _KINDS.get(liveness.phase_kind, time_split.STEPS)

    def _settle(self, new: Liveness) -> None:
        """Book the time in the steps so far, if this heartbeat shows what it was."""
        old = self.beat.liveness
        has_moved = (new.step, new.calls) != (old.step, old.calls) or new.idle < old.idle
        if new.stalls > old.stalls:
            self._book(time_split.STALLS, self._unbooked)
        elif self._unbooked and (has_moved or new.phase_kind is not old.phase_kind):
            self._book_gap(new.input_share if new.phase is not None else old.input_share)
        else:
            return
        self._unbooked = 0.0
        if new.phase is None:
            self._in_steps = self._in_input = 0.0

    def _book_gap(self, input_share: float | None) -> None:
        seconds, kind = self._unbooked, self._kind_of_gap()
        self._gaps.add(seconds)
        self._in_steps += seconds
        waited = seconds if kind == time_split.INPUT else 0.0
        if kind == time_split.STEPS and input_share is None:
            self._unmeasured += seconds
        elif kind == time_split.STEPS:
            self._measured += seconds
            waited = min(max((input_share or 0.0) * self._in_steps - self._in_input, 0.0), seconds)
        self._in_input += waited
        self._book(time_split.INPUT, waited)
        self._book(kind, seconds - waited)

    def _kind_of_gap(self) -> str:
        """A gap is part of a step unless it is long, and the script was seen to be doing something else."""
        seconds, liveness = self._unbooked, self.beat.liveness
        if self.beat.lifecycle.trained and seconds > _AFTER_TRAINING_SECONDS:
            return time_split.OTHER
        if liveness.phase_kind is PhaseKind.INPUT and liveness.input_share is None:
            return time_split.INPUT
        if self._gaps.is_unusual(seconds):
            if liveness.occupation == Occupation.INPUT or liveness.phase_kind is PhaseKind.INPUT:
                return time_split.INPUT
            if liveness.occupation == Occupation.HOST or liveness.paused:
                return time_split.OTHER
        return time_split.OTHER if self._gaps.is_unheard_of(seconds) else time_split.STEPS

    def _book(self, kind: str, seconds: float) -> None:
        self._split.add(kind, seconds)
        if kind == time_split.STEPS:
            self._course.add_seconds(seconds)

    def _unmeasured_kinds(self) -> list[str]:
        if self._last_armed.phase is None:
            return [] if self.began_at is None else [time_split.COMPILATION, time_split.INPUT, time_split.SAVING]
        return [time_split.INPUT] if self._unmeasured > self._measured else []

"""From an attempt's heartbeats to what its status says: the phase, the rate, and where the time went. No I/O.

All times are seconds from the start of the attempt.
"""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

from ..base.messages import Heartbeat, Liveness, PhaseKind
from . import time_split
from .inferred_deadline import GROWTH
from .time_split import STUCK_SECONDS, TimeBook
from .timers import STEP

_RATE_SECONDS = 30.0
_STALE_SECONDS = 10.0  # A rate stands for at least this long after the last step.
_MAX_POINTS = 32
_STARTING_KINDS = (PhaseKind.STARTUP, PhaseKind.COMPILATION, PhaseKind.FIRST_STEP)


class Vitals:
    """What is known of one attempt's progress."""

    def __init__(self) -> None:
        self.beat = Heartbeat(0)  # The latest of the process that trains.
        self.heard_at = 0.0  # When that came.
        self.moved_at = 0.0  # When there was last any progress.
        self.began_at: float | None = None  # When heartbeats or files first showed training.
        self.step: int | None = None
        self.loss: float | None = None
        self.step_rate = Rate()

        self._call_rate = Rate()
        self._has_stepped = False
        self._has_stalled = False  # And no step has followed.
        self._stepping_at = 0.0  # When it was last in a step, or waiting for a step's input.
        self._last_armed = Liveness()  # The latest that had a phase.
        self._course = Course()
        self._time_book = TimeBook(on_step_seconds=self._course.add_seconds)

    @property
    def stall_code(self) -> str | None:
        return self.beat.liveness.cause if self._has_stalled else None

    @property
    def is_still_starting(self) -> bool:
        """Whether a watchdog has seen only start-up, and no training."""
        last = self._last_armed
        return last.phase_kind in _STARTING_KINDS and not self._has_stepped and last.idle > STUCK_SECONDS

    def last_work(self, now: float) -> Liveness:
        """The current phase, or else the one that the script was in when it stalled, failed or ended."""
        has_failed = self.beat.failure is not None or self._has_stalled
        has_just_moved = now - self.moved_at < STUCK_SECONDS
        if not (has_failed or self.beat.lifecycle.held_by or has_just_moved):
            return self.beat.liveness
        if self._is_last_phase_out_of_date():
            return self._last_armed._replace(phase=STEP, phase_kind=PhaseKind.STEP)
        return self._last_armed

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        if self._is_from_a_helper(beat):
            return
        old = self.beat.liveness
        new = beat.liveness
        self._catch_up(now)
        self._time_book.book_gap_if_over(self.beat, new)
        self.beat = beat
        self.heard_at = now

        if new.stalls > old.stalls:
            self._has_stalled = True
        elif new.step != old.step:  # A script may catch the error, and go on.
            self._has_stalled = False
        if new.phase is not None:
            self._last_armed = new
        if new.has_deadline and not self._has_stalled:
            self.moved_at = now - new.idle
        self._record_progress(new, now)

        if beat.losses.is_nan:
            self.loss = math.nan
        elif beat.losses.finite:
            self.loss = beat.losses.value

    def on_step(self, step: int, now: float, first: int | None = None) -> None:
        self.step = step
        self.step_rate.add(step, now)
        self._course.add_step(step, now, first)

    def on_file_change(self, is_training: bool, now: float) -> None:
        """Files count as progress only while no watchdog is armed."""
        if self.beat.liveness.phase is not None:
            return
        self._catch_up(now)
        self.moved_at = now
        if self.began_at is None and is_training:
            self.began_at = now

    def on_checkpoint(self, now: float) -> None:
        self._catch_up(now)
        self._course.unsaved_seconds = 0.0

    def end_in_stall(self, now: float) -> None:
        """Book the time since the last progress as a stall."""
        self._catch_up(now)
        self._time_book.end_in_stall(idle=now - self.moved_at)

    def fields(self, now: float) -> dict[str, Any]:
        """Count the time until `now`, and return the fields to copy into a HostStatus."""
        self._catch_up(now)
        liveness = self.beat.liveness
        lifecycle = self.beat.lifecycle
        is_armed = liveness.phase is not None
        silent = round(now - self.heard_at, 1) if is_armed else None
        call_rate = self._call_rate.current(now) if self.step is None else None
        loss_is_nan = self.loss is not None and not math.isfinite(self.loss)
        finite_loss = None if loss_is_nan else self.loss
        split = self._time_book.split(self.beat, self._has_stalled)
        return {
            "phase": liveness.phase,
            "step": self.step,
            "first_step": liveness.first_step,
            "trained": lifecycle.trained,
            "wait_share": liveness.wait_share,
            "rate": self.step_rate.current(now),
            "call_rate": call_rate,
            "loss": finite_loss,
            "loss_is_nan": loss_is_nan,
            "idle": round(now - self.moved_at, 1),
            "silent": silent,
            "between_steps": round(now - self._stepping_at, 1),
            "script_ended": lifecycle.held_by is not None and not is_armed,
            "stall_code": self.stall_code,
            "split": split.totals(),
            "spans": split.spans(),
            "unmeasured": self._unmeasured_kinds(),
            "course": self._course.to_record(),
        }

    def _is_from_a_helper(self, beat: Heartbeat) -> bool:
        """Whether it comes from a process that does not train, while another one does."""
        return beat.pid != self.beat.pid and not _shows_training(beat.liveness) and _shows_training(self.beat.liveness)

    def _is_last_phase_out_of_date(self) -> bool:
        """Whether the last phase says that the script is starting, although it has made steps."""
        last = self._last_armed
        if last.phase_kind is PhaseKind.STARTUP and self._has_stepped:
            return True
        # Phases are sampled, and a fast script may make steps between two samples.
        has_stepped_since = self.beat.liveness.step not in (last.step, last.first_step)
        return last.phase_kind in _STARTING_KINDS and has_stepped_since

    def _record_progress(self, liveness: Liveness, now: float) -> None:
        if liveness.step is not None:
            self.on_step(liveness.step, now, liveness.first_step)
        self._call_rate.add(liveness.calls, now)
        if liveness.phase_kind is PhaseKind.STEP or liveness.step != liveness.first_step:
            self._has_stepped = True
        if self.began_at is None and self._has_stepped:
            self.began_at = now

    def _catch_up(self, now: float) -> None:
        if self.beat.liveness.is_stepping:
            self._stepping_at = now
        self._time_book.count_until(now, self.beat.liveness, steps_have_begun=self.began_at is not None)

    def _unmeasured_kinds(self) -> list[str]:
        """The kinds of time that could not be told from the steps."""
        was_ever_armed = self._last_armed.phase is not None
        if was_ever_armed and self._time_book.is_input_mostly_unmeasured:
            return [time_split.INPUT]
        if not was_ever_armed and self.began_at is not None:
            return [time_split.COMPILATION, time_split.INPUT, time_split.SAVING]
        return []


def _shows_training(liveness: Liveness) -> bool:
    return liveness.phase is not None or liveness.step is not None


class _Point(NamedTuple):
    """The value of a count, such as the step, at some time."""

    time: float
    value: int


class Rate:
    """How fast a count has grown in the last half minute, or between its last two values."""

    def __init__(self) -> None:
        self._points: collections.deque[_Point] = collections.deque(maxlen=1000)

    @property
    def per_second(self) -> float | None:
        if len(self._points) < 2:
            return None
        first = self._points[0]
        last = self._points[-1]
        if last.time <= first.time:
            return None
        return (last.value - first.value) / (last.time - first.time)

    def current(self, now: float) -> float | None:
        """The rate, or None once the count has stood still for much longer than usual."""
        if not self._points:
            return None
        idle = now - self._points[-1].time
        if idle > _STALE_SECONDS and idle > GROWTH * self._longest_interval():
            return None
        return self.per_second

    def add(self, count: int | None, now: float) -> None:
        points = self._points
        if count is None:
            return
        if points and count == points[-1].value:
            return
        if points and count < points[-1].value:
            points.clear()
        points.append(_Point(now, count))
        while len(points) > 2 and now - points[0].time > _RATE_SECONDS:
            points.popleft()

    def _longest_interval(self) -> float:
        times = [point.time for point in self._points]
        return max((later - earlier for earlier, later in zip(times, times[1:])), default=0.0)


class Course:
    """How an attempt's step moved over time, in a fixed amount of memory.

    A count is a run of steps that does not fall. Each fold or trial has its own.
    """

    def __init__(self) -> None:
        self.unsaved_seconds = 0.0  # Of steps, since the last checkpoint was seen.
        self._count_from: int | None = None  # The step at which the current count began.
        self._count_seconds = 0.0  # Of steps, in the current count.
        self._latest: _Point | None = None
        self._points: list[_Point] = []
        self._spacing = 0.5  # The least seconds between two points. It doubles when there are too many.

    def add_step(self, step: int, now: float, first: int | None) -> None:
        previous = self._latest
        if previous is None:
            self._count_from = step if first is None else min(first, step)
        elif step == previous.value:
            return
        else:
            if step < previous.value:
                self._count_from = step
                self._count_seconds = 0.0
            if now - previous.time >= self._spacing:  # The step has stood still, so keep the point where it stopped.
                self._add_point(previous, spacing=1e-3)

        self._latest = _Point(round(now, 2), step)
        self._add_point(self._latest, self._spacing)

    def add_seconds(self, seconds: float) -> None:
        """Add time in the steps. It is negative if some has turned out to be a stall."""
        self._count_seconds = max(self._count_seconds + seconds, 0.0)
        self.unsaved_seconds = max(self.unsaved_seconds + seconds, 0.0)

    def to_record(self) -> dict[str, Any]:
        points = list(self._points)
        if self._latest is not None and points[-1] != self._latest:
            points.append(self._latest)
        return {
            "points": [tuple(point) for point in points],
            "count_from": self._count_from,
            "count_seconds": round(self._count_seconds, 3),
            "unsaved_seconds": round(self.unsaved_seconds, 3),
        }

    def _add_point(self, point: _Point, spacing: float) -> None:
        if self._points and point.time - self._points[-1].time < spacing:
            return
        self._points.append(point)
        if len(self._points) > _MAX_POINTS:
            self._points = self._points[::2]
            self._spacing *= 2

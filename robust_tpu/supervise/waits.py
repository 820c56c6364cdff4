"""`--step-timeout auto`: how long this job's steps, saves and start-ups take, and the deadlines that follow. No I/O.

Ending an attempt at such a deadline is an early restart. It may be a mistake, so the job then gets the fixed deadlines
until it has saved past that point. If the wait was a healthy one, it now runs to its end, and widens the deadline.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..base.messages import Liveness, PhaseKind
from ..model_dir.attempts import Attempt, Outcome

STEP, SAVE, STARTUP, SILENCE = "step", "save", "start-up", "silence"
_REMEMBERED_ATTEMPTS = 20
_EARLY_IN_A_ROW = 3  # Healthy waits may come at random too, so after this many early restarts one is seen through.
_SAVES_TO_PASS = 2  # The first after a restart may be of a step before the one in doubt.
_MOST_STEPS_AT_ONCE = 10  # A loop on the device makes many steps, but is only one wait.
_MOST_LOST_BEATS = 3


class _Rule(NamedTuple):
    factor: float  # Times the longest wait seen.
    floor: float
    enough: int  # So many must have been seen.


_RULES = {STEP: _Rule(5, 60, 30), SAVE: _Rule(5, 120, 2), STARTUP: _Rule(3, 300, 2), SILENCE: _Rule(5, 0, 0)}


class Seen(NamedTuple):
    times: int = 0
    longest: float = 0.0

    def plus(self, other: Seen) -> Seen:
        return Seen(self.times + other.times, max(self.longest, other.longest))


class Waits:
    """Times are seconds from the attempt's start."""

    def __init__(self, past: Sequence[Attempt]) -> None:
        self.seen: dict[str, Seen] = {}  # In this attempt.
        self.kind: str | None = None  # That of the current wait, if it is a step or a save.
        self.since = 0.0
        self.has_outlasted = False  # A healthy wait has been longer than its deadline.
        self._all: dict[str, Seen] = {}
        for attempt in past[-_REMEMBERED_ATTEMPTS:]:
            for kind, seen in attempt.waits.items():
                self._all[kind] = self._all.get(kind, Seen()).plus(Seen(*seen))
        self._unconfirmed: dict[str, float] = {}  # Waits are known to be healthy only once a step or a save follows.
        self._last, self._heard_at = Liveness(), 0.0
        self._has_started = False
        self._doubtful_step, self._saves_due = _point_in_doubt(past)
        self._sees_one_through = _early_in_a_row(past) >= _EARLY_IN_A_ROW

    def deadline(self, kind: str) -> float:
        """Infinite until enough has been seen."""
        rule, seen = _RULES[kind], self._all.get(kind, Seen())
        return max(rule.factor * seen.longest, rule.floor) if seen.times >= rule.enough else math.inf

    @property
    def allows_early_restart(self) -> bool:
        return self._saves_due <= 0 and (self.has_outlasted or not self._sees_one_through)

    def on_heartbeat(self, liveness: Liveness, has_started: bool, now: float) -> None:
        last, kind = self._last, _kind_of(liveness) if has_started else None
        has_counted = (liveness.step, liveness.calls) != (last.step, last.calls)
        has_moved = has_counted or liveness.idle < last.idle
        if has_started and not self._has_started:
            self._has_started = True
            self._add(STARTUP, Seen(1, now))
        if has_moved or kind != self.kind:
            self._end_wait(now if liveness.activity - last.activity <= _MOST_LOST_BEATS else self._heard_at)
            self.since = now
        if liveness.stalls > last.stalls or liveness.stall is not None or last.stall is not None:
            self._unconfirmed.clear()
            self.since = now
        elif has_counted or (has_moved and kind == self.kind == STEP):
            self._confirm(STEP, min(max((liveness.step or 0) - (last.step or 0), 1), _MOST_STEPS_AT_ONCE))
        self.kind, self._last, self._heard_at = kind, liveness, now

    def on_silence(self, seconds: float) -> None:
        self._note(SILENCE, seconds)

    def on_checkpoint(self, step: int | None) -> None:
        """`step` is the one that the job has reached."""
        self._confirm(SAVE, 1)
        is_short = step is not None and self._doubtful_step is not None and step <= self._doubtful_step
        self._saves_due = max(self._saves_due - 1, min(self._saves_due, is_short))

    def _end_wait(self, ended_at: float) -> None:
        if self.kind is not None:
            self._note(self.kind, ended_at - self.since)

    def _note(self, kind: str, seconds: float) -> None:
        self._unconfirmed[kind] = max(seconds, self._unconfirmed.get(kind, 0.0))

    def _confirm(self, counted: str, times: int) -> None:
        for kind, seconds in self._unconfirmed.items():
            self._add(kind, Seen(0, seconds))
        self._unconfirmed.clear()
        self._add(counted, Seen(times))

    def _add(self, kind: str, seen: Seen) -> None:
        self.has_outlasted |= seen.longest > max(self.deadline(kind), _RULES[STEP].floor)
        for tally in (self.seen, self._all):
            tally[kind] = tally.get(kind, Seen()).plus(seen)


def _kind_of(liveness: Liveness) -> str | None:
    if not liveness.has_deadline:
        return None
    if liveness.phase_kind is PhaseKind.SAVING:
        return SAVE
    return STEP if liveness.is_stepping else None


def _point_in_doubt(past: Sequence[Attempt]) -> tuple[int | None, int]:
    """The step of the last early restart, and how many more saves the job must make to be safely past it."""
    saves = reached = 0
    for attempt in reversed(past):
        if attempt.ended_early:
            is_short = attempt.last_step is not None and reached <= attempt.last_step
            return attempt.last_step, max(_SAVES_TO_PASS - saves, is_short)
        saves += Seen(*attempt.waits.get(SAVE, ())).times
        reached = max(reached, attempt.last_step or 0)
    return None, 0


def _early_in_a_row(past: Sequence[Attempt]) -> int:
    """The early restarts since a long wait was last seen through, to its end or to the fixed deadline."""
    count = 0
    for attempt in reversed(past):
        count += attempt.ended_early
        if attempt.outlasted_deadline or (attempt.outcome == Outcome.STALLED and not attempt.ended_early):
            break
    return count

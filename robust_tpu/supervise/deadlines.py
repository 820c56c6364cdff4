"""The deadlines that the supervisor keeps itself, beside those of the command's watchdogs. No I/O.

The rules in `overdue.py` act on them. Times are seconds from the attempt's start.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from ..base.messages import Liveness, PhaseKind
from ..model_dir.attempts import Attempt, Outcome
from ..watch.inferred_deadline import GROWTH
from .settings import RunSettings

# The kinds of wait for which a deadline is learned. The journal stores these names.
STEP = "step"
SAVE = "save"
STARTUP = "start-up"
SILENCE = "silence"

_REMEMBERED_ATTEMPTS = 20
# Healthy waits may come at random too, so after this many early restarts the next long wait may run to its end.
_MOST_EARLY_RESTARTS = 3
_SAVES_TO_PASS = 2  # The first save after a restart may be of a step before the step in doubt.
_MOST_STEPS_AT_ONCE = 10  # A loop on the device makes many steps, but is only one wait.
_MOST_LOST_BEATS = 3


class FallbackDeadline:
    """While no watchdog keeps a deadline, the next sign of life is due `timeout` after the last."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self.alive_at = 0.0
        self.timeout = settings.options.startup_timeout
        self._saved_at: float | None = None
        self._longest_between_saves = 0.0

    @property
    def due_at(self) -> float:
        return self.alive_at + self.timeout

    def restart(self, now: float, timeout: float) -> None:
        self.alive_at = now
        self.timeout = timeout

    def on_save(self, now: float) -> None:
        if self._saved_at is not None:
            self._longest_between_saves = max(self._longest_between_saves, now - self._saved_at)
        self._saved_at = now

    def timeout_after_file(self, now: float, is_training: bool, had_watchdog: bool) -> float:
        """How long to wait after a new file. `is_training` says that the file shows training to be under way."""
        timeout = max(self._settings.checkpoint_timeout, GROWTH * self._longest_between_saves)
        if had_watchdog:  # Between two guarded calls, the next call is starting up.
            timeout = max(timeout, self._settings.options.startup_timeout)
        if not is_training:  # Such a file must not cut the start-up short.
            timeout = max(timeout, self.due_at - now)
        return timeout


class _Formula(NamedTuple):
    """How a deadline follows from the waits that were seen."""

    factor: float  # Times the longest wait.
    floor: float
    min_waits: int  # With fewer waits than this, there is no deadline.


_FORMULAS = {
    STEP: _Formula(factor=5, floor=60, min_waits=30),
    SAVE: _Formula(factor=5, floor=120, min_waits=2),
    STARTUP: _Formula(factor=3, floor=300, min_waits=2),
    SILENCE: _Formula(factor=5, floor=0, min_waits=0),
}


class Tally(NamedTuple):
    """The healthy waits of one kind."""

    times: int = 0
    longest: float = 0.0

    def plus(self, other: Tally) -> Tally:
        return Tally(self.times + other.times, max(self.longest, other.longest))


class _Doubt(NamedTuple):
    """Where the last early restart came, which may have been a mistake."""

    step: int | None = None
    saves_due: int = 0  # How many more saves the job must make to be safely past that step.


class LearnedDeadlines:
    """`--step-timeout auto`: how long this job's steps, saves and start-ups take, and the deadlines that follow.

    Ending an attempt at such a deadline is an early restart. That may be a mistake, so the job then gets the fixed
    deadlines until it has saved past that point. If the wait was healthy, it now runs to its end and widens the
    deadline.
    """

    def __init__(self, past: Sequence[Attempt]) -> None:
        self.attempt_tallies: dict[str, Tally] = {}  # By kind of wait.
        self._job_tallies = _tallies_of(past[-_REMEMBERED_ATTEMPTS:])  # These include the current attempt's.
        # By kind, the longest wait that no step or save has followed yet. Such a wait may still prove to be a hang.
        self._unconfirmed: dict[str, float] = {}
        self.current_kind: str | None = None  # The kind of the current wait, if that is a step or a save.
        self.current_since = 0.0
        self.has_outlasted = False  # A healthy wait has been longer than its deadline.
        self._last_liveness = Liveness()
        self._heard_at = 0.0
        self._has_started = False
        self._doubt = _doubt_after(past)
        self._needs_a_full_wait = _early_restarts_in_a_row(past) >= _MOST_EARLY_RESTARTS

    def deadline(self, kind: str) -> float:
        """The seconds that such a wait may take. Infinite until enough waits have been seen."""
        formula = _FORMULAS[kind]
        tally = self._job_tallies.get(kind, Tally())
        if tally.times < formula.min_waits:
            return math.inf
        return max(formula.factor * tally.longest, formula.floor)

    @property
    def allows_early_restart(self) -> bool:
        if self._doubt.saves_due > 0:
            return False
        return self.has_outlasted or not self._needs_a_full_wait

    def on_heartbeat(self, liveness: Liveness, has_started: bool, now: float) -> None:
        """`has_started` says that the start-up is over."""
        last = self._last_liveness
        kind = _kind_of_wait(liveness) if has_started else None
        has_counted = (liveness.step, liveness.calls) != (last.step, last.calls)
        has_moved = has_counted or liveness.idle < last.idle
        if has_started and not self._has_started:
            self._has_started = True
            self._add(STARTUP, Tally(times=1, longest=now))
        if has_moved or kind != self.current_kind:
            self._begin_next_wait(liveness, now)
        has_stalled = liveness.stalls > last.stalls or liveness.stall is not None or last.stall is not None
        stays_in_steps = kind == STEP and self.current_kind == STEP
        if has_stalled:
            self._unconfirmed.clear()
            self.current_since = now
        elif has_counted or (has_moved and stays_in_steps):
            self._confirm_waits()
            self._add(STEP, Tally(times=_steps_between(last, liveness)))
        self.current_kind = kind
        self._last_liveness = liveness
        self._heard_at = now

    def on_silence(self, seconds: float) -> None:
        self._note_unconfirmed(SILENCE, seconds)

    def on_checkpoint(self, step_reached: int | None) -> None:
        self._confirm_waits()
        self._add(SAVE, Tally(times=1))
        doubt = self._doubt
        is_short = step_reached is not None and doubt.step is not None and step_reached <= doubt.step
        if doubt.saves_due > 1 or not is_short:  # The last of the saves that are due must be past the step in doubt.
            self._doubt = doubt._replace(saves_due=max(doubt.saves_due - 1, 0))

    def _begin_next_wait(self, liveness: Liveness, now: float) -> None:
        if self.current_kind is not None:
            has_lost_beats = liveness.activity - self._last_liveness.activity > _MOST_LOST_BEATS
            ended_at = self._heard_at if has_lost_beats else now
            self._note_unconfirmed(self.current_kind, ended_at - self.current_since)
        self.current_since = now

    def _note_unconfirmed(self, kind: str, seconds: float) -> None:
        self._unconfirmed[kind] = max(seconds, self._unconfirmed.get(kind, 0.0))

    def _confirm_waits(self) -> None:
        """A step or a save has shown that the waits before it were healthy."""
        for kind, seconds in self._unconfirmed.items():
            self._add(kind, Tally(longest=seconds))
        self._unconfirmed.clear()

    def _add(self, kind: str, tally: Tally) -> None:
        if tally.longest > max(self.deadline(kind), _FORMULAS[STEP].floor):
            self.has_outlasted = True
        _add_to(self.attempt_tallies, kind, tally)
        _add_to(self._job_tallies, kind, tally)


def _add_to(tallies: dict[str, Tally], kind: str, tally: Tally) -> None:
    tallies[kind] = tallies.get(kind, Tally()).plus(tally)


def _tallies_of(attempts: Sequence[Attempt]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for attempt in attempts:
        for kind, stored in attempt.waits.items():
            _add_to(tallies, kind, Tally(*stored))
    return tallies


def _kind_of_wait(liveness: Liveness) -> str | None:
    if not liveness.has_deadline:
        return None
    if liveness.phase_kind is PhaseKind.SAVING:
        return SAVE
    if liveness.is_stepping:
        return STEP
    return None


def _steps_between(earlier: Liveness, later: Liveness) -> int:
    """How many steps to count for the progress from one heartbeat to the next."""
    steps = (later.step or 0) - (earlier.step or 0)
    return min(max(steps, 1), _MOST_STEPS_AT_ONCE)


def _doubt_after(past: Sequence[Attempt]) -> _Doubt:
    later_saves = 0
    step_reached = 0
    for attempt in reversed(past):
        if attempt.ended_early:
            is_short = attempt.last_step is not None and step_reached <= attempt.last_step
            fewest_due = 1 if is_short else 0
            return _Doubt(attempt.last_step, saves_due=max(_SAVES_TO_PASS - later_saves, fewest_due))
        later_saves += Tally(*attempt.waits.get(SAVE, ())).times
        step_reached = max(step_reached, attempt.last_step or 0)
    return _Doubt()


def _early_restarts_in_a_row(past: Sequence[Attempt]) -> int:
    """The early restarts since a long wait last ran to its end, or to the fixed deadline."""
    count = 0
    for attempt in reversed(past):
        if attempt.ended_early:
            count += 1
        met_fixed_deadline = attempt.outcome == Outcome.STALLED and not attempt.ended_early
        if attempt.outlasted_deadline or met_fixed_deadline:
            break
    return count

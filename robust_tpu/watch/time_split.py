"""Where an attempt's time went, in a fixed amount of memory. No I/O.

`TimeBook` decides from the heartbeats what kind each stretch of time was, and `TimeSplit` stores the result.
"""

from __future__ import annotations

import collections
import itertools
import statistics
from typing import Callable, Dict, Iterable

from ..base.messages import Heartbeat, Liveness, Occupation, PhaseKind
from .inferred_deadline import GROWTH

# The kinds of time. These names are stored.
STEPS = "steps_kept"
STARTUP = "startup"
COMPILATION = "compilation"
INPUT = "input"
SAVING = "saving"
REDONE = "redone_steps"
STALLS = "stalls"
OTHER = "other"
KINDS = (STEPS, STARTUP, COMPILATION, INPUT, SAVING, REDONE, STALLS, OTHER)

STUCK_SECONDS = 1.0  # Short of any deadline, but long enough to tell a blocked host from a busy one.
_AFTER_TRAINING_SECONDS = 0.3  # Once training has finished, a longer gap is no step.
_MAX_BINS = 120
_NEGLIGIBLE_SECONDS = 1e-9

# Until the steps begin, this table overrides the next one.
_KIND_BY_PHASE_BEFORE_STEPS = {
    None: STARTUP,
    PhaseKind.OTHER_WORK: STARTUP,
    PhaseKind.UNKNOWN: STARTUP,
    PhaseKind.FIRST_STEP: COMPILATION,
    PhaseKind.INPUT: INPUT,
}
_KIND_BY_PHASE = {
    PhaseKind.STARTUP: STARTUP,
    PhaseKind.COMPILATION: COMPILATION,
    PhaseKind.SAVING: SAVING,
    PhaseKind.OTHER_WORK: OTHER,
}

Seconds = Dict[str, float]  # By kind.


def of_first_release(seconds: float, kept_seconds: float) -> Seconds:
    """The split of an attempt that the first release logged. It recorded only the time of the kept steps."""
    return {STEPS: kept_seconds, OTHER: seconds - kept_seconds}


class TimeSplit:
    """Seconds by kind, in order. They are kept in equal bins, which merge in pairs when there are too many."""

    def __init__(self) -> None:
        self._bins: list[Seconds] = []
        self._bin_length = 0.25

    def add(self, kind: str, seconds: float) -> None:
        while seconds > _NEGLIGIBLE_SECONDS:
            room = self._room_in_last_bin()
            if room <= _NEGLIGIBLE_SECONDS:
                self._open_bin()
            else:
                self._bins[-1][kind] += min(room, seconds)
                seconds -= room

    def followed_by(self, kind: str, seconds: float) -> TimeSplit:
        """A copy for reading, which ends with time whose kind is not final yet."""
        copy = TimeSplit()
        copy._bins = list(self._bins)
        if seconds:
            copy._bins.append({kind: seconds})
        return copy

    def relabel_last(self, seconds: float, kind: str) -> None:
        """The last `seconds` have turned out to be of this kind."""
        for bin_ in reversed(self._bins):
            if seconds <= 0:
                return
            length = sum(bin_.values())
            share = min(seconds / length, 1.0)
            for old_kind in bin_:
                bin_[old_kind] *= 1 - share
            bin_[kind] += length * share
            seconds -= length

    def totals(self) -> Seconds:
        return {kind: round(seconds, 3) for kind, seconds in _merge(self._bins).items() if seconds}

    def spans(self) -> list[tuple[str, float]]:
        """The kinds and lengths of the stretches of time, in order. Each is named for the kind that took most of it."""
        spans = []
        for kind, bins in itertools.groupby(self._bins, key=_main_kind):
            seconds = sum(_merge(bins).values())
            spans.append((kind, round(seconds, 3)))
        return spans

    def _room_in_last_bin(self) -> float:
        if not self._bins:
            return 0.0
        return self._bin_length - sum(self._bins[-1].values())

    def _open_bin(self) -> None:
        if len(self._bins) == _MAX_BINS:
            self._bins = [_merge(self._bins[first : first + 2]) for first in range(0, _MAX_BINS, 2)]
            self._bin_length *= 2
        self._bins.append(collections.defaultdict(float))


def _merge(bins: Iterable[Seconds]) -> Seconds:
    merged: Seconds = collections.defaultdict(float)
    for bin_ in bins:
        for kind, seconds in bin_.items():
            merged[kind] += seconds
    return merged


def _main_kind(bin_: Seconds) -> str:
    return max(bin_, key=bin_.__getitem__)


def with_last_steps_redone(spans: list[tuple[str, float]], redone: float) -> list[tuple[str, float]]:
    """The spans, with the last `redone` seconds of steps marked as redone.

    Earlier releases marked other spans as redone, so any such span is first taken for steps.
    """
    if not redone and all(kind != REDONE for kind, _ in spans):
        return spans
    backwards = []
    for kind, seconds in reversed(spans):
        if kind in (STEPS, REDONE):
            lost = min(redone, seconds)
            redone -= lost
            backwards.append((REDONE, round(lost, 3)))
            backwards.append((STEPS, round(seconds - lost, 3)))
        else:
            backwards.append((kind, round(float(seconds), 3)))
    return [(kind, seconds) for kind, seconds in reversed(backwards) if seconds]


class TimeBook:
    """Books an attempt's time by kind, as its heartbeats come.

    A gap is the time from one sign of progress in the steps to the next. It is booked only once it has ended: until
    then it may turn out to be a hang. `on_step_seconds` is told of each change in the seconds that are booked as steps.
    """

    def __init__(self, on_step_seconds: Callable[[float], None]) -> None:
        self._on_step_seconds = on_step_seconds
        self._split = TimeSplit()
        self._counted_until = 0.0
        self._gap = 0.0  # The seconds of the current gap so far.
        self._recent_gaps = _RecentGaps()

        # These two start again with each watchdog, whose share of input covers only its own steps.
        self._watched_seconds = 0.0
        self._watched_input_seconds = 0.0

        # The steps' time, by whether their wait for input is known.
        self._measured_seconds = 0.0
        self._unmeasured_seconds = 0.0

    @property
    def is_input_mostly_unmeasured(self) -> bool:
        return self._unmeasured_seconds > self._measured_seconds

    def split(self, beat: Heartbeat, has_stalled: bool) -> TimeSplit:
        """The time so far, with the current gap under its likeliest kind."""
        if has_stalled or self._recent_gaps.is_unheard_of(self._gap):
            return self._split.followed_by(STALLS, self._gap)
        return self._split.followed_by(self._kind_of_gap(beat), self._gap)

    def count_until(self, now: float, liveness: Liveness, steps_have_begun: bool) -> None:
        """Count the time since the last call, during which `liveness` was the latest."""
        seconds = now - self._counted_until
        self._counted_until = now
        kind = _kind_of_time(liveness, steps_have_begun)
        if kind == STEPS and liveness.phase is not None:
            self._gap += seconds
        else:
            self._book(kind, seconds)

    def book_gap_if_over(self, old_beat: Heartbeat, new: Liveness) -> None:
        """Book the current gap, if the heartbeat after `old_beat` shows what it was."""
        old = old_beat.liveness
        has_moved = new.step != old.step or new.calls != old.calls or new.idle < old.idle
        has_left_the_phase = new.phase_kind is not old.phase_kind
        is_disarmed = new.phase is None
        if new.stalls > old.stalls:
            self._book(STALLS, self._gap)
        elif self._gap and (has_moved or has_left_the_phase):
            input_share = old.input_share if is_disarmed else new.input_share
            self._book_gap(self._kind_of_gap(old_beat), input_share)
        else:
            return

        self._gap = 0.0
        if is_disarmed:
            self._watched_seconds = 0.0
            self._watched_input_seconds = 0.0

    def end_in_stall(self, idle: float) -> None:
        """The last `idle` seconds were a stall, however they have been booked."""
        steps_before = self._split.totals().get(STEPS, 0.0)
        self._split.relabel_last(idle - self._gap, STALLS)
        steps_after = self._split.totals().get(STEPS, 0.0)
        self._on_step_seconds(steps_after - steps_before)
        self._split.add(STALLS, self._gap)
        self._gap = 0.0

    def _kind_of_gap(self, beat: Heartbeat) -> str:
        """A gap is part of a step unless it is long, and the script was seen to be doing something else."""
        liveness = beat.liveness
        is_in_input_phase = liveness.phase_kind is PhaseKind.INPUT
        if beat.lifecycle.trained and self._gap > _AFTER_TRAINING_SECONDS:
            return OTHER
        if is_in_input_phase and liveness.input_share is None:
            return INPUT
        if self._recent_gaps.is_unusual(self._gap):
            if is_in_input_phase or liveness.occupation == Occupation.INPUT:
                return INPUT
            if liveness.paused or liveness.occupation == Occupation.HOST:
                return OTHER
        if self._recent_gaps.is_unheard_of(self._gap):
            return OTHER
        return STEPS

    def _book_gap(self, kind: str, input_share: float | None) -> None:
        """Of a gap in the steps, as much is booked as input as brings the total up to `input_share`."""
        seconds = self._gap
        self._recent_gaps.add(seconds)
        self._watched_seconds += seconds

        input_seconds = 0.0
        if kind == INPUT:
            input_seconds = seconds
        elif kind == STEPS:
            if input_share is None:
                self._unmeasured_seconds += seconds
            else:
                self._measured_seconds += seconds
                not_yet_booked = input_share * self._watched_seconds - self._watched_input_seconds
                input_seconds = min(max(not_yet_booked, 0.0), seconds)

        self._watched_input_seconds += input_seconds
        self._book(INPUT, input_seconds)
        self._book(kind, seconds - input_seconds)

    def _book(self, kind: str, seconds: float) -> None:
        self._split.add(kind, seconds)
        if kind == STEPS:
            self._on_step_seconds(seconds)


def _kind_of_time(liveness: Liveness, steps_have_begun: bool) -> str:
    phase_kind = liveness.phase_kind
    if not steps_have_begun and phase_kind in _KIND_BY_PHASE_BEFORE_STEPS:
        return _KIND_BY_PHASE_BEFORE_STEPS[phase_kind]
    if phase_kind is not None:
        return _KIND_BY_PHASE.get(phase_kind, STEPS)
    if liveness.activity:  # A watchdog was armed earlier, and none is now.
        return OTHER
    return STEPS  # With no heartbeats at all, only files show the steps.


class _RecentGaps:
    """Tells whether a gap is long, by the recent ones."""

    def __init__(self) -> None:
        self._gaps: collections.deque[float] = collections.deque(maxlen=200)

    def add(self, seconds: float) -> None:
        self._gaps.append(seconds)

    def is_unusual(self, seconds: float) -> bool:
        """Whether it is much longer than the median."""
        return self._can_judge(seconds) and seconds > 5 * statistics.median(self._gaps)

    def is_unheard_of(self, seconds: float) -> bool:
        """Whether it is much longer than the second longest. A long gap that recurs may be a wait for queued steps."""
        return self._can_judge(seconds) and seconds > GROWTH * sorted(self._gaps)[-2]

    def _can_judge(self, seconds: float) -> bool:
        return seconds > STUCK_SECONDS and len(self._gaps) > 2

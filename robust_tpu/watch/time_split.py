"""Where an attempt's time went, in a fixed amount of memory. No I/O."""

from __future__ import annotations

import collections
import itertools
from typing import Dict

STEPS, STARTUP, COMPILATION, INPUT, SAVING = "steps_kept", "startup", "compilation", "input", "saving"
REDONE, STALLS, OTHER = "redone_steps", "stalls", "other"
KINDS = (STEPS, STARTUP, COMPILATION, INPUT, SAVING, REDONE, STALLS, OTHER)
_MOST_BINS = 120

Seconds = Dict[str, float]  # By kind.


class TimeSplit:
    """The time is kept in bins of equal length, which are merged in pairs when there are too many."""

    def __init__(self) -> None:
        self._bins: list[Seconds] = []
        self._width = 0.25

    def add(self, kind: str, seconds: float) -> None:
        while seconds > 1e-9:
            room = self._width - sum(self._bins[-1].values()) if self._bins else 0.0
            if room <= 1e-9:
                self._open_bin()
            else:
                self._bins[-1][kind] += min(room, seconds)
                seconds -= room

    def followed_by(self, kind: str, seconds: float) -> TimeSplit:
        """A copy, with time whose kind is not final yet."""
        copy = TimeSplit()
        copy._bins = [*self._bins, {kind: seconds}] if seconds else self._bins
        return copy

    def relabel_last(self, seconds: float, kind: str) -> None:
        """The last so many seconds have turned out to be of this kind."""
        for part in reversed(self._bins):
            length = sum(part.values())
            if seconds <= 0:
                return
            share = min(seconds / length, 1.0)
            part.update({name: value * (1 - share) for name, value in part.items()})
            part[kind] += length * share
            seconds -= length

    def totals(self) -> Seconds:
        return {kind: round(seconds, 3) for kind, seconds in _sum(self._bins).items() if seconds}

    def spans(self) -> list[tuple[str, float]]:
        """In order, each named for the kind that took most of it."""
        runs = itertools.groupby(self._bins, key=lambda part: max(part, key=part.__getitem__))
        return [(kind, round(sum(_sum(list(parts)).values()), 3)) for kind, parts in runs]

    def _open_bin(self) -> None:
        if len(self._bins) == _MOST_BINS:
            self._bins = [_sum(self._bins[at : at + 2]) for at in range(0, _MOST_BINS, 2)]
            self._width *= 2
        self._bins.append(collections.defaultdict(float))


def with_last_steps_redone(spans: list[tuple[str, float]], redone: float) -> list[tuple[str, float]]:
    """Earlier releases marked other spans as redone, so those are steps first."""
    if not redone and all(kind != REDONE for kind, _ in spans):
        return spans
    result = []
    for kind, seconds in reversed(spans):
        lost = min(redone, seconds) if kind in (STEPS, REDONE) else 0.0
        redone -= lost
        result += [(REDONE, round(lost, 3)), (STEPS if kind == REDONE else kind, round(seconds - lost, 3))]
    return [span for span in reversed(result) if span[1]]


def _sum(parts: list[Seconds]) -> Seconds:
    total: Seconds = collections.defaultdict(float)
    for kind, seconds in itertools.chain.from_iterable(part.items() for part in parts):
        total[kind] += seconds
    return total

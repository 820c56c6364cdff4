"""Which source gives each row of each global batch. This is fixed permanently: resumed jobs depend on it.

The rows of the global batch stand on a circle, and at each step every source fills one arc of it. Row i always takes
the next that is unused of its source's own rows i, so a host reads of each source only what it would read unmixed.
The arcs turn from step to step, so that all rows go through a source at the same pace.

A step depends only on the phases that begin at or before it.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ...base.arrays import Array
from .. import golden

VERSION = 1
_LARGEST_OFFSET = 0.999


class Phase(NamedTuple):
    """The steps from one change of the weights to the next."""

    start: int
    shares: dict[int, float]  # By the source's number, for those with a weight above 0. They add up to 1.


class Schedule:
    """`starts` and `sizes` hold the arcs, by source and step. `places` has each row's place on the circle."""

    def __init__(self, phases: Sequence[Phase], sources: int, steps: int, rows: int) -> None:
        self.steps = steps
        self.rows = rows
        self.places = golden.spread(rows)  # So that each host's and each replica's rows are mixed too.
        self.starts = np.zeros((sources, steps), np.min_scalar_type(rows))
        self.sizes = np.zeros_like(self.starts)
        self._given = [0] * sources  # The rows so far.
        self._owed = [0.0] * sources  # How far each source is behind its share, in rows.
        begun = [phase for phase in phases if phase.start < steps]
        for phase, end in zip(begun, [*(phase.start for phase in begun[1:]), steps]):
            self._add(phase, end)

    def fills(self, source: int, steps: slice, rows: slice) -> Array:
        """By step and row, whether the source gives it."""
        distances = self.places[rows] - self.starts[source, steps, None].astype(np.int64)
        return distances % self.rows < self.sizes[source, steps, None]

    def used(self, source: int, step: int) -> Array:
        """For each row, how many of the source's batches it has drawn on before `step`."""
        starts = self.starts[source, :step].astype(np.int64)
        ends = starts + self.sizes[source, :step]
        changes = np.bincount(starts, minlength=2 * self.rows) - np.bincount(ends, minlength=2 * self.rows)
        two_laps = np.cumsum(changes)
        return two_laps[self.places] + two_laps[self.places + self.rows]

    def _add(self, phase: Phase, end: int) -> None:
        steps = slice(phase.start, end)
        totals = np.arange(end - phase.start + 1, dtype=np.int64) * self.rows
        given_before = list(self._given)
        for source, given in list(self._divide(totals, phase.shares)):
            self.sizes[source, steps] = np.diff(given)
            self._given[source] += int(given[-1])
            self._owed[source] += phase.shares[source] * int(totals[-1]) - int(given[-1])

        if len(phase.shares) == 2:  # One goes clockwise and the other against it, each from where it last ended.
            first = min(phase.shares)
            sizes = self.sizes[first, steps].astype(np.int64)
            edge = given_before[first] + np.cumsum(sizes) - sizes
        else:
            edge = golden.turns(np.arange(phase.start, end, dtype=np.int64), self.rows)
        for source in sorted(phase.shares):
            self.starts[source, steps] = edge % self.rows
            edge = edge + self.sizes[source, steps]

    def _divide(self, totals: Array, shares: dict[int, float]) -> Iterator[tuple[int, Array]]:
        """Each source's running total of rows. Rounding two halves at a time keeps the sum exact, and none falling."""
        if len(shares) == 1:
            yield next(iter(shares)), totals
            return
        heavy, light = _halves(shares)
        part = math.fsum(heavy.values()) / math.fsum(shares.values())
        lead = self._owed_to(heavy) - part * self._owed_to(shares)  # Rounding makes up for earlier phases.
        offset = min(max(0.5 + lead, 0.0), _LARGEST_OFFSET)
        heavy_totals = np.floor(totals * part + offset).astype(np.int64)
        yield from self._divide(heavy_totals, heavy)
        yield from self._divide(totals - heavy_totals, light)

    def _owed_to(self, sources: dict[int, float]) -> float:
        return math.fsum(self._owed[source] for source in sources)


def _halves(shares: dict[int, float]) -> tuple[dict[int, float], dict[int, float]]:
    """The heavier sources and the lighter ones, as equal in weight as can be."""
    ranked = sorted(shares.items(), key=lambda item: (-item[1], item[0]))
    running = np.cumsum([share for _, share in ranked])
    cut = int(np.argmin(np.abs(running[:-1] - running[-1] / 2))) + 1
    return dict(ranked[:cut]), dict(ranked[cut:])

"""Telling the work that most steps do from the work that only a few do."""

from __future__ import annotations

import collections
from types import FrameType
from typing import Counter, Iterable, Sequence

from .bytecode import Loop, is_unconditional
from .call_sites import Site, site_of

STEPS_IN_A_ROW = 5  # Work under a condition is routine once it has been seen in this many.
_BUSY_SAMPLES, _BUSY_SHARE = 3, 0.05


class Routine:
    def __init__(self) -> None:
        self._streaks: dict[Site, tuple[int, int]] = {}  # The last step in which it was seen, and how many in a row.
        self._samples = 0
        self._samples_in: Counter[int] = collections.Counter()  # By the id of a function's code.

    def saw(self, sites: Iterable[Site], step: int) -> None:
        for site in sites:
            last, streak = self._streaks.get(site, (step, 1))
            if streak < STEPS_IN_A_ROW and step != last:
                streak = streak + 1 if step == last + 1 else 1
            self._streaks[site] = step, streak

    def depth(self, frames: Sequence[FrameType], loop: Loop, steps: int = STEPS_IN_A_ROW) -> int:
        """How many frames, from the loop's own inwards, are at a place that every step passes.

        That shows in the code, or else the place has been seen in so many `steps` in a row.
        """
        for depth, frame in enumerate(frames):
            _, streak = self._streaks.get(site_of(frame), (0, 0))
            if streak < steps and not is_unconditional(frame.f_code, frame.f_lasti, None if depth else loop):
                return depth
        return len(frames)

    def count_sample(self, routine_frames: Iterable[FrameType]) -> None:
        self._samples += 1
        self._samples_in.update(id(frame.f_code) for frame in routine_frames)

    def is_busy(self, frame: FrameType) -> bool:
        """Whether the function works in ordinary steps too, where another only checks if its work is due."""
        return self._samples_in[id(frame.f_code)] >= max(_BUSY_SAMPLES, _BUSY_SHARE * self._samples)

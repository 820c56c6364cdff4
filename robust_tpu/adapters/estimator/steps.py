"""Deciding which of a training session's runs are progress."""

from __future__ import annotations

import time
from typing import Hashable

EXACT_RUNS = 100  # The step is read after each of a session's first runs,
READ_EVERY_SECONDS = 0.1  # and then only this often, so that short steps pay little for it.


class StepTracker:
    def __init__(self) -> None:
        self.resets = 0  # Since the best step.
        self.best_at = 0.0
        self._best = self._last = -1
        self._runs = self.unread_runs = 0
        self._read_at = 0.0
        self._training_fetches: set[Hashable] = set()

    def session_started(self, step: int) -> None:
        self._runs = self.unread_runs = 0
        self._last = step
        self._best = max(self._best, step)

    def is_aside(self, fetches: Hashable) -> bool:
        """Whether this run is not meant to train, like a validation batch in the same session."""
        return bool(self._training_fetches) and fetches not in self._training_fetches

    def unnumbered_run_returned(self, now: float) -> None:
        """Outside training there is no step to read, so the best is the most runs that one session has made."""
        self._runs += 1
        if self._runs > self._best:
            self._best, self.best_at, self.resets = self._runs, now, 0

    def run_returned(self) -> bool:
        """Count a run. Returns whether it is time to read the step."""
        self._runs += 1
        self.unread_runs += 1
        return self._runs <= EXACT_RUNS or time.monotonic() - self._read_at >= READ_EVERY_SECONDS

    def step_read(self, step: int, fetches: Hashable, now: float) -> None:
        if step != self._last and self.unread_runs == 1:
            self._training_fetches.add(fetches)
        if step > self._best:
            self._best, self.best_at, self.resets = step, now, 0
        self._last, self._read_at, self.unread_runs = step, time.monotonic(), 0

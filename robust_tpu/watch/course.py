"""How an attempt's step moved over time, in a fixed amount of memory. No I/O."""

from __future__ import annotations

from typing import Any

_MOST_POINTS = 32


class Course:
    """A count is a run of steps that does not fall. Each fold or trial has its own."""

    def __init__(self) -> None:
        self.unsaved_seconds = 0.0  # Of steps, since the last checkpoint was seen.
        self._count_from: int | None = None
        self._count_seconds = 0.0
        self._points: list[tuple[float, int]] = []
        self._latest: tuple[float, int] | None = None
        self._spacing = 0.5

    def add_step(self, step: int, now: float, first: int | None) -> None:
        if self._latest is None:
            self._count_from = step if first is None else min(first, step)
        elif step == self._latest[1]:
            return
        elif step < self._latest[1]:
            self._count_from, self._count_seconds = step, 0.0
        if self._latest is not None and now - self._latest[0] >= self._spacing:  # The step has stood still until now.
            self._add_point(self._latest, spacing=1e-3)
        self._latest = round(now, 2), step
        self._add_point(self._latest, self._spacing)

    def add_seconds(self, seconds: float) -> None:
        self._count_seconds = max(self._count_seconds + seconds, 0.0)
        self.unsaved_seconds = max(self.unsaved_seconds + seconds, 0.0)

    def to_record(self) -> dict[str, Any]:
        is_behind = self._latest is not None and self._points[-1] != self._latest
        return {
            "points": self._points + [self._latest] * is_behind,
            "count_from": self._count_from,
            "count_seconds": round(self._count_seconds, 3),
            "unsaved_seconds": round(self.unsaved_seconds, 3),
        }

    def _add_point(self, point: tuple[float, int], spacing: float) -> None:
        if self._points and point[0] - self._points[-1][0] < spacing:
            return
        self._points = [*self._points, point]
        if len(self._points) > _MOST_POINTS:
            self._points, self._spacing = self._points[::2], 2 * self._spacing

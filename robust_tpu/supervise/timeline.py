"""Which part of an attempt's time went into steps that were kept. No I/O: the caller gives the time."""

from __future__ import annotations

from ..model_dir.repair import Saved, is_advance


class Timeline:
    """When an attempt took its steps and saved its checkpoints, in seconds from its start."""

    def __init__(self, resumed_from: Saved | None) -> None:
        self._resumed_from = resumed_from
        self._saved_at: dict[Saved | None, float] = {}
        self._stepping: tuple[float, float] | None = None  # When the first and the last new step were heard of.
        self.last_step: int | None = None

    def hear_step(self, step: int, now: float) -> None:
        reached = self.last_step or (self._resumed_from and self._resumed_from.step) or 0
        if step > reached:
            self._stepping = (self._stepping[0] if self._stepping else now, now)
            self.last_step = step

    def see_checkpoint(self, saved: Saved | None, now: float) -> None:
        self._saved_at.setdefault(saved, now)

    def kept_seconds(self, kept: Saved | None, ended_at: float) -> float:
        """The time from the first step until `kept` was saved. Without heartbeats, start-up is in it too."""
        if not is_advance(self._resumed_from, kept):
            return 0.0
        first, last = self._stepping or (0.0, ended_at)
        return max(min(self._saved_at.get(kept, ended_at), last) - first, 0.0)

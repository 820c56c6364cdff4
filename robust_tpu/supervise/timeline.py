"""How far an attempt got, and which part of its time went into steps that were kept. No I/O."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ..base.heartbeat import Heartbeat
from ..model_dir import layouts
from ..model_dir.folder import Change
from ..model_dir.layouts import Saved

REPEATS = 3  # A file that is written this often in one attempt is a checkpoint, whatever its name.


class Gain(NamedTuple):
    advanced: bool = False
    higher_checkpoint: bool = False
    from_step: int | None = None
    to_step: int | None = None
    kept_seconds: float = 0.0


class Timeline:
    """Times are seconds from the attempt's start.

    `before` holds the newest checkpoint of each series at that start. Steps up to `reached` were made by an earlier
    attempt, so making them again is lost time.
    """

    def __init__(self, before: dict[str, Saved], reached: int | None = None) -> None:
        self.first_step: int | None = None
        self.last_step: int | None = None
        self.went_back: str | None = None  # The evidence that the attempt did not resume.
        self.saves = 0  # Sightings of a checkpoint with a new name.
        self._before, self._latest = before, dict(before)
        self._resumed_at = max((saved.step or 0 for saved in before.values()), default=0)
        self._reached = max(self._resumed_at, (reached or 0) if self._resumed_at else 0)
        self._stepping: tuple[float, float] | None = None  # When the first and the last new step were reported.
        self._seen_at: dict[str, dict[str, float]] = {}  # By series and name, when it was last written.
        self._first_seen_at: dict[str, float] = {}
        self._not_steps: set[str] = set()  # The series whose numbers the heartbeats contradict.
        self._restarted: set[str] = set()  # Those that began again from a lower number.
        self._writes: collections.Counter[str] = collections.Counter()

    @property
    def saves_regularly(self) -> bool:
        return any(count >= REPEATS for count in self._writes.values())

    def on_heartbeat(self, beat: Heartbeat, now: float) -> None:
        if self.first_step is None and beat.first_step is not None:
            self.first_step = beat.first_step
            if self.first_step <= 1 < self._resumed_at and not beat.evaluator:
                self.went_back = f"it began at step {self.first_step}, and the checkpoint is at {self._resumed_at}"
        if beat.step is not None and beat.step != self.last_step:
            self.last_step = beat.step
            if beat.step > self._reached:
                self._stepping = (self._stepping[0] if self._stepping else now, now)

    def on_change(self, change: Change, now: float) -> None:
        if change.active is not None and not layouts.is_document(change.active):
            self._writes[layouts.series_of(change.active)] += 1
        for key, saved in change.saved.items():
            previous = self._latest.get(key)
            if key not in self._seen_at and previous and saved.meaning != layouts.OTHER:
                self._check_resumed(key, previous, saved)
            self._check_number(key, previous, saved)
            self.saves += previous is None or previous.name != saved.name
            self._latest[key] = saved
            self._seen_at.setdefault(key, {})[saved.name] = now
            if saved.step is None or saved.step > self._reached:
                self._first_seen_at.setdefault(key, now)

    def gain(self, after: dict[str, Saved]) -> Gain:
        """`after` is like `before`, after truncated checkpoints were skipped."""
        written = [key for key in after if key in self._seen_at and key not in self._restarted]
        higher = [key for key in written if self._number(after.get(key)) > self._number(self._before.get(key))]
        # Beside checkpoints with step numbers, a rewritten export is not progress.
        has_steps = any(after[key].step is not None for key in self._seen_at if key in after)
        advanced = higher or [key for key in written if not has_steps and self._is_rewritten(key, after[key])]
        stepped = [key for key in advanced or after if after[key].step is not None and key not in self._not_steps]
        main = max(stepped, key=lambda key: self._number(after[key]), default=None)
        before = self._before.get(main or "")
        return Gain(
            advanced=bool(advanced) or (self.saves_regularly and not self._seen_at),
            higher_checkpoint=bool(higher),
            from_step=before.number if before else None,
            to_step=after[main].step if main else None,
            kept_seconds=max((self._kept_seconds(key, after[key]) for key in advanced), default=0.0),
        )

    def _check_resumed(self, key: str, before: Saved, first: Saved) -> None:
        if self._number(first) < self._number(before):
            self._restarted.add(key)
            self.went_back = f"it saved {first.name} after {before.name}"

    def _check_number(self, key: str, previous: Saved | None, saved: Saved) -> None:
        """Numbers that go up by one while the steps run far ahead count epochs or saves."""
        gap = saved.gap or self._number(saved) - self._number(previous)
        if saved.meaning == layouts.LIKELY_STEP and gap == 1 and (self.last_step or 0) > 2 * self._number(saved) + 2:
            self._not_steps.add(key)
        elif gap > 1:
            self._not_steps.discard(key)

    def _is_rewritten(self, key: str, saved: Saved) -> bool:
        """Saving step 0, or the same step or epoch again, is not progress."""
        return saved.meaning == layouts.OTHER and saved != self._before.get(key)

    def _kept_seconds(self, key: str, kept: Saved) -> float:
        """From the first new step until `kept` was saved. Without heartbeats, from the first new checkpoint."""
        saved_at = self._seen_at[key].get(kept.name, 0.0)
        if self.last_step is not None:
            first, last = self._stepping or (saved_at, saved_at)
        else:
            first, last = self._first_seen_at.get(key, saved_at), saved_at
        return max(min(saved_at, last) - first, 0.0)

    @staticmethod
    def _number(saved: Saved | None) -> int:
        return (saved and saved.number) or 0

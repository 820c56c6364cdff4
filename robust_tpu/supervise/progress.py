"""How far an attempt got: by its steps, by its TensorBoard scalars and by its checkpoints. No I/O.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

import collections
import posixpath
from typing import Iterable, NamedTuple

from ..base import losses
from ..model_dir import layouts
from ..model_dir.folder import Change
from ..model_dir.journal import Past
from ..model_dir.layouts import Saved
from ..model_dir.summaries import Curve

HEARTBEATS = "heartbeats"
REPEATS = 3  # A file that is written this often in one attempt is a checkpoint, whatever its name.
_LAG_SECONDS = 1.0  # A reported step is younger than this.


class Steps:
    def __init__(self) -> None:
        self.source: str | None = None  # HEARTBEATS, or the tag of a TensorBoard scalar.
        self.first: int | None = None
        self.last: int | None = None
        self.moved_at = 0.0
        self.exact_at = 0.0  # When a heartbeat last confirmed the step.
        self.fell = False

    def add(self, source: str, first: int | None, step: int, now: float) -> None:
        if source != self.source:
            self.source, self.first, self.last = source, None, None
        if self.first is None:
            self.first = first
        if step == self.last:
            return
        if self.last is not None and step < self.last:
            self.fell = True
        self.last, self.moved_at = step, now


class Scalars:
    """Follows one of the scalars that the attempt logs for TensorBoard: its loss, if it has one."""

    def __init__(self) -> None:
        self.loss: str | None = None
        self.nan_step: int | None = None  # The first NaN among the loss's latest points.
        self.finite_step: int | None = None  # The last point before that.
        self._tags: list[str] = []

    def add(self, curves: Iterable[Curve]) -> Curve | None:
        """Returns the followed scalar's new points, if it has any."""
        tagged = [curve._replace(tag=_full_tag(curve)) for curve in curves]
        self._tags += [curve.tag for curve in tagged if curve.tag not in self._tags]
        self.loss = losses.choose(self._tags)
        followed = self.loss or next((tag for tag in self._tags if not losses.is_of_evaluation(tag)), None)
        curve = next((curve for curve in reversed(tagged) if curve.tag == followed), None)
        if curve is not None and self.loss is not None:
            self.nan_step = curve.first_nan_step
            self.finite_step = self.finite_step if curve.finite_step is None else curve.finite_step
        return curve


def _full_tag(curve: Curve) -> str:
    """Keras, Estimator and Model Garden log an evaluation under the same tags, in a folder of its own."""
    folder = posixpath.basename(posixpath.dirname(curve.file))
    return f"{folder}/{curve.tag}" if folder.startswith(("eval", "valid")) else curve.tag


class Gain(NamedTuple):
    """What the files show. The fields are those of an Attempt."""

    advanced: bool = False
    higher_checkpoint: bool = False
    series: str | None = None
    from_step: int | None = None
    to_step: int | None = None
    overwrote: bool = False


class Checkpoints:
    """`before` has the newest checkpoint of each series at the start.

    Other runs may share the folder. A series is the job's own if it is at the top, if the job has saved to it before,
    or if the attempt's steps account for it.
    """

    def __init__(self, before: dict[str, Saved], past: Past, steps: Steps) -> None:
        self.latest = dict(before)
        self.saves = 0  # Sightings of a checkpoint with a new name.
        self.saved_at = 0.0
        self.went_back: str | None = None  # Says so, if it saved a lower number than the folder had.
        self._before, self._steps = before, steps
        self._own = [key for key in before if key == past.series or layouts.is_at_top(key)]
        self._job_has_steps = any(attempt.last_step is not None for attempt in past.attempts)
        self._numbers: dict[str, list[tuple[float, int]]] = {}  # By series, when each new one was seen.
        self._first_seen: dict[str, tuple[Saved, float]] = {}  # By series, the first new one, and when.
        self._not_steps: set[str] = set()  # The series whose numbers the reported steps contradict.
        self._restarted: set[str] = set()  # Those that began again from a lower number.
        self._writes: collections.Counter[str] = collections.Counter()
        self.resumable_step = max((before[key].step or 0 for key in self._own), default=0)

    @property
    def saves_regularly(self) -> bool:
        return any(count >= REPEATS for count in self._writes.values())

    @property
    def saves_unrecognized(self) -> bool:
        """Whether it saves, but only under names that mean nothing to us."""
        return self.saves_regularly and not self._numbers

    @property
    def written(self) -> list[Saved]:
        """The latest of each series that the attempt has seen grow."""
        return [self.latest[key] for key in self._numbers]

    @property
    def only_copy(self) -> str | None:
        """The checkpoint's name, if the attempt has saved only under names with no number."""
        written = self.written
        return written[0].name if written and all(saved.number is None for saved in written) else None

    @property
    def own_series(self) -> list[str]:
        written = [key for key in self._numbers if not self._is_another_runs(key, was_starting=False)]
        resumed = [key for key, saved in self._before.items() if self._is_at_first_step(saved)]
        return sorted({*self._own, *written, *resumed})

    @property
    def restored(self) -> Saved | None:
        """The checkpoint that the attempt has most likely begun from."""
        own = [self._before[key] for key in self.own_series if key in self._before]
        return max(own, key=lambda saved: (self._is_at_first_step(saved), _number(saved)), default=None)

    def counts_steps(self, key: str) -> bool:
        return self.latest[key].step is not None and key not in self._not_steps

    def number_at(self, key: str, moment: float) -> int:
        """That of the series' newest checkpoint that had been seen by then. -1 if there was none."""
        before = _number(self._before[key]) if key in self._before else -1
        return max([before, *(number for seen_at, number in self._numbers.get(key, []) if seen_at < moment)])

    def add(self, change: Change, now: float) -> None:
        if change.active is not None and not layouts.is_document(change.active):
            self._writes[layouts.series_of(change.active)] += 1
        for key, saved in change.saved.items():
            previous = self.latest.get(key)
            if key not in self._numbers and saved.meaning != layouts.OTHER and _number(saved) < _number(previous):
                self._restarted.add(key)
                self.went_back = f"it saved {saved.name} after {self.latest[key].name}"
            self._check_number(key, previous, saved)
            if previous is None or previous.name != saved.name:
                self.saves += 1
            self.latest[key], self.saved_at = saved, now
            self._numbers.setdefault(key, []).append((now, _number(saved)))
            if saved.step is None or saved.step > _number(self._before.get(key)):
                self._first_seen.setdefault(key, (saved, now))

    def gain(self, after: dict[str, Saved], was_starting: bool) -> Gain:
        """`after` is like `latest`, without the truncated checkpoints. `was_starting` says that it never trained."""
        written = [key for key in self._numbers if key in after and key not in self._restarted]
        written = [key for key in written if not self._is_another_runs(key, was_starting)]
        higher = [key for key in written if _number(after[key]) > _number(self._before.get(key))]
        advanced = higher or self._rewritten(written, after)
        main = self._main_series(advanced or [key for key in (*written, *self._own) if key in after], after)
        before = self._before.get(main or "")
        has_new_trial = self._steps.fell and any(key not in self._before for key in written)
        return Gain(
            advanced=bool(advanced) or self.saves_unrecognized,
            higher_checkpoint=has_new_trial or any(self._is_accounted_for(key, after[key]) for key in higher),
            series=main if main and self._is_accounted_for(main, after[main]) else None,
            from_step=before.number if before else None,
            to_step=after[main].step if main else None,
            overwrote=any(
                numbers[0][1] <= _number(self._before[key])
                for key, numbers in self._numbers.items()
                if key in self._before
            ),
        )

    def _is_at_first_step(self, saved: Saved) -> bool:
        return saved.step is not None and self._steps.first is not None and abs(saved.step - self._steps.first) <= 1

    def _is_accounted_for(self, key: str, saved: Saved) -> bool:
        return key in self._own or layouts.is_at_top(key) or not self._is_ahead_of_the_steps(key, saved)

    def _is_another_runs(self, key: str, was_starting: bool) -> bool:
        """A checkpoint may be ahead of the steps merely because their last report is old."""
        if key in self._own or layouts.is_at_top(key) or key not in self._first_seen:
            return False
        if self._steps.last is None:
            return was_starting or (self._job_has_steps and key in self._before)
        saved, seen_at = self._first_seen[key]
        return self._is_ahead_of_the_steps(key, saved) and self._steps.exact_at > seen_at + _LAG_SECONDS

    def _is_ahead_of_the_steps(self, key: str, saved: Saved) -> bool:
        """Whether it is past the attempt's last step, and has gained far more steps than the attempt has made."""
        first, last = self._steps.first, self._steps.last
        if first is None or last is None or saved.step is None or saved.step <= last + 1:
            return False
        return saved.step - _number(self._before.get(key)) > 2 * (last - first) + 1

    def _rewritten(self, written: list[str], after: dict[str, Saved]) -> list[str]:
        """Saving the same step or epoch again is not progress. Nor is an export, beside checkpoints with steps."""
        if any(after[key].step is not None for key in self._numbers if key in after):
            return []
        return [key for key in written if after[key].meaning == layouts.OTHER and after[key] != self._before.get(key)]

    def _main_series(self, keys: list[str], after: dict[str, Saved]) -> str | None:
        """Of those numbered by step, the one nearest to the reported step, or else the highest."""
        stepped = [key for key in keys if after[key].step is not None and key not in self._not_steps]
        last_step = self._steps.last
        if last_step is None:
            return max(stepped, key=lambda key: _number(after[key]), default=None)
        return min(stepped, key=lambda key: abs(_number(after[key]) - last_step), default=None)

    def _check_number(self, key: str, previous: Saved | None, saved: Saved) -> None:
        """Numbers that go up by one while the steps run far ahead count epochs or saves."""
        gap = saved.gap or _number(saved) - _number(previous)
        is_far_behind = (self._steps.last or 0) > 2 * _number(saved) + 2
        if saved.meaning == layouts.LIKELY_STEP and gap == 1 and is_far_behind:
            self._not_steps.add(key)
        elif gap > 1:
            self._not_steps.discard(key)


def _number(saved: Saved | None) -> int:
    return (saved and saved.number) or 0

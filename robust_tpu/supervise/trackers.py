"""How far an attempt got: by its steps, by its TensorBoard scalars and by its checkpoints. No I/O.

Times are seconds from the attempt's start.
"""

from __future__ import annotations

import collections
import posixpath
from typing import Iterable, NamedTuple

from ..base import loss_names
from ..model_dir import layouts
from ..model_dir.event_files import Curve
from ..model_dir.folder import Change
from ..model_dir.journal import Past
from ..model_dir.layouts import Saved

HEARTBEATS = "heartbeats"
_REGULAR_WRITES = 3  # A file that is written this often in one attempt is a checkpoint, whatever its name.
_STEP_LAG_SECONDS = 1.0  # A reported step is younger than this.


class StepTracker:
    """The first and the last step that the attempt has reported."""

    def __init__(self) -> None:
        self.source: str | None = None  # HEARTBEATS, or the tag of a TensorBoard scalar.
        self.first: int | None = None
        self.last: int | None = None
        self.moved_at = 0.0
        self.exact_at = 0.0  # When a heartbeat last confirmed the step.
        self.fell = False  # The count has begun again, as in a new fold or trial.

    @property
    def made(self) -> int | None:
        if self.first is None or self.last is None:
            return None
        return self.last - self.first

    def add(self, source: str, first: int | None, step: int, now: float) -> None:
        if source != self.source:
            self.source = source
            self.first = None
            self.last = None
        if self.first is None:
            self.first = first
        if step == self.last:
            return
        if self.last is not None and step < self.last:
            self.fell = True
        self.last = step
        self.moved_at = now


class ScalarTracker:
    """Follows one of the scalars that the attempt logs for TensorBoard: the loss, if there is one."""

    def __init__(self) -> None:
        self.loss: str | None = None  # The loss's tag.
        self.nan_step: int | None = None  # The first NaN among the loss's latest points.
        self.finite_step: int | None = None  # The last point before that NaN.
        self._tags: list[str] = []

    def add(self, curves: Iterable[Curve]) -> Curve | None:
        """Returns the followed scalar's new points, if it has any."""
        tagged = [curve._replace(tag=_full_tag(curve)) for curve in curves]
        self._tags += [curve.tag for curve in tagged if curve.tag not in self._tags]
        self.loss = loss_names.choose(self._tags)
        followed_tag = self._followed_tag()
        followed = [curve for curve in tagged if curve.tag == followed_tag]
        if not followed:
            return None
        latest = followed[-1]
        if self.loss is not None:
            self.nan_step = latest.first_nan_step
            if latest.finite_step is not None:
                self.finite_step = latest.finite_step
        return latest

    def _followed_tag(self) -> str | None:
        if self.loss:
            return self.loss
        for tag in self._tags:
            if not loss_names.is_of_evaluation(tag):
                return tag
        return None


def _full_tag(curve: Curve) -> str:
    """Keras, Estimator and Model Garden log an evaluation under the training's tags, in a folder of its own."""
    folder = posixpath.basename(posixpath.dirname(curve.file))
    if folder.startswith(("eval", "valid")):
        return f"{folder}/{curve.tag}"
    return curve.tag


class Gain(NamedTuple):
    """What the files show that an attempt has gained. `Attempt` has the same fields, and explains them."""

    advanced: bool = False
    higher_checkpoint: bool = False
    series: str | None = None
    from_step: int | None = None
    to_step: int | None = None
    overwrote: bool = False


class _Sighting(NamedTuple):
    """A new or rewritten checkpoint, and when it was seen."""

    saved: Saved
    at: float


class CheckpointTracker:
    """The checkpoints that appear during the attempt. `before` has the newest of each series at the start.

    A series is a run of checkpoints whose names differ only in their numbers; `layouts.series_of` gives its key.
    Other runs may share the folder. A series is the job's own if it is at the top of the folder, if the job has saved
    to it before, or if the attempt's steps account for it.
    """

    def __init__(self, before: dict[str, Saved], past: Past, steps: StepTracker) -> None:
        self.latest = dict(before)
        self.saves = 0  # How often a checkpoint with a new name was seen.
        self.saved_at = 0.0
        self.why_not_resumed: str | None = None  # Set if the attempt saved a lower number than the folder had.
        self._before = before
        self._steps = steps
        self._own_before = [key for key in before if key == past.series or layouts.is_at_top(key)]
        self._job_has_steps = any(attempt.last_step is not None for attempt in past.attempts)
        self._sightings: dict[str, list[_Sighting]] = {}  # By series.
        self._first_advance: dict[str, _Sighting] = {}  # By series, the first sighting that is not of an old step.
        self._not_steps: set[str] = set()  # The series whose numbers the reported steps contradict.
        self._restarted: set[str] = set()  # The series that began again from a lower number.
        self._writes: collections.Counter[str] = collections.Counter()  # By series, also of unrecognized files.
        self.resumable_step = max((before[key].step or 0 for key in self._own_before), default=0)

    @property
    def saves_regularly(self) -> bool:
        return any(count >= _REGULAR_WRITES for count in self._writes.values())

    @property
    def saves_unrecognized(self) -> bool:
        """Whether the attempt saves, but only under names that match no known layout."""
        return self.saves_regularly and not self._sightings

    @property
    def written(self) -> list[Saved]:
        """The latest checkpoint of each series that has changed during the attempt."""
        return [self.latest[key] for key in self._sightings]

    @property
    def only_copy(self) -> str | None:
        """The checkpoint's name, if the attempt has saved only under names with no number."""
        written = self.written
        if written and all(saved.number is None for saved in written):
            return written[0].name
        return None

    @property
    def own_series(self) -> list[str]:
        written = [key for key in self._sightings if not self._is_of_another_run(key, never_trained=False)]
        resumed = [key for key, saved in self._before.items() if self._is_at_first_step(saved)]
        return sorted({*self._own_before, *written, *resumed})

    @property
    def restored(self) -> Saved | None:
        """The checkpoint that the attempt has most likely begun from."""
        own = [self._before[key] for key in self.own_series if key in self._before]
        return max(own, key=lambda saved: (self._is_at_first_step(saved), number_of(saved)), default=None)

    def counts_steps(self, key: str) -> bool:
        """Whether the series' numbers are steps, and not epochs or saves."""
        return self.latest[key].step is not None and key not in self._not_steps

    def number_at(self, key: str, moment: float) -> int:
        """The number of the series' newest checkpoint that had been seen by then, or -1 if there was none."""
        highest = number_of(self._before[key]) if key in self._before else -1
        for sighting in self._sightings.get(key, []):
            if sighting.at < moment:
                highest = max(highest, number_of(sighting.saved))
        return highest

    def add(self, change: Change, now: float) -> None:
        if change.active is not None and not layouts.is_document(change.active):
            self._writes[layouts.series_of(change.active)] += 1
        for key, saved in change.saved.items():
            self._add_checkpoint(key, saved, now)

    def _add_checkpoint(self, key: str, saved: Saved, now: float) -> None:
        previous = self.latest.get(key)
        has_fallen = saved.meaning != layouts.OTHER and number_of(saved) < number_of(previous)
        if has_fallen and key not in self._sightings:
            self._restarted.add(key)
            self.why_not_resumed = f"it saved {saved.name} after {self.latest[key].name}"
        self._learn_whether_numbers_are_steps(key, previous, saved)
        if previous is None or previous.name != saved.name:
            self.saves += 1
        self.latest[key] = saved
        self.saved_at = now
        sighting = _Sighting(saved, now)
        self._sightings.setdefault(key, []).append(sighting)
        if saved.step is None or saved.step > self._number_before(key):
            self._first_advance.setdefault(key, sighting)

    def _learn_whether_numbers_are_steps(self, key: str, previous: Saved | None, saved: Saved) -> None:
        """Numbers that go up by one while the steps run far ahead count epochs or saves."""
        gap = saved.gap or (number_of(saved) - number_of(previous))
        is_far_behind = (self._steps.last or 0) > 2 * number_of(saved) + 2
        if saved.meaning == layouts.LIKELY_STEP and gap == 1 and is_far_behind:
            self._not_steps.add(key)
        elif gap > 1:
            self._not_steps.discard(key)

    def gain(self, after: dict[str, Saved], never_trained: bool) -> Gain:
        """`after` is like `latest`, without the truncated checkpoints."""
        written = [key for key in self._sightings if key in after and key not in self._restarted]
        written = [key for key in written if not self._is_of_another_run(key, never_trained)]
        higher = [key for key in written if number_of(after[key]) > self._number_before(key)]
        advanced = higher or self._rewritten(written, after)
        has_new_trial = self._steps.fell and any(key not in self._before for key in written)
        gain = Gain(
            advanced=bool(advanced) or self.saves_unrecognized,
            higher_checkpoint=has_new_trial or any(self._is_accounted_for(key, after[key]) for key in higher),
            overwrote=self._has_overwritten(),
        )
        candidates = advanced or [key for key in (*written, *self._own_before) if key in after]
        main = self._main_series(candidates, after)
        if main is None:
            return gain
        series = main if self._is_accounted_for(main, after[main]) else None
        from_step = self._before[main].number if main in self._before else None
        return gain._replace(series=series, from_step=from_step, to_step=after[main].step)

    def _rewritten(self, written: list[str], after: dict[str, Saved]) -> list[str]:
        """The written series in which a file that is saved over counts as progress.

        Saving the same step or epoch again is not progress. Nor is an export, beside checkpoints with steps.
        """
        if any(after[key].step is not None for key in self._sightings if key in after):
            return []
        return [key for key in written if after[key].meaning == layouts.OTHER and after[key] != self._before.get(key)]

    def _has_overwritten(self) -> bool:
        """Whether the attempt began a series with a number that the series had reached before."""
        for key, sightings in self._sightings.items():
            if key in self._before and number_of(sightings[0].saved) <= self._number_before(key):
                return True
        return False

    def _main_series(self, keys: list[str], after: dict[str, Saved]) -> str | None:
        """Of the series that are numbered by step, the nearest to the reported step, or else the highest."""
        by_step = [key for key in keys if after[key].step is not None and key not in self._not_steps]
        last_step = self._steps.last
        if last_step is None:
            return max(by_step, key=lambda key: number_of(after[key]), default=None)
        return min(by_step, key=lambda key: abs(number_of(after[key]) - last_step), default=None)

    def _number_before(self, key: str) -> int:
        return number_of(self._before.get(key))

    def _is_at_first_step(self, saved: Saved) -> bool:
        if saved.step is None or self._steps.first is None:
            return False
        return abs(saved.step - self._steps.first) <= 1

    def _is_surely_own(self, key: str) -> bool:
        return key in self._own_before or layouts.is_at_top(key)

    def _is_accounted_for(self, key: str, saved: Saved) -> bool:
        return self._is_surely_own(key) or not self._is_ahead_of_the_steps(key, saved)

    def _is_of_another_run(self, key: str, never_trained: bool) -> bool:
        if self._is_surely_own(key) or key not in self._first_advance:
            return False
        if self._steps.last is None:
            return never_trained or (self._job_has_steps and key in self._before)
        sighting = self._first_advance[key]
        # A checkpoint may be ahead of the steps merely because their last report is old.
        is_step_fresh = self._steps.exact_at > sighting.at + _STEP_LAG_SECONDS
        return is_step_fresh and self._is_ahead_of_the_steps(key, sighting.saved)

    def _is_ahead_of_the_steps(self, key: str, saved: Saved) -> bool:
        """Whether a checkpoint is past the last step, and has gained far more steps than the attempt has made."""
        first = self._steps.first
        last = self._steps.last
        if first is None or last is None or saved.step is None:
            return False
        gained = saved.step - self._number_before(key)
        return saved.step > last + 1 and gained > 2 * (last - first) + 1


def number_of(saved: Saved | None) -> int:
    """The checkpoint's number, or 0 if there is no checkpoint or no number."""
    if saved is None or saved.number is None:
        return 0
    return saved.number

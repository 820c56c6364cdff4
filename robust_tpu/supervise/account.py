"""Where a job's time went, from its journal. The closing table, the status and the advice all rest on this. No I/O.

An attempt records only that time went into steps. Whether those are kept depends on what it saved, and on where the
attempts after it began. Steps that are lost are booked as redone in the attempt that lost them.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ..base.failures import printable, shorten
from ..model_dir import attempts
from ..model_dir.attempts import Attempt, Outcome
from ..units import format_seconds
from ..watch import time_split
from ..watch.time_split import REDONE, STEPS, Seconds

BETWEEN_RUNS = "between_runs"
KINDS = (*time_split.KINDS, BETWEEN_RUNS)
_ROWS = 20


class Entry(NamedTuple):
    attempt: Attempt
    seconds: Seconds  # With the wait before it.
    unsaved: float  # Of the redone steps, those that came after its last checkpoint.
    gap: float  # From the end of the attempt before it, even if the job was over meanwhile.

    @property
    def kept(self) -> float:
        return self.seconds[STEPS]

    @property
    def lost(self) -> float:
        return sum(self.seconds.values()) - self.kept


class Account:
    """Of attempts in the order in which they ran. If the last `is_live`, its steps are kept so far."""

    def __init__(self, history: Sequence[Attempt], is_live: bool = False) -> None:
        self.entries: list[Entry] = []
        later: _Start | None = None
        for at, attempt in reversed(list(enumerate(history))):
            is_running = is_live and at == len(history) - 1
            start = later if later is not None and later.goes_on_from(attempt) else None
            unsaved = 0.0 if is_running else _unsaved_seconds(attempt)
            lost = unsaved if start is None else _lost_seconds(attempt, start.step, unsaved)
            self.entries.append(_entry(attempt, history[at - 1] if at else None, lost, min(unsaved, lost)))
            later = _Start.of(attempt, start) or later
        self.entries.reverse()
        self.seconds = {kind: sum(entry.seconds[kind] for entry in self.entries) for kind in KINDS}
        self.total = sum(self.seconds.values())

    @property
    def unmeasured(self) -> list[str]:
        """The kinds of time that could not be told apart from the steps, for most of those."""
        stepping = [(entry.attempt.unmeasured, entry.kept + entry.seconds[REDONE]) for entry in self.entries]
        half = sum(seconds for _, seconds in stepping) / 2
        return [kind for kind in KINDS if sum(seconds for kinds, seconds in stepping if kind in kinds) > half]

    def table(self) -> str:
        lines = [f"{'attempt':>7}  {'steps gained':>12}  {'time lost':>12}  cause"]
        if len(self.entries) > _ROWS:
            first = self.entries[0].attempt
            file = attempts.log_file(first.host, first.host_count)
            lines.append(f"{'...':>7}  the first {len(self.entries) - _ROWS} are in {file}")
        for number, entry in list(enumerate(self.entries, start=1))[-_ROWS:]:
            gained = "-" if entry.attempt.steps_gained is None else f"{entry.attempt.steps_gained:,}"
            cause = shorten(printable(attempts.describe(entry.attempt)), 84)
            lines.append(f"{number:>7}  {gained:>12}  {format_seconds(entry.lost):>12}  {cause}")
        share = self.seconds[STEPS] / (self.total or 1.0)
        lines.append(f"{share:.0%} of {format_seconds(self.total)} went into steps that were kept.")
        return "\n".join(lines)


class _Start(NamedTuple):
    """The lowest step from which later attempts went on."""

    step: int
    has_overwritten: bool  # They saved over earlier checkpoints.
    began_anew: bool

    @classmethod
    def of(cls, attempt: Attempt, later: _Start | None) -> _Start | None:
        step = _step_resumed(attempt)
        if step is None:
            return None
        own = cls(step, attempt.overwrote, attempt.began_anew and not attempt.higher_checkpoint)
        if later is None or attempt.step_fell or later.step > step + 1:
            return own
        return cls(
            min(step, later.step), own.has_overwritten or later.has_overwritten, own.began_anew or later.began_anew
        )

    def goes_on_from(self, attempt: Attempt) -> bool:
        """If not, the count has begun again for a new fold or trial, or begins again in each attempt."""
        if self.step > 1 or not attempt.advanced:
            return True
        return self.has_overwritten or (self.began_anew and not attempt.trained)


def _step_resumed(attempt: Attempt) -> int | None:
    """The first step that is reported may be well past the checkpoint."""
    if attempt.first_step is None:
        return 0 if attempt.began_anew else None
    is_numbered_by_step = attempt.to_step is not None
    if is_numbered_by_step and attempt.from_step is not None and not attempt.began_anew:
        return min(attempt.from_step, attempt.first_step)
    return 0 if attempt.step_is_inferred and is_numbered_by_step else attempt.first_step


def _unsaved_seconds(attempt: Attempt) -> float:
    if attempt.outcome == Outcome.FINISHED or not attempt.split:
        return 0.0
    if not attempt.advanced:
        return _step_seconds(attempt)
    by_time = attempt.course.get("unsaved_seconds", 0.0)  # A checkpoint is seen late, so this is too little.
    is_of_last_count = attempt.to_step is not None and attempt.to_step >= (_count_from(attempt) or 0)
    return max(by_time, _seconds_after(attempt, attempt.to_step or 0)) if is_of_last_count else by_time


def _lost_seconds(attempt: Attempt, resumed: int, unsaved: float) -> float:
    """A later start is the better evidence, since the job may save where the supervisor does not see it."""
    first = _count_from(attempt)
    if first is None or attempt.last_step in (None, first):
        return _step_seconds(attempt) if resumed <= 1 else unsaved
    lost = _seconds_after(attempt, resumed)
    is_as_the_files_say = attempt.to_step is not None and resumed <= attempt.to_step
    return max(lost, unsaved) if is_as_the_files_say else lost


def _seconds_after(attempt: Attempt, step: int) -> float:
    """The time of the steps after this one, in the attempt's last count."""
    first, last = _count_from(attempt), attempt.last_step
    if first is None or last is None or last <= first:
        return 0.0
    share = min(max((last - step) / (last - first), 0.0), 1.0)
    return share * (attempt.course["count_seconds"] if attempt.step_fell and attempt.course else _step_seconds(attempt))


def _count_from(attempt: Attempt) -> int | None:
    return attempt.course.get("count_from") if attempt.step_fell and attempt.course else attempt.first_step


def _step_seconds(attempt: Attempt) -> float:
    """Earlier releases told the two apart when they wrote the record."""
    split = _split(attempt)
    return split.get(STEPS, 0.0) + split.get(REDONE, 0.0)


def _split(attempt: Attempt) -> Seconds:
    """The first release kept only the time of the kept steps."""
    return attempt.split or {STEPS: attempt.kept_seconds, time_split.OTHER: attempt.seconds - attempt.kept_seconds}


def _entry(attempt: Attempt, before: Attempt | None, lost: float, unsaved: float) -> Entry:
    seconds = dict.fromkeys(KINDS, 0.0)
    for kind, value in _split(attempt).items():
        seconds[kind if kind in seconds else time_split.OTHER] += value
    seconds[REDONE] = min(lost, _step_seconds(attempt))
    seconds[STEPS] = _step_seconds(attempt) - seconds[REDONE]
    seconds[time_split.STARTUP] += attempt.waited_seconds
    between = 0.0 if before is None else _between_supervisors(before, attempt)
    if before is not None and not before.final and before.job:
        seconds[BETWEEN_RUNS] = between
    return Entry(attempt, seconds, unsaved, between + attempt.waited_seconds)


def _between_supervisors(before: Attempt, attempt: Attempt) -> float:
    """Only their machines' clocks can tell this."""
    if attempt.run == before.run and attempt.number > before.number:
        return 0.0
    return max(attempt.started_at - attempt.waited_seconds - before.started_at - before.seconds, 0.0)

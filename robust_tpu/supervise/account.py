"""Where a job's time went, from its journal. The closing table, the status and the advice all rest on this. No I/O.

An attempt records only that time went into steps. Whether those steps are kept depends on what the attempt saved, and
on where the later attempts began. Steps that are lost are booked as redone in the attempt that lost them.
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
_TABLE_ROWS = 20
_CAUSE_WIDTH = 84


class Entry(NamedTuple):
    """Where one attempt's time went."""

    attempt: Attempt
    seconds: Seconds  # By kind. The wait before the attempt is included.
    unsaved: float  # The seconds of the redone steps that came after the attempt's last checkpoint.
    gap: float  # The seconds since the end of the previous attempt, even if the job was over meanwhile.

    @property
    def kept(self) -> float:
        return self.seconds[STEPS]

    @property
    def lost(self) -> float:
        return sum(self.seconds.values()) - self.kept


class Account:
    """The time of the attempts in `history`, which are in the order in which they ran.

    With `is_live`, the last attempt is still running, so its steps count as kept so far.
    """

    def __init__(self, history: Sequence[Attempt], is_live: bool = False) -> None:
        self.entries = _entries(history, is_live)
        self.seconds = {kind: total_seconds(self.entries, kind) for kind in KINDS}
        self.total = sum(self.seconds.values())

    @property
    def unmeasured(self) -> list[str]:
        """The kinds of time that could not be told apart from the steps, for most of the steps' time."""
        half = _stepping_seconds(self.entries) / 2
        kinds = []
        for kind in KINDS:
            affected = [entry for entry in self.entries if kind in entry.attempt.unmeasured]
            if _stepping_seconds(affected) > half:
                kinds.append(kind)
        return kinds

    def table(self) -> str:
        lines = [f"{'attempt':>7}  {'steps gained':>12}  {'time lost':>12}  cause"]
        left_out = max(len(self.entries) - _TABLE_ROWS, 0)
        if left_out:
            first = self.entries[0].attempt
            file = attempts.log_file(first.host, first.host_count)
            lines.append(f"{'...':>7}  the first {left_out} are in {file}")
        for number, entry in enumerate(self.entries[left_out:], start=left_out + 1):
            lines.append(_table_row(number, entry))
        share = self.seconds[STEPS] / (self.total or 1.0)
        lines.append(f"{share:.0%} of {format_seconds(self.total)} went into steps that were kept.")
        return "\n".join(lines)


def total_seconds(entries: Sequence[Entry], *kinds: str) -> float:
    """The time that the entries spent on any of those kinds."""
    parts = []
    for entry in entries:
        parts += [entry.seconds[kind] for kind in kinds]
    return sum(parts)


def _stepping_seconds(entries: Sequence[Entry]) -> float:
    return sum(entry.kept + entry.seconds[REDONE] for entry in entries)


def _table_row(number: int, entry: Entry) -> str:
    steps = entry.attempt.steps_gained
    gained = "-" if steps is None else f"{steps:,}"
    cause = shorten(printable(attempts.describe(entry.attempt)), _CAUSE_WIDTH)
    return f"{number:>7}  {gained:>12}  {format_seconds(entry.lost):>12}  {cause}"


class _ResumePoint(NamedTuple):
    """The lowest step from which the later attempts went on."""

    step: int
    has_overwritten: bool  # They saved over earlier checkpoints.
    began_anew: bool

    def continues(self, attempt: Attempt) -> bool:
        """Whether the later attempts redid or continued that attempt's steps.

        If not, the count of steps has begun again for a new fold or trial, or begins again in each attempt.
        """
        if self.step > 1 or not attempt.advanced:
            return True
        return self.has_overwritten or (self.began_anew and not attempt.trained)


def _entries(history: Sequence[Attempt], is_live: bool) -> list[Entry]:
    """This goes backwards, since what an attempt has lost depends on the attempts after it."""
    entries = []
    later: _ResumePoint | None = None
    for index in reversed(range(len(history))):
        attempt = history[index]
        previous = history[index - 1] if index > 0 else None
        is_running = is_live and index == len(history) - 1
        unsaved = 0.0 if is_running else _unsaved_seconds(attempt)
        if later is not None and later.continues(attempt):
            lost = _lost_seconds(attempt, later.step, unsaved)
            later = _resume_point(attempt, later) or later
        else:
            lost = unsaved
            later = _resume_point(attempt, None) or later
        entries.append(_entry(attempt, previous, lost, min(unsaved, lost)))
    entries.reverse()
    return entries


def _resume_point(attempt: Attempt, later: _ResumePoint | None) -> _ResumePoint | None:
    """The resume point of this attempt together with the `later` ones. None if the attempt's start is unknown."""
    step = _step_resumed(attempt)
    if step is None:
        return None
    own = _ResumePoint(step, attempt.overwrote, began_anew=attempt.began_anew and not attempt.higher_checkpoint)
    if later is None or attempt.step_fell or later.step > step + 1:
        return own
    return _ResumePoint(
        step=min(own.step, later.step),
        has_overwritten=own.has_overwritten or later.has_overwritten,
        began_anew=own.began_anew or later.began_anew,
    )


def _step_resumed(attempt: Attempt) -> int | None:
    """The step from which the attempt went on. The first step that it reported may be well past that."""
    if attempt.first_step is None:
        return 0 if attempt.began_anew else None
    is_numbered_by_step = attempt.to_step is not None
    if not is_numbered_by_step:
        return attempt.first_step
    if attempt.from_step is not None and not attempt.began_anew:
        return min(attempt.from_step, attempt.first_step)
    if attempt.step_is_inferred:
        return 0
    return attempt.first_step


def _unsaved_seconds(attempt: Attempt) -> float:
    """The time of the steps after the attempt's last checkpoint."""
    if attempt.outcome == Outcome.FINISHED or not attempt.split:
        return 0.0
    if not attempt.advanced:
        return _step_seconds(attempt)
    by_time = attempt.course.get("unsaved_seconds", 0.0)  # A checkpoint is seen late, so this is too little.
    if attempt.to_step is None or attempt.to_step < (_start_of_last_count(attempt) or 0):
        return by_time
    return max(by_time, _seconds_after(attempt, attempt.to_step))


def _lost_seconds(attempt: Attempt, resumed_step: int, unsaved: float) -> float:
    """The time of the steps that later attempts had to redo.

    A later start is better evidence than the files, since the job may save where the supervisor does not see it.
    """
    first = _start_of_last_count(attempt)
    if first is None or attempt.last_step in (None, first):
        return _step_seconds(attempt) if resumed_step <= 1 else unsaved
    lost = _seconds_after(attempt, resumed_step)
    agrees_with_the_files = attempt.to_step is not None and resumed_step <= attempt.to_step
    if agrees_with_the_files:
        return max(lost, unsaved)
    return lost


def _seconds_after(attempt: Attempt, step: int) -> float:
    """The time of the steps after that step, in the attempt's last count of steps."""
    first = _start_of_last_count(attempt)
    last = attempt.last_step
    if first is None or last is None or last <= first:
        return 0.0
    share = min(max((last - step) / (last - first), 0.0), 1.0)
    if _has_several_counts(attempt):
        return share * attempt.course["count_seconds"]
    return share * _step_seconds(attempt)


def _start_of_last_count(attempt: Attempt) -> int | None:
    if _has_several_counts(attempt):
        return attempt.course.get("count_from")
    return attempt.first_step


def _has_several_counts(attempt: Attempt) -> bool:
    """Whether the count of steps began again within the attempt, and its record says where."""
    return attempt.step_fell and bool(attempt.course)


def _step_seconds(attempt: Attempt) -> float:
    """The time of all steps. Earlier releases told kept and redone steps apart when they wrote the record."""
    split = _split(attempt)
    return split.get(STEPS, 0.0) + split.get(REDONE, 0.0)


def _split(attempt: Attempt) -> Seconds:
    if attempt.split:
        return attempt.split
    return time_split.of_first_release(attempt.seconds, attempt.kept_seconds)


def _entry(attempt: Attempt, previous: Attempt | None, lost: float, unsaved: float) -> Entry:
    seconds = dict.fromkeys(KINDS, 0.0)
    for kind, value in _split(attempt).items():
        known_kind = kind if kind in seconds else time_split.OTHER
        seconds[known_kind] += value
    seconds[REDONE] = min(lost, _step_seconds(attempt))
    seconds[STEPS] = _step_seconds(attempt) - seconds[REDONE]
    seconds[time_split.STARTUP] += attempt.waited_seconds
    between_runs = 0.0
    if previous is not None:
        between_runs = _seconds_without_supervisor(previous, attempt)
        if previous.job and not previous.final:
            seconds[BETWEEN_RUNS] = between_runs
    return Entry(attempt, seconds, unsaved, gap=between_runs + attempt.waited_seconds)


def _seconds_without_supervisor(previous: Attempt, attempt: Attempt) -> float:
    """The time from one supervisor's last attempt to the next supervisor. Only their machines' clocks can tell this."""
    if attempt.run == previous.run and attempt.number > previous.number:
        return 0.0
    return max(attempt.started_at - attempt.waited_seconds - previous.started_at - previous.seconds, 0.0)

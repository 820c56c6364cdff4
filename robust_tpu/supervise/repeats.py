"""Whether attempts have failed too much alike for chance. The restart policy rests on this. No I/O."""

from __future__ import annotations

from typing import Callable, Sequence

from ..base.messages import ErrorKind
from ..model_dir.attempts import Attempt, Outcome

_TOLERANCE = 0.01  # A share of the steps made. Prefetching moves a bad record by a few steps.
_SAME_MOMENT_SECONDS = 10.0
_SAME_DURATION_SECONDS = 60.0
_SIMILAR_DURATION_SHARE = 0.25
_USAGE_CODES = (2, 64, 126, 127)  # By convention: a wrong command line, or a command that cannot be run.
_REPEATS_WITHOUT_STEPS = 3  # Where no step is known, an error must come this often in a row.

Position = Callable[[Attempt], int]  # A measure of where an attempt ended, in steps.


def why_deterministic(attempts: Sequence[Attempt]) -> str | None:
    """The evidence that another attempt would end like the last, or succeed only by skipping the fault."""
    last = attempts[-1]
    if last.outcome != Outcome.FAILED:
        return None
    if last.error_kind is None:
        return _why_usage_error(attempts)
    if last.error_kind != ErrorKind.UNCLASSIFIED:
        return None
    if last.trained and last.relative_steps:
        return "the error came after train(steps=...) had finished, and a restart would train as many steps again"
    how = _how_the_error_repeats(attempts)
    if how is None:
        return None
    return f"the same error came again {how} ({last.error_place})"


def count_at_last_step(attempts: Sequence[Attempt]) -> int:
    """How many attempts have ended like the last and at its step, since an attempt last got past that step."""
    return _distances_to_last(attempts, _last_step).count(0)


def count_like_last(attempts: Sequence[Attempt], resembles: Callable[[Attempt, Attempt], bool]) -> int:
    """How many attempts resemble the last, which counts too."""
    return sum(resembles(attempt, attempts[-1]) for attempt in attempts)


def at_the_same_point(one: Attempt, other: Attempt) -> bool:
    if one.last_step is None and other.last_step is None:
        return abs(one.seconds - other.seconds) <= _SAME_DURATION_SECONDS
    if one.last_step is None or other.last_step is None:
        return False
    return abs(one.last_step - other.last_step) <= _TOLERANCE * _steps_made(other)


def after_a_similar_time(one: Attempt, other: Attempt) -> bool:
    tolerance = max(_SAME_DURATION_SECONDS, _SIMILAR_DURATION_SHARE * other.seconds)
    return abs(one.seconds - other.seconds) <= tolerance


def _why_usage_error(attempts: Sequence[Attempt]) -> str | None:
    code = attempts[-1].exit_code
    if code not in _USAGE_CODES or len(attempts) < 2:
        return None
    for attempt in attempts[-2:]:
        if attempt.exit_code != code or attempt.advanced or attempt.last_step is not None:
            return None
    return f"exit code {code} came twice before any progress, as a usage error does"


def _how_the_error_repeats(attempts: Sequence[Attempt]) -> str | None:
    last = attempts[-1]
    occurrences = [attempt for attempt in attempts if _is_the_same_error(attempt, last)]
    if len(occurrences) >= 2 and all(attempt.trained for attempt in occurrences[-2:]):
        return "after training had finished"
    if last.last_step is not None and _repeats_at_one_position(attempts, _last_step):
        return f"at step {last.last_step}"
    if _steps_made(last) and _repeats_at_one_position(attempts, _steps_made):
        return f"after {_steps_made(last)} steps, as it does when a restart reads the same data again"
    if last.last_step is None and _repeats_without_steps(attempts):
        return "with no sign of a higher step"
    return None


def _repeats_without_steps(attempts: Sequence[Attempt]) -> bool:
    if len(attempts) < _REPEATS_WITHOUT_STEPS:
        return False
    last = attempts[-1]
    for attempt in attempts[-_REPEATS_WITHOUT_STEPS:]:
        is_alike = _is_the_same_error(attempt, last) and at_the_same_point(attempt, last)
        if not is_alike or attempt.higher_checkpoint:
            return False
    return True


def _repeats_at_one_position(attempts: Sequence[Attempt], position: Position) -> bool:
    """Whether the last error has come at one position too often for chance. Near misses must come once more."""
    distances = _distances_to_last(attempts, position)
    also_comes_elsewhere = count_like_last(attempts, _is_the_same_error) > len(distances)
    needed = 3 if also_comes_elsewhere else 2
    return distances.count(0) >= needed or len(distances) > needed


def _distances_to_last(attempts: Sequence[Attempt], position: Position) -> list[int]:
    """The distance from the last attempt's end to each similar end nearby, since an attempt last got further."""
    last = attempts[-1]
    tolerance = _TOLERANCE * _steps_made(last)
    distances = []
    for attempt in reversed(attempts):
        distance = position(attempt) - position(last)
        if distance > tolerance:
            break
        if distance >= -tolerance and _is_the_same_error(attempt, last) and _at_the_same_moment(attempt, last):
            distances.append(distance)
    return distances


def _is_the_same_error(one: Attempt, other: Attempt) -> bool:
    return one.outcome == other.outcome and one.error_place == other.error_place


def _at_the_same_moment(one: Attempt, other: Attempt) -> bool:
    """Steps or checkpoints may be reported an hour apart, so the time since the last report must agree too."""
    tolerance = max(_SAME_MOMENT_SECONDS, _TOLERANCE * other.idle_seconds)
    return abs(one.idle_seconds - other.idle_seconds) <= tolerance


def _last_step(attempt: Attempt) -> int:
    return attempt.last_step or 0


def _steps_made(attempt: Attempt) -> int:
    return attempt.steps_made or attempt.steps_gained or 0

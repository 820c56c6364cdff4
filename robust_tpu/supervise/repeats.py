"""Whether attempts have failed too much alike for chance. No I/O."""

from __future__ import annotations

from typing import Callable, Sequence

from ..base.messages import ErrorKind
from ..model_dir.attempts import Attempt, Outcome

_TOLERANCE = 0.01  # Prefetching moves a bad record by a few steps.
_SAME_MOMENT_SECONDS = 10.0
_SAME_DURATION_SECONDS = 60.0
_SIMILAR_DURATION = 0.25
_USAGE_CODES = (2, 64, 126, 127)  # By convention: a wrong command line, or a command that cannot be run.
_WITHOUT_STEPS = 3  # Where no step is known, an error must come this often in a row.


def why_deterministic(attempts: Sequence[Attempt]) -> str | None:
    """The evidence that another attempt would end like the last, or succeed only by skipping the fault."""
    last = attempts[-1]
    if last.outcome != Outcome.FAILED:
        return None
    if last.error_kind is None:
        return _why_usage_error(attempts[-2:])
    if last.error_kind != ErrorKind.UNCLASSIFIED:
        return None
    if last.trained and last.relative_steps:
        return "the error came after train(steps=...) had finished, and a restart would train as many steps again"
    how = _how_it_repeats(attempts)
    return how and f"the same error came again {how} ({last.error_place})"


def count_at_last_step(attempts: Sequence[Attempt]) -> int:
    """How many have ended like the last, at its step, with none getting past it."""
    return _distances(_last_step, attempts).count(0)


def count_alike(attempts: Sequence[Attempt], resembles: Callable[[Attempt, Attempt], bool]) -> int:
    """How many are like the last."""
    return sum(resembles(attempt, attempts[-1]) for attempt in attempts)


def at_the_same_point(one: Attempt, other: Attempt) -> bool:
    if one.last_step is None and other.last_step is None:
        return abs(one.seconds - other.seconds) <= _SAME_DURATION_SECONDS
    if one.last_step is None or other.last_step is None:
        return False
    return abs(one.last_step - other.last_step) <= _TOLERANCE * _steps_made(other)


def after_a_similar_time(one: Attempt, other: Attempt) -> bool:
    return abs(one.seconds - other.seconds) <= max(_SAME_DURATION_SECONDS, _SIMILAR_DURATION * other.seconds)


def _why_usage_error(last_two: Sequence[Attempt]) -> str | None:
    code = last_two[-1].exit_code
    is_alike = [one.exit_code == code and not one.advanced and one.last_step is None for one in last_two]
    if code in _USAGE_CODES and is_alike == [True, True]:
        return f"exit code {code} came twice before any progress, as a usage error does"
    return None


def _how_it_repeats(attempts: Sequence[Attempt]) -> str | None:
    last = attempts[-1]
    occurrences = [attempt for attempt in attempts if _is_the_same_error(attempt, last)]
    if [attempt.trained for attempt in occurrences[-2:]] == [True, True]:
        return "after training had finished"
    if last.last_step is not None and _repeats_at(_last_step, attempts):
        return f"at step {last.last_step}"
    if _steps_made(last) and _repeats_at(_steps_made, attempts):
        return f"after {_steps_made(last)} steps, as it does when a restart reads the same data again"
    recent = [one for one in attempts[-_WITHOUT_STEPS:] if one in occurrences and not one.higher_checkpoint]
    if last.last_step is None and count_alike(recent, at_the_same_point) == _WITHOUT_STEPS:
        return "with no sign of a higher step"
    return None


def _repeats_at(position: Callable[[Attempt], int], attempts: Sequence[Attempt]) -> bool:
    """Whether the last error has come at one position too often for chance. Coming only near it takes one more."""
    distances = _distances(position, attempts)
    also_comes_at_random = count_alike(attempts, _is_the_same_error) > len(distances)
    needed = 3 if also_comes_at_random else 2
    return distances.count(0) >= needed or len(distances) > needed


def _distances(position: Callable[[Attempt], int], attempts: Sequence[Attempt]) -> list[int]:
    """From the last attempt's end to each like it nearby, since an attempt last got past that position."""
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
    """Steps or checkpoints may be reported an hour apart, so the time since the last one must agree too."""
    return abs(one.idle_seconds - other.idle_seconds) <= max(_SAME_MOMENT_SECONDS, _TOLERANCE * other.idle_seconds)


def _last_step(attempt: Attempt) -> int:
    return attempt.last_step or 0


def _steps_made(attempt: Attempt) -> int:
    return attempt.steps_made or attempt.steps_gained or 0

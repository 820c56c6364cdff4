"""What all rules share: creating problems, wording their fixes, and ending a check."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import numbers
import operator
from typing import Any, Iterable, Mapping

from ..base import arguments
from ..base.output import log
from ..errors import ConfigError, Problem
from .codes import CODES

_DEVICES_OF_LARGEST_TPU = 16384

_logged: set[str] = set()  # The warnings that this process has logged.


# Creating problems.


def error(code: str, field: str, value: Any, rule: str, fix: str, *, certain: bool = True) -> Problem:
    """An error, or only a warning if it is not `certain` that the job would fail."""
    if not certain:
        return warning(code, field, value, rule, fix)
    return Problem(code, field, value, rule, fix)


def warning(code: str, field: str, value: Any, rule: str, fix: str) -> Problem:
    return Problem(code, field, value, rule, fix, "warning")


def as_warning(problem: Problem, reason: str) -> Problem:
    """An error as a warning, with the reason why it may do no harm."""
    if problem.severity == "warning":
        return problem
    return dataclasses.replace(problem, severity="warning", rule=f"{problem.rule} ({reason})")


def indivisible_batch(field: str, size: int, replicas: int, rule: str) -> list[Problem]:
    """An error if the batch size is no multiple of the replicas, and otherwise nothing."""
    if size % replicas == 0:
        return []
    return [error("indivisible-batch", field, size, rule, f"Use {nearest_multiples(size, int(replicas))}.")]


def has_error(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def under_assumptions(outcomes: Mapping[str, list[Problem]]) -> list[Problem]:
    """The problems under the first, likeliest assumption. They are only warnings if another assumption has no error."""
    likeliest = next(iter(outcomes.values()))
    for assumption, problems in outcomes.items():
        if not has_error(problems):
            return [as_warning(problem, f"not a problem if {assumption}") for problem in likeliest]
    return likeliest


# Ending a check.


def silenced_codes(ignore: Iterable[str] | None) -> frozenset[str]:
    """Check the `ignore` argument, and return its codes."""
    if ignore is None:
        return frozenset()
    if not isinstance(ignore, Iterable):
        arguments.refuse("ignore", ignore, "must be a list of codes", "For example, pass ['local-path'].")
    codes = [ignore] if isinstance(ignore, str) else list(ignore)
    for code in codes:
        if not isinstance(code, str) or code not in CODES:
            nearest = difflib.get_close_matches(str(code), CODES, n=1, cutoff=0)[0]
            arguments.refuse("ignore", code, "not a code that can be silenced", f"The nearest is {nearest!r}.")
    return frozenset(codes)


def remaining(problems: Iterable[Problem], silenced: frozenset[str]) -> list[Problem]:
    """Each problem that is not silenced, once, with the errors first."""
    distinct = {str(problem): problem for problem in problems if problem.code not in silenced}
    return sorted(distinct.values(), key=lambda problem: problem.severity != "error")


def conclude(problems: Iterable[Problem], silenced: frozenset[str]) -> list[Problem]:
    """Log the warnings that this process has not seen yet. Then raise the errors, or else return the warnings."""
    found = remaining(problems, silenced)
    for problem in found:
        if problem.severity == "warning" and str(problem) not in _logged:
            _logged.add(str(problem))
            log.warning("%s", problem)
    errors = [problem for problem in found if problem.severity == "error"]
    if errors:
        raise ConfigError(errors)
    return found


def conclude_with_cause(
    problems: Iterable[Problem], silenced: frozenset[str], cause: Exception | None
) -> list[Problem]:
    """Like `conclude`. `cause` is what the user's code raised during the check, whose traceback is shown too."""
    try:
        return conclude(problems, silenced)
    except ConfigError as refusal:
        raise refusal from cause


# Numbers, and words for them.


def is_count(value: Any) -> bool:
    """Whether TensorFlow takes `value` for a positive integer. It takes True, too."""
    return isinstance(value, numbers.Integral) and int(value) > 0


def product(factors: Iterable[int]) -> int:
    return functools.reduce(operator.mul, factors, 1)


def nearest_multiples(value: int, unit: int) -> str:
    """The positive multiples of `unit` on either side of `value`, in words: `96 or 104`."""
    below = int(value) // unit * unit
    return either(multiple for multiple in (below, below + unit) if multiple > 0)


def divisors(number: int) -> str:
    """The divisors of `number` up to the size of the largest TPU, in words: `1, 2 or 4`."""
    largest = min(number, _DEVICES_OF_LARGEST_TPU)
    return either(divisor for divisor in range(1, largest + 1) if number % divisor == 0)


def either(choices: Iterable[Any]) -> str:
    """Choices in words: `'a', 'b' or 'c'`."""
    *others, last = [repr(choice) for choice in choices]
    if not others:
        return last
    return f"{', '.join(others)} or {last}"

"""Creates problems, downgrades them to warnings, and ends a check."""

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

_logged: set[str] = set()
_MOST_DEVICES = 16384


def error(code: str, field: str, value: Any, rule: str, fix: str) -> Problem:
    return Problem(code, field, value, rule, fix)


def warning(code: str, field: str, value: Any, rule: str, fix: str) -> Problem:
    return Problem(code, field, value, rule, fix, "warning")


def as_warning(problem: Problem, reason: str) -> Problem:
    """An error as a warning, with the reason why it may do no harm."""
    if problem.severity == "warning":
        return problem
    return dataclasses.replace(problem, severity="warning", rule=f"{problem.rule} ({reason})")


def has_error(problems: Iterable[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def under_assumptions(outcomes: Mapping[str, list[Problem]]) -> list[Problem]:
    """The problems under the first, likeliest assumption. They are only warnings if another assumption has no error."""
    likeliest = next(iter(outcomes.values()))
    for assumption, problems in outcomes.items():
        if not has_error(problems):
            return [as_warning(problem, f"not a problem if {assumption}") for problem in likeliest]
    return likeliest


def silenced_codes(ignore: Iterable[str] | None) -> frozenset[str]:
    if ignore is not None and not isinstance(ignore, Iterable):
        arguments.refuse("ignore", ignore, "must be a list of codes", "For example, pass ['local-path'].")
    codes = [ignore] if isinstance(ignore, str) else list(ignore or ())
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
    if has_error(found):
        raise ConfigError(problem for problem in found if problem.severity == "error")
    return found


def is_count(value: Any) -> bool:
    """Whether TensorFlow takes `value` for a positive integer. It takes True, too."""
    return isinstance(value, numbers.Integral) and int(value) > 0


def product(factors: Iterable[int]) -> int:
    return functools.reduce(operator.mul, factors, 1)


def nearest_multiples(value: int, unit: int) -> list[int]:
    below = int(value) // unit * unit
    return [multiple for multiple in (below, below + unit) if multiple > 0]


def divisors(number: int) -> list[int]:
    """The divisors of `number`, up to the size of the largest TPU."""
    return [divisor for divisor in range(1, min(number, _MOST_DEVICES) + 1) if number % divisor == 0]


def either(choices: Iterable[Any]) -> str:
    """Choices in words: `1, 2 or 4`."""
    *others, last = map(repr, choices)
    return f"{', '.join(others)} or {last}" if others else last

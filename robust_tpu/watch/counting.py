"""Telling a loop that counts towards an end from one that spins, by the integers on its stack."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import sys
from types import FrameType
from typing import Any, Dict, Iterable, Iterator, NamedTuple

from ..base.stacks import PACKAGE_FOLDER, is_standard

RISES = 2  # A number is a counter once it has risen this many times in a row.
_MOST_KEYS = 100
_USES_ITS_LOCALS = {"locals", "vars", "eval", "exec"}


class Variable(NamedTuple):
    name: str
    function: str
    file: str


Numbers = Dict[Variable, int]


class Count(NamedTuple):
    variable: Variable
    value: int
    end: int


class Counters:
    """Follows the integers on a stack from one look to the next. No I/O, and no clock."""

    def __init__(self) -> None:
        self._before: Numbers = {}
        self._before_at = 0.0
        self._rises: dict[Variable, int] = {}
        self._fallen: set[Variable] = set()  # Such as the index of a loop that goes round and round.

    def nearing_an_end(self, found: Numbers, now: float, due_at: float) -> Count | None:
        """A counter that will reach one of the numbers that stand still, before `due_at`."""
        changes = {variable: found[variable] - self._before[variable] for variable in found if variable in self._before}
        seconds, self._before, self._before_at = now - self._before_at, found, now
        self._fallen.update(variable for variable, change in changes.items() if change < 0)
        self._rises = {variable: self._rises.get(variable, 0) + 1 for variable in changes if changes[variable] > 0}
        ends = sorted(found[variable] for variable, change in changes.items() if change == 0)
        for variable, rises in self._rises.items():
            reach = found[variable] + changes[variable] * (due_at - now) / seconds
            end = next((end for end in ends if found[variable] < end <= reach), None)
            if end is not None and rises >= RISES and variable not in self._fallen:
                return Count(variable, found[variable], end)
        return None


def numbers_in(frames: Iterable[FrameType]) -> Numbers:
    found = {}
    for frame in frames:
        code = frame.f_code
        if not (is_standard(code.co_filename) or code.co_filename.startswith(PACKAGE_FOLDER)):
            for name, value in _values_in(frame):
                if issubclass(type(value), numbers.Integral):
                    found[Variable(name, code.co_name, code.co_filename)] = int(value)
    return found


def _values_in(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The constants and variables that a frame's code mentions, and such fields of these as `args.start`."""
    code, variables = frame.f_code, {**frame.f_globals, **_locals_of(frame)}
    names = [*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names]
    keys = [*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))][:_MOST_KEYS]
    yield from ((str(constant), constant) for constant in code.co_consts if isinstance(constant, int))
    for name in filter(variables.__contains__, names):
        yield name, variables[name]
        fields = _fields_of(variables[name])
        yield from ((f"{name}.{key}", fields[key]) for key in keys if key in fields)


def _locals_of(frame: FrameType) -> dict[str, object]:
    """Before Python 3.13, reading them leaves a copy in the frame, which would keep old arrays on the device."""
    copy = frame.f_locals
    variables = dict(copy)
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    is_in_use = frame.f_trace is not None or _USES_ITS_LOCALS.intersection(frame.f_code.co_names)
    if sys.version_info < (3, 13) and is_function and not is_in_use:
        copy.clear()
    return variables


def _fields_of(value: object) -> dict[str, object]:
    """Runs none of the object's own code."""
    if type(value) is dict:
        return value
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
    return {}

"""Checks of the arguments that users pass to the library itself."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Callable, Mapping, NoReturn, TypeVar

from ..errors import ConfigError, Problem

T = TypeVar("T")
DEVICE_TYPES = ("GPU", "TPU")


def refuse(field: str, value: Any, rule: str, fix: str) -> NoReturn:
    """Raise a ConfigError that says what is wrong with the argument (`rule`), and what to do (`fix`)."""
    raise ConfigError([Problem("bad-argument", field, value, rule, fix)])


def collect(cls: Callable[..., T], values: Mapping[str, Any]) -> T:
    """A dataclass made of those of `values` that are its fields: a function's `locals()`, or parsed flags."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    return cls(**{name: values[name] for name in names if name in values})


def seconds(field: str, value: Any) -> float:
    """`value` as a positive duration. Infinity is allowed."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(value) > 0):
        refuse(field, value, "must be a number of seconds above 0", "For example, pass 600.")
    return float(value)


def integer(field: str, value: Any, *, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or int(value) < minimum:
        refuse(field, value, f"must be an integer of at least {minimum}", f"Pass {minimum} or more.")
    return int(value)


def format_version(what: str, found: object, known: int) -> None:
    """Refuse a stored record that only a later release can read."""
    if isinstance(found, int) and found > known:
        rule = f"{what} in the model folder is from a newer robust_tpu, and this one reads version {known}"
        refuse("version", found, rule, "Upgrade robust_tpu, on every host of a pod.")


def device_type(field: str, value: Any) -> str:
    """`value` as "GPU" or "TPU"."""
    name = str(value).upper()
    if name not in DEVICE_TYPES:
        refuse(field, value, "not an accelerator", 'Pass "GPU" or "TPU".')
    return name

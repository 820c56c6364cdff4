"""Checks of the arguments that users pass to the library itself."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Callable, Mapping, NoReturn, TypeVar

from ..errors import ConfigError, Problem

T = TypeVar("T")
DEVICE_TYPES = ("GPU", "TPU")


def refuse(field: str, value: Any, rule: str, fix: str) -> NoReturn:
    raise ConfigError([Problem("bad-argument", field, value, rule, fix)])


def collect(cls: Callable[..., T], values: Mapping[str, Any]) -> T:
    """A dataclass made of those of `values` that are its fields: a function's `locals()`, or parsed flags."""
    return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})  # type: ignore[arg-type]


def seconds(field: str, value: Any) -> float:
    """`value` as a positive duration. Infinity is allowed."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        refuse(field, value, "must be a number of seconds above 0", "For example, pass 600.")
    return float(value)


def integer(field: str, value: Any, *, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        refuse(field, value, f"must be an integer of at least {minimum}", f"Pass {minimum} or more.")
    return int(value)


def format_version(what: str, found: object, known: int) -> None:
    """Refuse a stored record that only a later release can read."""
    if isinstance(found, int) and found > known:
        rule = f"{what} in the model folder is from a newer robust_tpu, and this one reads version {known}"
        refuse("version", found, rule, "Upgrade robust_tpu, on every host of a pod.")


def device_type(field: str, value: Any) -> str:
    """`value` as "GPU" or "TPU"."""
    if str(value).upper() not in DEVICE_TYPES:
        refuse(field, value, "not an accelerator", 'Pass "GPU" or "TPU".')
    return str(value).upper()

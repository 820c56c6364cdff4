"""Durations on the command line."""

from __future__ import annotations

import argparse
import re

from ..watch.options import AUTO

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def duration(text: str) -> float:
    """Seconds, from a number or from numbers with units.

    >>> [duration(text) for text in ("45", "90s", "10m", "1.5h", "1h30m", "inf")]
    [45.0, 90.0, 600.0, 5400.0, 5400.0, inf]
    """
    parts = re.findall(r"(\d+\.?\d*|\.\d+) ?([smhd])", text)
    matched = "".join(number + unit for number, unit in parts)
    if parts and matched == text.replace(" ", ""):
        return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration. Write seconds, or 90s, 10m or 1h.") from None


def duration_or_auto(text: str) -> float | str:
    if text == AUTO:
        return AUTO
    return duration(text)

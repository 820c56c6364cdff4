"""Refusing to resume on data that differs from the data that the run began with."""

from __future__ import annotations

import json
import math
from typing import Any

from ..errors import CorpusError

FORMAT_VERSION = 1


def make(base: str = "{}", **parts: object) -> str:
    """A fingerprint of these parts, and of those in the fingerprint `base`."""
    return json.dumps({"version": FORMAT_VERSION, **json.loads(base), **parts})


def require_same(saved: str, current: str, *, source: str, fix: str, step: float = math.inf) -> None:
    """Compare all that decides the batches before `step`."""
    try:
        then = json.loads(saved)
        version = then["version"]
    except (ValueError, TypeError, KeyError):
        raise CorpusError(f"{source} is not a fingerprint: {saved!r:.80}. Use what fingerprint() returned.") from None
    if version != FORMAT_VERSION:
        raise CorpusError(f"{source} has format version {version}, which is too new. Upgrade robust_tpu.")
    now = json.loads(current)
    lines = [
        f"  {name}\n    saved:   {then.get(name)}\n    current: {now.get(name)}"
        for name in _parts_in_effect(then, now, step)
        if then.get(name) != now.get(name)
    ]
    if lines:
        raise CorpusError("\n".join([f"The data differs from {source}:", *lines, fix]))


def _parts_in_effect(then: dict[str, Any], now: dict[str, Any], step: float) -> list[str]:
    """The part "first_steps" lists the parts that have no effect before some step, such as a mixture's weights."""
    first_steps = [*then.get("first_steps", {}).items(), *now.get("first_steps", {}).items()]
    phased = {"first_steps", *dict(first_steps)}
    always = [name for name in now if name not in phased]
    begun = [name for name, first_step in first_steps if first_step < max(step, 1)]
    return [*always, *dict.fromkeys(begun)]

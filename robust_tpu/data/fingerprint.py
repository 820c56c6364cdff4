"""Refusing to resume on data that differs from the data that the run began with."""

from __future__ import annotations

import json

from ..errors import CorpusError

FORMAT_VERSION = 1


def make(base: str = "{}", **parts: object) -> str:
    """A fingerprint of these parts, and of those in the fingerprint `base`."""
    return json.dumps({"version": FORMAT_VERSION, **json.loads(base), **parts})


def require_same(saved: str, current: str, *, source: str, fix: str) -> None:
    now = json.loads(current)
    try:
        then = json.loads(saved)
        version = then["version"]
    except (ValueError, TypeError, KeyError):
        raise CorpusError(f"{source} is not a fingerprint: {saved!r:.80}. Use what fingerprint() returned.") from None
    if version != FORMAT_VERSION:
        raise CorpusError(f"{source} has format version {version}, which is too new. Upgrade robust_tpu.")
    lines = [
        f"  {name}\n    saved:   {then.get(name)}\n    current: {value}"
        for name, value in now.items()
        if then.get(name) != value
    ]
    if lines:
        raise CorpusError("\n".join([f"The data differs from {source}:", *lines, fix]))

"""Marks a dataset that `max_examples_per_split` truncated, which TFDS itself cannot tell from a complete one."""

from __future__ import annotations

from typing import Any

from . import stamps
from .files import Path

MARKER = "robust_tpu_sample.json"


def mark(folder: Path, splits: Any, limit: int | None) -> None:
    if limit is not None and any(split.num_examples >= limit for split in splits.values()):
        stamps.write(folder / MARKER, max_examples_per_split=limit)


def limit_of(folder: Path) -> int:
    """The limit with which a marked dataset was built."""
    return stamps.read(folder / MARKER).get("max_examples_per_split", 0)

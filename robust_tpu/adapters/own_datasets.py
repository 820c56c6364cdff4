"""Counts the batches that any loop, such as a raw session's, takes from our datasets."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Iterator

from ..base.patches import Patches
from ..watch.implicit import watchdog


def install(module: ModuleType, _options: object) -> None:
    """Replace the function through which every dataset hands out its batches."""
    Patches().replace(module, hand_out=_counted)


def _counted(batches: Iterator[Any]) -> Iterator[Any]:
    watchdog.arm()
    for batch in batches:
        watchdog.took_batch()
        yield batch

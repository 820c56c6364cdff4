"""Hearing any loop, such as a raw session's, that takes its batches from our datasets."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Callable, Iterator

from ..base.patches import Patches
from .implicit import watchdog


def install(module: ModuleType, _options: object) -> None:
    def read(stock: Callable[..., Iterator[Any]], *args: Any, **kwargs: Any) -> Iterator[Any]:
        watchdog.arm()
        for batch in stock(*args, **kwargs):
            watchdog.called()
            yield batch

    Patches().wrap(module.Batches, "read", read)

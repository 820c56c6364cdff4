"""Instruments TensorFlow 2's checkpoints: the number that its manager is given, and the saves that are under way."""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from . import saves
from .implicit import SAVER, watchdog


def follow_manager(module: ModuleType, _options: object) -> None:
    def save(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        watchdog.stepped(_integer(args[0] if args else kwargs.get("checkpoint_number")), SAVER)
        return stock(manager, *args, **kwargs)

    Patches().wrap(module.CheckpointManager, "save", save)


def follow_saves(module: ModuleType, _options: object) -> None:
    """An asynchronous save comes through here twice: once to be queued, and once on a daemon thread."""

    def write(stock: Callable[..., Any], checkpoint: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return stock(checkpoint, file_prefix, *args, **kwargs)
        with saves.writing(file_prefix):
            return stock(checkpoint, file_prefix, *args, **kwargs)

    Patches().wrap(module.Checkpoint, "_write", write)


def _integer(number: Any) -> int | None:
    """It may be a variable or a tensor, which has no value in a graph."""
    with contextlib.suppress(Exception):
        return int(number)
    return None

"""Instruments TensorFlow 2's checkpoints: what its manager is offered, whether it saves, and the saves under way."""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Any, Callable

from ...base.patches import Patches
from ...watch import extra_saves, saves
from ...watch.implicit import SAVER, watchdog
from ...watch.options import Options


def follow_manager(module: ModuleType, _options: object) -> None:
    def save(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        watchdog.stepped(_integer(args[0] if args else kwargs.get("checkpoint_number")), SAVER)
        return stock(manager, *args, **kwargs)

    Patches().wrap(module.CheckpointManager, "save", save)


def control_manager(module: ModuleType, options: Options) -> None:
    def save(
        stock: Callable[..., Any],
        manager: Any,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_due = _offer(manager, check_interval)
        if options.rollback_on_nan and manager._max_to_keep:
            manager._max_to_keep = max(manager._max_to_keep, saves.KEPT_FOR_ROLLBACK)
        return stock(manager, checkpoint_number, check_interval and not is_due, *args, **kwargs)

    Patches().wrap(module.CheckpointManager, "save", save)


def _offer(manager: Any, check_interval: bool) -> bool:
    """Without `checkpoint_interval`, a manager saves whenever it is called, and so is not offered the other steps."""
    if extra_saves.follower is None or manager.checkpoint_interval is None:
        return False
    step, last = _integer(manager._step_counter), manager._last_checkpoint_step
    if step is None or step == last:
        return False
    saves_anyway = last is None or not check_interval or step >= last + manager.checkpoint_interval
    return extra_saves.offer(step, extra_saves.MANAGER, bool(saves_anyway), keeps_all=not manager._max_to_keep)


def follow_saves(module: ModuleType, _options: object) -> None:
    """An asynchronous save comes through here twice: once to be queued, and once on a daemon thread."""

    def write(stock: Callable[..., Any], checkpoint: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return stock(checkpoint, file_prefix, *args, **kwargs)
        with saves.writing(file_prefix):
            return watchdog.losses.before_save(stock, checkpoint, file_prefix, *args, **kwargs)

    Patches().wrap(module.Checkpoint, "_write", write)


def _integer(number: Any) -> int | None:
    """It may be a variable or a tensor, which has no value in a graph."""
    with contextlib.suppress(Exception):
        return int(number)
    return None

"""Instruments TensorFlow 2's checkpoints: what its manager is offered, whether it saves, and the saves under way."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, Callable

from ...base.patches import Patches
from ...watch import extra_saves, saves
from ...watch.implicit import SAVER, watchdog
from ...watch.options import Options
from . import tf_internals


def follow_manager(module: ModuleType, _options: object) -> None:
    """Report the steps that a CheckpointManager is offered."""

    def save(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        number = args[0] if args else kwargs.get("checkpoint_number")
        watchdog.stepped(_int_or_none(number), SAVER)
        return stock(manager, *args, **kwargs)

    Patches().wrap(module.CheckpointManager, "save", save)


def follow_saves(module: ModuleType, _options: object) -> None:
    """Report when a Checkpoint is writing. An asynchronous save is seen twice: when queued, and on a daemon thread."""

    def write(stock: Callable[..., Any], checkpoint: Any, file_prefix: Any, *args: Any, **kwargs: Any) -> Any:
        if not sys.modules["tensorflow"].executing_eagerly():
            return stock(checkpoint, file_prefix, *args, **kwargs)
        with saves.writing(file_prefix):
            return watchdog.losses.before_save(stock, checkpoint, file_prefix, *args, **kwargs)

    tf_internals.wrap_checkpoint_write(module, write)


def control_manager(module: ModuleType, options: Options) -> None:
    """Give a CheckpointManager the extra saves and the rollbacks that the supervisor's flags ask for."""

    def save(
        stock: Callable[..., Any],
        manager: Any,
        checkpoint_number: Any = None,
        check_interval: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_due = _offer_step(manager, check_interval)
        if is_due:
            check_interval = False
        if options.rollback_on_nan:
            tf_internals.keep_at_least(manager, saves.KEPT_FOR_ROLLBACK)
        return stock(manager, checkpoint_number, check_interval, *args, **kwargs)

    Patches().wrap(module.CheckpointManager, "save", save)


def _offer_step(manager: Any, check_interval: bool) -> bool:
    """Offer the manager's step for an extra save. Returns whether a save is due.

    A manager without `checkpoint_interval` saves whenever it is called, so the script calls it at no other step.
    """
    if extra_saves.follower is None or manager.checkpoint_interval is None:
        return False
    step = _int_or_none(tf_internals.step_counter(manager))
    last_step = tf_internals.last_checkpoint_step(manager)
    if step is None or step == last_step:
        return False
    saves_anyway = last_step is None or not check_interval or step >= last_step + manager.checkpoint_interval
    keeps_all = tf_internals.keeps_all_checkpoints(manager)
    return extra_saves.offer(step, extra_saves.MANAGER, bool(saves_anyway), keeps_all)


def _int_or_none(number: Any) -> int | None:
    """The number may be a variable or a tensor, which has no value in a graph."""
    try:
        return int(number)
    except Exception:
        return None

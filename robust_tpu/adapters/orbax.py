"""Instruments Orbax: the step that its manager is offered, whether it saves, and the saves that are under way.

Every private name of Orbax's checkpoint classes that this needs is in this file.
"""

from __future__ import annotations

import numbers
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from ..watch import extra_saves, saves
from ..watch.implicit import SAVER, watchdog
from ..watch.options import Options

_KEEPS_ONLY_BEST = "an Orbax manager with best_fn keeps only its best checkpoints, so it gets no extra ones"


def follow_manager(module: ModuleType, _options: object) -> None:
    """Report the steps that a CheckpointManager is offered."""

    def report_step(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        number = args[0] if args else kwargs.get("step")
        # Reading a number that is on the device would wait for the device.
        step = int(number) if isinstance(number, numbers.Integral) else None
        watchdog.stepped(step, SAVER)
        return stock(manager, *args, **kwargs)

    for method in ("save", "should_save"):
        Patches().wrap(module.CheckpointManager, method, report_step)


def follow_saves(module: ModuleType, _options: object) -> None:
    """Report when a Checkpointer is writing."""

    def save(stock: Callable[..., Any], checkpointer: Any, *args: Any, **kwargs: Any) -> Any:
        directory = args[0] if args else kwargs.get("directory")
        with saves.writing(directory):
            return stock(checkpointer, *args, **kwargs)

    Patches().wrap(module.Checkpointer, "save", save)


def follow_async_saves(module: ModuleType, _options: object) -> None:
    """Report when an AsyncCheckpointer is writing, and whether it fails.

    Orbax keeps the background thread's error for a later call to raise. After a script's last save there is none.
    """

    def start(stock: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        directory = args[0] if args else kwargs.get("directory")
        saves.begin(manager, directory)
        try:
            stock(manager, *args, **kwargs)
        except BaseException as error:
            saves.end(manager, error, in_background=False)
            raise

    def commit(stock: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock(manager, *args, **kwargs)
        finally:
            saves.end(manager, getattr(manager, "_exception", None), in_background=True)

    Patches().wrap(module._AsyncManager, "_thread_func", commit)
    Patches().wrap(module._AsyncManager, "start_async_commit", start)


def control_manager(module: ModuleType, options: Options) -> None:
    """Give a CheckpointManager the extra saves and the rollbacks that the supervisor's flags ask for."""
    _add_extra_saves(module.CheckpointManager, manager_of=lambda manager: manager)
    if options.rollback_on_nan:
        Patches().wrap(module.CheckpointManager, "_get_old_steps_to_remove", _keep_enough_for_rollback)
        Patches().wrap(module.CheckpointManager, "_get_write_step_directory", watchdog.losses.before_save)


def control_checkpointer(module: ModuleType, _options: Options) -> None:
    """The Checkpointer of Orbax's v1 API decides for itself when to save, and then forces its manager to save."""
    _add_extra_saves(module.Checkpointer, manager_of=lambda checkpointer: checkpointer._manager)


def _add_extra_saves(cls: type, manager_of: Callable[[Any], Any]) -> None:
    if extra_saves.follower is None:
        return

    def decide(stock: Callable[..., bool], saver: Any, step: Any, **kwargs: Any) -> bool:
        saves_anyway = stock(saver, step, **kwargs)
        is_due = _offer_step(manager_of(saver), int(step), saves_anyway)
        return is_due or saves_anyway

    method = "_should_save" if hasattr(cls, "_should_save") else "should_save"
    Patches().wrap(cls, method, decide)


def _offer_step(manager: Any, step: int, saves_anyway: bool) -> bool:
    """Offer the step for an extra save, if the manager could keep one. Returns whether a save is due."""
    options = manager._options
    latest_step = manager.latest_step()
    is_saved = latest_step is not None and step <= latest_step
    if options.read_only or is_saved:
        return False
    if options.best_fn is not None:
        extra_saves.note_limit(_KEEPS_ONLY_BEST)
        return False
    keeps_all = options.max_to_keep is None and getattr(options, "preservation_policy", None) is None
    return extra_saves.offer(step, extra_saves.MANAGER, saves_anyway, keeps_all)


def _keep_enough_for_rollback(steps_to_remove: Callable[[Any], list[int]], manager: Any) -> list[int]:
    newest = sorted(manager.all_steps())[-saves.KEPT_FOR_ROLLBACK :]
    return [step for step in steps_to_remove(manager) if step not in newest]

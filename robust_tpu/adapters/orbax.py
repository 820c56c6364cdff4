"""Instruments Orbax: the step that its manager is offered, whether it saves, and the saves that are under way."""

from __future__ import annotations

import numbers
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from ..watch import extra_saves, saves
from ..watch.implicit import SAVER, watchdog
from ..watch.options import Options


def follow_manager(module: ModuleType, _options: object) -> None:
    def offer(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        step = args[0] if args else kwargs.get("step")
        # Reading a number that is on the device would wait for the device.
        watchdog.stepped(int(step) if isinstance(step, numbers.Integral) else None, SAVER)
        return stock(manager, *args, **kwargs)

    for name in ("save", "should_save"):
        Patches().wrap(module.CheckpointManager, name, offer)


def control_manager(module: ModuleType, options: Options) -> None:
    _add_extra_saves(module.CheckpointManager, lambda manager: manager)
    if options.rollback_on_nan:
        Patches().wrap(module.CheckpointManager, "_get_old_steps_to_remove", _keep_enough)
        Patches().wrap(module.CheckpointManager, "_get_write_step_directory", watchdog.losses.before_save)


def control_checkpointer(module: ModuleType, _options: Options) -> None:
    """The Checkpointer of Orbax's v1 API decides for itself, and then forces its manager to save."""
    _add_extra_saves(module.Checkpointer, lambda checkpointer: checkpointer._manager)


def _add_extra_saves(cls: type, manager_of: Callable[[Any], Any]) -> None:
    def decide(stock: Callable[..., bool], saver: Any, step: Any, **kwargs: Any) -> bool:
        saves_anyway = stock(saver, step, **kwargs)
        return _offer(manager_of(saver), int(step), saves_anyway) or saves_anyway

    if extra_saves.follower is not None:
        Patches().wrap(cls, "_should_save" if hasattr(cls, "_should_save") else "should_save", decide)


def _offer(manager: Any, step: int, saves_anyway: bool) -> bool:
    options, latest = manager._options, manager.latest_step()
    if options.read_only or (latest is not None and step <= latest):
        return False
    if options.best_fn is not None:
        extra_saves.note_limit(
            "an Orbax manager with best_fn keeps only its best checkpoints, so it gets no extra ones"
        )
        return False
    keeps_all = options.max_to_keep is None and getattr(options, "preservation_policy", None) is None
    return extra_saves.offer(step, extra_saves.MANAGER, saves_anyway, keeps_all)


def _keep_enough(stock: Callable[[Any], list[int]], manager: Any) -> list[int]:
    newest = sorted(manager.all_steps())[-saves.KEPT_FOR_ROLLBACK :]
    return [step for step in stock(manager) if step not in newest]


def follow_saves(module: ModuleType, _options: object) -> None:
    def save(stock: Callable[..., Any], checkpointer: Any, *args: Any, **kwargs: Any) -> Any:
        with saves.writing(args[0] if args else kwargs.get("directory")):
            return stock(checkpointer, *args, **kwargs)

    Patches().wrap(module.Checkpointer, "save", save)


def follow_async_saves(module: ModuleType, _options: object) -> None:
    """The background thread keeps its error for a later call, which a script's last save never gets."""

    def start(stock: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        saves.begin(manager, args[0] if args else kwargs.get("directory"))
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

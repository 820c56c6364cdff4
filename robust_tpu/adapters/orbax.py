"""Instruments Orbax: the step that its manager is offered, and the saves that are under way."""

from __future__ import annotations

import numbers
from types import ModuleType
from typing import Any, Callable

from ..base.patches import Patches
from . import saves
from .implicit import SAVER, watchdog


def follow_manager(module: ModuleType, _options: object) -> None:
    def offer(stock: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
        step = args[0] if args else kwargs.get("step")
        # Reading a number that is on the device would wait for the device.
        watchdog.stepped(int(step) if isinstance(step, numbers.Integral) else None, SAVER)
        return stock(manager, *args, **kwargs)

    for name in ("save", "should_save"):
        Patches().wrap(module.CheckpointManager, name, offer)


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

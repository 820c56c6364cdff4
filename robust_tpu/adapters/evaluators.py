"""Reports to the supervisor that this process waits for another's checkpoints."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from ..base import heartbeat, storage
from ..base.patches import Patches
from ..model_dir import reports
from ..watch.implicit import watchdog


def follow_waits(module: Any, _options: object) -> None:
    """For TensorFlow's and Orbax's modules, whose `checkpoints_iterator` calls this function."""

    def wait(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _waiting(args[0] if args else kwargs.get("checkpoint_dir"), lambda: stock(*args, **kwargs))

    name = next((name for name in ("_wait_for_new_checkpoint", "wait_for_new_checkpoint") if hasattr(module, name)), "")
    if name:
        Patches().wrap(module, name, wait)


def follow_evaluator_task(module: Any, _options: object) -> None:
    """`train_and_evaluate` on the task "evaluator". Each evaluation in it has a watchdog."""

    def evaluate(stock: Callable[..., Any], executor: Any) -> Any:
        return _waiting(executor._estimator.model_dir, lambda: stock(executor))

    Patches().wrap(module._TrainingExecutor, "_start_continuous_evaluation", evaluate)


def _waiting(folder: Any, wait: Callable[[], Any]) -> Any:
    if threading.current_thread() is not threading.main_thread():  # The main one may well be training.
        return wait()
    watchdog.disarm()
    if _is_supervised(folder):
        heartbeat.report_lifecycle(evaluator=True)
    heartbeat.report_lifecycle(waiting=True)
    try:
        return wait()
    finally:
        heartbeat.report_liveness(active=True)
        heartbeat.report_lifecycle(waiting=False)


def _is_supervised(folder: Any) -> bool:
    """Whether the folder is --model-dir or inside it. A job may also wait for another model, and then train."""
    if not (reports.supervised_dir and isinstance(folder, (str, os.PathLike))):
        return False
    return storage.join(storage.absolute(folder), "").startswith(storage.join(reports.supervised_dir, ""))

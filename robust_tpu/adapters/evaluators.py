"""Reports to the supervisor that this process waits for the checkpoints of another process, as an evaluator does."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, Iterator

from ..base import heartbeat, storage
from ..base.patches import Patches
from ..model_dir import reports
from ..watch.implicit import watchdog


def follow_waits(module: Any, _options: object) -> None:
    """Wrap the function that `checkpoints_iterator` waits in, in a module of TensorFlow or of Orbax."""

    def wait(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if args else kwargs.get("checkpoint_dir")
        with _reported_as_waiting(folder):
            return stock(*args, **kwargs)

    for name in ("_wait_for_new_checkpoint", "wait_for_new_checkpoint"):
        if hasattr(module, name):
            Patches().wrap(module, name, wait)
            return


def follow_evaluator_task(module: Any, _options: object) -> None:
    """Wrap what `train_and_evaluate` does on the task "evaluator". Each evaluation in there has its own watchdog."""

    def evaluate(stock: Callable[..., Any], executor: Any) -> Any:
        with _reported_as_waiting(executor._estimator.model_dir):
            return stock(executor)

    Patches().wrap(module._TrainingExecutor, "_start_continuous_evaluation", evaluate)


@contextlib.contextmanager
def _reported_as_waiting(folder: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # The main thread may well be training.
        yield
        return
    watchdog.disarm()
    if _is_in_supervised_dir(folder):  # A job may also wait for another model's checkpoint, and then train.
        heartbeat.report_lifecycle(evaluator=True)
    heartbeat.report_lifecycle(waiting=True)
    try:
        yield
    finally:
        heartbeat.report_liveness(active=True)
        heartbeat.report_lifecycle(waiting=False)


def _is_in_supervised_dir(folder: Any) -> bool:
    """Whether the folder is --model-dir, or inside it."""
    if not reports.supervised_dir or not isinstance(folder, (str, os.PathLike)):
        return False
    folder_with_slash = storage.join(storage.absolute(folder), "")
    model_dir_with_slash = storage.join(reports.supervised_dir, "")
    return folder_with_slash.startswith(model_dir_with_slash)

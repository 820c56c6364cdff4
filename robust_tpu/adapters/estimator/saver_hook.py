"""Extra saves and rollbacks for Estimator, TPUEstimator and MonitoredTrainingSession, through their own hooks."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable

import numpy as np

from ...base.patches import Patches
from ...watch import extra_saves
from ...watch.implicit import watchdog
from ...watch.options import Options
from . import tf_internals
from .tf_internals import tf

# CheckpointSaverHook runs before NanTensorHook, so the last two checkpoints may both hold NaN.
_KEPT_FOR_ROLLBACK = 3


def control_saves(module: ModuleType, options: Options) -> None:
    """Patch CheckpointSaverHook and NanTensorHook, as far as the supervisor's flags need them."""
    if extra_saves.follower is not None:
        Patches().wrap(module.CheckpointSaverHook, "after_run", _offer_step)
    if options.rollback_on_nan:
        tf_internals.wrap_get_saver(module, _keep_enough_for_rollback)
    if options.stop_on_nan:
        Patches().wrap(module.NanTensorHook, "after_run", functools.partial(_record_loss, options.rollback_on_nan))


def _offer_step(stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """Offer the step for an extra save, and make the save if it is due.

    The save goes through the hook so that its listeners run: Mesh TensorFlow's listener gathers the weights.
    """
    stock(hook, run_context, run_values)
    step = int(run_context.session.run(tf_internals.global_step_of(hook)))
    last_extra_step = getattr(hook, "_extra_step", None)  # This attribute is ours, and is set below.
    has_saved = step in (tf_internals.last_scheduled_step(hook), last_extra_step)
    is_due = extra_saves.offer(step, extra_saves.TRAINER, saves_anyway=has_saved)
    if has_saved or not is_due:
        return
    hook._extra_step = step
    should_stop = tf_internals.save_now(hook, run_context.session, step)
    if should_stop:
        run_context.request_stop()


def _record_loss(needs_step: bool, stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """Reading the step takes a run of its own, so it is read only if a rollback needs it."""
    step = _read_step(run_context.session) if needs_step else None
    watchdog.losses.is_exact = needs_step
    watchdog.losses.record(float(np.mean(run_values.results)), step)
    stock(hook, run_context, run_values)


def _read_step(session: Any) -> int | None:
    global_step = tf.train.get_global_step(session.graph)
    if global_step is None:
        return None
    return int(session.run(global_step))


def _keep_enough_for_rollback(get_saver: Callable[..., Any], hook: Any) -> Any:
    saver = get_saver(hook)
    if saver is None or saver.saver_def is None:
        return saver
    if saver.saver_def.max_to_keep:  # With 0, the Saver keeps every checkpoint.
        saver.saver_def.max_to_keep = max(saver.saver_def.max_to_keep, _KEPT_FOR_ROLLBACK)
    return saver

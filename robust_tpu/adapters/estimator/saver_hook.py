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
from .tf_internals import tf

# The saver's hook runs before the one that checks the loss, so the last two checkpoints may both be spoilt.
_KEPT_FOR_ROLLBACK = 3


def control_saves(module: ModuleType, options: Options) -> None:
    if extra_saves.follower is not None:
        Patches().wrap(module.CheckpointSaverHook, "after_run", _offer_step)
    if options.rollback_on_nan:
        Patches().wrap(module.CheckpointSaverHook, "_get_saver", _keep_enough)
    if options.stop_on_nan:
        Patches().wrap(module.NanTensorHook, "after_run", functools.partial(_record_loss, options.rollback_on_nan))


def _offer_step(stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """The hook's listeners run for an extra save too: Mesh TensorFlow's gathers the weights."""
    stock(hook, run_context, run_values)
    step = int(run_context.session.run(hook._global_step_tensor))
    has_saved = step in (hook._timer.last_triggered_step(), getattr(hook, "_extra_step", None))
    if not extra_saves.offer(step, extra_saves.TRAINER, saves_anyway=has_saved) or has_saved:
        return
    hook._extra_step = step
    if hook._save(run_context.session, step):
        run_context.request_stop()


def _record_loss(is_exact: bool, stock: Callable[..., None], hook: Any, run_context: Any, run_values: Any) -> None:
    """Reading the step takes a run of its own, so that is done only where a rollback needs it."""
    counter = tf.train.get_global_step(run_context.session.graph) if is_exact else None
    step = None if counter is None else int(run_context.session.run(counter))
    watchdog.losses.is_exact = is_exact
    watchdog.losses.record(float(np.mean(run_values.results)), step)
    stock(hook, run_context, run_values)


def _keep_enough(stock: Callable[..., Any], hook: Any) -> Any:
    saver = stock(hook)
    if saver is not None and saver.saver_def is not None and saver.saver_def.max_to_keep:
        saver.saver_def.max_to_keep = max(saver.saver_def.max_to_keep, _KEPT_FOR_ROLLBACK)
    return saver

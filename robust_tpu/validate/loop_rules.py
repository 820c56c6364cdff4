"""Rules for the training loop: its length, its checkpoints and its hooks."""

from __future__ import annotations

import re
from typing import Iterator

from ..errors import Problem
from .problems import either, error, is_count, nearest_multiples, warning
from .settings import UNKNOWN, TpuSettings, is_given

# TensorFlow's own pattern lets a stray "|" or newline through.
_ITERATIONS = re.compile(r"(?P<count>[1-9][0-9]*)(?P<unit>[smh]?)(?P<stray>\|?\n?)")
_SHUTDOWN_VARIABLE = "TF_TPU_GRACEFUL_SHUTDOWN_MODE"
_SHUTDOWN_MODES = ("", "shutdown_worker", "shutdown_all_workers", "reset_computation")


def check_tpu_config_type(settings: TpuSettings) -> Iterator[Problem]:
    if settings.stray_tpu_config is not None:
        fix = "Pass tf.estimator.tpu.TPUConfig(...)."
        yield error("bad-setting", "tpu_config", settings.stray_tpu_config, "not a TPUConfig", fix)


def check_model_fn(settings: TpuSettings) -> Iterator[Problem]:
    if settings.model_fn_arguments is not None:
        yield from check_takes_params("model_fn", settings.model_fn_arguments)


def check_takes_params(function: str, argument_names: tuple[str, ...]) -> Iterator[Problem]:
    """`function` is "model_fn" or "input_fn"."""
    if "params" not in argument_names:
        rule = "TPUEstimator passes the batch size in an argument called params"
        yield error("missing-params", function, f"({', '.join(argument_names)})", rule, "Add that argument.")


def check_iterations_per_loop(settings: TpuSettings) -> Iterator[Problem]:
    value = settings.iterations_per_loop
    if value is UNKNOWN:
        return
    fix = "For example, use 1000."
    match = _ITERATIONS.fullmatch(str(value))
    if match is None or match["stray"]:
        rule = "must be a number of steps, or a time such as '60s', '5m' or '1h'"
        yield error("bad-setting", "iterations_per_loop", value, rule, fix, certain=match is None)
    elif not match["unit"] and int(match["count"]) >= 2**31:
        yield warning("bad-setting", "iterations_per_loop", value, "does not fit the int32 that counts the loop", fix)


def check_hook_settings(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    sleep = settings.initial_infeed_sleep_secs
    if sleep and not is_count(sleep):
        yield error("bad-setting", "initial_infeed_sleep_secs", sleep, "must be an integer above 0", "Pass None.")

    hook = settings.experimental_feed_hook
    if hook is not None and not callable(hook):
        rule = "must be a class like TPUInfeedOutfeedSessionHook"
        yield error("bad-setting", "experimental_feed_hook", hook, rule, "Pass the class itself, or None.")

    if mode != "train":
        return

    interval = settings.experimental_host_call_every_n_steps
    if not is_count(interval):
        field = "experimental_host_call_every_n_steps"
        yield error("bad-setting", field, interval, "must be an integer above 0", "Pass 1.")

    shutdown_mode = settings.environ.get(_SHUTDOWN_VARIABLE, "")
    if shutdown_mode not in _SHUTDOWN_MODES:
        fix = f"Use {either(_SHUTDOWN_MODES)}."
        yield error("bad-setting", _SHUTDOWN_VARIABLE, shutdown_mode, "not a shutdown mode", fix)


def check_step_limits(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    if mode == "predict":
        return
    if settings.steps is UNKNOWN and settings.max_steps is UNKNOWN:
        return
    limits = {"steps": settings.steps}
    if mode == "train":
        limits["max_steps"] = settings.max_steps
    given = {name: value for name, value in limits.items() if is_given(value)}
    if not given:
        rule = f"on a TPU, {mode} cannot run to the end of the input"
        yield error("bad-steps", "steps", None, rule, f"Pass {' or '.join(limits)}.")
    if len(given) == 2:
        yield error("bad-steps", "steps", settings.steps, "max_steps is set as well", "Pass only one of them.")
    for name, value in given.items():
        if not is_count(value):
            yield error("bad-steps", name, value, "must be an integer above 0", "Pass an int of 1 or more.")


def check_checkpoint_interval(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    if mode != "train":
        return
    field = "save_checkpoints_steps"
    interval = settings.save_checkpoints_steps
    loop_steps = _steps_per_loop(settings)
    if isinstance(interval, int) and interval < 0:
        yield error("bad-setting", field, interval, "must not be negative", "For example, use 1000.")
    elif not interval and not settings.save_checkpoints_secs:
        rule = "with save_checkpoints_secs off as well, nothing is saved unless the model has a saver hook of its own"
        yield warning("no-checkpoints", field, interval, rule, "Set one of the two.")
    elif is_count(interval) and loop_steps is not None and interval % loop_steps != 0:
        rule = f"checkpoints are written only between loops of {loop_steps} steps"
        fix = f"Use {nearest_multiples(interval, loop_steps)}, or change iterations_per_loop."
        yield warning("checkpoint-interval", field, interval, rule, fix)


def _steps_per_loop(settings: TpuSettings) -> int | None:
    """None if `iterations_per_loop` is a time, invalid or unknown."""
    match = _ITERATIONS.fullmatch(str(settings.iterations_per_loop))
    if match is None or match["unit"]:
        return None
    return int(match["count"])

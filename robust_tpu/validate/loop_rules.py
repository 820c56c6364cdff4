"""Rules for the training loop: its length, its checkpoints and its hooks."""

from __future__ import annotations

import re
from typing import Iterator

from ..errors import Problem
from .problems import either, error, is_count, nearest_multiples, warning
from .settings import UNKNOWN, TpuSettings

_ITERATIONS = re.compile(r"(?P<count>[1-9][0-9]*)(?P<unit>[smh]?)(?P<stray>\|?\n?)")
_SHUTDOWN_VARIABLE = "TF_TPU_GRACEFUL_SHUTDOWN_MODE"
_SHUTDOWN_MODES = ("", "shutdown_worker", "shutdown_all_workers", "reset_computation")


def tpu_config(settings: TpuSettings) -> Iterator[Problem]:
    if settings.stray_tpu_config is not None:
        fix = "Pass tf.estimator.tpu.TPUConfig(...)."
        yield error("bad-setting", "tpu_config", settings.stray_tpu_config, "not a TPUConfig", fix)


def iterations(settings: TpuSettings) -> Iterator[Problem]:
    field, value = "iterations_per_loop", settings.iterations_per_loop
    match = _ITERATIONS.fullmatch(str(value))
    if value is not UNKNOWN and (not match or match["stray"]):
        rule = "must be a number of steps, or a time such as '60s', '5m' or '1h'"
        yield (warning if match else error)("bad-setting", field, value, rule, "For example, use 1000.")
    elif match and not match["unit"] and int(match["count"]) >= 2**31:
        yield warning(
            "bad-setting", field, value, "does not fit the int32 that counts the loop", "For example, use 1000."
        )


def feeding(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    sleep, hook = settings.initial_infeed_sleep_secs, settings.experimental_feed_hook
    if sleep and not is_count(sleep):
        yield error("bad-setting", "initial_infeed_sleep_secs", sleep, "must be an integer above 0", "Pass None.")
    if hook is not None and not callable(hook):
        rule = "must be a class like TPUInfeedOutfeedSessionHook"
        yield error("bad-setting", "experimental_feed_hook", hook, rule, "Pass the class itself, or None.")
    every = settings.experimental_host_call_every_n_steps
    if mode == "train" and not is_count(every):
        field = "experimental_host_call_every_n_steps"
        yield error("bad-setting", field, every, "must be an integer above 0", "Pass 1.")
    shutdown = settings.environ.get(_SHUTDOWN_VARIABLE, "")
    if mode == "train" and shutdown not in _SHUTDOWN_MODES:
        fix = f"Use {either(_SHUTDOWN_MODES)}."
        yield error("bad-setting", _SHUTDOWN_VARIABLE, shutdown, "not a shutdown mode", fix)


def model_fn(settings: TpuSettings) -> Iterator[Problem]:
    names = settings.model_fn_arguments
    if names is not None and "params" not in names:
        rule = "TPUEstimator passes the batch size in an argument called params"
        yield error("missing-params", "model_fn", f"({', '.join(names)})", rule, "Add that argument.")


def steps(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    limits = {"steps": settings.steps, "max_steps": settings.max_steps}
    if mode == "predict" or all(value is UNKNOWN for value in limits.values()):
        return
    names = ("steps", "max_steps") if mode == "train" else ("steps",)
    given = {name: limits[name] for name in names if limits[name] is not None and limits[name] is not UNKNOWN}
    if not given:
        rule = f"on a TPU, {mode} cannot run to the end of the input"
        yield error("bad-steps", "steps", None, rule, f"Pass {' or '.join(names)}.")
    if len(given) == 2:
        yield error("bad-steps", "steps", settings.steps, "max_steps is set as well", "Pass only one of them.")
    for name, value in given.items():
        if not is_count(value):
            yield error("bad-steps", name, value, "must be an integer above 0", "Pass an int of 1 or more.")


def checkpoints(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, every = "save_checkpoints_steps", settings.save_checkpoints_steps
    loop = _ITERATIONS.fullmatch(str(settings.iterations_per_loop))
    if mode != "train":
        return
    if isinstance(every, int) and every < 0:
        yield error("bad-setting", field, every, "must not be negative", "For example, use 1000.")
    elif not every and not settings.save_checkpoints_secs:
        rule = "with save_checkpoints_secs off as well, nothing is saved unless the model has a saver hook of its own"
        yield warning("no-checkpoints", field, every, rule, "Set one of the two.")
    elif is_count(every) and loop and not loop["unit"] and every % int(loop["count"]):
        rule = f"checkpoints are written only between loops of {loop['count']} steps"
        fix = f"Use {either(nearest_multiples(every, int(loop['count'])))}, or change iterations_per_loop."
        yield warning("checkpoint-interval", field, every, rule, fix)

"""validate_tpu_config: which rules apply to which run."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ..base import arguments
from ..errors import Problem
from . import cluster_rules, hardware, loop_rules, replica_rules, storage_rules, tf_internals
from .problems import as_warning, conclude, has_error, remaining, silenced_codes
from .settings import MODES, UNKNOWN, TpuSettings, mode_name

ANY_MODE = "any"


def validate_tpu_config(
    config: Any,
    *,
    tpu_type: str | None = None,
    mode: str | Sequence[str] | None = None,
    train_batch_size: int | None = None,
    eval_batch_size: int | None = None,
    predict_batch_size: int | None = None,
    use_tpu: bool | None = None,
    steps: int | None = UNKNOWN,
    max_steps: int | None = UNKNOWN,
    paths: Mapping[str, Any] | None = None,
    tpu_vm: bool | None = None,
    tpu_name: str | None = None,
    zone: str | None = None,
    project: str | None = None,
    runtime_version: str | None = None,
    ignore: Iterable[str] = (),
) -> list[Problem]:
    """Check a TPUEstimator's configuration, without opening a socket or any of your files.

    Args:
        config: A TPUConfig, a RunConfig or an estimator.
        tpu_type: Such as "v3-8". Without it, `num_shards` and the cluster give the size, and a warning lists what was
            not checked.
        mode: What will run: "train", "eval", "predict" or a list of them. By default each mode that has a batch size.
            With "any", the config is refused only if no mode can run.
        train_batch_size: What TPUEstimator will be given. This and the next three override an estimator's own.
        eval_batch_size: What TPUEstimator will be given.
        predict_batch_size: What TPUEstimator will be given.
        use_tpu: What TPUEstimator will be given.
        steps: What the call for `mode` will be given, which may be None. If omitted, it is not checked.
        max_steps: The same, for `train`.
        paths: By name, the inputs and checkpoints that the TPU's hosts open. Leave out `model_dir`, and files that only
            the client reads, such as a vocabulary.
        tpu_vm: Whether the job runs on a TPU VM, where an empty master and local paths are correct. By default, whether
            this machine has a TPU chip.
        tpu_name: What TPUClusterResolver will be given. `RunConfig(cluster=...)` uses the network, so check this with
            the TPUConfig first.
        zone: What TPUClusterResolver will be given.
        project: What TPUClusterResolver will be given.
        runtime_version: The TPU's TensorFlow version, to compare with the client's.
        ignore: Problem codes to silence.

    Returns:
        The warnings. Each is also logged, once per process.

    Raises:
        ConfigError: With every error that was found.

    Examples:
        >>> config = tf.compat.v1.estimator.tpu.TPUConfig(iterations_per_loop=100)
        >>> robust_tpu.validate_tpu_config(config, tpu_type="v3-8", train_batch_size=128)
        []
    """
    silenced, modes = silenced_codes(ignore), parse_modes(mode)
    one_call = len(modes) == 1 and modes != [ANY_MODE]
    if not one_call and any(limit is not None and limit is not UNKNOWN for limit in (steps, max_steps)):
        arguments.refuse("mode", mode, "steps and max_steps belong to one call", "Pass mode='train' or mode='eval'.")
    if paths is not None and not isinstance(paths, Mapping):
        arguments.refuse("paths", paths, "must map names to paths", "For example, pass {'init_checkpoint': path}.")
    texts = {"tpu_type": tpu_type, "tpu_name": tpu_name, "zone": zone, "project": project}
    texts.update(runtime_version=runtime_version)
    for name, text in texts.items():
        if text is not None and not isinstance(text, str):
            arguments.refuse(name, text, "must be a string", "Pass a string, or None.")

    found = tf_internals.read_settings(config)
    sizes = zip(MODES, (train_batch_size, eval_batch_size, predict_batch_size))
    found.update(
        texts,
        batch_sizes={**found.get("batch_sizes", {}), **{name: size for name, size in sizes if size is not None}},
        paths={**found.get("paths", {}), **(paths or {})},
        tpu_vm=hardware.on_tpu_vm() if tpu_vm is None else tpu_vm,
        tf_version=tf_internals.loaded_version(),
        environ=os.environ,
    )
    if use_tpu is not None:
        found.update(use_tpu=use_tpu)
    if one_call:
        found.update(steps=steps, max_steps=max_steps)
    return conclude(config_problems(TpuSettings(**found), modes, silenced), silenced)


def parse_modes(mode: str | Sequence[str] | None) -> list[str]:
    given = [] if mode is None else list(mode) if isinstance(mode, (list, tuple)) else [mode]
    return [ANY_MODE] if given == [ANY_MODE] else [mode_name(name) for name in given]


def config_problems(settings: TpuSettings, modes: Sequence[str], silenced: frozenset[str]) -> list[Problem]:
    named = [mode for mode in modes if mode != ANY_MODE]
    chosen = named or [mode for mode in MODES if mode in settings.batch_sizes] or ["train"]
    problems = [problem for mode in chosen for problem in _mode_problems(settings, mode)]
    if ANY_MODE in modes:
        usable = [mode for mode in MODES if not has_error(remaining(_mode_problems(settings, mode), silenced))]
        if usable:
            return [as_warning(problem, f"not a problem if only {' or '.join(usable)} runs") for problem in problems]
    return problems


def _mode_problems(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from cluster_rules.resolver_arguments(settings)
    yield from cluster_rules.master_form(settings, mode)
    yield from storage_rules.spelling(settings)
    yield from loop_rules.tpu_config(settings)
    yield from loop_rules.model_fn(settings)
    yield from _on_tpu(settings, mode) if settings.on_tpu(mode) else _off_tpu(settings, mode)


def _on_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from hardware.type_problems(settings.tpu_type)
    yield from cluster_rules.target(settings, mode)
    yield from cluster_rules.job_name(settings, mode)
    yield from cluster_rules.versions(settings)
    yield from replica_rules.counts(settings)
    yield from replica_rules.input_mode(settings, mode)
    yield from replica_rules.batch_presence(settings, mode)
    yield from replica_rules.partitions(settings, mode)
    yield from replica_rules.against_hardware(settings, mode)
    yield from storage_rules.reach(settings, mode)
    yield from loop_rules.iterations(settings)
    yield from loop_rules.feeding(settings, mode)
    yield from loop_rules.steps(settings, mode)
    yield from loop_rules.checkpoints(settings, mode)


def _off_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from cluster_rules.unused_tpu(settings, mode)
    yield from replica_rules.sliced_off_tpu(settings, mode)
    for problem in cluster_rules.job_name(settings, mode):
        if problem.code == "bad-job-name" and not settings.use_tpu:
            yield as_warning(problem, "not a problem until use_tpu is true")

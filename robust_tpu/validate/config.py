"""validate_tpu_config: which rules apply to which run."""

from __future__ import annotations

import os
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ..base import arguments
from ..errors import Problem
from . import cluster_rules, hardware, loop_rules, replica_rules, storage_rules, tf_internals
from .problems import as_warning, conclude, has_error, remaining, silenced_codes
from .settings import MODES, UNKNOWN, TpuSettings, is_given, mode_name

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
    silenced = silenced_codes(ignore)
    modes = _read_modes(mode)
    is_one_call = len(modes) == 1 and modes != [ANY_MODE]
    if not is_one_call and (is_given(steps) or is_given(max_steps)):
        arguments.refuse("mode", mode, "steps and max_steps belong to one call", "Pass mode='train' or mode='eval'.")
    if paths is not None and not isinstance(paths, Mapping):
        arguments.refuse("paths", paths, "must map names to paths", "For example, pass {'init_checkpoint': path}.")
    names = _require_strings(
        tpu_type=tpu_type, tpu_name=tpu_name, zone=zone, project=project, runtime_version=runtime_version
    )

    # The arguments add to the config's own settings, or override them.
    fields = tf_internals.read_settings(config)
    fields.update(names)
    batch_sizes = fields.setdefault("batch_sizes", {})
    for name, size in zip(MODES, (train_batch_size, eval_batch_size, predict_batch_size)):
        if size is not None:
            batch_sizes[name] = size
    fields.setdefault("paths", {}).update(paths or {})
    if use_tpu is not None:
        fields["use_tpu"] = use_tpu
    if is_one_call:
        fields.update(steps=steps, max_steps=max_steps)
    if tpu_vm is None:
        tpu_vm = hardware.on_tpu_vm()
    settings = TpuSettings(**fields, tpu_vm=tpu_vm, tf_version=tf_internals.loaded_version(), environ=os.environ)
    return conclude(config_problems(settings, modes, silenced), silenced)


def _read_modes(mode: str | Sequence[str] | None) -> list[str]:
    if mode is None:
        return []
    given = list(mode) if isinstance(mode, (list, tuple)) else [mode]
    if given == [ANY_MODE]:
        return [ANY_MODE]
    return [mode_name(name) for name in given]


def _require_strings(**values: str | None) -> dict[str, str | None]:
    for name, value in values.items():
        if value is not None and not isinstance(value, str):
            arguments.refuse(name, value, "must be a string", "Pass a string, or None.")
    return values


def config_problems(settings: TpuSettings, modes: Sequence[str], silenced: frozenset[str]) -> list[Problem]:
    problems: list[Problem] = []
    for mode in _modes_to_check(settings, modes):
        problems += _check_mode(settings, mode)
    if ANY_MODE not in modes:
        return problems
    usable_modes = [mode for mode in MODES if not has_error(remaining(_check_mode(settings, mode), silenced))]
    if not usable_modes:
        return problems
    reason = f"not a problem if only {' or '.join(usable_modes)} runs"
    return [as_warning(problem, reason) for problem in problems]


def _modes_to_check(settings: TpuSettings, modes: Sequence[str]) -> list[str]:
    named = [mode for mode in modes if mode != ANY_MODE]
    if named:
        return named
    with_batch_size = [mode for mode in MODES if mode in settings.batch_sizes]
    return with_batch_size or ["train"]


def _check_mode(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from cluster_rules.check_resolver_arguments(settings)
    yield from cluster_rules.check_master(settings, mode)
    yield from storage_rules.check_spelling(settings)
    yield from loop_rules.check_tpu_config_type(settings)
    yield from loop_rules.check_model_fn(settings)
    if settings.runs_on_tpu(mode):
        yield from _check_on_tpu(settings, mode)
    else:
        yield from _check_off_tpu(settings, mode)


def _check_on_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from hardware.type_problems(settings.tpu_type)
    yield from cluster_rules.check_tpu_is_given(settings, mode)
    yield from cluster_rules.check_job_name(settings, mode)
    yield from cluster_rules.check_versions(settings)
    yield from replica_rules.check_counts(settings)
    yield from replica_rules.check_input_mode(settings, mode)
    yield from replica_rules.check_batch_sizes_are_set(settings, mode)
    yield from replica_rules.check_partition_dims(settings, mode)
    yield from replica_rules.check_against_hardware(settings, mode)
    yield from storage_rules.check_tpu_can_open_paths(settings, mode)
    yield from loop_rules.check_iterations_per_loop(settings)
    yield from loop_rules.check_hook_settings(settings, mode)
    yield from loop_rules.check_step_limits(settings, mode)
    yield from loop_rules.check_checkpoint_interval(settings, mode)


def _check_off_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    yield from cluster_rules.check_tpu_is_used(settings, mode)
    yield from replica_rules.check_not_sliced(settings, mode)
    for problem in cluster_rules.check_job_name(settings, mode):
        if problem.code == "bad-job-name" and not settings.use_tpu:
            yield as_warning(problem, "not a problem until use_tpu is true")

"""check_input_fn and check_dataset: a dry run of an input pipeline on the CPU, before a TPU waits for it."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable, Sequence

from ...base import arguments, storage
from ...errors import ConfigError, Problem
from .. import hardware
from ..problems import conclude_with_cause, either, error, has_error, indivisible_batch, remaining, silenced_codes
from ..settings import INPUT_MODES, PER_HOST_V1, PER_SHARD_V1, UNKNOWN, is_given, mode_name
from .dataset import Cluster, DatasetDryRun
from .input_fn import InputFnDryRun


def check_input_fn(
    input_fn: Callable[..., Any],
    *,
    batch_size: int,
    params: Any = None,
    mode: str = "train",
    input_mode: int | None = None,
    steps: int | None = UNKNOWN,
    files: storage.PathLike | Sequence[storage.PathLike] | None = None,
    scan: bool = False,
    timeout: float = 60.0,
    progress: str = "auto",
    ignore: Iterable[str] = (),
) -> list[Problem]:
    """Build an input function as TPUEstimator would on one host, and read batches from it on the CPU.

    Args:
        input_fn: The function. It is called up to three times, each time in a new graph.
        batch_size: The global batch size, which is put in `params["batch_size"]`.
        params: The estimator's other params, as a dict or HParams. They are copied. `params["context"]` describes one
            host, and `config` is None.
        mode: "train", "eval" or "predict". In "predict" the batch axis may be unknown, since TPUEstimator pads it.
        input_mode: TPUConfig's `per_host_input_for_training`, which decides whether a Dataset is required.
        steps: How many steps the input must last for. If TensorFlow does not know its length, batches are counted for
            at most `timeout` seconds. Without it, training input that will run out gets a warning.
        files: Patterns of the input's files. Each must match, and not all files may be empty.
        scan: Read every record of `files`, and name each empty, truncated or corrupt TFRecord file with its offset.
        timeout: Seconds to wait for the function to return, for one batch or for a file. Raise it for a large shuffle
            buffer.
        progress: How a scan shows its progress: "auto", "bars", "lines", "json" or "none".
        ignore: Problem codes to silence.

    Returns:
        The warnings. Each is also logged, once per process.

    Raises:
        ConfigError: With every error that was found.

    Examples:
        >>> def ones(params):
        ...     return tf.data.Dataset.from_tensors(1.0).repeat().batch(params["batch_size"], drop_remainder=True)
        >>> robust_tpu.check_input_fn(ones, batch_size=128)
        []
    """
    silenced = silenced_codes(ignore)
    patterns = _read_patterns(files, scan)
    if not callable(input_fn):
        arguments.refuse("input_fn", input_fn, "not a function", "Pass a function of params that returns the dataset.")
    if is_given(steps):
        arguments.integer("steps", steps)
    input_mode = _read_input_mode(input_mode)
    batch_size = arguments.integer("batch_size", batch_size)
    dry_run = InputFnDryRun(input_fn, batch_size, params, mode_name(mode), arguments.seconds("timeout", timeout))

    problems = dry_run.check_files(patterns, scan, progress)
    if _are_files_usable(problems, silenced):
        problems += dry_run.check_pipeline(input_mode, steps)
    return conclude_with_cause(problems, silenced, dry_run.failure)


def check_dataset(
    dataset: Any,
    *,
    global_batch_size: int,
    tpu_type: str | None = None,
    host_count: int | None = None,
    replica_count: int | None = None,
    mode: str = "train",
    steps: int | None = None,
    files: storage.PathLike | Sequence[storage.PathLike] | None = None,
    scan: bool = False,
    timeout: float = 60.0,
    progress: str = "auto",
    ignore: Iterable[str] = (),
) -> list[Problem]:
    """Read batches on the CPU from a dataset for Keras, tf.distribute or JAX, and compare the hosts' lengths.

    Args:
        dataset: A tf.data.Dataset, a grain dataset or another iterable of global batches, or a function that returns
            one. A function that takes a tf.distribute.InputContext is called once for each host, and must return
            batches for one replica. Those of an iterable may be for the whole host.
        global_batch_size: The examples in a step, over all replicas.
        tpu_type: Such as "v3-32". It gives the numbers of hosts and replicas.
        host_count: The number of hosts, in place of the type's. By default 1.
        replica_count: The number of replicas, in place of the type's. By default one per host.
        mode: "train", "eval" or "predict".
        steps: How many steps the input must last for. If TensorFlow does not know its length, batches are counted for
            at most `timeout` seconds. Without it, training input that will run out gets a warning.
        files: Patterns of the input's files. Each must match, and not all files may be empty.
        scan: Read every record of `files`, and name each empty, truncated or corrupt TFRecord file with its offset.
        timeout: Seconds to wait for the function to return, for one batch or for a file. Raise it for a large shuffle
            buffer.
        progress: How a scan shows its progress: "auto", "bars", "lines", "json" or "none".
        ignore: Problem codes to silence.

    Returns:
        The warnings. Each is also logged, once per process.

    Raises:
        ConfigError: With every error that was found.

    Examples:
        >>> numbers = tf.data.Dataset.range(4096).batch(256, drop_remainder=True)
        >>> robust_tpu.check_dataset(numbers, global_batch_size=256, tpu_type="v3-8", steps=16)
        []
    """
    silenced = silenced_codes(ignore)
    patterns = _read_patterns(files, scan)
    batch_size = arguments.integer("global_batch_size", global_batch_size)
    setting_problems = hardware.type_problems(tpu_type, tensorflow=False)
    cluster = _read_cluster(tpu_type, host_count, replica_count)
    if steps is not None:
        arguments.integer("steps", steps)
    rule = f"not divisible by the {cluster.replicas} replicas"
    setting_problems += indivisible_batch("global_batch_size", batch_size, cluster.replicas, rule)
    dry_run = DatasetDryRun(dataset, batch_size, cluster, mode_name(mode), arguments.seconds("timeout", timeout))

    problems = dry_run.check_files(patterns, scan, progress)
    if _are_files_usable(problems, silenced):
        problems += setting_problems
        if not has_error(remaining(setting_problems, silenced)):
            problems += dry_run.check_hosts(steps, progress)
    return conclude_with_cause(problems, silenced, dry_run.failure)


def _are_files_usable(file_problems: list[Problem], silenced: frozenset[str]) -> bool:
    """Whether reading the pipeline could show anything more. It can with a corrupt file, but not with no data."""
    return not has_error(problem for problem in remaining(file_problems, silenced) if problem.code != "corrupt-record")


def _read_patterns(files: Any, scan: bool) -> list[str]:
    if files is None:
        if scan:
            arguments.refuse("scan", scan, "a scan needs the files", "Pass files=PATTERN as well.")
        return []
    patterns = files if isinstance(files, (list, tuple)) else [files]
    if not patterns:
        raise ConfigError([error("no-files", "files", files, "the list is empty", "Check the pattern that made it.")])
    if not all(isinstance(pattern, (str, bytes, os.PathLike)) for pattern in patterns):
        arguments.refuse("files", files, "not a path", "Pass a pattern, or a list of them.")
    return [os.fsdecode(pattern) for pattern in patterns]


def _read_input_mode(input_mode: int | None) -> int | None:
    """TPUConfig takes True and False too."""
    if input_mode is True:
        return PER_HOST_V1
    if input_mode is False:
        return PER_SHARD_V1
    if input_mode is not None and input_mode not in INPUT_MODES.values():
        fix = f"Use InputPipelineConfig's {either(INPUT_MODES)}."
        arguments.refuse("input_mode", input_mode, "not an input mode", fix)
    return input_mode


def _read_cluster(tpu_type: str | None, host_count: int | None, replica_count: int | None) -> Cluster:
    system = hardware.likeliest_system(tpu_type)
    if host_count is None:
        host_count = system.hosts if system else 1
    hosts = arguments.integer("host_count", host_count)
    if replica_count is None:
        replica_count = system.devices if system else hosts
    replicas = arguments.integer("replica_count", replica_count)
    if replicas % hosts != 0:
        rule = f"must be a multiple of the {hosts} hosts"
        arguments.refuse("replica_count", replica_count, rule, "Correct it, or host_count.")
    return Cluster(hosts, replicas)

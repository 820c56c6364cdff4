"""check_input_fn and check_dataset: an input pipeline tried on the CPU, before a TPU waits for it."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable, Sequence

from ...base import arguments, storage
from ...errors import ConfigError, Problem
from .. import hardware
from ..problems import conclude, either, error, has_error, nearest_multiples, remaining, silenced_codes
from ..settings import INPUT_MODES, PER_HOST_V1, PER_SHARD_V1, UNKNOWN, mode_name
from .dataset import DatasetTrial
from .input_fn import InputFnTrial
from .trial import Trial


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
    silenced, patterns = silenced_codes(ignore), _patterns(files, scan)
    if not callable(input_fn):
        arguments.refuse("input_fn", input_fn, "not a function", "Pass a function of params that returns the dataset.")
    if steps is not None and steps is not UNKNOWN:
        arguments.integer("steps", steps)
    if isinstance(input_mode, bool):
        input_mode = PER_HOST_V1 if input_mode else PER_SHARD_V1
    if input_mode not in (None, *INPUT_MODES.values()):
        arguments.refuse(
            "input_mode", input_mode, "not an input mode", f"Use InputPipelineConfig's {either(INPUT_MODES)}."
        )
    trial = InputFnTrial(
        input_fn,
        arguments.integer("batch_size", batch_size),
        params,
        mode_name(mode),
        arguments.seconds("timeout", timeout),
    )
    return _conclude(
        trial, patterns, progress if scan else None, silenced, lambda: trial.check_pipeline(input_mode, steps)
    )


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
    silenced, patterns = silenced_codes(ignore), _patterns(files, scan)
    size = arguments.integer("global_batch_size", global_batch_size)
    found = hardware.type_problems(tpu_type, tensorflow=False)
    hosts, replicas = _hosts_and_replicas(tpu_type, host_count, replica_count)
    if steps is not None:
        arguments.integer("steps", steps)
    trial = DatasetTrial(dataset, size, hosts, replicas, mode_name(mode), arguments.seconds("timeout", timeout))

    def check() -> list[Problem]:
        if size % replicas:
            rule, fix = f"not divisible by the {replicas} replicas", f"Use {either(nearest_multiples(size, replicas))}."
            found.append(error("indivisible-batch", "global_batch_size", size, rule, fix))
        return found if has_error(remaining(found, silenced)) else found + trial.check_hosts(steps, progress)

    return _conclude(trial, patterns, progress if scan else None, silenced, check)


def _hosts_and_replicas(tpu_type: str | None, host_count: int | None, replica_count: int | None) -> tuple[int, int]:
    system = next(iter(hardware.systems(tpu_type)), None)
    hosts = (system.hosts if system else 1) if host_count is None else arguments.integer("host_count", host_count)
    if replica_count is None:
        replica_count = system.devices if system else hosts
    if arguments.integer("replica_count", replica_count) % hosts:
        rule = f"must be a multiple of the {hosts} hosts"
        arguments.refuse("replica_count", replica_count, rule, "Correct it, or host_count.")
    return hosts, int(replica_count)


def _conclude(
    trial: Trial,
    patterns: list[str],
    scan_progress: str | None,
    silenced: frozenset[str],
    check: Callable[[], list[Problem]],
) -> list[Problem]:
    """Check the files and, unless they make that pointless, the pipeline."""
    problems = trial.check_files(patterns, scan_progress)
    if not has_error(problem for problem in remaining(problems, silenced) if problem.code != "corrupt-record"):
        problems += check()
    try:
        return conclude(problems, silenced)
    except ConfigError as refusal:
        raise refusal from trial.failure


def _patterns(files: Any, scan: bool) -> list[str]:
    if scan and files is None:
        arguments.refuse("scan", scan, "a scan needs the files", "Pass files=PATTERN as well.")
    given = [] if files is None else files if isinstance(files, (list, tuple)) else [files]
    if files is not None and not given:
        raise ConfigError([error("no-files", "files", files, "the list is empty", "Check the pattern that made it.")])
    if not all(isinstance(pattern, (str, bytes, os.PathLike)) for pattern in given):
        arguments.refuse("files", files, "not a path", "Pass a pattern, or a list of them.")
    return [os.fsdecode(pattern) for pattern in given]

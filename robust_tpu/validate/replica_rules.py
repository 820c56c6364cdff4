"""Rules for dividing the work: replicas, hosts, batches and partitions."""

from __future__ import annotations

import numbers
from typing import Any, Iterator, Mapping

from ..errors import Problem
from . import hardware
from .cluster_rules import worker_job
from .hardware import Grid, System
from .problems import either, error, indivisible_batch, is_count, product, under_assumptions, warning
from .settings import BROADCAST, INPUT_MODES, PER_HOST_V1, PER_HOST_V2, PER_SHARD_V1, SLICED, UNKNOWN, TpuSettings

# By its number of cores, the chips that a replica takes. From 2 cores on, it takes both devices of each chip.
_REPLICA_GRIDS = {
    1: Grid(1, 1),
    2: Grid(1, 1),
    4: Grid(1, 2),
    8: Grid(2, 2),
    16: Grid(4, 2),
    32: Grid(4, 4),
    64: Grid(8, 4),
    128: Grid(8, 8),
}
_MAX_DEVICES_PER_HOST = 8
_INPUT_MODE_NAMES = {value: name for name, value in INPUT_MODES.items()}


# Rules that hold on any TPU.


def check_counts(settings: TpuSettings) -> Iterator[Problem]:
    if settings.num_shards is not None and not is_count(settings.num_shards):
        yield error("wrong-num-shards", "num_shards", settings.num_shards, "must be an integer above 0", "Pass None.")
    if _cores_per_replica(settings) is None:
        rule = "must be a power of 2 up to 128"
        fix = f"Use {either([None, *_REPLICA_GRIDS])}."
        yield error("cores-per-replica", "num_cores_per_replica", settings.num_cores_per_replica, rule, fix)


def _cores_per_replica(settings: TpuSettings) -> int | None:
    """None if the setting is invalid."""
    cores = settings.num_cores_per_replica
    if cores is None:
        return 1
    if is_count(cores) and cores in _REPLICA_GRIDS:
        return int(cores)
    return None


def check_input_mode(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field = "per_host_input_for_training"
    given = settings.per_host_input_for_training
    if given is not settings.input_mode and given is not True:
        fix = f"Use a constant of tf.estimator.tpu.InputPipelineConfig: {', '.join(INPUT_MODES)}."
        yield warning("input-mode", field, given, "not an input mode, so TensorFlow silently uses PER_HOST_V1", fix)
    if settings.input_mode == PER_SHARD_V1 and settings.num_cores_per_replica:
        rule = "PER_SHARD_V1 cannot be combined with num_cores_per_replica"
        yield error("input-mode", field, given, rule, "Use PER_HOST_V2.")

    eval_input_mode = settings.eval_training_input_configuration
    if not settings.sliced and eval_input_mode is not PER_HOST_V1:
        rule = "not the constant PER_HOST_V1 or SLICED, so TensorFlow silently uses PER_HOST_V1"
        yield warning("input-mode", "eval_training_input_configuration", eval_input_mode, rule, "Use one of the two.")

    predicts_per_host_v1 = settings.input_mode in (PER_SHARD_V1, PER_HOST_V1) and not settings.sliced
    if mode == "predict" and predicts_per_host_v1 and settings.batch_axis is not None:
        rule = "prediction with PER_HOST_V1 input takes no batch_axis"
        yield error("input-mode", "batch_axis", settings.batch_axis, rule, "Pass None, or use PER_HOST_V2.")


def check_not_sliced(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    """For a mode that does not run on the TPU."""
    if settings.is_sliced_in(mode):
        rule = f"SLICED works only on a TPU, and {mode} will run on the CPU"
        yield error("input-mode", "eval_training_input_configuration", SLICED, rule, "Use PER_HOST_V1.")


def check_batch_sizes_are_set(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    sizes = settings.batch_sizes
    if not sizes:
        return
    for name, size in sizes.items():
        if not is_count(size):
            fix = "For example, pass 128."
            yield error("bad-setting", f"{name}_batch_size", size, "must be an integer above 0", fix)
    if "train" not in sizes:
        valid_sizes = [size for size in sizes.values() if is_count(size)]
        example = valid_sizes[0] if valid_sizes else 128
        rule = "TPUEstimator demands it on a TPU, even if it will never train"
        yield error("missing-batch-size", "train_batch_size", None, rule, f"Pass train_batch_size={example} as well.")
    elif mode not in sizes:
        fix = f"Pass {mode}_batch_size to TPUEstimator."
        yield error("missing-batch-size", f"{mode}_batch_size", None, f"{mode} on a TPU needs it", fix)


def check_partition_dims(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    dims = settings.input_partition_dims
    cores = settings.num_cores_per_replica

    def problem(rule: str, fix: str) -> Problem:
        return error("partition-dims", "input_partition_dims", dims, rule, fix)

    if dims is None or settings.is_sliced_in(mode):  # SLICED input is never partitioned.
        return
    if not isinstance(dims, (list, tuple)) or len(dims) not in (1, 2) or dims[0] is None:
        rule = "must hold the partitions of the features and, optionally, of the labels"
        yield problem(rule, "Use a form such as [[1, 2, 1, 1], None].")
        return
    if settings.input_mode != PER_HOST_V2 or not cores:
        yield problem("works only with PER_HOST_V2 and num_cores_per_replica", "Set both, or pass None.")
        return
    for counts in _partition_counts(list(dims)):
        if not isinstance(counts, list) or not all(is_count(count) for count in counts):
            yield problem(f"{counts!r} is not a list of integers above 0", "Give a count for each axis of the tensor.")
        elif product(counts) not in (1, cores):
            rule = f"{counts} makes {product(counts)} partitions, but num_cores_per_replica is {cores}"
            yield problem(rule, f"Make the counts multiply to {cores}.")


def _partition_counts(nest: Any) -> Iterator[Any]:
    """For each tensor in a nest, its list of partition counts, or whatever stands in place of that list."""
    if hasattr(nest, "tolist"):
        nest = nest.tolist()
    if isinstance(nest, Mapping):
        for child in nest.values():
            yield from _partition_counts(child)
    elif isinstance(nest, (list, tuple)):
        if all(isinstance(child, numbers.Number) for child in nest):
            yield list(nest)
        else:
            for child in nest:
                yield from _partition_counts(child)
    elif nest is not None:
        yield nest


# Rules that depend on the numbers of devices and hosts.


def check_against_hardware(settings: TpuSettings, mode: str) -> list[Problem]:
    if settings.num_shards == 1 and settings.num_cores_per_replica is None:
        rule = "TensorFlow then skips looking for devices, and uses one core of the TPU"
        return [warning("one-core", "num_shards", settings.num_shards, rule, "Pass None to use all cores.")]
    systems = hardware.systems(settings.tpu_type)
    if not systems:
        return list(_check_on_unknown_system(settings, mode))
    outcomes = {str(system): list(_check_on_system(settings, mode, system)) for system in systems}
    return under_assumptions(outcomes)


def _check_on_unknown_system(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    """TensorFlow demands that num_shards is the number of replicas, and a cluster lists the hosts."""
    unchecked = ["num_shards", "num_cores_per_replica"]
    replicas = settings.num_shards if is_count(settings.num_shards) else None
    if replicas:
        yield from _check_batch_size(settings, mode, replicas, whose="that num_shards names")
    else:
        unchecked.append("batch sizes")
    hosts = _hosts_in_cluster(settings)
    if hosts:
        yield from _check_input_mode_on_pod(settings, mode, hosts, replicas)
    else:
        unchecked.append("input modes on a pod")
    if not settings.tpu_type:
        rule = f"these were not checked against the size of the TPU: {', '.join(unchecked)}"
        yield warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v3-8'.")


def _check_on_system(settings: TpuSettings, mode: str, system: System) -> Iterator[Problem]:
    yield from _check_cluster_size(settings, mode, system)
    cores = _cores_per_replica(settings)
    if cores is None:
        return
    rule = _why_replica_does_not_fit(settings, mode, cores, system)
    if rule:
        fitting = [choice for choice in _REPLICA_GRIDS if not _why_replica_does_not_fit(settings, mode, choice, system)]
        yield error("cores-per-replica", "num_cores_per_replica", cores, rule, f"Use {either(fitting)}.")
    if system.devices % cores != 0:
        return
    replicas = system.devices // cores
    if is_count(settings.num_shards) and settings.num_shards != replicas:
        rule = f"must equal the {replicas} replicas of a {system.name}"
        yield error("wrong-num-shards", "num_shards", settings.num_shards, rule, f"Pass None or {replicas}.")
    yield from _check_batch_size(settings, mode, replicas, whose=f"of a {system.name}")
    yield from _check_input_mode_on_pod(settings, mode, system.hosts, replicas)


def _why_replica_does_not_fit(settings: TpuSettings, mode: str, cores: int, system: System) -> str | None:
    """None if replicas of this many cores do fit."""
    if system.devices % cores != 0:
        return f"does not divide the {system.devices} devices of a {system.name}"
    if cores > 1 and system.devices_per_chip == 1:
        return f"TPUEstimator spreads a replica over both devices of a chip, and a {system.name} chip has one"
    per_host = system.devices // system.hosts
    if cores > per_host and settings.input_mode != PER_HOST_V2:
        return f"only PER_HOST_V2 input lets a replica be larger than the {per_host} devices of a host"
    if cores > per_host and settings.is_sliced_in(mode):
        return f"SLICED input cannot feed a replica that is larger than the {per_host} devices of a host"
    needed = _REPLICA_GRIDS[cores]
    if system.grid is not None and not system.grid.contains(needed):
        return f"a replica takes {needed} chips, and the TPU has {system.grid}"
    return None


def _check_batch_size(settings: TpuSettings, mode: str, replicas: int, whose: str) -> Iterator[Problem]:
    """`whose` completes "the 8 replicas ..."."""
    size = settings.batch_sizes.get(mode, 0)
    every_replica_gets_whole_batch = settings.input_mode == BROADCAST and not settings.sliced
    if is_count(size) and not every_replica_gets_whole_batch:
        rule = f"not divisible by the {replicas} replicas {whose}"
        yield from indivisible_batch(f"{mode}_batch_size", size, replicas, rule)


def _check_input_mode_on_pod(settings: TpuSettings, mode: str, hosts: int, replicas: int | None) -> Iterator[Problem]:
    """On several hosts, evaluation and prediction work only with some input modes."""
    if mode == "train" or hosts == 1:
        return
    if settings.input_mode == BROADCAST or settings.sliced:
        return
    cores = _cores_per_replica(settings) or 1
    is_tensorflow_1 = (settings.tf_version or "").startswith("1.")
    per_host_v2_works = replicas == 1 or (mode == "eval" and not is_tensorflow_1)
    may_be_one_replica = replicas is None and cores > 1
    if settings.input_mode == PER_HOST_V2 and (per_host_v2_works or may_be_one_replica):
        return
    if per_host_v2_works:
        fix = f"Use PER_HOST_V2, or run {mode} on a TPU with one host."
    elif cores > _MAX_DEVICES_PER_HOST:
        fix = f"Run {mode} with PER_HOST_V2 on a TPU of {cores} devices, which is one replica."
    else:
        fix = f"Use eval_training_input_configuration=SLICED, or run {mode} on a TPU with one host."
    rule = f"{mode} cannot run on {hosts} hosts with this input mode"
    yield error("multi-host-mode", "per_host_input_for_training", _INPUT_MODE_NAMES[settings.input_mode], rule, fix)


def _check_cluster_size(settings: TpuSettings, mode: str, system: System) -> Iterator[Problem]:
    field, master = settings.master_for(mode)
    listed_hosts = _hosts_in_cluster(settings)
    uses_cluster = master and settings.cluster
    fix = "Give TPUClusterResolver the name of the TPU, so that it lists every host; or correct tpu_type."
    if master and listed_hosts and listed_hosts != system.hosts:
        rule = f"lists {listed_hosts} host(s), and a {system.name} has {system.hosts}"
        yield error("cluster-size", "cluster", dict(settings.cluster), rule, fix)
    elif system.hosts > 1 and master is not UNKNOWN and not uses_cluster:
        rule = f"without a cluster TensorFlow finds only one of the {system.hosts} hosts of a {system.name}"
        is_certain = not master and settings.use_tpu is not UNKNOWN
        yield error("cluster-size", field, master, rule, fix, certain=is_certain)


def _hosts_in_cluster(settings: TpuSettings) -> int | None:
    return settings.cluster.get(worker_job(settings) or "")

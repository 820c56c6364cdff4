"""Rules for dividing the work: replicas, hosts, batches and partitions."""

from __future__ import annotations

import numbers
from typing import Any, Iterator, Mapping

from ..errors import Problem
from . import hardware
from .cluster_rules import worker_job
from .hardware import System
from .problems import either, error, is_count, nearest_multiples, product, under_assumptions, warning
from .settings import BROADCAST, INPUT_MODES, PER_HOST_V1, PER_HOST_V2, PER_SHARD_V1, SLICED, UNKNOWN, TpuSettings

# The rows and columns of chips that a replica takes, by its cores. From 2 cores on it takes both devices of each chip.
_REPLICA_GRIDS = {1: (1, 1), 2: (1, 1), 4: (1, 2), 8: (2, 2), 16: (4, 2), 32: (4, 4), 64: (8, 4), 128: (8, 8)}
_MOST_DEVICES_A_HOST = 8


def against_hardware(settings: TpuSettings, mode: str) -> list[Problem]:
    """The rules that depend on the number of devices and hosts."""
    if settings.num_shards == 1 and settings.num_cores_per_replica is None:
        rule = "TensorFlow then skips looking for devices, and uses one core of the TPU"
        return [warning("one-core", "num_shards", settings.num_shards, rule, "Pass None to use all cores.")]
    systems = hardware.systems(settings.tpu_type)
    if not systems:
        return list(_on_unknown_system(settings, mode))
    return under_assumptions({str(system): list(_on_system(settings, mode, system)) for system in systems})


def counts(settings: TpuSettings) -> Iterator[Problem]:
    shards, cores = settings.num_shards, settings.num_cores_per_replica
    if shards is not None and not is_count(shards):
        yield error("wrong-num-shards", "num_shards", shards, "must be an integer above 0", "Pass None.")
    if not _cores(settings):
        fix = f"Use {either([None, *_REPLICA_GRIDS])}."
        yield error("cores-per-replica", "num_cores_per_replica", cores, "must be a power of 2 up to 128", fix)


def input_mode(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, given = "per_host_input_for_training", settings.per_host_input_for_training
    if given is not settings.input_mode and given is not True:
        fix = f"Use a constant of tf.estimator.tpu.InputPipelineConfig: {', '.join(INPUT_MODES)}."
        yield warning("input-mode", field, given, "not an input mode, so TensorFlow silently uses PER_HOST_V1", fix)
    if settings.input_mode == PER_SHARD_V1 and settings.num_cores_per_replica:
        rule = "PER_SHARD_V1 cannot be combined with num_cores_per_replica"
        yield error("input-mode", field, given, rule, "Use PER_HOST_V2.")
    evaluation = settings.eval_training_input_configuration
    if not settings.sliced and evaluation is not PER_HOST_V1:
        rule = "not the constant PER_HOST_V1 or SLICED, so TensorFlow silently uses PER_HOST_V1"
        yield warning("input-mode", "eval_training_input_configuration", evaluation, rule, "Use one of the two.")
    per_host_v1 = settings.input_mode in (PER_SHARD_V1, PER_HOST_V1) and not settings.sliced
    if mode == "predict" and per_host_v1 and settings.batch_axis is not None:
        rule = "prediction with PER_HOST_V1 input takes no batch_axis"
        yield error("input-mode", "batch_axis", settings.batch_axis, rule, "Pass None, or use PER_HOST_V2.")


def sliced_off_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    if settings.sliced and mode != "train":
        rule = f"SLICED works only on a TPU, and {mode} will run on the CPU"
        yield error("input-mode", "eval_training_input_configuration", SLICED, rule, "Use PER_HOST_V1.")


def batch_presence(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    sizes = settings.batch_sizes
    for name, size in sizes.items():
        if not is_count(size):
            yield error(
                "bad-setting", f"{name}_batch_size", size, "must be an integer above 0", "For example, pass 128."
            )
    if sizes and "train" not in sizes:
        rule = "TPUEstimator demands it on a TPU, even if it will never train"
        fix = f"Pass train_batch_size={next(filter(is_count, sizes.values()), 128)} as well."
        yield error("missing-batch-size", "train_batch_size", None, rule, fix)
    elif sizes and mode not in sizes:
        fix = f"Pass {mode}_batch_size to TPUEstimator."
        yield error("missing-batch-size", f"{mode}_batch_size", None, f"{mode} on a TPU needs it", fix)


def partitions(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    dims, cores = settings.input_partition_dims, settings.num_cores_per_replica

    def fault(rule: str, fix: str) -> Problem:
        return error("partition-dims", "input_partition_dims", dims, rule, fix)

    if dims is None or (settings.sliced and mode != "train"):  # SLICED input is never partitioned.
        return
    if not isinstance(dims, (list, tuple)) or len(dims) not in (1, 2) or dims[0] is None:
        rule = "must hold the partitions of the features and, optionally, of the labels"
        yield fault(rule, "Use a form such as [[1, 2, 1, 1], None].")
    elif settings.input_mode != PER_HOST_V2 or not cores:
        yield fault("works only with PER_HOST_V2 and num_cores_per_replica", "Set both, or pass None.")
    else:
        for split in _splits(list(dims)):
            if not isinstance(split, list) or not all(map(is_count, split)):
                yield fault(f"{split!r} is not a list of integers above 0", "Give a count for each axis of the tensor.")
            elif product(split) not in (1, cores):
                rule = f"{split} makes {product(split)} partitions, but num_cores_per_replica is {cores}"
                yield fault(rule, f"Make the counts multiply to {cores}.")


def _splits(nest: Any) -> Iterator[Any]:
    """The partition counts of each tensor in a nest."""
    nest = nest.tolist() if hasattr(nest, "tolist") else nest
    if isinstance(nest, Mapping):
        yield from (split for child in nest.values() for split in _splits(child))
    elif isinstance(nest, (list, tuple)) and all(isinstance(child, numbers.Number) for child in nest):
        yield list(nest)
    elif isinstance(nest, (list, tuple)):
        yield from (split for child in nest for split in _splits(child))
    elif nest is not None:
        yield nest


def _cores(settings: TpuSettings) -> int | None:
    """The cores of a replica, or None if the setting is invalid."""
    cores = 1 if settings.num_cores_per_replica is None else settings.num_cores_per_replica
    return int(cores) if is_count(cores) and cores in _REPLICA_GRIDS else None


def _cluster_hosts(settings: TpuSettings) -> int | None:
    return settings.cluster.get(worker_job(settings) or "")


def _on_unknown_system(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    """TensorFlow demands that num_shards is the number of replicas, and a cluster lists the hosts."""
    replicas = settings.num_shards if is_count(settings.num_shards) else None
    hosts = _cluster_hosts(settings)
    if replicas:
        yield from _batch(settings, mode, replicas, "that num_shards names")
    if hosts:
        yield from _multi_host(settings, mode, hosts, replicas)
    if not settings.tpu_type:
        skipped = ["num_shards", "num_cores_per_replica"]
        skipped += ["batch sizes"] * (not replicas) + ["input modes on a pod"] * (not hosts)
        rule = f"these were not checked against the size of the TPU: {', '.join(skipped)}"
        yield warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v3-8'.")


def _on_system(settings: TpuSettings, mode: str, system: System) -> Iterator[Problem]:
    yield from _cluster_size(settings, mode, system)
    cores = _cores(settings)
    if not cores:
        return
    misfit = _misfit(settings, mode, cores, system)
    if misfit:
        fitting = [choice for choice in _REPLICA_GRIDS if not _misfit(settings, mode, choice, system)]
        yield error("cores-per-replica", "num_cores_per_replica", cores, misfit, f"Use {either(fitting)}.")
    if system.devices % cores:
        return
    replicas = system.devices // cores
    if is_count(settings.num_shards) and settings.num_shards != replicas:
        rule = f"must equal the {replicas} replicas of a {system.name}"
        yield error("wrong-num-shards", "num_shards", settings.num_shards, rule, f"Pass None or {replicas}.")
    yield from _batch(settings, mode, replicas, f"of a {system.name}")
    yield from _multi_host(settings, mode, system.hosts, replicas)


def _misfit(settings: TpuSettings, mode: str, cores: int, system: System) -> str | None:
    """Why replicas of this many cores do not fit, if they don't."""
    per_host = system.devices // system.hosts
    if system.devices % cores:
        return f"does not divide the {system.devices} devices of a {system.name}"
    if cores > 1 and system.devices_per_chip == 1:
        return f"TPUEstimator spreads a replica over both devices of a chip, and a {system.name} chip has one"
    if cores > per_host and settings.input_mode != PER_HOST_V2:
        return f"only PER_HOST_V2 input lets a replica be larger than the {per_host} devices of a host"
    if cores > per_host and settings.sliced and mode != "train":
        return f"SLICED input cannot feed a replica that is larger than the {per_host} devices of a host"
    if system.grid and any(needed > found for needed, found in zip(_REPLICA_GRIDS[cores], system.grid)):
        return "a replica takes {}x{} chips, and the TPU has {}x{}".format(*_REPLICA_GRIDS[cores], *system.grid)
    return None


def _batch(settings: TpuSettings, mode: str, replicas: int, whose: str) -> Iterator[Problem]:
    size = settings.batch_sizes.get(mode, 0)
    every_replica_gets_all = settings.input_mode == BROADCAST and not settings.sliced
    if is_count(size) and size % replicas and not every_replica_gets_all:
        rule = f"not divisible by the {replicas} replicas {whose}"
        fix = f"Use {either(nearest_multiples(size, int(replicas)))}."
        yield error("indivisible-batch", f"{mode}_batch_size", size, rule, fix)


def _multi_host(settings: TpuSettings, mode: str, hosts: int, replicas: int | None) -> Iterator[Problem]:
    if mode == "train" or hosts == 1 or settings.input_mode == BROADCAST or settings.sliced:
        return
    per_host_v2_works = replicas == 1 or (mode == "eval" and not (settings.tf_version or "").startswith("1."))
    may_be_one_replica = replicas is None and (_cores(settings) or 1) > 1
    if settings.input_mode == PER_HOST_V2 and (per_host_v2_works or may_be_one_replica):
        return
    name = next(name for name, value in INPUT_MODES.items() if value == settings.input_mode)
    cure = "PER_HOST_V2" if per_host_v2_works else "eval_training_input_configuration=SLICED"
    rule = f"{mode} cannot run on {hosts} hosts with this input mode"
    fix = f"Use {cure}, or run {mode} on a TPU with one host."
    if not per_host_v2_works and (_cores(settings) or 1) > _MOST_DEVICES_A_HOST:
        fix = f"Run {mode} with PER_HOST_V2 on a TPU of {_cores(settings)} devices, which is one replica."
    yield error("multi-host-mode", "per_host_input_for_training", name, rule, fix)


def _cluster_size(settings: TpuSettings, mode: str, system: System) -> Iterator[Problem]:
    (field, master), listed = settings.master_for(mode), _cluster_hosts(settings)
    fix = "Give TPUClusterResolver the name of the TPU, so that it lists every host; or correct tpu_type."
    if master and listed and listed != system.hosts:
        rule = f"lists {listed} host(s), and a {system.name} has {system.hosts}"
        yield error("cluster-size", "cluster", dict(settings.cluster), rule, fix)
    elif system.hosts > 1 and master is not UNKNOWN and not (master and settings.cluster):
        rule = f"without a cluster TensorFlow finds only one of the {system.hosts} hosts of a {system.name}"
        certain = not master and settings.use_tpu is not UNKNOWN
        yield (error if certain else warning)("cluster-size", field, master, rule, fix)

"""Which host of how many this is, from --host or from the launcher's environment variables."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Mapping, NamedTuple

from ..base import arguments
from ..errors import ConfigError

MAX_HOSTS = 4096
_ADDRESSES_FILE_VARIABLE = "TPU_PROCESS_ADDRESSES_PATH"
# Kubernetes sets the index of a job's host, but no count. So the count is taken from one of these variables.
_JOB_SIZE_VARIABLES = ("NUM_HOSTS", "JOB_COMPLETIONS", "NNODES", "WORLD_SIZE")


class Host(NamedTuple):
    number: int = 0
    total: int = 1
    source: str = ""  # The flag or the variable that says so.


def find(flag: str | None, env: Mapping[str, str]) -> Host:
    """The flag decides, or else the first launcher whose variables describe more than one host."""
    if flag is not None:
        return _checked(_from_flag(flag))
    for read in (_from_tpu_vm, _from_tf_config, _from_slurm, _from_indexed_job):
        try:
            host = read(env)
        except ConfigError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):  # The environment is not that launcher's.
            continue
        if host.total > 1:
            return _checked(host)
    return Host()


def _checked(host: Host) -> Host:
    value = f"{host.number}/{host.total}"
    fix = "Pass --host I/N within that."
    if not 1 <= host.total <= MAX_HOSTS:
        arguments.refuse(host.source, value, f"a pod has 1 to {MAX_HOSTS:,} hosts", fix)
    if not 0 <= host.number < host.total:
        arguments.refuse(host.source, value, f"hosts count from 0 to {host.total - 1}", fix)
    return host


def _from_flag(flag: str) -> Host:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", flag)
    if match is None:
        arguments.refuse("--host", flag, "is not this host's number and the count of hosts", "For example, write 0/4.")
    return Host(int(match[1]), int(match[2]), "--host")


def _from_tpu_vm(env: Mapping[str, str]) -> Host:
    """The hosts are numbered as JAX numbers its processes."""
    number_in_slice = int(env["TPU_WORKER_ID"])
    addresses = [address for address in _tpu_addresses(env).split(",") if address]
    slice_size = len(addresses)
    slice_count = int(env.get("MEGASCALE_NUM_SLICES") or 1)
    slice_number = int(env.get("MEGASCALE_SLICE_ID") or 0)
    return Host(slice_number * slice_size + number_in_slice, slice_count * slice_size, "TPU_WORKER_ID")


def _tpu_addresses(env: Mapping[str, str]) -> str:
    """Where a VM runs two containers, the addresses list each container, and the host names list only the VM."""
    path = env.get(_ADDRESSES_FILE_VARIABLE)
    if not path:
        return env.get("TPU_PROCESS_ADDRESSES") or env["TPU_WORKER_HOSTNAMES"]
    fix = "List the hosts in it, or pass --host I/N."
    try:
        addresses = Path(path).read_text(errors="replace").strip()
    except OSError as error:
        arguments.refuse(_ADDRESSES_FILE_VARIABLE, path, f"cannot be read ({error.strerror})", fix)
    if not addresses:
        arguments.refuse(_ADDRESSES_FILE_VARIABLE, path, "is empty", fix)
    return addresses


def _from_tf_config(env: Mapping[str, str]) -> Host:
    """An evaluator restarts independently, and so do the workers of parameter servers. Each is a single host."""
    config = json.loads(env["TF_CONFIG"])
    cluster = config["cluster"]
    task = config["task"]
    if cluster.get("ps"):
        return Host()
    training_tasks = []
    for job in ("chief", "master", "worker"):
        task_count = len(cluster.get(job, ()))
        training_tasks += [(job, index) for index in range(task_count)]
    number = training_tasks.index((task["type"], int(task["index"])))  # This raises a ValueError for an evaluator.
    return Host(number, len(training_tasks), "TF_CONFIG")


def _from_slurm(env: Mapping[str, str]) -> Host:
    count = env.get("SLURM_STEP_NUM_TASKS")  # Only `srun` sets this.
    if not count:
        is_batch_script = "SLURM_JOB_NODELIST" in env and "SLURM_STEP_ID" not in env
        if is_batch_script:  # A batch script has SLURM_NTASKS too, though it runs only once.
            return Host()
        count = env["SLURM_NTASKS"]
    return Host(int(env["SLURM_PROCID"]), int(count), "SLURM_PROCID")


def _from_indexed_job(env: Mapping[str, str]) -> Host:
    for name in _JOB_SIZE_VARIABLES:
        if name in env:
            return Host(int(env["JOB_COMPLETION_INDEX"]), int(env[name]), "JOB_COMPLETION_INDEX")
    return Host()

"""Which host of how many this is."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Mapping, NamedTuple

from ..base import arguments
from ..errors import ConfigError

MAX_HOSTS = 4096
_ADDRESSES_FILE = "TPU_PROCESS_ADDRESSES_PATH"
_JOB_SIZES = ("NUM_HOSTS", "JOB_COMPLETIONS", "NNODES", "WORLD_SIZE")  # Kubernetes sets the index, but no count.


class Host(NamedTuple):
    number: int = 0
    total: int = 1
    source: str = ""


def find(flag: str | None, env: Mapping[str, str]) -> Host:
    """The flag decides, or else the first launcher whose variables describe more than one host."""
    if flag is not None:
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", flag)
        if match is None:
            arguments.refuse(
                "--host", flag, "is not this host's number and the count of hosts", "For example, write 0/4."
            )
        return _checked(Host(int(match[1]), int(match[2]), "--host"))
    for read in (_tpu_vm, _tf_config, _slurm, _indexed_job):
        try:
            host = read(env)
        except ConfigError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError):  # Not that launcher's environment.
            continue
        if host.total > 1:
            return _checked(host)
    return Host()


def _checked(host: Host) -> Host:
    value = f"{host.number}/{host.total}"
    if not 1 <= host.total <= MAX_HOSTS:
        arguments.refuse(host.source, value, f"a pod has 1 to {MAX_HOSTS:,} hosts", "Pass --host I/N within that.")
    if not 0 <= host.number < host.total:
        arguments.refuse(host.source, value, f"hosts count from 0 to {host.total - 1}", "Pass --host I/N within that.")
    return host


def _tpu_vm(env: Mapping[str, str]) -> Host:
    """As JAX numbers its processes."""
    in_slice = int(env["TPU_WORKER_ID"])
    slice_size = len(list(filter(None, _tpu_addresses(env).split(","))))
    slices = int(env.get("MEGASCALE_NUM_SLICES") or 1)
    this_slice = int(env.get("MEGASCALE_SLICE_ID") or 0)
    return Host(this_slice * slice_size + in_slice, slices * slice_size, "TPU_WORKER_ID")


def _tpu_addresses(env: Mapping[str, str]) -> str:
    """Where a VM runs two containers, the addresses list each, and the host names only the VM."""
    path = env.get(_ADDRESSES_FILE)
    if not path:
        return env.get("TPU_PROCESS_ADDRESSES") or env["TPU_WORKER_HOSTNAMES"]
    fix = "List the hosts in it, or pass --host I/N."
    try:
        addresses = Path(path).read_text(errors="replace").strip()
    except OSError as error:
        arguments.refuse(_ADDRESSES_FILE, path, f"cannot be read ({error.strerror})", fix)
    if not addresses:
        arguments.refuse(_ADDRESSES_FILE, path, "is empty", fix)
    return addresses


def _tf_config(env: Mapping[str, str]) -> Host:
    """Workers of parameter servers restart independently, and so does an evaluator."""
    config = json.loads(env["TF_CONFIG"])
    cluster, task = config["cluster"], config["task"]
    tasks = [(job, index) for job in ("chief", "master", "worker") for index in range(len(cluster.get(job, ())))]
    number = tasks.index((task["type"], int(task["index"])))
    return Host() if cluster.get("ps") else Host(number, len(tasks), "TF_CONFIG")


def _slurm(env: Mapping[str, str]) -> Host:
    """Only `srun` sets the step's count. A batch script has SLURM_NTASKS too, though it runs once."""
    is_batch_script = "SLURM_JOB_NODELIST" in env and "SLURM_STEP_ID" not in env
    count = env.get("SLURM_STEP_NUM_TASKS") or (1 if is_batch_script else env["SLURM_NTASKS"])
    return Host(int(env["SLURM_PROCID"]), int(count), "SLURM_PROCID")


def _indexed_job(env: Mapping[str, str]) -> Host:
    count = next((env[name] for name in _JOB_SIZES if name in env), 1)
    return Host(int(env["JOB_COMPLETION_INDEX"]), int(count), "JOB_COMPLETION_INDEX")

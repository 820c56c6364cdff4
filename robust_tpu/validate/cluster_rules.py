"""Rules for reaching the TPU: masters, jobs, names and versions."""

from __future__ import annotations

import re
from typing import Any, Iterator

from ..errors import Problem
from .devices import NAME, NAME_RULE, nearest_valid_name
from .problems import either, error, warning
from .settings import UNKNOWN, TpuSettings

_TPU_PORT = 8470
_ADDRESS = re.compile(r"(?P<host>\[[0-9A-Fa-f:.]+\]|[^\s/:,]+):(?P<port>[0-9]{1,5})")


def address(master: Any) -> tuple[str, int] | None:
    """The host and port of a well-formed remote master."""
    match = isinstance(master, str) and master.startswith("grpc://") and _ADDRESS.fullmatch(master[len("grpc://") :])
    return (match["host"], int(match["port"])) if match and 0 < int(match["port"]) < 2**16 else None


def worker_job(settings: TpuSettings) -> str | None:
    """The job of the cluster that holds the TPUs, if that is clear."""
    if isinstance(settings.tpu_job_name, str) and settings.tpu_job_name in settings.cluster:
        return settings.tpu_job_name
    return _inferred_job(settings)


def master_form(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, master = settings.master_for(mode)
    if master and master is not UNKNOWN and not address(master):
        yield error("bad-master", field, master, "a master is empty or 'grpc://HOST:PORT'", _master_fix(str(master)))


def target(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, master = settings.master_for(mode)
    if not master and not settings.tpu_vm:
        rule = "with no master and no cluster TensorFlow looks for TPUs on this machine, which has none"
        fix = "Give RunConfig cluster=TPUClusterResolver(NAME). If the job runs on a TPU VM, ignore this code."
        yield (warning if settings.use_tpu is UNKNOWN else error)("no-tpu", field, master, rule, fix)
    if isinstance(settings.use_tpu, str) and settings.use_tpu.lower() in ("false", "no", "none", "0"):
        rule = "any string but the empty one counts as true"
        yield warning("bad-setting", "use_tpu", settings.use_tpu, rule, "Pass the bool False.")


def unused_tpu(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    _, port = address(settings.master_for(mode)[1]) or (None, None)
    if settings.use_tpu is False and (settings.tpu_type or settings.tpu_name or port == _TPU_PORT):
        rule = "a TPU is named, but the model will run on the CPU or GPU"
        yield warning("tpu-unused", "use_tpu", settings.use_tpu, rule, "Pass use_tpu=True. In T5, pass --tpu.")


def job_name(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    name, master = settings.tpu_job_name, settings.master_for(mode)[1]
    if name and not (isinstance(name, str) and NAME.fullmatch(name)):
        yield error("bad-job-name", "tpu_job_name", name, f"a job name {NAME_RULE}", _job_fix(settings, master))
    elif name and (master is not UNKNOWN or settings.cluster):
        yield from _job_presence(settings, master)
    elif master and settings.cluster and not name and not _inferred_job(settings):
        rule = f"TensorFlow cannot choose the TPU's job from {sorted(settings.cluster)}"
        if "tpu_worker" in settings.cluster:
            rule = "TensorFlow will not choose a job by itself from a cluster that has one called 'tpu_worker'"
        yield error("ambiguous-job", "tpu_job_name", name, rule, _job_fix(settings, master))


def resolver_arguments(settings: TpuSettings) -> Iterator[Problem]:
    name, zone, project = settings.tpu_name, settings.zone, settings.project
    if name and not re.fullmatch(r"[\w-]+", name) and not all(address(part) for part in name.split(",")):
        rule = "the resolver takes the name of a TPU, 'local' or 'grpc://HOST:PORT'"
        fix = _master_fix(name) if re.search("[:.]", name) else "Use the name that the TPU was created with."
        yield error("bad-tpu-name", "tpu_name", name, rule, fix)
    if zone and not re.fullmatch(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+", zone):
        fix = "Use the TPU's zone, such as 'us-central1-b'."
        yield error("bad-tpu-name", "zone", zone, "a zone is a region followed by a suffix", fix)
    if project and not re.fullmatch(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]{4,28}[a-z0-9]|[0-9]+", project):
        rule = "a project's ID has 6 to 30 lower-case letters, digits and '-'"
        yield error("bad-tpu-name", "project", project, rule, "Use the project's ID or number, not its display name.")


def versions(settings: TpuSettings) -> Iterator[Problem]:
    client, runtime = (_release(version) for version in (settings.tf_version, settings.runtime_version))
    if client and runtime and client != runtime:
        rule = (
            f"this client is TensorFlow {settings.tf_version}. Such skew gives odd errors: one that asks for "
            "4 entries in `mesh_shape` is about the TPU's topology, not your Mesh TensorFlow mesh_shape"
        )
        fix = f"Start the TPU with runtime {client}, or install TensorFlow {runtime}."
        yield warning("version-skew", "runtime_version", settings.runtime_version, rule, fix)


def _release(version: str | None) -> str | None:
    match = re.search(r"[0-9]+\.[0-9]+", version or "")
    return match[0] if match else None


def _inferred_job(settings: TpuSettings) -> str | None:
    jobs = set(settings.cluster) - ({"coordinator"} if len(settings.cluster) == 2 else set())
    return jobs.pop() if len(jobs) == 1 and "tpu_worker" not in jobs else None


def _job_presence(settings: TpuSettings, master: Any) -> Iterator[Problem]:
    name, fix = settings.tpu_job_name, _job_fix(settings, master)
    if not master:
        if name != "localhost":
            rule = "with no master the only job is 'localhost'"
            yield error("unknown-job", "tpu_job_name", name, rule, fix)
    elif not settings.cluster:
        if name != "tpu_worker":
            rule = "with no cluster, the job of a Cloud TPU is called 'tpu_worker'"
            yield warning("unknown-job", "tpu_job_name", name, rule, fix)
    elif name not in settings.cluster:
        yield error("unknown-job", "tpu_job_name", name, f"the cluster's jobs are {sorted(settings.cluster)}", fix)
    elif name == "coordinator" and len(settings.cluster) > 1:
        yield warning("unknown-job", "tpu_job_name", name, "the coordinator usually holds no TPU", fix)


def _job_fix(settings: TpuSettings, master: Any) -> str:
    if master is UNKNOWN and not settings.cluster:
        example = nearest_valid_name(str(settings.tpu_job_name))
        return f"Pass None to let TensorFlow find the job, or its real name if it has one like {example!r}."
    if not master or not settings.cluster:
        return "Pass None to let TensorFlow find the job."
    inferred = _inferred_job(settings)
    if inferred:
        return f"Pass None to use the cluster's job, {inferred!r}."
    return f"Pass the job that holds the TPUs: {either(sorted(settings.cluster))}."


def _master_fix(master: str) -> str:
    if master == "local":
        return "On a TPU VM leave it empty: 'local' is for TPUClusterResolver."
    bare = re.sub(r"^\w+:/+", "", master.strip()).rstrip("/")
    fixed = f"grpc://{bare}" if ":" in bare else f"grpc://{bare}:{_TPU_PORT}"
    if address(fixed) and re.search("[:.]", master):
        return f"Use {fixed!r}."
    return "The name of a TPU goes to a resolver: RunConfig(cluster=TPUClusterResolver(NAME))."

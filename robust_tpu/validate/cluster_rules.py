"""Rules for reaching the TPU: masters, jobs, names and versions."""

from __future__ import annotations

import re
from typing import Any, Iterator, NamedTuple

from ..errors import Problem
from .devices import NAME, NAME_RULE, nearest_valid_name
from .problems import either, error, warning
from .settings import UNKNOWN, TpuSettings

_TPU_PORT = 8470
_GRPC_ADDRESS = re.compile(r"grpc://(?P<host>\[[0-9A-Fa-f:.]+\]|[^\s/:,]+):(?P<port>[0-9]{1,5})")
_TPU_NAME = re.compile(r"[\w-]+")
_ZONE = re.compile(r"[a-z]+-[a-z]+[0-9]+-[a-z0-9]+")
_PROJECT_ID_OR_NUMBER = re.compile(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]{4,28}[a-z0-9]|[0-9]+")
_WORDS_FOR_FALSE = ("false", "no", "none", "0")


# Masters.


class Address(NamedTuple):
    host: str
    port: int


def parse_address(master: Any) -> Address | None:
    """None unless `master` is a well-formed remote master."""
    if not isinstance(master, str):
        return None
    match = _GRPC_ADDRESS.fullmatch(master)
    if match is None or not 0 < int(match["port"]) < 2**16:
        return None
    return Address(match["host"], int(match["port"]))


def check_master(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, master = settings.master_for(mode)
    if master and master is not UNKNOWN and parse_address(master) is None:
        yield error("bad-master", field, master, "a master is empty or 'grpc://HOST:PORT'", _master_fix(str(master)))


def check_tpu_is_given(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    field, master = settings.master_for(mode)
    if not master and not settings.tpu_vm:
        rule = "with no master and no cluster TensorFlow looks for TPUs on this machine, which has none"
        fix = "Give RunConfig cluster=TPUClusterResolver(NAME). If the job runs on a TPU VM, ignore this code."
        yield error("no-tpu", field, master, rule, fix, certain=settings.use_tpu is not UNKNOWN)
    if isinstance(settings.use_tpu, str) and settings.use_tpu.lower() in _WORDS_FOR_FALSE:
        rule = "any string but the empty one counts as true"
        yield warning("bad-setting", "use_tpu", settings.use_tpu, rule, "Pass the bool False.")


def check_tpu_is_used(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    address = parse_address(settings.master_for(mode).value)
    has_tpu_port = address is not None and address.port == _TPU_PORT
    names_a_tpu = settings.tpu_type or settings.tpu_name or has_tpu_port
    if settings.use_tpu is False and names_a_tpu:
        rule = "a TPU is named, but the model will run on the CPU or GPU"
        yield warning("tpu-unused", "use_tpu", settings.use_tpu, rule, "Pass use_tpu=True. In T5, pass --tpu.")


def _master_fix(master: str) -> str:
    if master == "local":
        return "On a TPU VM leave it empty: 'local' is for TPUClusterResolver."
    without_scheme = re.sub(r"^\w+:/+", "", master.strip()).rstrip("/")
    corrected = f"grpc://{without_scheme}"
    if ":" not in without_scheme:
        corrected += f":{_TPU_PORT}"
    if _looks_like_address(master) and parse_address(corrected) is not None:
        return f"Use {corrected!r}."
    return "The name of a TPU goes to a resolver: RunConfig(cluster=TPUClusterResolver(NAME))."


def _looks_like_address(text: str) -> bool:
    return ":" in text or "." in text


# Jobs.


def worker_job(settings: TpuSettings) -> str | None:
    """The job of the cluster that holds the TPUs, if that is clear."""
    if isinstance(settings.tpu_job_name, str) and settings.tpu_job_name in settings.cluster:
        return settings.tpu_job_name
    return _inferred_job(settings)


def _inferred_job(settings: TpuSettings) -> str | None:
    """The job that TensorFlow chooses when it is given no `tpu_job_name`."""
    jobs = set(settings.cluster)
    if len(jobs) == 2:
        jobs.discard("coordinator")
    if len(jobs) != 1 or "tpu_worker" in jobs:
        return None
    return jobs.pop()


def check_job_name(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    name = settings.tpu_job_name
    master = settings.master_for(mode).value
    if not name:
        yield from _check_job_can_be_inferred(settings, master)
    elif not isinstance(name, str) or not NAME.fullmatch(name):
        yield error("bad-job-name", "tpu_job_name", name, f"a job name {NAME_RULE}", _job_fix(settings, master))
    elif master is not UNKNOWN or settings.cluster:
        yield from _check_job_exists(settings, master)


def _check_job_can_be_inferred(settings: TpuSettings, master: Any) -> Iterator[Problem]:
    if not master or not settings.cluster or _inferred_job(settings):
        return
    if "tpu_worker" in settings.cluster:
        rule = "TensorFlow will not choose a job by itself from a cluster that has one called 'tpu_worker'"
    else:
        rule = f"TensorFlow cannot choose the TPU's job from {sorted(settings.cluster)}"
    yield error("ambiguous-job", "tpu_job_name", settings.tpu_job_name, rule, _job_fix(settings, master))


def _check_job_exists(settings: TpuSettings, master: Any) -> Iterator[Problem]:
    name = settings.tpu_job_name
    fix = _job_fix(settings, master)
    if not master:
        if name != "localhost":
            yield error("unknown-job", "tpu_job_name", name, "with no master the only job is 'localhost'", fix)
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


# The resolver and the runtime.


def check_resolver_arguments(settings: TpuSettings) -> Iterator[Problem]:
    if settings.tpu_name:
        yield from _check_tpu_name(settings.tpu_name)
    if settings.zone and not _ZONE.fullmatch(settings.zone):
        fix = "Use the TPU's zone, such as 'us-central1-b'."
        yield error("bad-tpu-name", "zone", settings.zone, "a zone is a region followed by a suffix", fix)
    if settings.project and not _PROJECT_ID_OR_NUMBER.fullmatch(settings.project):
        rule = "a project's ID has 6 to 30 lower-case letters, digits and '-'"
        fix = "Use the project's ID or number, not its display name."
        yield error("bad-tpu-name", "project", settings.project, rule, fix)


def _check_tpu_name(name: str) -> Iterator[Problem]:
    if _TPU_NAME.fullmatch(name):
        return
    if all(parse_address(part) is not None for part in name.split(",")):
        return
    rule = "the resolver takes the name of a TPU, 'local' or 'grpc://HOST:PORT'"
    fix = _master_fix(name) if _looks_like_address(name) else "Use the name that the TPU was created with."
    yield error("bad-tpu-name", "tpu_name", name, rule, fix)


def check_versions(settings: TpuSettings) -> Iterator[Problem]:
    client = _major_and_minor(settings.tf_version)
    runtime = _major_and_minor(settings.runtime_version)
    if client and runtime and client != runtime:
        rule = (
            f"this client is TensorFlow {settings.tf_version}. Such skew gives odd errors: one that asks for "
            "4 entries in `mesh_shape` is about the TPU's topology, not your Mesh TensorFlow mesh_shape"
        )
        fix = f"Start the TPU with runtime {client}, or install TensorFlow {runtime}."
        yield warning("version-skew", "runtime_version", settings.runtime_version, rule, fix)


def _major_and_minor(version: str | None) -> str | None:
    match = re.search(r"[0-9]+\.[0-9]+", version or "")
    if match is None:
        return None
    return match[0]

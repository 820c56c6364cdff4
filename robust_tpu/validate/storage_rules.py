"""Rules for paths. They judge the text alone: nothing is opened."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator, NamedTuple

from ..base import arguments, storage
from ..errors import Problem
from . import hardware
from .cluster_rules import parse_address
from .problems import as_warning, error, warning
from .settings import UNKNOWN, TpuSettings

_BUCKET_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")
_MAX_BUCKET_LABEL = 63  # The characters between two dots.
_IP_ADDRESS = re.compile(r"[0-9]+(\.[0-9]+){3}")
_THIS_MACHINE = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|\[::1?\]")
_COMMA_BEFORE_PATH = re.compile(r",(?=/|\w+://)")  # BERT's flags hold several paths, joined by commas.
_LOCAL_PATH_FIX = "Use a gs:// path. If every host mounts this folder, ignore this code."


class _PathSetting(NamedTuple):
    field: str
    path: str


def check_spelling(settings: TpuSettings) -> Iterator[Problem]:
    for field, path in _all_paths(settings):
        if path.startswith("gs://"):
            yield from _check_bucket_name(field, path)
            continue
        corrected = storage.meant_bucket(path)
        if corrected:
            rule = "TensorFlow treats a path as a bucket only if it starts with exactly 'gs://'"
            yield warning("bad-storage-path", field, path, rule, f"Use {corrected!r}.")


def _check_bucket_name(field: str, path: str) -> Iterator[Problem]:
    bucket = path[len("gs://") :].partition("/")[0]
    has_valid_labels = all(0 < len(label) <= _MAX_BUCKET_LABEL for label in bucket.split("."))
    fix = "Use gs://BUCKET/FOLDER with the bucket's real name; look for a variable that was not filled in."
    if _IP_ADDRESS.fullmatch(bucket):
        yield error("bad-storage-path", field, path, "the name of a bucket cannot be an IP address", fix)
    elif not _BUCKET_NAME.fullmatch(bucket) or not has_valid_labels:
        rule = (
            f"{bucket!r} is not a bucket name, which has 3 to 63 lower-case letters, digits, '-', '_' and '.', "
            "and a letter or digit at each end"
        )
        yield error("bad-storage-path", field, path, rule, fix)


def check_tpu_can_open_paths(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    """The TPU's hosts, not the client, read the input and read and write the checkpoints."""
    local_paths = [setting for setting in _all_paths(settings) if not storage.is_remote(setting.path)]
    has_remote_host = _has_remote_host(settings, mode)
    if has_remote_host is None and local_paths:
        fields = dict.fromkeys(setting.field for setting in local_paths)
        rule = f"it is unknown whether the TPU can open the local {', '.join(fields)}"
        yield warning("not-checked", "master", None, rule, "Pass the master, tpu_name or tpu_vm.")
    if not has_remote_host:
        return
    for field, path in local_paths:
        yield _local_path_problem(settings, mode, field, path)
    if settings.model_dir is None:
        rule = "unless TPUEstimator is given one, it becomes a temporary folder, which a remote TPU cannot open"
        yield warning("local-path", "model_dir", None, rule, "Use a gs:// path.")
    hub_cache = settings.environ.get("TFHUB_CACHE_DIR")
    if hub_cache and not storage.is_remote(hub_cache):
        rule = "a remote TPU cannot load TF-Hub modules from this machine"
        yield warning("local-path", "TFHUB_CACHE_DIR", hub_cache, rule, _LOCAL_PATH_FIX)


def _local_path_problem(settings: TpuSettings, mode: str, field: str, path: str) -> Problem:
    problem = error("local-path", field, path, "a remote TPU cannot open this machine's files", _LOCAL_PATH_FIX)
    if settings.tpu_vm:
        return as_warning(problem, "not a problem on a shared mount")
    if mode != "train" and field in ("model_dir", "warm_start_from"):
        return as_warning(problem, f"not a problem if {mode} takes its weights from elsewhere")
    return problem


def _has_remote_host(settings: TpuSettings, mode: str) -> bool | None:
    """Whether some host of the TPU is another machine, or None if that is unknown."""
    target = settings.master_for(mode).value
    if settings.tpu_vm:
        return _is_pod(settings)
    if target is UNKNOWN:
        if not settings.tpu_name:
            return None
        target = settings.tpu_name
    address = parse_address(target)
    host = target if address is None else address.host
    if not host or host == "local":
        return False
    return not _THIS_MACHINE.fullmatch(str(host))


def _is_pod(settings: TpuSettings) -> bool:
    system = hardware.likeliest_system(settings.tpu_type)
    if system is not None:
        return system.hosts > 1
    return any(tasks > 1 for tasks in settings.cluster.values())


def _all_paths(settings: TpuSettings) -> Iterator[_PathSetting]:
    for field, value in [("model_dir", settings.model_dir), *settings.paths.items()]:
        values = value if isinstance(value, (list, tuple)) else [value]
        for one_value in values:
            for path in _paths_in(field, one_value):
                yield _PathSetting(field, path)


def _paths_in(field: str, value: Any) -> list[str]:
    if not value or value is UNKNOWN:
        return []
    if not isinstance(value, (str, bytes, os.PathLike)):
        arguments.refuse(field, value, "not a path", "Pass a string, or a list of them.")
    return _COMMA_BEFORE_PATH.split(os.fsdecode(value))

"""Rules for paths. They judge the text alone: nothing is opened."""

from __future__ import annotations

import os
import re
from typing import Any, Iterator

from ..base import arguments, storage
from ..errors import Problem
from . import hardware
from .cluster_rules import address
from .problems import as_warning, error, warning
from .settings import UNKNOWN, TpuSettings

_BUCKET = re.compile(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]")
_THIS_MACHINE = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|\[::1?\]")
_MOVE = "Use a gs:// path. If every host mounts this folder, ignore this code."


def spelling(settings: TpuSettings) -> Iterator[Problem]:
    for field, path in _paths(settings):
        mistyped = storage.meant_bucket(path)
        if path.startswith("gs://"):
            yield from _bucket_name(field, path)
        elif mistyped:
            rule = "TensorFlow treats a path as a bucket only if it starts with exactly 'gs://'"
            yield warning("bad-storage-path", field, path, rule, f"Use {mistyped!r}.")


def reach(settings: TpuSettings, mode: str) -> Iterator[Problem]:
    """The TPU's hosts, not the client, read the input and read and write the checkpoints."""
    local = [(field, path) for field, path in _paths(settings) if not storage.is_remote(path)]
    remote = _is_remote(settings, mode)
    if remote is None and local:
        rule = f"it is unknown whether the TPU can open the local {', '.join(dict(local))}"
        yield warning("not-checked", "master", None, rule, "Pass the master, tpu_name or tpu_vm.")
    if not remote:
        return
    for field, path in local:
        problem = error("local-path", field, path, "a remote TPU cannot open this machine's files", _MOVE)
        if settings.tpu_vm:
            problem = as_warning(problem, "not a problem on a shared mount")
        elif mode != "train" and field in ("model_dir", "warm_start_from"):
            problem = as_warning(problem, f"not a problem if {mode} takes its weights from elsewhere")
        yield problem
    if settings.model_dir is None:
        rule = "unless TPUEstimator is given one, it becomes a temporary folder, which a remote TPU cannot open"
        yield warning("local-path", "model_dir", None, rule, "Use a gs:// path.")
    hub_cache = settings.environ.get("TFHUB_CACHE_DIR")
    if hub_cache and not storage.is_remote(hub_cache):
        rule = "a remote TPU cannot load TF-Hub modules from this machine"
        yield warning("local-path", "TFHUB_CACHE_DIR", hub_cache, rule, _MOVE)


def _is_remote(settings: TpuSettings, mode: str) -> bool | None:
    """Whether some host of the TPU is another machine, or None if that is unknown."""
    master = settings.master_for(mode)[1]
    if settings.tpu_vm:
        return _is_pod(settings)
    if master is UNKNOWN and not settings.tpu_name:
        return None
    target = settings.tpu_name if master is UNKNOWN else master
    host, _ = address(target) or (target, None)
    return bool(host) and host != "local" and not _THIS_MACHINE.fullmatch(str(host))


def _is_pod(settings: TpuSettings) -> bool:
    systems = hardware.systems(settings.tpu_type)
    return systems[0].hosts > 1 if systems else any(tasks > 1 for tasks in settings.cluster.values())


def _paths(settings: TpuSettings) -> Iterator[tuple[str, str]]:
    for field, value in [("model_dir", settings.model_dir), *settings.paths.items()]:
        for path in value if isinstance(value, (list, tuple)) else [value]:
            if path and path is not UNKNOWN:
                # BERT's flags hold several paths, joined by commas.
                yield from ((field, part) for part in re.split(r",(?=/|\w+://)", _text(field, path)))


def _text(field: str, path: Any) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        arguments.refuse(field, path, "not a path", "Pass a string, or a list of them.")
    return os.fsdecode(path)


def _bucket_name(field: str, path: str) -> Iterator[Problem]:
    bucket = path[len("gs://") :].partition("/")[0]
    labels = bucket.split(".")
    if re.fullmatch(r"[0-9]+(\.[0-9]+){3}", bucket):
        rule = "the name of a bucket cannot be an IP address"
    elif not _BUCKET.fullmatch(bucket) or not all(0 < len(label) <= 63 for label in labels):
        rule = (
            f"{bucket!r} is not a bucket name, which has 3 to 63 lower-case letters, digits, '-', '_' and '.', "
            "and a letter or digit at each end"
        )
    else:
        return
    fix = "Use gs://BUCKET/FOLDER with the bucket's real name; look for a variable that was not filled in."
    yield error("bad-storage-path", field, path, rule, fix)

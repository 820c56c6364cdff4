"""The stall reports in a model folder."""

from __future__ import annotations

import dataclasses
import os
import time
from typing import Iterable

from ..base import storage
from ..report import StallReport
from .checkpoints import latest_checkpoint

supervised_dir: str | None = None  # Under `robust-tpu run`, its --model-dir, which gets every report.


def save(report: StallReport, model_dir: storage.PathLike | None) -> None:
    """Add the last checkpoint to the report, and write it to `model_dir` and to the supervisor's folder."""
    now, nanoseconds = divmod(time.time_ns(), 10**9)  # Hosts stall together, and may have the same process id.
    name = f"stall-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{nanoseconds:09d}-{os.getpid()}.json"
    for folder in {
        storage.absolute(given).rstrip("/"): given for given in (model_dir, supervised_dir) if given
    }.values():
        checkpoint = latest_checkpoint(folder)
        report.last_checkpoint = report.last_checkpoint or (checkpoint.path if checkpoint else None)
        path = storage.join(folder, name)
        storage.write_bytes(path, dataclasses.replace(report, path=path).to_json().encode())
        report.path = report.path or path


def names(paths: Iterable[str]) -> set[str]:
    """The reports among a model folder's files."""
    return {path for path in paths if path.startswith("stall-") and path.endswith(".json")}

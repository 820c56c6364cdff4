"""Writing and reading the stall reports in a model folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import time
from typing import Iterable

from ..base import arguments, storage
from ..report import StallReport
from .checkpoints import latest_checkpoint
from .listing import Listing

supervised_dir: str | None = None  # Under `robust-tpu run`, its --model-dir, which gets every report.


def save(report: StallReport, model_dir: storage.PathLike | None) -> None:
    """Add the last checkpoint to the report, and write the report to `model_dir` and to the supervisor's folder."""
    name = _new_file_name()
    for folder in _distinct_folders([model_dir, supervised_dir]):
        checkpoint = latest_checkpoint(folder)
        if checkpoint is not None and not report.last_checkpoint:
            report.last_checkpoint = checkpoint.path
        path = storage.join(folder, name)
        storage.write_bytes(path, dataclasses.replace(report, path=path).to_json().encode())
        if not report.path:
            report.path = path


def names(paths: Iterable[str]) -> set[str]:
    """The reports among a model folder's files."""
    return {path for path in paths if path.startswith("stall-") and path.endswith(".json")}


def read_latest(model_dir: str, listing: Listing, count: int) -> list[StallReport]:
    """The `count` reports that were written last, newest first, without any that cannot be read."""
    newest_first = sorted(names(listing), key=lambda name: listing[name].written, reverse=True)
    reports = []
    for name in newest_first[:count]:
        with contextlib.suppress(OSError, TypeError, ValueError):
            stored = json.loads(storage.read_bytes(storage.join(model_dir, name)))
            reports.append(arguments.collect(StallReport, stored))
    return reports


def _new_file_name() -> str:
    """The name has nanoseconds, since hosts stall together and may have the same process id."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return f"stall-{timestamp}.{nanoseconds:09d}-{os.getpid()}.json"


def _distinct_folders(folders: Iterable[storage.PathLike | None]) -> list[storage.PathLike]:
    """Of two spellings of one folder, the later is kept."""
    by_absolute_path = {}
    for folder in folders:
        if folder:
            by_absolute_path[storage.absolute(folder).rstrip("/")] = folder
    return list(by_absolute_path.values())

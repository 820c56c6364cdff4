"""Saving a stall's report and handing it to the user's callback, without letting either hold up the error."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
from typing import Callable

from .. import storage
from ..blocking import call_with_deadline
from ..checkpoints import latest_checkpoint
from ..report import StallReport
from .options import Options

PATIENCE_SECONDS = 0.5  # How long the error waits for these errands.
LIMIT_SECONDS = 15.0  # How long the end of the process waits for each.

log = logging.getLogger("robust_tpu")


def report_path(model_dir: storage.PathLike) -> str:
    now = time.time()
    stamp = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}.{int(now % 1 * 1000):03d}"
    return storage.join(model_dir, f"stall-{stamp}-{os.getpid()}.json")


def publish(report: StallReport, options: Options) -> None:
    def errands() -> None:
        model_dir, on_stall = options.model_dir, options.on_stall
        if model_dir is not None:
            _attempt("find the last checkpoint", lambda: _add_checkpoint(report, model_dir))
            _attempt("save the stall report", lambda: _save(report, model_dir))
        if on_stall is not None:
            _attempt("call on_stall", lambda: on_stall(report))

    thread = threading.Thread(target=errands, name="robust_tpu report", daemon=False)
    thread.start()
    thread.join(PATIENCE_SECONDS)


def _add_checkpoint(report: StallReport, model_dir: storage.PathLike) -> None:
    checkpoint = latest_checkpoint(model_dir)
    if checkpoint is not None:
        report.last_checkpoint = checkpoint.path


def _save(report: StallReport, model_dir: storage.PathLike) -> None:
    path = report_path(model_dir)
    storage.write_bytes(path, dataclasses.replace(report, path=path).to_json().encode())
    report.path = path


def _attempt(what: str, errand: Callable[[], object]) -> None:
    try:
        call_with_deadline(errand, LIMIT_SECONDS, phase=what)
    except (Exception, SystemExit) as error:
        log.warning("robust_tpu could not %s: %s: %s", what, type(error).__name__, error)

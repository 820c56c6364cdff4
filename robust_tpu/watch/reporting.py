"""Saving a stall's report and handing it to the user's callback, without letting either hold up the error."""

from __future__ import annotations

import logging
import weakref
from typing import Callable

from ..base import threads
from ..base.blocking import call_with_deadline
from ..base.output import log_later, logs
from ..model_dir import reports
from ..report import StallReport
from .options import Options

WAIT_SECONDS = 0.5  # How long the error waits for the save and the callback.
LIMIT_SECONDS = 15.0  # How long the end of the process waits for each.

_under_way: weakref.WeakSet[threads.Thread] = weakref.WeakSet()


def start(report: StallReport, options: Options) -> None:
    def run() -> None:
        _attempt("save the stall report", lambda: reports.save(report, options.model_dir))
        _attempt("call on_stall", lambda: options.on_stall and options.on_stall(report))
        logs.flush(WAIT_SECONDS)

    log_later(logging.ERROR, "%s; likely cause: %s", report.headline, report.cause)
    thread = threads.Thread(target=run, name="robust_tpu report", daemon=False)
    thread.start()
    _under_way.add(thread)
    thread.join(WAIT_SECONDS)


def finish(report: StallReport) -> None:
    """Call this before `os._exit`. It also saves a report that no watchdog made, such as a build's."""
    for thread in list(_under_way):
        thread.join()
    if report.path is None:
        _attempt("save the stall report", lambda: reports.save(report, None))
    logs.flush(WAIT_SECONDS)


def _attempt(what: str, action: Callable[[], object]) -> None:
    try:
        call_with_deadline(action, LIMIT_SECONDS, phase=what)
    except (Exception, SystemExit) as error:
        log_later(logging.WARNING, "could not %s: %s: %s", what, type(error).__name__, error)

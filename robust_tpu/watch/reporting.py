"""A stall's report: building it, saving it and handing it to `on_stall`, without letting that hold up the error."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Callable

from ..base import causes, threads
from ..base.blocking import call_with_deadline
from ..base.output import log_later, logs
from ..base.storage import PathLike
from ..model_dir import reports
from ..report import StallReport
from . import diagnosis
from .options import Options
from .timers import IdleTime

_WAIT_SECONDS = 0.5  # How long the error waits for the save and the callback.
_LIMIT_SECONDS = 15.0  # How long the end of the process waits for each of the two.

_reporting_threads: weakref.WeakSet[threads.Thread] = weakref.WeakSet()


def build(reading: IdleTime, evidence: diagnosis.Evidence, usual_step_seconds: float | None) -> StallReport:
    """The report with the likely cause. If that is a tf.data thread, its stack comes first, and so is the one shown."""
    cause = diagnosis.likely_cause(evidence)
    stacks = evidence.stacks
    input_thread = diagnosis.input_thread(stacks)
    if input_thread and cause is causes.INPUT:
        stacks = {input_thread: stacks[input_thread], **stacks}
    return cause.report(*reading, stacks, details=evidence.details, usual_step_seconds=usual_step_seconds)


def start(report: StallReport, options: Options) -> None:
    """Log the report. Then save it and call `on_stall` on another thread, and wait a moment for that."""
    log_later(logging.ERROR, "%s; likely cause: %s", report.headline, report.cause)
    thread = threads.Thread(target=_store_and_call_back, args=(report, options), name="robust_tpu report", daemon=False)
    thread.start()
    _reporting_threads.add(thread)
    thread.join(_WAIT_SECONDS)


def finish(report: StallReport) -> None:
    """Wait for what `start` began. Call this before `os._exit`.

    It also saves a report that no watchdog made, such as a build's.
    """
    for thread in list(_reporting_threads):
        thread.join()
    if report.path is None:
        _store(report, None)
    logs.flush(_WAIT_SECONDS)


def _store_and_call_back(report: StallReport, options: Options) -> None:
    _store(report, options.model_dir)
    if options.on_stall:
        _try_to("call on_stall", functools.partial(options.on_stall, report))
    logs.flush(_WAIT_SECONDS)


def _store(report: StallReport, model_dir: PathLike | None) -> None:
    _try_to("save the stall report", lambda: reports.save(report, model_dir))


def _try_to(what: str, action: Callable[[], object]) -> None:
    """Call `action`, and only warn if it fails or blocks."""
    try:
        call_with_deadline(action, _LIMIT_SECONDS, phase=what)
    except (Exception, SystemExit) as error:
        log_later(logging.WARNING, "could not %s: %s: %s", what, type(error).__name__, error)

"""A setback is a failure that the exit code will not show. It stands until the interrupted work makes progress again.

The script may catch a stall of the automatic watch, or lose the thread that trains, and still exit with 0. Work is
named by a key: TRAINING for numbered steps, or else such a thing as the loop that made a call.
"""

from __future__ import annotations

import os
import threading
from typing import Hashable, Iterable

from ..base import failures, heartbeat
from ..base.messages import ErrorKind, Failure
from ..errors import EXIT_STALLED
from ..report import StallReport

TRAINING = "training"
_STEPS_THAT_PROVE_TRAINING = 3  # A script may report a last step number or two on its way out.


class Setbacks:
    """Reports this process's setback in its heartbeat, and withdraws it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.awaited: set[Hashable] = set()  # The work whose progress withdraws the setback. Empty if there is none.
        self._steps_since_setback = 0
        self._this_thread = threading.local()

    def report(self, failure: Failure, interrupted: Iterable[Hashable]) -> None:
        """Report a setback, until training or any of the `interrupted` work makes progress."""
        with heartbeat.lock:
            self.awaited = {TRAINING, *interrupted}
            self._steps_since_setback = 0
            heartbeat.report_setback(failure)

    def report_stall(self, report: StallReport, interrupted: Hashable) -> None:
        summary = failures.shorten(report.summary, failures.LINE_LIMIT)
        failure = Failure(summary, ErrorKind.TRANSIENT, exit_code=EXIT_STALLED, cause=report.code)
        self.report(failure, [interrupted])

    def note_progress(self, work: Hashable) -> None:
        """Withdraw the setback, if it awaits `work`."""
        if work in self.awaited:
            with heartbeat.lock:
                self.awaited = set()
                heartbeat.report_setback(None)

    def note_new_step(self) -> None:
        """The step number has changed, perhaps only for a last save."""
        self._steps_since_setback += 1
        if self._steps_since_setback >= _STEPS_THAT_PROVE_TRAINING:
            self.note_progress(TRAINING)

    def note_trainer(self, work: Hashable) -> None:
        """The current thread makes the steps of `work`."""
        self._this_thread.work = work

    def work_of_this_thread(self) -> Hashable:
        """None unless the current thread has trained."""
        return getattr(self._this_thread, "work", None)


setbacks = Setbacks()
os.register_at_fork(after_in_child=setbacks.forget)

"""A failure that the exit code will not show, and the progress that makes it good.

The script may catch a stall of the automatic watch, or lose the thread that trains, and still exit with 0. Progress is
named by the work that made it: TRAINING for numbered steps, or else such a key as the loop that made a call.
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
NEW_STEPS = 3  # A script may offer a last step number or two on its way out. This many are training.


class Setbacks:
    def __init__(self) -> None:
        self.awaited: set[Hashable] = set()  # The work whose progress withdraws the setback. Empty if there is none.
        self._new_steps = 0
        self._this_thread = threading.local()

    def report(self, failure: Failure, interrupted: Iterable[Hashable]) -> None:
        with heartbeat.lock:
            self.awaited, self._new_steps = {TRAINING, *interrupted}, 0
            heartbeat.report_setback(failure)

    def report_stall(self, report: StallReport, interrupted: Hashable) -> None:
        summary = failures.shorten(report.summary, failures.LINE_LIMIT)
        self.report(Failure(summary, ErrorKind.TRANSIENT, exit_code=EXIT_STALLED, cause=report.code), [interrupted])

    def note_progress(self, work: Hashable) -> None:
        if work in self.awaited:
            with heartbeat.lock:
                self.awaited = set()
                heartbeat.report_setback(None)

    def note_new_step(self) -> None:
        """The step number has changed, perhaps only for a last save."""
        self._new_steps += 1
        if self._new_steps >= NEW_STEPS:
            self.note_progress(TRAINING)

    def note_trainer(self, work: Hashable) -> None:
        """This thread makes the steps of `work`."""
        self._this_thread.work = work

    def work_of_this_thread(self) -> Hashable:
        """None unless it has trained."""
        return getattr(self._this_thread, "work", None)

    def forget(self) -> None:
        vars(self).update(vars(Setbacks()))


setbacks = Setbacks()
os.register_at_fork(after_in_child=setbacks.forget)

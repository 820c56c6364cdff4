"""Leaving alone a resume that reads and drops old batches for longer than the start-up timeout.

Such a loop makes no call that an adapter sees. So until the first step, a thread looks at the main one now and then.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time
from typing import TYPE_CHECKING

from ..base import heartbeat
from ..base.deadline import AwakeClock
from ..base.messages import PhaseKind
from ..base.stacks import read_frames
from ..model_dir import layouts, listing, reports
from ..model_dir.activity import OURS
from ..units import format_seconds
from . import requested
from .counting import Count, Counters, numbers_in

if TYPE_CHECKING:
    from .monitor import Monitor

MOST_TIMEOUTS = 10  # Skipping may take this many times the start-up timeout.
_LOOKS_A_TIMEOUT = 8
_QUIET_LOOKS = 3  # The stack is left alone until so many looks have found no progress.


class Lookout:
    def __init__(self) -> None:
        self._is_started = self._has_warned = False
        self._watch: Monitor | None = None
        self._clock = AwakeClock(max_gap=2.0)
        self._activity = 0
        self._files: listing.Listing | None = None

    def start(self, watch: Monitor | None = None) -> None:
        """Keep the automatic `watch` from stalling or, while there is none, the supervisor."""
        self._watch = watch
        if not self._is_started:
            self._is_started = True
            with contextlib.suppress(RuntimeError):  # Python is exiting.
                _thread.start_new_thread(self._run, ())

    def forget(self) -> None:
        vars(self).update(vars(Lookout()))

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # They are for the script's own threads.
        while not _has_stepped() and not requested.is_worker_process():
            with contextlib.suppress(Exception):  # The script may change what is being read.
                self._follow_a_wait()

    def _follow_a_wait(self) -> None:
        """Returns once there is progress of another kind."""
        counters, began, looks = Counters(), self._clock(), 0
        while True:
            self._stand_by()
            if _has_stepped() or not self._is_quiet():
                return
            looks, now = looks + 1, self._clock()
            if looks >= _QUIET_LOOKS:
                found = numbers_in(frame for frame, _ in read_frames().get(threading.main_thread().ident or 0, []))
                count = counters.nearing_an_end(found, now, due_at=began + MOST_TIMEOUTS * _timeout())
                if count is not None:
                    self._excuse(count, now - began)

    def _stand_by(self) -> None:
        began = self._clock()
        while self._clock() - began < _timeout() / _LOOKS_A_TIMEOUT:
            time.sleep(min(_timeout() / _LOOKS_A_TIMEOUT / 10, 1.0))

    def _is_quiet(self) -> bool:
        """Whether the script has made no progress of late, outside a step loop, with no watchdog of its own."""
        liveness, lifecycle = heartbeat.current().liveness, heartbeat.current().lifecycle
        if self._watch is not None and not self._watch.stopped:
            is_idle = self._watch.read().idle > _timeout() / _LOOKS_A_TIMEOUT / 2
            return is_idle and liveness.phase_kind is not PhaseKind.STEP
        activity, self._activity = self._activity, liveness.activity
        if liveness.phase is not None or liveness.activity != activity or lifecycle.waiting or lifecycle.held_by:
            return False
        return reports.supervised_dir is not None and not self._has_saved(reports.supervised_dir)

    def _has_saved(self, folder: str) -> bool:
        """A script whose steps cannot be observed shows by its checkpoints that it trains."""
        files = listing.list_folder(folder)
        saved = {path: files[path] for path in files if _may_be_a_checkpoint(path)}
        if self._files is None:
            self._files = saved
        return saved != self._files

    def _excuse(self, count: Count, waited: float) -> None:
        if self._watch is not None and not self._watch.stopped:
            self._watch.touch()
        else:
            heartbeat.report_liveness(active=True)
            self._activity = heartbeat.current().liveness.activity
        if not self._has_warned:
            self._has_warned = True
            _warn(count, waited)


def _has_stepped() -> bool:
    liveness = heartbeat.current().liveness
    return liveness.step != liveness.first_step


def _may_be_a_checkpoint(path: str) -> bool:
    return not (OURS.search(path) or layouts.is_document(path) or path.endswith("/"))


def _timeout() -> float:
    return requested.options.startup_timeout if requested.options else float("inf")


def _warn(count: Count, waited: float) -> None:
    from ..base.output import log, logs  # Importing logging takes a while.

    name, function, file = count.variable
    warning = (
        f"no step for {format_seconds(waited)}, but a loop is advancing, as when a resume is skipping old batches: "
        f"`{name}` is at {count.value} in {function} ({file}). It may go on for "
        f"{format_seconds(MOST_TIMEOUTS * _timeout())} in all. To resume faster, start the input at the saved step."
    )
    logs.put(log.warning, "%s", warning)


lookout = Lookout()
os.register_at_fork(after_in_child=lookout.forget)

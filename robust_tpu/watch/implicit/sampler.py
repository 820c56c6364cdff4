"""How a step's time divides between input, the devices and the host, from where its thread is found."""

from __future__ import annotations

import _thread
import collections
import contextlib
import random
import signal
import sys
import time
from types import FrameType
from typing import Callable

from ...base import heartbeat
from ...base.messages import Occupation
from ...base.stacks import describe, thread_stacks
from .. import diagnosis
from ..monitor import Monitor
from . import places
from .counters import CallCounters
from .iterator_gaps import IteratorGaps

_CLOSE_SECONDS = 60.0  # For so long after the first step, samples are taken often, so that a short run's shares hold.
_FEW_CALLS = 10
_RECENT_SECONDS = 5  # The share of waiting for the devices covers this long.
_STILL_SECONDS = 0.5


class Sampler:
    """Runs on a thread of its own until the monitor stops. `find_step()` gives the frames of a step, if one runs."""

    def __init__(self, monitor: Monitor, counters: CallCounters, find_step: Callable[[], list[FrameType]]) -> None:
        self._monitor, self._counters, self._find_step = monitor, counters, find_step
        self._chance = random.Random()  # Regular samples could keep time with the steps.
        self._gaps = IteratorGaps()
        self._calls, self._still_for, self._sampled = counters.calls, 0.0, 0.0
        self._waited = self._observed = 0.0  # In the current second.
        self._wait_shares: collections.deque[float] = collections.deque(maxlen=_RECENT_SECONDS)
        with contextlib.suppress(RuntimeError):  # Python is exiting.
            _thread.start_new_thread(self._run, ())

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # They are for the script's own threads.
        calls = 0
        while not self._monitor.stopped and not sys.is_finalizing():
            seconds = self._stand_by(calls)
            calls, self._calls = self._counters.calls - self._calls, self._counters.calls
            self._still_for = 0.0 if calls else self._still_for + seconds
            with contextlib.suppress(Exception):  # The script may change what is being read.
                self._sample(self._find_step(), seconds)

    def _stand_by(self, calls: int) -> float:
        """Samples are rarer where they would slow a fast loop."""
        if self._sampled < _CLOSE_SECONDS:
            usual = 0.025 if calls < _FEW_CALLS and self._still_for < _RECENT_SECONDS else 0.1
        else:
            usual = 0.5 if calls else 0.1
        began = self._monitor.clock()
        time.sleep(usual * self._chance.uniform(0.5, 1.5))
        return self._monitor.clock() - began

    def _sample(self, frames: list[FrameType], seconds: float) -> None:
        occupation = self._occupation(frames) if frames else None
        lasting = occupation if self._still_for > _STILL_SECONDS else None
        if lasting != heartbeat.current().liveness.occupation:
            heartbeat.report_liveness(occupation=lasting)
        if frames:
            self._sampled += seconds
            self._count_input(frames, occupation is Occupation.INPUT, seconds)
            self._count_waiting(occupation is Occupation.DEVICES, seconds)

    def _occupation(self, frames: list[FrameType]) -> Occupation:
        counters = self._counters
        if self._still_for and places.in_tensorflow(frames):  # tf.data's threads may tell why it waits.
            stacks = thread_stacks(counters.owner)
        else:
            stacks = {"": [describe(frame, frame.f_lineno) for frame in frames]}
        if diagnosis.awaits_input(stacks) or places.takes_input(frames, counters.loops):
            return Occupation.INPUT
        if counters.loops.is_at_site(frames[-1]) or diagnosis.awaits_devices(next(iter(stacks.values()))):
            return Occupation.DEVICES
        return Occupation.HOST

    def _count_input(self, frames: list[FrameType], reads: bool, seconds: float) -> None:
        """A stack does not show the wait of a compiled function that takes its own batches."""
        pace = self._monitor.pace
        measured = self._gaps.measure(frames) if places.in_tensorflow(frames) else None
        if measured is not None:
            pace.add_input_wait(*measured)
        elif not self._gaps.is_measuring:
            pace.add_input_wait(seconds * reads, out_of=seconds)
        pace.sees_input = self._gaps.is_measuring or not self._gaps.has_met_one

    def _count_waiting(self, waits: bool, seconds: float) -> None:
        self._waited += seconds * waits
        self._observed += seconds
        if self._observed < 1:
            return
        self._wait_shares.append(self._waited / self._observed)
        self._waited = self._observed = 0.0
        if len(self._wait_shares) == _RECENT_SECONDS:
            heartbeat.report_liveness(wait_share=round(sum(self._wait_shares) / _RECENT_SECONDS, 3))

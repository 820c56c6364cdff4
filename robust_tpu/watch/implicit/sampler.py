"""A sampling profiler that measures how a step's time divides between input, the devices and the host."""

from __future__ import annotations

import collections
import contextlib
import random
import sys
import time
from types import FrameType
from typing import Callable

from ...base import heartbeat, threads
from ...base.messages import Occupation
from ...base.stacks import thread_stacks
from .. import diagnosis
from ..monitor import Monitor
from . import places
from .counters import CallCounters
from .iterator_gaps import IteratorGaps

# The mean seconds between two samples.
_SHORT_INTERVAL = 0.025
_USUAL_INTERVAL = 0.1
_LONG_INTERVAL = 0.5

_EARLY_SECONDS = 60.0  # For so long after the first step, samples are taken often, so that a short run's shares hold.
_FAST_LOOP_CALLS = 10  # A loop that makes this many calls between two samples is fast.
_RECENT_SECONDS = 5  # The share of waiting for the devices covers this long.
_LONG_WAIT_SECONDS = 0.5  # After so long without a call, the heartbeat says what the step is waiting for.


class Sampler:
    """Samples the owner's stack, on a thread of its own, until the monitor stops.

    `read_step_frames()` returns the owner's frames while it is in an ordinary step, and otherwise none.
    """

    def __init__(
        self, monitor: Monitor, counters: CallCounters, read_step_frames: Callable[[], list[FrameType]]
    ) -> None:
        self._monitor = monitor
        self._counters = counters
        self._read_step_frames = read_step_frames
        self._random = random.Random()
        self._iterator_gaps = IteratorGaps()

        self._seen_calls = counters.calls
        self._new_calls = 0  # Between the last two samples.
        self._seconds_without_call = 0.0
        self._seconds_in_steps = 0.0

        # The wait for the devices is summed up in windows of a second.
        self._window_seconds = 0.0
        self._window_wait = 0.0
        self._recent_wait_shares: collections.deque[float] = collections.deque(maxlen=_RECENT_SECONDS)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python is exiting.
            threads.start_unlisted(self._run)

    def _run(self) -> None:
        threads.block_signals()
        while not self._monitor.stopped and not sys.is_finalizing():
            seconds = self._stand_by()
            self._count_calls(seconds)
            with contextlib.suppress(Exception):  # The script may change what is being read.
                self._sample(self._read_step_frames(), seconds)

    def _stand_by(self) -> float:
        """Sleep until the next sample is due. Returns how long that took."""
        jitter = self._random.uniform(0.5, 1.5)  # Regular samples could keep time with the steps.
        interval = self._mean_interval() * jitter
        began = self._monitor.clock()
        time.sleep(interval)
        return self._monitor.clock() - began

    def _mean_interval(self) -> float:
        """Samples are rarer where they would slow a fast loop."""
        if self._seconds_in_steps >= _EARLY_SECONDS:
            return _LONG_INTERVAL if self._new_calls else _USUAL_INTERVAL
        if self._new_calls < _FAST_LOOP_CALLS and self._seconds_without_call < _RECENT_SECONDS:
            return _SHORT_INTERVAL
        return _USUAL_INTERVAL

    def _count_calls(self, seconds: float) -> None:
        calls = self._counters.calls
        self._new_calls = calls - self._seen_calls
        self._seen_calls = calls
        if self._new_calls:
            self._seconds_without_call = 0.0
        else:
            self._seconds_without_call += seconds

    def _sample(self, frames: list[FrameType], seconds: float) -> None:
        """Charge the `seconds` since the last sample to what the step with these frames is doing now."""
        if not frames:
            _report_occupation(None)
            return
        occupation = self._occupation(frames)
        if self._seconds_without_call > _LONG_WAIT_SECONDS:
            _report_occupation(occupation)
        else:
            _report_occupation(None)
        self._seconds_in_steps += seconds
        self._count_input_wait(frames, occupation, seconds)
        self._count_device_wait(occupation, seconds)

    def _occupation(self, frames: list[FrameType]) -> Occupation:
        loops = self._counters.loops
        if self._seconds_without_call and places.in_tensorflow(frames):  # tf.data's threads may tell why it waits.
            stacks = thread_stacks(self._counters.owner)
        else:
            stacks = {"owner": places.describe_all(frames)}
        if diagnosis.awaits_input(stacks) or places.awaits_batch(frames, loops):
            return Occupation.INPUT
        owner_stack = next(iter(stacks.values()))
        if loops.is_at_jax_call_site(frames[-1]) or diagnosis.awaits_devices(owner_stack):
            return Occupation.DEVICES
        return Occupation.HOST

    def _count_input_wait(self, frames: list[FrameType], occupation: Occupation, seconds: float) -> None:
        """A stack does not show the wait of a tf.function that takes its own batches, so tf.data is asked for that."""
        pace = self._monitor.pace
        gaps = self._iterator_gaps
        measured = gaps.measure(frames) if places.in_tensorflow(frames) else None
        if measured is not None:
            pace.add_input_wait(measured.waited, out_of=measured.out_of)
        elif not gaps.is_measuring:
            waited = seconds if occupation is Occupation.INPUT else 0.0
            pace.add_input_wait(waited, out_of=seconds)
        pace.sees_input = gaps.is_measuring or not gaps.has_seen_iterator

    def _count_device_wait(self, occupation: Occupation, seconds: float) -> None:
        self._window_seconds += seconds
        if occupation is Occupation.DEVICES:
            self._window_wait += seconds
        if self._window_seconds < 1:
            return
        self._recent_wait_shares.append(self._window_wait / self._window_seconds)
        self._window_seconds = 0.0
        self._window_wait = 0.0
        if len(self._recent_wait_shares) == _RECENT_SECONDS:
            mean_share = sum(self._recent_wait_shares) / _RECENT_SECONDS
            heartbeat.report_liveness(wait_share=round(mean_share, 3))


def _report_occupation(occupation: Occupation | None) -> None:
    if occupation != heartbeat.current().liveness.occupation:
        heartbeat.report_liveness(occupation=occupation)

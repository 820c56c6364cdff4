"""On each of the monitor's ticks, tells it what the script has done since the last one, and where it is."""

from __future__ import annotations

import logging
import sys
import threading
from types import FrameType
from typing import Hashable

from ...base import heartbeat
from ...base.output import log_later
from ...base.stacks import read_frames
from ...model_dir import reports
from .. import diagnosis, monitor, requested
from ..libraries import Libraries
from ..options import Options
from ..skipping import lookout
from ..timers import Calls, Place
from . import places
from .counters import ANY_STEP_LOOP, CallCounters
from .sampler import Sampler

_DISARM_SECONDS = 1.0
_TICKS_A_LOOK = 5  # While every tick finds new steps, only every fifth inspects the stack.


class Watch(monitor.Adapter):
    """The implicit watchdog, from when it is armed until it is disarmed."""

    def __init__(self, counters: CallCounters, options: Options) -> None:
        self._counters = counters
        self._calls, self._calls_elsewhere, self._repeats = counters.calls, counters.calls_elsewhere, counters.repeats
        self._others_called_last = False
        self._place = Place("startup")
        self._advancing_ticks = 0
        self._monitor = monitor.Monitor(options, Libraries(), owner=counters.owner, automatic=True)
        self._monitor.carry_on(counters.step, counters.longest_turns)
        self._monitor.attach(self)
        lookout.start(self._monitor)
        Sampler(self._monitor, counters, self._frames_in_a_step)

    def close(self) -> None:
        self.publish_step()
        self._monitor.stop()

    def is_running(self) -> bool:
        counters = self._counters
        has_repeated = counters.repeats != self._repeats
        has_stepped = self.publish_step()
        has_called = counters.calls != self._calls and not has_repeated
        if self._is_time_to_look(has_stepped or has_called):
            self._look()
        self._count_calls_in_steps()
        calls = Calls(*self._take_calls(), has_repeated, has_stepped, is_endless=counters.endless is not None)
        self._monitor.observe(counters.owner, self._place, calls)
        if counters.armed is self and (len(monitor.running) > 1 or self._is_left_to_others()):
            counters.armed = None
        return counters.armed is self

    def publish_step(self) -> bool:
        """Whether the step has changed."""
        step, repeats = self._counters.step, self._counters.repeats
        has_changed = step != self._monitor.timers.step
        if has_changed or repeats > self._repeats:
            self._monitor.beat(step, max(repeats - self._repeats, 1))
        self._repeats = repeats
        return has_changed

    def awaits_input(self) -> bool:
        return places.takes_input(self._frames(), self._counters.loops)

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        evidence.endless = self._counters.endless is not None
        evidence.blocked_on_input |= self.awaits_input()
        evidence.work = self._interrupted_work()

    def _interrupted_work(self) -> Hashable:
        """The loop whose further calls would show that the script has got over a stall."""
        counters, loops = self._counters, self._counters.loops
        stalled = [loop for loop in loops.around(reversed(self._frames())) if loop in loops.found]
        if counters.has_own_steps:
            return next((loop for loop in stalled if loop in loops.reporting), None)
        return stalled[-1] if stalled else ANY_STEP_LOOP

    def _frames(self) -> list[FrameType]:
        """The owner's, the outermost first."""
        owner = self._counters.owner
        return [frame for frame, _ in reversed(read_frames(owner).get(owner, []))]

    def _is_time_to_look(self, has_moved: bool) -> bool:
        self._advancing_ticks += 1
        if not (has_moved and self._place.is_step):
            self._advancing_ticks = 0
        return self._advancing_ticks <= _TICKS_A_LOOK or self._advancing_ticks % _TICKS_A_LOOK == 0

    def _look(self) -> None:
        counters, frames, now = self._counters, self._frames(), self._monitor.clock()
        if not frames:  # The thread that trained has ended.
            counters.owner = threading.main_thread().ident or 0
        if not any(frame.f_code is counters.endless for frame in frames):
            counters.endless = None
        if counters.endless is None:
            self._place = places.locate(frames, counters)
        else:
            self._place = Place(diagnosis.EVALUATION, is_rare=True)
        counters.allow_lookups(self._place.step_loop if self._place.is_step else None)
        if self._place.is_step:
            self._warn_of_unmade_checks(now)

    def _take_calls(self) -> tuple[bool, bool]:
        """Whether the owner has made calls since the last tick, and whether other threads have."""
        calls, calls_elsewhere = self._counters.calls, self._counters.calls_elsewhere
        by_owner, by_others = calls != self._calls, calls_elsewhere != self._calls_elsewhere
        self._calls, self._calls_elsewhere = calls, calls_elsewhere
        if by_owner or by_others:
            self._others_called_last = not by_owner
        has_computed = self._take_computed()
        if self._others_called_last:  # The computations may be theirs.
            return False, by_others or has_computed
        return by_owner or has_computed, by_others

    def _take_computed(self) -> bool:
        """JAX returns before the device is done, so a loop that then reads a result waits for many steps."""
        results, has_computed = self._counters.in_flight, False
        while results and (results[0].is_deleted() or results[0].is_ready()):
            results.popleft()
            has_computed = True
        return has_computed

    def _count_calls_in_steps(self) -> None:
        counters = self._counters
        if counters.step is None and self._place.is_step and counters.calls != self._calls:
            counters.calls_in_steps += counters.calls - self._calls
            heartbeat.report_liveness(calls=counters.calls_in_steps)

    def _frames_in_a_step(self) -> list[FrameType]:
        return self._frames() if self._place.is_step else []

    def _warn_of_unmade_checks(self, now: float) -> None:
        if now > self._monitor.options.report_every:
            for warning in requested.new_warnings():
                log_later(logging.WARNING, "%s", warning)

    def _is_left_to_others(self) -> bool:
        """The script's own work gets no deadline here under a supervisor, at a prompt or with unobserved steps."""
        if self._place.phase != places.OWN_WORK or self._monitor.read().idle <= _DISARM_SECONDS:
            return False
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        is_observed = requested.all_adapters_installed and not requested.uses_sessions
        return bool(reports.supervised_dir) or is_interactive or not is_observed

"""The monitor's side of the implicit watchdog: on each tick, it reports where the script is and what it has done.

It reports only facts. The monitor's `Timers` decide which deadline holds, and whether it has passed.
"""

from __future__ import annotations

import logging
import sys
from types import FrameType
from typing import Hashable

from ...base import heartbeat
from ...base.output import log_later
from ...base.stacks import read_frames
from ...model_dir import reports
from .. import diagnosis, monitor, requested
from ..inferred_deadline import Calls, Place
from ..libraries import Libraries
from ..options import Options
from ..skipping import skip_detector
from . import places
from .counters import CallCounters, main_thread_id
from .sampler import Sampler

ANY_STEP_LOOP = "any step loop"  # For `setbacks`: the work that a stall outside every step loop has interrupted.
_IDLE_SECONDS_TO_DISARM = 1.0
_TICKS_PER_STACK_READ = 5  # While every tick finds new steps, only every fifth reads the stack.


class Inspector(monitor.Adapter):
    """Exists from when the implicit watchdog is armed until it is disarmed. Creating it starts a monitor."""

    def __init__(self, counters: CallCounters, options: Options) -> None:
        self._counters = counters
        self._place = Place("startup")  # Where the owner was last found.
        self._ticks_in_healthy_steps = 0
        self._non_owner_called_last = False

        # The counters' values at the last tick.
        self._seen_calls = counters.calls
        self._seen_non_owner_calls = counters.non_owner_calls
        self._seen_repeated_beats = counters.repeated_beats

        self._monitor = monitor.Monitor(options, Libraries(), owner=counters.owner, automatic=True)
        self._monitor.carry_on(counters.step, counters.longest_iterations)
        self._monitor.attach(self)
        skip_detector.start(self._monitor)
        Sampler(self._monitor, counters, self._frames_of_running_step).start()

    def close(self) -> None:
        self.publish_step()
        self._monitor.stop()

    def publish_step(self) -> bool:
        """Tell the monitor of a new step, or of repeats of the last one. Returns whether the step has changed."""
        step = self._counters.step
        repeated_beats = self._counters.repeated_beats
        new_repeats = repeated_beats - self._seen_repeated_beats
        has_changed = step != self._monitor.timers.step
        if has_changed or new_repeats > 0:
            self._monitor.beat(step, max(new_repeats, 1))
        self._seen_repeated_beats = repeated_beats
        return has_changed

    # What the monitor calls

    def on_tick(self) -> None:
        """Report to the monitor what has happened since the last tick, and disarm if no deadline should hold."""
        counters = self._counters
        has_repeated = counters.repeated_beats != self._seen_repeated_beats
        has_stepped = self.publish_step()
        has_called = counters.calls != self._seen_calls and not has_repeated

        if self._place.is_step and (has_stepped or has_called):
            self._ticks_in_healthy_steps += 1
        else:
            self._ticks_in_healthy_steps = 0
        if self._should_read_stack():
            self._update_place()

        self._report_calls_in_steps()
        calls = self._collect_calls(has_repeated, has_stepped)
        self._monitor.observe(counters.owner, self._place, calls)
        if counters.armed is self and self._should_disarm():
            counters.armed = None

    def is_running(self) -> bool:
        return self._counters.armed is self

    def awaits_input(self) -> bool:
        return places.awaits_batch(self._owner_frames(), self._counters.loops)

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        evidence.endless = self._counters.endless_evaluation is not None
        evidence.blocked_on_input |= self.awaits_input()
        evidence.work = self._interrupted_work()

    # Where the owner is

    def _owner_frames(self) -> list[FrameType]:
        """The outermost comes first. Empty if the owner has ended."""
        owner = self._counters.owner
        entries = read_frames(owner).get(owner, [])
        return [frame for frame, _ in reversed(entries)]

    def _frames_of_running_step(self) -> list[FrameType]:
        """The owner's frames if it is in an ordinary step, and otherwise none."""
        if not self._place.is_step:
            return []
        return self._owner_frames()

    def _should_read_stack(self) -> bool:
        ticks = self._ticks_in_healthy_steps
        return ticks <= _TICKS_PER_STACK_READ or ticks % _TICKS_PER_STACK_READ == 0

    def _update_place(self) -> None:
        """Locate the owner by its stack, and let its next calls be traced to their loops."""
        counters = self._counters
        frames = self._owner_frames()
        now = self._monitor.clock()
        if not frames:  # The thread that trained has ended.
            counters.owner = main_thread_id()
        if not any(frame.f_code is counters.endless_evaluation for frame in frames):
            counters.endless_evaluation = None

        if counters.endless_evaluation is None:
            self._place = places.locate(frames, counters)
        else:
            self._place = Place(diagnosis.EVALUATION, is_rare=True)

        if not self._place.is_step:
            counters.allow_searches(None)
            return
        counters.allow_searches(self._place.step_loop)
        if now > self._monitor.options.report_every:  # Training is well under way.
            for warning in requested.take_unchecked_warnings():
                log_later(logging.WARNING, "%s", warning)

    def _interrupted_work(self) -> Hashable:
        """The loop whose further calls would show that the script has got over a stall."""
        loops = self._counters.loops
        enclosing = loops.around(reversed(self._owner_frames()))
        step_loops = [loop for loop in enclosing if loop in loops.step_loops]  # The innermost comes first.
        if self._counters.has_training_steps:
            for loop in step_loops:
                if loop in loops.reporting:
                    return loop
            return None  # Only a new step number will show it.
        if step_loops:
            return step_loops[-1]
        return ANY_STEP_LOOP

    # What the script has done

    def _report_calls_in_steps(self) -> None:
        """Where steps have no numbers, the heartbeat carries the number of calls that step loops have made."""
        counters = self._counters
        new_calls = counters.calls - self._seen_calls
        if new_calls and counters.step is None and self._place.is_step:
            counters.calls_in_steps += new_calls
            heartbeat.report_liveness(calls=counters.calls_in_steps)

    def _collect_calls(self, has_repeated: bool, has_stepped: bool) -> Calls:
        """Which threads have made calls since the last tick. Those calls then count as seen."""
        counters = self._counters
        calls = counters.calls
        non_owner_calls = counters.non_owner_calls
        by_owner = calls != self._seen_calls
        by_others = non_owner_calls != self._seen_non_owner_calls
        self._seen_calls = calls
        self._seen_non_owner_calls = non_owner_calls

        if by_owner or by_others:
            self._non_owner_called_last = not by_owner
        if self._drop_finished_computations():  # That counts as a call of the thread that called last.
            if self._non_owner_called_last:
                by_others = True
            else:
                by_owner = True
        return Calls(by_owner, by_others, has_repeated, has_stepped, is_endless=counters.endless_evaluation is not None)

    def _drop_finished_computations(self) -> bool:
        """Returns whether the device has finished any since the last tick.

        JAX returns before the device is done. A loop that then reads a result waits for many steps and makes no call.
        """
        in_flight = self._counters.in_flight
        has_finished_any = False
        while in_flight and (in_flight[0].is_deleted() or in_flight[0].is_ready()):
            in_flight.popleft()
            has_finished_any = True
        return has_finished_any

    def _should_disarm(self) -> bool:
        if len(monitor.running) > 1:  # The script has armed a watchdog of its own.
            return True
        if self._place.phase != places.OWN_WORK or self._monitor.read().idle <= _IDLE_SECONDS_TO_DISARM:
            return False
        # The script is doing work of its own, outside any step loop. That gets no deadline here if a supervisor
        # watches it, if it may be waiting at a prompt, or if it may be making steps that no adapter sees.
        is_supervised = bool(reports.supervised_dir)
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        may_miss_steps = requested.uses_sessions or not requested.all_adapters_installed
        return is_supervised or is_interactive or may_miss_steps

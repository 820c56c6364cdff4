"""On each of the monitor's ticks, turns the call counters into heartbeats and chooses the deadline from the stack."""

from __future__ import annotations

import collections
import logging
import os
import sys
import threading
from types import FrameType

from ...base import causes, heartbeat
from ...base.output import log_later
from ...base.stacks import describe, read_frames, thread_stacks
from ...model_dir import reports
from ...watch import diagnosis, monitor
from ...watch.options import GRACE, Options
from ...watch.timers import GROWTH, STEP
from .. import requested
from ..evidence import Libraries
from .call_sites import Loop, awaits_next_item, is_generator
from .counters import CALLS_A_TICK, CALLS_IN_A_LOOP, CallCounters

OWN_WORK, FIRST_STEPS = "script", "first steps"
_DISARM_SECONDS = 1.0
_SAMPLES = 50  # For the share of a step that goes into waiting.
_TICKS_A_LOOK = 5  # While every tick finds new steps, only every fifth inspects the stack.


class Watch(monitor.Adapter):
    """The implicit watchdog, from when it is armed until it is disarmed."""

    def __init__(self, counters: CallCounters, options: Options) -> None:
        self._counters = counters
        self._calls, self._calls_elsewhere, self._repeats = counters.calls, counters.calls_elsewhere, counters.repeats
        self._waited: dict[Loop, float] = collections.defaultdict(float)  # Since the last call, outside slow phases.
        self._others_are_busy = False
        self._waits: list[bool] = []
        self._stalled_in: str | None = None  # On its way out, the script may well wait for the same thing again.
        self._ticked_at = self._looked_at = self._moved_at = 0.0
        self._last_phase, self._last_timeout, self._advancing_ticks = "startup", options.startup_timeout, 0
        self._monitor = monitor.Monitor(options, Libraries(), owner=counters.owner)
        self._monitor.timers.step = counters.step
        self._monitor.attach(self)

    def close(self) -> None:
        self.publish_step()
        self._monitor.stop()

    def is_running(self) -> bool:
        counters, now = self._counters, self._monitor.clock()
        has_moved = counters.step != self._monitor.timers.step or (
            counters.calls != self._calls and not counters.repeats
        )
        self._advancing_ticks = self._advancing_ticks + 1 if has_moved and self._last_phase == STEP else 0
        if self._advancing_ticks > _TICKS_A_LOOK and self._advancing_ticks % _TICKS_A_LOOK:
            self._consume_progress(STEP, None)
            self._restart(now)
            self._monitor.expect(STEP, self._last_timeout)
        else:
            self._look(now)
        self._ticked_at = now
        is_unbounded = self._last_phase == OWN_WORK and not self._bounds_own_work()
        if counters.armed is self and (
            len(monitor.running) > 1 or (is_unbounded and now - self._moved_at > _DISARM_SECONDS)
        ):
            counters.armed = None
        return counters.armed is self

    def _look(self, now: float) -> None:
        counters = self._counters
        self._monitor.owner = counters.owner
        frames = read_frames(counters.owner).get(counters.owner, [])
        if not frames:  # The thread that trained has ended.
            counters.owner = threading.main_thread().ident or 0
        loops = counters.loops.around(frame for frame, _ in frames)
        step_loop = next((loop for loop in loops if loop in counters.loops.found), None)
        phase = self._last_phase = self._phase(frames, loops)
        counters.stacks_left = counters.steps_left = CALLS_IN_A_LOOP if phase == STEP else CALLS_A_TICK
        if phase == STEP:
            self._sample_step(frames, now - self._looked_at)
            self._warn_of_unmade_checks(now)
        if self._consume_progress(phase, step_loop):
            self._restart(now)
        elif phase in (STEP, FIRST_STEPS, "input"):
            for loop in loops:
                self._waited[loop] += now - self._ticked_at
        self._looked_at, self._last_timeout = now, self._timeout(phase, step_loop, now - self._moved_at)
        self._monitor.expect(phase, min(self._last_timeout, GRACE) if phase == self._stalled_in else self._last_timeout)

    def _warn_of_unmade_checks(self, now: float) -> None:
        for warning in requested.new_warnings() if now > self._monitor.options.report_every else ():
            log_later(logging.WARNING, "%s", warning)

    def awaits_input(self) -> bool:
        owner = self._counters.owner
        return self._takes_input([frame for frame, _ in read_frames(owner).get(owner, [])])

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        self._stalled_in = evidence.phase
        self._waited.clear()  # A stall stretches no deadline.
        evidence.endless = self._counters.endless is not None
        evidence.blocked_on_input |= self.awaits_input()

    def _phase(self, frames: list[tuple[FrameType, int]], loops: list[Loop]) -> str:
        counters = self._counters
        if not any(frame.f_code is counters.endless for frame, _ in frames):
            counters.endless = None
        if counters.endless is not None:
            return diagnosis.EVALUATION
        in_loop = [bool(counters.loops.found.intersection(counters.loops.around([frame]))) for frame, _ in frames]
        inner = frames[: in_loop.index(True) + 1] if any(in_loop) else frames  # The loop's callers say nothing of it.
        stack = [describe(*entry) for entry in reversed(inner)]
        slow = diagnosis.slow_phase(stack) or (
            diagnosis.COMPILATION if counters.tracing and _in_library(frames) else None
        )
        if slow is not None:
            return slow
        if any(in_loop):
            return STEP
        if counters.loops.calling.intersection(loops):
            return FIRST_STEPS
        requested.uses_sessions |= any(frame.file.endswith("client/session.py") for frame in stack)
        cause = diagnosis.cause_in(stack)
        return "input" if cause is causes.INPUT else "startup" if cause else OWN_WORK

    def _sample_step(self, frames: list[tuple[FrameType, int]], seconds: float) -> None:
        """Over many ticks, where the thread is found tells how a step's time divides."""
        is_blocked = self._counters.calls == self._calls and _in_library(frames)  # Then tf.data's threads may tell why.
        stacks = thread_stacks(self._counters.owner) if is_blocked else {"": [describe(*f) for f in frames[::-1]]}
        reads = diagnosis.awaits_input(stacks) or self._takes_input([frame for frame, _ in frames])
        at_site = self._counters.loops.is_at_site(frames[0][0])
        self._monitor.pace.add_input_wait(seconds * reads, out_of=seconds)
        self._waits.append(not reads and (at_site or diagnosis.awaits_devices(next(iter(stacks.values())))))
        if len(self._waits) == _SAMPLES:
            heartbeat.update(wait_share=sum(self._waits) / _SAMPLES)
            del self._waits[: _SAMPLES // 5]

    def _consume_progress(self, phase: str, loop: Loop | None) -> bool:
        """Whether there was progress since the last call. Other threads' calls only extend a step loop's deadline."""
        counters, calls, elsewhere = self._counters, self._calls, self._calls_elsewhere
        self._calls, self._calls_elsewhere = counters.calls, counters.calls_elsewhere
        others_called = self._calls_elsewhere != elsewhere
        self._others_are_busy |= others_called and self._monitor.clock() - self._moved_at > _DISARM_SECONDS
        computed = self._count_computed()
        has_repeated = counters.repeats > self._repeats
        if self.publish_step():
            return True
        stands_still = has_repeated or (counters.repeats and loop == counters.repeating_in)
        if stands_still or counters.endless is not None:
            return False
        return self._calls != calls or computed > 0 or (others_called and phase != STEP)

    def _count_computed(self) -> int:
        """JAX returns before the device is done, so a loop that then reads a result waits for many steps."""
        results, count = self._counters.in_flight, 0
        while results and (results[0].is_deleted() or results[0].is_ready()):
            results.popleft()
            count += 1
        return count

    def publish_step(self) -> bool:
        """Whether the step has changed."""
        step, repeats = self._counters.step, self._counters.repeats
        has_changed = step != self._monitor.timers.step
        if has_changed or repeats > self._repeats:
            self._monitor.beat(step, max(repeats - self._repeats, 1))
        self._repeats = repeats
        return has_changed

    def _restart(self, now: float) -> None:
        longest = self._counters.longest_wait
        longest.update({loop: max(seconds, longest[loop]) for loop, seconds in self._waited.items()})
        self._waited.clear()
        self._moved_at, self._others_are_busy, self._stalled_in = now, False, None
        self._monitor.advance()

    def _timeout(self, phase: str, loop: Loop | None, idle: float) -> float:
        """In a step loop, only the time in that loop and outside slow phases uses up the step deadline."""
        options, counters = self._monitor.options, self._counters
        for_a_step = max(options.step_timeout, GROWTH * counters.longest_wait[loop] if loop else 0.0)
        if phase != STEP or loop is None or self._others_are_busy:
            return max(options.slow_timeout, for_a_step)
        return for_a_step + round(min(idle - self._waited[loop], options.slow_timeout), 3)

    def _bounds_own_work(self) -> bool:
        """Whether code outside loops has a deadline: not under a supervisor, at a prompt or with unobserved steps."""
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        return requested.all_adapters_installed and not (
            reports.supervised_dir or is_interactive or requested.uses_sessions
        )

    def _takes_input(self, frames: list[FrameType]) -> bool:
        """Whether, from the loop that makes the calls inwards, a frame waits for an iterator or a queue."""
        loops = self._counters.loops
        for frame in frames:
            code = frame.f_code
            if awaits_next_item(frame) or (code.co_name == "get" and code.co_filename.endswith("queue.py")):
                return True
            if is_generator(frame):
                return True
            if loops.calling.intersection(loops.around([frame])):
                break
        return False


def _in_library(frames: list[tuple[FrameType, int]]) -> bool:
    return any(f"{os.sep}tensorflow{os.sep}" in frame.f_code.co_filename for frame, _ in frames)

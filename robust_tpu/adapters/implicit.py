"""The watchdog of a script that sets up none: it is armed by the first call that an adapter hears.

A call only raises a counter. Ten times a second, the monitor's thread turns the counters into heartbeats, and chooses
the deadline from the stack. While the program has a watchdog of its own, this one is off.
"""

from __future__ import annotations

import atexit
import collections
import logging
import os
import sys
import threading
from types import CodeType, FrameType
from typing import Any, Callable, TypeVar

from ..base import causes, heartbeat
from ..base.failures import exit_at_once
from ..base.output import log_later
from ..base.patches import at_script_end
from ..base.stacks import describe, read_frames, thread_stacks
from ..errors import RobustTPUError
from ..model_dir import reports
from ..watch import diagnosis, interrupt, monitor
from ..watch.loss import LossCheck
from ..watch.options import GRACE, Options
from ..watch.timers import GROWTH, STEP
from . import requested
from .call_sites import Loop, StepLoops, awaits_next_item, is_generator
from .evidence import Libraries

T = TypeVar("T")
# Where step numbers come from. Once one source has spoken, those before it are only signs of life.
SAVER, PROFILER, KERAS, BEAT = range(4)
OWN_WORK, FIRST_STEPS = "script", "first steps"
_STACKS_A_TICK = 200  # So many calls between two ticks have their loop looked up.
_DISARM_SECONDS = 1.0
_SAMPLES = 50  # For the share of a step that goes into waiting.
_IN_FLIGHT = 64  # More computations than JAX queues.


class ImplicitWatchdog:
    """What the adapters have heard. Its owner is the main thread, or the thread that last told of a step."""

    def __init__(self) -> None:
        self.owner = threading.main_thread().ident or 0
        self.calls = self.calls_elsewhere = self.repeats = 0
        self.step: int | None = None
        self.loops, self.stacks_left = StepLoops(), _STACKS_A_TICK
        self.longest_wait: dict[Loop, float] = collections.defaultdict(float)
        self.in_flight: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)  # Small results of JAX calls.
        self.tracing = False  # A graph was built, and the call that may compile it has not returned.
        self.endless: CodeType | None = None  # That of an evaluation whose batches are no progress.
        self.losses = LossCheck()
        self.armed: _Watch | None = None
        self._source, self._has_named_loss = SAVER, False
        self._pid, self._exiting = os.getpid(), False

    def arm(self) -> None:
        """A call begins that may block."""
        if self.armed is not None or monitor.running or self._exiting or requested.options is None:
            return
        with heartbeat.lock:
            if self.step is None and self._is_helper():
                return
            if self.armed is None:
                self.armed = _Watch(self, requested.options)

    def armed_call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self.arm()
        return function(*args, **kwargs)

    def disarm(self) -> None:
        armed, self.armed = self.armed, None
        if armed is not None:
            armed.close()

    def called(self, frame: FrameType | None) -> None:
        """`frame` has taken a batch, or called a compiled function."""
        if threading.get_ident() != self.owner:
            self.calls_elsewhere += 1
        else:
            self.calls += 1
            self.tracing = False
            if self.stacks_left > 0:
                self.stacks_left -= 1
                self.loops.note_call(frame)
        if self.armed is None:
            self.arm()

    def stepped(self, step: int | None, source: int, frame: FrameType | None) -> None:
        if source >= KERAS:
            self.owner = threading.get_ident()
        if step is not None and source >= self._source:
            if self.step is None or source > self._source:
                self._source = source
                if requested.options is not None and (self.armed is not None or not monitor.running):
                    heartbeat.update(first_step=step, step=step, trained=False)
            self.repeats = self.repeats + 1 if step == self.step and source == BEAT else 0
            self.step = step
        self.called(frame)

    def saw_loss(self, loss: Any, step: int | None, is_guess: bool = False) -> None:
        """A guess, from the results of a compiled function, counts only where no loss comes by name."""
        if is_guess and self._has_named_loss:
            return
        self._has_named_loss = not is_guess
        requested.unchecked.discard("stop_on_nan")
        self.losses.offer(loss, step, stop=requested.options is not None and requested.options.stop_on_nan)

    def finish_training(self) -> None:
        if self.armed is not None:
            self.armed.tell_step()
            heartbeat.update(trained=True)

    def end_script(self) -> None:
        """A save that is still under way, or a last loss of NaN, must not pass for success."""
        try:
            self._wait_for_saves()
            self.losses.finish()
        except RobustTPUError as error:
            if not hasattr(sys, "last_value"):
                _end_with(error)
        finally:
            self.disarm()

    def close(self) -> None:
        self._exiting = True
        self.disarm()

    def forget(self) -> None:
        """A forked child has none of the threads, and has made none of the steps."""
        vars(self).update(vars(ImplicitWatchdog()), _pid=self._pid)

    def _wait_for_saves(self) -> None:
        for thread in _saving_threads():
            self.disarm()
            with monitor.Monitor(requested.options or Options()) as saving:
                saving.expect("checkpoint", saving.options.slow_timeout)
                while thread.is_alive() and thread in _saving_threads():
                    thread.join(monitor.TICK_SECONDS)

    def _is_helper(self) -> bool:
        """A data loader's worker may wait for ever, and be well."""
        multiprocessing = sys.modules.get("multiprocessing")
        is_spawned = multiprocessing is not None and multiprocessing.current_process().name != "MainProcess"
        return is_spawned or os.getpid() != self._pid


class _Watch(monitor.Adapter):
    """The implicit watchdog, from when it is armed until it is disarmed."""

    def __init__(self, heard: ImplicitWatchdog, options: Options) -> None:
        self._heard = heard
        self._calls, self._calls_elsewhere, self._repeats = heard.calls, heard.calls_elsewhere, heard.repeats
        self._waited: dict[Loop, float] = collections.defaultdict(float)  # Since the last call, outside slow phases.
        self._others_are_busy = False
        self._waits: list[bool] = []
        self._stalled_in: str | None = None  # On its way out, the script may well wait for the same thing again.
        self._ticked_at = self._moved_at = 0.0
        self._monitor = monitor.Monitor(options, Libraries(), owner=heard.owner)
        self._monitor.timers.step = heard.step
        self._monitor.attach(self)

    def close(self) -> None:
        self.tell_step()
        self._monitor.stop()

    def is_running(self) -> bool:
        heard, now = self._heard, self._monitor.clock()
        heard.stacks_left, self._monitor.owner = _STACKS_A_TICK, heard.owner
        frames = read_frames(heard.owner).get(heard.owner, [])
        if not frames:  # The thread that trained has ended.
            heard.owner = threading.main_thread().ident or 0
        loops = heard.loops.around(frame for frame, _ in frames)
        phase = self._phase(frames, loops)
        if phase == STEP:
            self._sample_step(frames, now - self._ticked_at)
        if self._has_moved(phase):
            self._restart(now)
        elif phase in (STEP, FIRST_STEPS, "input"):
            for loop in loops:
                self._waited[loop] += now - self._ticked_at
        self._ticked_at, idle = now, now - self._moved_at
        timeout = self._timeout(phase, loops, idle)
        self._monitor.expect(phase, min(timeout, GRACE) if phase == self._stalled_in else timeout)
        if phase == STEP and now > self._monitor.options.report_every:
            for warning in requested.new_warnings():
                log_later(logging.WARNING, "robust_tpu: %s", warning)
        is_unbounded = phase == OWN_WORK and idle > _DISARM_SECONDS and not self._bounds_own_work()
        if heard.armed is self and (is_unbounded or len(monitor.running) > 1):
            heard.armed = None
        return heard.armed is self

    def add_evidence(self, evidence: diagnosis.Evidence) -> None:
        heard, self._stalled_in = self._heard, evidence.phase
        self._waited.clear()  # A stall stretches no deadline.
        evidence.endless = heard.endless is not None
        frames = [frame for frame, _ in read_frames(heard.owner).get(heard.owner, [])]
        evidence.blocked_on_input |= self._takes_input(frames)

    def _phase(self, frames: list[tuple[FrameType, int]], loops: list[Loop]) -> str:
        heard = self._heard
        if not any(frame.f_code is heard.endless for frame, _ in frames):
            heard.endless = None
        if heard.endless is not None:
            return diagnosis.EVALUATION
        in_loop = [bool(heard.loops.found.intersection(heard.loops.around([frame]))) for frame, _ in frames]
        inner = frames[: in_loop.index(True) + 1] if any(in_loop) else frames  # The loop's callers say nothing of it.
        stack = [describe(*entry) for entry in reversed(inner)]
        slow = diagnosis.slow_phase(stack) or (diagnosis.COMPILATION if heard.tracing and _in_library(frames) else None)
        if slow is not None:
            return slow
        if any(in_loop):
            return STEP
        if heard.loops.calling.intersection(loops):
            return FIRST_STEPS
        cause = diagnosis.cause_in(stack)
        return "input" if cause is causes.INPUT else "startup" if cause else OWN_WORK

    def _sample_step(self, frames: list[tuple[FrameType, int]], seconds: float) -> None:
        """Over many ticks, where the thread is found tells how a step's time divides."""
        stacks = thread_stacks(self._heard.owner) if _in_library(frames) else {"": [describe(*f) for f in frames[::-1]]}
        reads = diagnosis.awaits_input(stacks) or self._takes_input([frame for frame, _ in frames])
        at_site = self._heard.loops.is_at_site(frames[0][0])
        self._monitor.pace.add_input_wait(seconds * reads, out_of=seconds)
        self._waits.append(not reads and (at_site or diagnosis.awaits_devices(next(iter(stacks.values())))))
        if len(self._waits) == _SAMPLES:
            heartbeat.update(wait_share=sum(self._waits) / _SAMPLES)
            del self._waits[: _SAMPLES // 5]

    def _has_moved(self, phase: str) -> bool:
        """Beside a step loop, other threads' calls are no progress: they only earn it the long deadline."""
        heard, calls, elsewhere = self._heard, self._calls, self._calls_elsewhere
        self._calls, self._calls_elsewhere = heard.calls, heard.calls_elsewhere
        others_called = self._calls_elsewhere != elsewhere
        self._others_are_busy |= others_called and self._monitor.clock() - self._moved_at > _DISARM_SECONDS
        computed = self._count_computed()
        if self.tell_step():
            return True
        if heard.repeats or heard.endless is not None:
            return False
        return self._calls != calls or computed > 0 or (others_called and phase != STEP)

    def _count_computed(self) -> int:
        """JAX returns before the device is done, so a loop that then reads a result waits for many steps."""
        results, count = self._heard.in_flight, 0
        while results and (results[0].is_deleted() or results[0].is_ready()):
            results.popleft()
            count += 1
        return count

    def tell_step(self) -> bool:
        """Whether the step has changed."""
        step, repeats = self._heard.step, self._heard.repeats
        has_changed = step != self._monitor.timers.step
        if has_changed or repeats > self._repeats:
            self._monitor.beat(step, max(repeats - self._repeats, 1))
        self._repeats = repeats
        return has_changed

    def _restart(self, now: float) -> None:
        longest = self._heard.longest_wait
        longest.update({loop: max(seconds, longest[loop]) for loop, seconds in self._waited.items()})
        self._waited.clear()
        self._moved_at, self._others_are_busy, self._stalled_in = now, False, None
        self._monitor.advance()

    def _timeout(self, phase: str, loops: list[Loop], idle: float) -> float:
        """In a step loop, only the time in that loop and outside slow phases uses up the step deadline."""
        options, heard = self._monitor.options, self._heard
        loop = next((loop for loop in loops if loop in heard.loops.found), None)
        for_a_step = max(options.step_timeout, GROWTH * heard.longest_wait[loop] if loop else 0.0)
        if phase != STEP or loop is None or self._others_are_busy:
            return max(options.slow_timeout, for_a_step)
        return for_a_step + round(min(idle - self._waited[loop], options.slow_timeout), 3)

    def _bounds_own_work(self) -> bool:
        """A supervisor does that better, as it sees files too. A prompt may idle, and so may an Estimator's script."""
        is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        return requested.hears_all and not (reports.supervised_dir or is_interactive or requested.has_estimator)

    def _takes_input(self, frames: list[FrameType]) -> bool:
        """Whether, from the loop that makes the calls inwards, a frame waits for an iterator or a queue."""
        loops = self._heard.loops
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


def _saving_threads() -> list[threading.Thread]:
    """Those that Python will wait for."""
    others = [t for t in threading.enumerate() if not t.daemon and t is not threading.current_thread()]
    return [t for t in others if diagnosis.is_library_saving(next(iter(thread_stacks(t.ident).values())))]


def _end_with(error: RobustTPUError) -> None:
    """As an uncaught error would, after the script's last line."""
    sys.last_value = error
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        exit_at_once(error.exit_code)


watchdog = ImplicitWatchdog()
interrupt.prepare_this_thread()
at_script_end(lambda: watchdog.end_script() if requested.options else None)
atexit.register(watchdog.close)
os.register_at_fork(after_in_child=watchdog.forget)

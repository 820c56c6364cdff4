"""The calls that the adapters have counted. The program's threads write here, and the monitor's thread reads."""

from __future__ import annotations

import collections
import threading
from types import CodeType
from typing import Any, Hashable

from .bytecode import Loop
from .call_sites import StepLoops
from .routine import Routine

CALLS_A_TICK = 200  # Between two ticks, the enclosing loop is looked up for this many calls,
CALLS_IN_A_LOOP = 3  # or for this many in a step loop,
TURNS_TO_LEARN = 12  # once so many of its turns have been seen. Other calls only increment a counter.
ANY_STEP_LOOP = "any step loop"  # The work that a stall outside the step loops has interrupted.
_IN_FLIGHT = 64  # More computations than JAX queues.


class CallCounters:
    def __init__(self) -> None:
        self.owner = threading.main_thread().ident or 0  # Or the thread that last reported a step.
        self.calls = self.calls_elsewhere = 0
        self.calls_in_steps = 0  # Of the owner's, those that step loops have made.
        self.stacks_left = self.steps_left = CALLS_A_TICK
        self.step: int | None = None
        self.has_own_steps = False  # The numbers come from the training itself, and not from its saves.
        self.repeats = 0  # How often `beat` has been given the same number as before.
        self.loops = StepLoops()
        self.routine = Routine()
        self.longest_turns: dict[Hashable, float] = {}  # What the timers have learned, by loop.
        self.in_flight: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)  # Small results of JAX calls.
        self.tracing = False  # A graph was built, and the call that may compile it has not returned.
        self.endless: CodeType | None = None  # That of an evaluation whose batches are not progress.
        self.armed: Any = None  # The Watch, while there is one.

    def allow_lookups(self, step_loop: Hashable) -> None:
        """Until the next tick."""
        is_known = self.loops.turns_noted(step_loop) >= TURNS_TO_LEARN
        self.stacks_left = self.steps_left = CALLS_IN_A_LOOP if is_known else CALLS_A_TICK

    def turn_of(self, loop: Loop) -> int:
        """A number that grows by one with each of the loop's steps."""
        if self.has_own_steps and self.step is not None:
            return self.step
        return self.calls // self.loops.found.get(loop, 1)

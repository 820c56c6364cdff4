"""What the two sides of the implicit watchdog share.

The script's threads write here, through the recorder. The inspector and the sampler read, on threads of their own.
There is no lock, since every step would pay for it: a reader compares a counter with the value that it saw last.
"""

from __future__ import annotations

import collections
import threading
from types import CodeType
from typing import Any, Hashable

from .bytecode import Loop
from .step_loops import RoutineWork, StepLoops

# Searching the stack for the loop that made a call is slow, so only the first calls after each tick get a search.
_SEARCHES_WHILE_LEARNING = 200
_SEARCHES_IN_A_KNOWN_LOOP = 3
_ITERATIONS_TO_LEARN = 12  # A step loop is known once so many of its iterations have had a search.

_MAX_IN_FLIGHT = 64  # More computations than JAX queues.


class CallCounters:
    """The calls and steps that the script has made, and what has been learned about its loops."""

    def __init__(self) -> None:
        self.armed: Any = None  # The Inspector, while the watchdog is armed.
        self.owner = main_thread_id()  # The id of the training thread.

        self.calls = 0  # The owner's.
        self.calls_in_steps = 0  # How many of the owner's calls were made by step loops, while steps had no numbers.
        self.non_owner_calls = 0
        self.in_flight: collections.deque[Any] = collections.deque(maxlen=_MAX_IN_FLIGHT)  # Scalars that JAX returned.

        self.step: int | None = None
        self.has_training_steps = False  # The step numbers come from the training itself, and not from its saves.
        self.repeated_beats = 0  # How often `beat` has been given the same number as before.

        self.is_tracing = False  # TensorFlow has built a graph, and the call that may compile it has not returned.
        self.endless_evaluation: CodeType | None = (
            None  # The code of a running evaluation that has no end, and so no progress.
        )

        self.loops = StepLoops()
        self.routine = RoutineWork()
        self.longest_iterations: dict[Hashable, float] = {}  # Seconds, by loop. Kept from one arming to the next.

        # How many more calls, and how many more steps, get a search of the stack before the next tick.
        self.call_searches_left = _SEARCHES_WHILE_LEARNING
        self.step_searches_left = _SEARCHES_WHILE_LEARNING

    def allow_searches(self, step_loop: Hashable) -> None:
        """Renew the budget for searches of the stack. `step_loop` is None unless the owner is in an ordinary step."""
        is_known = self.loops.iterations_noted(step_loop) >= _ITERATIONS_TO_LEARN
        searches = _SEARCHES_IN_A_KNOWN_LOOP if is_known else _SEARCHES_WHILE_LEARNING
        self.call_searches_left = searches
        self.step_searches_left = searches

    def iteration_of(self, loop: Loop) -> int:
        """A number that grows by one with each of the loop's iterations."""
        if self.has_training_steps and self.step is not None:
            return self.step
        calls_per_iteration = self.loops.step_loops.get(loop, 1)
        return self.calls // calls_per_iteration


def main_thread_id() -> int:
    return threading.main_thread().ident or 0

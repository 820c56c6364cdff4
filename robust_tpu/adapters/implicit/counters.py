"""The calls that the adapters have counted. The program's threads write here, and the monitor's thread reads."""

from __future__ import annotations

import collections
import threading
from types import CodeType
from typing import Any

from .call_sites import Loop, StepLoops

CALLS_A_TICK = 200  # Between two ticks, the enclosing loop is looked up for this many calls,
CALLS_IN_A_LOOP = 3  # or for this many once a step loop is known. Other calls only increment a counter.
_IN_FLIGHT = 64  # More computations than JAX queues.


class CallCounters:
    def __init__(self) -> None:
        self.owner = threading.main_thread().ident or 0  # Or the thread that last reported a step.
        self.calls = self.calls_elsewhere = 0
        self.stacks_left = self.steps_left = CALLS_A_TICK
        self.step: int | None = None
        self.repeats = 0  # How often that number has come again,
        self.repeating_in: Loop | None = None  # and from which loop.
        self.loops = StepLoops()
        self.longest_wait: dict[Loop, float] = collections.defaultdict(float)
        self.in_flight: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)  # Small results of JAX calls.
        self.tracing = False  # A graph was built, and the call that may compile it has not returned.
        self.endless: CodeType | None = None  # That of an evaluation whose batches are not progress.
        self.armed: Any = None  # The Watch, while there is one.

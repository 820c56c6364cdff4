"""What the adapters have heard. The program's threads write it, and the monitor's thread reads it."""

from __future__ import annotations

import collections
import threading
from types import CodeType
from typing import Any

from .call_sites import Loop, StepLoops

CALLS_A_TICK = 200  # So many calls between two ticks have their loop looked up,
CALLS_IN_A_LOOP = 3  # and so many once a step loop is found. The others only raise a counter.
_IN_FLIGHT = 64  # More computations than JAX queues.


class Heard:
    def __init__(self) -> None:
        self.owner = threading.main_thread().ident or 0  # Or the thread that last told of a step.
        self.calls = self.calls_elsewhere = 0
        self.stacks_left = self.steps_left = CALLS_A_TICK
        self.step: int | None = None
        self.repeats = 0  # How often that number has come again,
        self.repeating_in: Loop | None = None  # and from which loop.
        self.loops = StepLoops()
        self.longest_wait: dict[Loop, float] = collections.defaultdict(float)
        self.in_flight: collections.deque[Any] = collections.deque(maxlen=_IN_FLIGHT)  # Small results of JAX calls.
        self.tracing = False  # A graph was built, and the call that may compile it has not returned.
        self.endless: CodeType | None = None  # That of an evaluation whose batches are no progress.
        self.armed: Any = None  # The Watch, while there is one.

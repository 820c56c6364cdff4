"""Finding the loops that make a program's steps, from the frames of its calls.

Without step numbers, the end of a loop looks like a hang. So the step deadline holds only inside such a loop.
"""

from __future__ import annotations

import collections
import re
from types import CodeType, FrameType
from typing import Counter, Hashable, Iterable, Iterator, NamedTuple, Tuple

from ...base.stacks import PACKAGE_FOLDER
from .bytecode import Loop, is_generator, loops_in

ITERATIONS = 3  # A loop that has made the same call this often is a step loop,
INNER_CALLS = 4  # unless loops inside it have made more calls than this in between,
INNER_STEPS = 2  # or this many steps. A loop over hooks or optimizers makes only one.
_MOST_CODES = 10_000
# The loops in this code run over the leaves of a tree or the arrays of a checkpoint, never over steps.
_MAKES_NO_STEPS = re.compile(r"jax/_src/|orbax/checkpoint/|-packages/tree/|tensorflow/python/util/")
_CALLS_HOOKS = "torch/optim/optimizer.py"  # Its loop runs over the hooks of one step.

Site = Tuple[int, int]  # A code object's id, and an offset in its bytecode.
Path = Tuple[Site, ...]  # From a call outwards to its loop.


class Call(NamedTuple):
    loop: Loop
    path: Path
    is_repeated: bool  # It is one that a step loop makes again and again.


class StepLoops:
    """Keeps no frame, as that would keep its arrays in the device's memory."""

    def __init__(self) -> None:
        self.found: dict[Loop, int] = {}  # The step loops, each with its number of calls in a turn.
        self.calling: set[Loop] = set()  # The loops that have made a call at all,
        self.reporting: set[Loop] = set()  # those that have reported a step,
        self.outer: set[Loop] = set()  # and those that run another loop's steps, such as a loop over epochs.
        self._sites: set[Site] = set()  # Where JAX's functions are called, which leave no frame.
        self._repeats: dict[Hashable, dict[Path, int]] = collections.defaultdict(collections.Counter)
        self._called_at: dict[Path, int] = {}
        self._inner_calls: Counter[Loop] = collections.Counter()  # These two count from the loop's own last call.
        self._inner_steps: Counter[Loop] = collections.Counter()
        self._last_number = 0
        self._last_enclosing: list[Loop] = []
        self._by_code: dict[int, tuple[CodeType, list[Loop]]] = {}

    def note_call(self, frame: FrameType, number: int) -> Call | None:
        """Credit the innermost loop around the call with this `number`. Not every call needs to be noted."""
        for enclosing in self._last_enclosing:  # The calls that were not noted are taken to be like the one before.
            self._count_inner_calls(enclosing, number - self._last_number)
        if number != self._last_number + 1:
            self._inner_steps.clear()
        self._last_number, self._last_enclosing = number, []
        path = []
        for caller in walk(frame):
            path.append(site_of(caller))
            if self.around([caller]) and not _leaves_the_loop_to_its_caller(caller):
                break
        else:
            return None
        if _MAKES_NO_STEPS.search(caller.f_code.co_filename):
            return None
        loop, *self._last_enclosing = self.around(walk(caller))
        return self._credit(loop, tuple(path), number)

    def note_report(self, call: Call, new_steps: int) -> None:
        """The call that was just noted has reported a step. A loop around several steps is no step loop after all."""
        self.reporting.add(call.loop)
        for loop in self._last_enclosing:
            self._inner_steps[loop] += new_steps
            if self._inner_steps[loop] >= INNER_STEPS:
                self.found.pop(loop, None)
                self._start_over(loop)

    def turns_noted(self, loop: Hashable) -> int:
        return max(list(self._repeats.get(loop, {}).values()), default=0)

    def note_site(self, frame: FrameType) -> None:
        self._sites.add(site_of(frame))

    def is_at_site(self, frame: FrameType) -> bool:
        return site_of(frame) in self._sites

    def around(self, frames: Iterable[FrameType]) -> list[Loop]:
        """The loops that these frames are in, the innermost first."""
        return [loop for f in frames for loop in self._of(f.f_code) if loop.start <= f.f_lasti <= loop.end]

    def _count_inner_calls(self, loop: Loop, calls: int) -> None:
        """A step loop stays one if it evaluates now and then, or reports the steps that it makes of micro-batches."""
        self._inner_calls[loop] += calls
        if self._inner_calls[loop] > INNER_CALLS and loop not in self.found and loop not in self.reporting:
            self._start_over(loop)

    def _start_over(self, loop: Loop) -> None:
        self.outer.add(loop)
        self._repeats.pop(loop, None)

    def _credit(self, loop: Loop, path: Path, number: int) -> Call:
        self.calling.add(loop)
        self._inner_calls[loop] = self._inner_steps[loop] = 0
        self._repeats[loop][path] += 1
        is_repeated = self._repeats[loop][path] >= ITERATIONS
        if is_repeated and loop not in self.found:
            self.found[loop] = max(number - self._called_at[path], 1)
        self._called_at[path] = number
        return Call(loop, path, is_repeated)

    def _of(self, code: CodeType) -> list[Loop]:
        if id(code) not in self._by_code:
            if len(self._by_code) >= _MOST_CODES:  # Only a program that generates code gets here.
                return []
            is_ours = code.co_filename.startswith(PACKAGE_FOLDER)
            self._by_code[id(code)] = code, [] if is_ours else loops_in(code)
        return self._by_code[id(code)][1]


def _leaves_the_loop_to_its_caller(frame: FrameType) -> bool:
    return is_generator(frame) or frame.f_code.co_filename.endswith(_CALLS_HOOKS)


def site_of(frame: FrameType) -> Site:
    return id(frame.f_code), frame.f_lasti


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers. `traceback.walk_stack` would work out their line numbers too."""
    while frame is not None:
        yield frame
        frame = frame.f_back

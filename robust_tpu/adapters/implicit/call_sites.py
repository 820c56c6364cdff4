"""Finding the loops that make a program's steps, from the frames of its calls.

Without step numbers, the end of a loop looks like a hang. So the step deadline holds only inside such a loop.
"""

from __future__ import annotations

import collections
import dis
import inspect
import re
import sys
import traceback
from types import CodeType, FrameType
from typing import Iterable, NamedTuple

from ...base.stacks import PACKAGE_FOLDER

ITERATIONS = 3  # A loop that has made the same call this often is a step loop.
_MOST_CODES = 10_000
_LOADS_A_VARIABLE = re.compile("LOAD_(FAST|GLOBAL|NAME|DEREF)")
# The loops in this code run over the leaves of a tree or the arrays of a checkpoint, never over steps.
_MAKES_NO_STEPS = re.compile(r"jax/_src/|orbax/checkpoint/|-packages/tree/|tensorflow/python/util/")


class Loop(NamedTuple):
    code: int  # The code object's id. Hashing the object itself would hash all of its contents.
    start: int  # Offsets in its bytecode.
    end: int


class StepLoops:
    """Keeps no frame, as that would keep its arrays in the device's memory."""

    def __init__(self) -> None:
        self.found: set[Loop] = set()
        self.calling: set[Loop] = set()  # Those that have made a call at all.
        self.sites: set[tuple[int, int]] = set()  # Where JAX's functions are called, which leave no frame.
        self._paths: collections.Counter[tuple[tuple[int, int], ...]] = collections.Counter()
        self._by_code: dict[int, tuple[CodeType, list[Loop]]] = {}

    def note_call(self, frame: FrameType | None) -> None:
        """Credit the innermost loop around a call. One in a generator is left out: its consumer's is the step loop."""
        path = []
        while frame is not None:
            path.append((id(frame.f_code), frame.f_lasti))
            loops = [] if is_generator(frame) else self.around([frame])
            if loops:
                is_helper = _MAKES_NO_STEPS.search(frame.f_code.co_filename)
                return None if is_helper else self._credit(loops[0], tuple(path))
            frame = frame.f_back
        return None

    def innermost(self, frame: FrameType) -> Loop | None:
        return next(iter(self.around(caller for caller, _ in traceback.walk_stack(frame))), None)

    def note_site(self, frame: FrameType) -> None:
        self.sites.add((id(frame.f_code), frame.f_lasti))

    def is_at_site(self, frame: FrameType) -> bool:
        return (id(frame.f_code), frame.f_lasti) in self.sites

    def around(self, frames: Iterable[FrameType]) -> list[Loop]:
        """The loops that these frames are in, the innermost first."""
        return [loop for f in frames for loop in self._of(f.f_code) if loop.start <= f.f_lasti <= loop.end]

    def _credit(self, loop: Loop, path: tuple[tuple[int, int], ...]) -> None:
        if loop not in self.found:
            self.calling.add(loop)
            self._paths[path] += 1
            if self._paths[path] >= ITERATIONS:
                self.found.add(loop)

    def _of(self, code: CodeType) -> list[Loop]:
        known = self._by_code.get(id(code))
        if known is None:
            if len(self._by_code) >= _MOST_CODES:  # Only a program that generates code gets here.
                return []
            known = self._by_code[id(code)] = (
                code,
                [] if code.co_filename.startswith(PACKAGE_FOLDER) else _loops_in(code),
            )
        return known[1]


def is_generator(frame: FrameType) -> bool:
    """Whether this is a generator function's frame, and not one of ours around a call."""
    code = frame.f_code
    is_ours = code.co_filename.startswith(PACKAGE_FOLDER)
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>" and not is_ours


def awaits_next_item(frame: FrameType) -> bool:
    """Whether the frame is at the head of a `for` loop."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def named_in_statement(frame: FrameType) -> list[object]:
    """The values of the variables that the frame's current statement has loaded, such as the function that it calls."""
    names: list[object] = []
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if instruction.opname.startswith(("STORE_", "POP_", "JUMP_", "RETURN_")):
            names = []
        if _LOADS_A_VARIABLE.search(instruction.opname):
            names += instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    variables = {**frame.f_globals, **frame.f_locals}
    return [variables[name] for name in names if isinstance(name, str) and name in variables]


def _loops_in(code: CodeType) -> list[Loop]:
    """A loop runs from the target of a backward jump to the last such jump."""
    ends = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # Exception handlers come last, and jump back without looping.
        is_jump = instruction.opcode in dis.hasjabs or instruction.opcode in dis.hasjrel
        if is_jump and instruction.argval <= instruction.offset:
            ends[instruction.argval] = instruction.offset
    return [Loop(id(code), start, ends[start]) for start in sorted(ends, reverse=True)]

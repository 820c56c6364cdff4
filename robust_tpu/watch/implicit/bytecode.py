"""What a function's bytecode says about the place where a frame is."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from ...base.stacks import PACKAGE_FOLDER

_LOADS_A_VARIABLE = re.compile("LOAD_(FAST|GLOBAL|NAME|DEREF)")
_RETURNS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_NEVER_GOES_ON = re.compile("JUMP_(FORWARD|BACKWARD|ABSOLUTE)|RETURN_(VALUE|CONST)|RAISE_|RERAISE")


class Loop(NamedTuple):
    code: int  # The code object's id. Hashing the object itself would hash all of its contents.
    start: int  # Offsets in its bytecode.
    end: int


def loops_in(code: CodeType) -> list[Loop]:
    """A loop runs from the target of a backward jump to the last such jump. Inner loops come first."""
    ends = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # Exception handlers come last, and jump back without looping.
        if _is_jump(instruction) and instruction.argval <= instruction.offset:
            ends[instruction.argval] = instruction.offset
    return [Loop(id(code), start, ends[start]) for start in sorted(ends, reverse=True)]


@functools.lru_cache(maxsize=1024)
def is_unconditional(code: CodeType, offset: int, loop: Loop | None = None) -> bool:
    """Whether every call of the function passes `offset`, or every full turn of its `loop` if one is given."""
    instructions = list(dis.get_instructions(code))
    current = [instruction for instruction in instructions if instruction.offset <= offset][-1]
    copies = {one.offset for one in instructions if _origin(one) == _origin(current)}
    return _can_finish(instructions, loop, avoiding=set()) and not _can_finish(instructions, loop, avoiding=copies)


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


def _can_finish(instructions: list[dis.Instruction], loop: Loop | None, avoiding: set[int]) -> bool:
    """Whether some way leads from the function's start to a return, or once round its loop."""
    index_of = {instruction.offset: index for index, instruction in enumerate(instructions)}
    start, end = (loop.start, loop.end) if loop else (0, instructions[-1].offset)
    waiting, seen = [start], set(avoiding)
    while waiting:
        offset = waiting.pop()
        if offset in seen or offset > end:
            continue
        seen.add(offset)
        instruction, *following = instructions[index_of[offset] : index_of[offset] + 2]
        if loop is None and instruction.opname in _RETURNS:
            return True
        if _is_jump(instruction):
            if loop is not None and instruction.argval <= start:
                return True
            waiting.append(instruction.argval)
        if not _NEVER_GOES_ON.match(instruction.opname):
            waiting += [one.offset for one in following]
    return False


def _origin(instruction: dis.Instruction) -> object:
    """Equal for the copies of an instruction that Python makes, from 3.12 on, for each way to a function's end."""
    if sys.version_info >= (3, 12):
        return instruction.opname, instruction.positions
    return instruction.offset


def _is_jump(instruction: dis.Instruction) -> bool:
    """The instructions that set up a `try` or a `with` have a target too, which only an error leads to."""
    has_target = instruction.opcode in dis.hasjabs or instruction.opcode in dis.hasjrel
    return has_target and not instruction.opname.startswith("SETUP_")

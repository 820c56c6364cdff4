"""What a function's bytecode says about the place where a frame is.

A frame's place is `frame.f_lasti`, the offset of its current instruction. The instructions differ between the versions
of Python, so each pattern here names all the variants.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from ...base.stacks import PACKAGE_FOLDER

_LOADS_VARIABLE = re.compile("LOAD_(FAST|GLOBAL|NAME|DEREF)")
_ENDS_STATEMENT = ("STORE_", "POP_", "JUMP_", "RETURN_")  # Prefixes.
_RETURNS = ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
_NEVER_FALLS_THROUGH = re.compile("JUMP_(FORWARD|BACKWARD|ABSOLUTE)|RETURN_(VALUE|CONST)|RAISE_|RERAISE")


class Loop(NamedTuple):
    """A `for` or `while` loop in a function's bytecode."""

    code_id: int  # The code object's id. Hashing the object itself would hash all of its contents.
    start: int  # The offset that each iteration jumps back to.
    end: int  # The offset of the last such jump.


def loops_in(code: CodeType) -> list[Loop]:
    """The function's loops, found by their backward jumps. Inner loops come before the loops around them."""
    end_by_start = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname == "PUSH_EXC_INFO" and sys.version_info >= (3, 12):
            break  # Exception handlers come last, and jump back without looping.
        if _is_jump(instruction) and instruction.argval <= instruction.offset:
            end_by_start[instruction.argval] = instruction.offset
    return [Loop(id(code), start, end_by_start[start]) for start in sorted(end_by_start, reverse=True)]


@functools.lru_cache(maxsize=1024)
def is_unconditional(code: CodeType, offset: int, loop: Loop | None = None) -> bool:
    """Whether every call of the function passes `offset`. Given a `loop`, whether every full iteration does."""
    instructions = list(dis.get_instructions(code))
    if not _can_finish(instructions, loop, avoiding=set()):
        return False
    return not _can_finish(instructions, loop, avoiding=_offsets_of_copies(instructions, offset))


def is_generator(frame: FrameType) -> bool:
    """Whether the frame is a generator function's. Generator expressions and this package's wrappers don't count."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_GENERATOR:
        return False
    return code.co_name != "<genexpr>" and not code.co_filename.startswith(PACKAGE_FOLDER)


def awaits_next_item(frame: FrameType) -> bool:
    """Whether the frame is at the head of a `for` loop."""
    operation = frame.f_code.co_code[frame.f_lasti]
    return dis.opname[operation] == "FOR_ITER"


def values_in_statement(frame: FrameType) -> list[object]:
    """The values of the variables that the frame's current statement has loaded, such as the function that it calls."""
    names: list[object] = []
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if instruction.opname.startswith(_ENDS_STATEMENT):
            names = []
        if not _LOADS_VARIABLE.search(instruction.opname):
            continue
        if isinstance(instruction.argval, tuple):  # Python 3.13 fuses pairs of instructions.
            names.extend(instruction.argval)
        else:
            names.append(instruction.argval)
    variables = {**frame.f_globals, **frame.f_locals}
    return [variables[name] for name in names if isinstance(name, str) and name in variables]


def _can_finish(instructions: list[dis.Instruction], loop: Loop | None, avoiding: set[int]) -> bool:
    """Whether some path that passes none of the offsets in `avoiding` leads from the function's start to a return.

    Given a `loop`, whether such a path leads once round the loop.
    """
    start = loop.start if loop else 0
    end = loop.end if loop else instructions[-1].offset
    index_by_offset = {instruction.offset: index for index, instruction in enumerate(instructions)}
    pending = [start]
    visited = set(avoiding)
    while pending:
        offset = pending.pop()
        if offset in visited or offset > end:
            continue
        visited.add(offset)
        index = index_by_offset[offset]
        if _finishes(instructions[index], loop):
            return True
        pending.extend(_successors(instructions, index))
    return False


def _finishes(instruction: dis.Instruction, loop: Loop | None) -> bool:
    """Whether the instruction returns from the function. Given a `loop`, whether it ends an iteration."""
    if loop is None:
        return instruction.opname in _RETURNS
    return _is_jump(instruction) and instruction.argval <= loop.start


def _successors(instructions: list[dis.Instruction], index: int) -> list[int]:
    """The offsets of the instructions that can run right after the one at `index`, if no error is raised."""
    instruction = instructions[index]
    offsets = []
    if _is_jump(instruction):
        offsets.append(instruction.argval)
    is_last = index + 1 == len(instructions)
    if not is_last and not _NEVER_FALLS_THROUGH.match(instruction.opname):
        offsets.append(instructions[index + 1].offset)
    return offsets


def _offsets_of_copies(instructions: list[dis.Instruction], offset: int) -> set[int]:
    """Where the instruction that covers `offset` begins, and where its copies do.

    From 3.12 on, Python copies a function's last instructions into each branch that leads to them.
    """
    up_to_offset = [instruction for instruction in instructions if instruction.offset <= offset]
    original = up_to_offset[-1]
    if sys.version_info < (3, 12):
        return {original.offset}
    return {
        instruction.offset
        for instruction in instructions
        if instruction.opname == original.opname and instruction.positions == original.positions
    }


def _is_jump(instruction: dis.Instruction) -> bool:
    """Setting up a `try` or a `with` is no jump. Such an instruction has a target, but only an error leads there."""
    has_target = instruction.opcode in dis.hasjabs or instruction.opcode in dis.hasjrel
    return has_target and not instruction.opname.startswith("SETUP_")

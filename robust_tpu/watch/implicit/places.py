"""Reading from a thread's stack what it is doing: a step, rarer work within the step loop, or something else."""

from __future__ import annotations

import os
import re
from types import FrameType
from typing import Sequence

from ...base import causes
from ...base.stacks import PACKAGE_FOLDER, Frame, describe, is_standard
from .. import diagnosis, requested
from ..timers import STEP, Place
from .bytecode import Loop, awaits_next_item, is_generator
from .call_sites import StepLoops, site_of
from .counters import CallCounters

OWN_WORK, FIRST_STEPS = "script", "first steps"
_RUNTIME = re.compile(r"-packages/(jax|jaxlib|numpy|tensorflow|torch)/")


def locate(frames: Sequence[FrameType], counters: CallCounters) -> Place:
    """`frames` begins with the outermost."""
    loops = counters.loops
    around = loops.around(reversed(frames))
    step_loops = [loop for loop in around if loop in loops.found]
    first_loops = [loop for loop in around if loop in loops.calling and loop not in loops.outer]
    if not step_loops and not first_loops:
        return _outside_steps(frames, around, counters)
    reporting = [loop for loop in step_loops if loop in loops.reporting]
    loop = [*reporting, *step_loops, *first_loops][0]
    at = max(index for index, frame in enumerate(frames) if loop in loops.around([frame]))
    slow = _rare_work(frames[at:], loop, counters)
    # The callers of the training loop say nothing about it. Another, such as a loader's, may serve an evaluation.
    if slow is None and not reporting and (loops.reporting or not step_loops):
        slow = diagnosis.slow_phase(_stack(frames[:at]))
    if not step_loops:
        return Place(slow, is_rare=True) if slow else Place(FIRST_STEPS, around)
    is_recurring = slow is None or _is_recurring(frames[at:], loop, counters)
    return Place(
        phase=slow or STEP,
        turning=around if is_recurring else (),
        step_loop=step_loops[0],
        reports_steps=step_loops[0] in loops.reporting,
        is_rare=slow is not None,
    )


def takes_input(frames: Sequence[FrameType], loops: StepLoops) -> bool:
    """Whether, from the loop that makes the calls inwards, a frame waits for an iterator or a queue."""
    for frame in reversed(frames):
        code = frame.f_code
        awaits_a_queue = code.co_name == "get" and code.co_filename.endswith("queue.py")
        if awaits_a_queue or awaits_next_item(frame) or is_generator(frame):
            return True
        if loops.calling.intersection(loops.around([frame])):
            break
    return False


def in_tensorflow(frames: Sequence[FrameType]) -> bool:
    return any(f"{os.sep}tensorflow{os.sep}" in frame.f_code.co_filename for frame in frames)


def is_named_as_slow(frame: FrameType) -> bool:
    """Whether the function has the name of an evaluation or a save, whichever line it is at."""
    return diagnosis.slow_phase([_stack([frame])[0]._replace(code="")]) is not None


def _outside_steps(frames: Sequence[FrameType], around: list[Loop], counters: CallCounters) -> Place:
    slow = _slow_phase(frames, counters)
    if slow is not None:
        return Place(slow, is_rare=True)
    stack = _stack(frames)
    requested.uses_sessions |= any(frame.file.endswith("client/session.py") for frame in stack)
    cause = diagnosis.cause_in(stack)
    if cause is causes.INPUT:
        return Place("input", around)
    return Place("startup" if cause else OWN_WORK)


def _rare_work(frames: Sequence[FrameType], loop: Loop, counters: CallCounters) -> str | None:
    """The phase that the names give, from a loop's frame inwards, unless this is work that most steps do."""
    routine, slow = counters.routine, _slow_phase(frames, counters)
    if slow is None:
        routine.count_sample([])
        return None
    own = _without_runtime(frames)
    routine.saw(map(site_of, own), counters.turn_of(loop))
    depth = routine.depth(own, loop)
    routine.count_sample(own if depth == len(own) else [])
    if _is_slow_loop(frames[0], loop, counters) or _is_certain(slow, frames):
        return slow
    if depth == len(own):
        return diagnosis.slow_phase(_stack(frames[depth:]))
    # On a rare branch, a function that every step calls may be saving, or starting the evaluation that was due.
    named_at, slow = _innermost_name(frames) or (0, slow)
    is_helper = slow == diagnosis.EVALUATION and named_at == depth and routine.is_busy(own[depth])
    return None if is_helper else slow


def _innermost_name(frames: Sequence[FrameType]) -> tuple[int, str] | None:
    """The depth and the phase of the last frame that is named like a save or an evaluation."""
    stack = _stack(frames)
    for depth in reversed(range(len(stack))):
        slow = diagnosis.slow_phase(stack[depth:])
        if slow in (diagnosis.CHECKPOINT, diagnosis.EVALUATION):
            return depth, str(slow)
    return None


def _is_recurring(frames: Sequence[FrameType], loop: Loop, counters: CallCounters) -> bool:
    """Whether the step before did this work too. It may yet prove routine, so the step deadline must allow for it."""
    own = _without_runtime(frames)
    slow = _slow_phase(frames, counters)
    if slow is None or _is_certain(slow, frames) or _is_slow_loop(frames[0], loop, counters):
        return False
    return counters.routine.depth(own, loop, steps=2) == len(own)


def _is_slow_loop(frame: FrameType, loop: Loop, counters: CallCounters) -> bool:
    """Whether this is an evaluation's own loop, or a save's."""
    return loop not in counters.loops.reporting and is_named_as_slow(frame)


def _is_certain(slow: str | None, frames: Sequence[FrameType]) -> bool:
    """Whether a library shows the phase, and not just the name that someone gave to a function."""
    return slow == diagnosis.COMPILATION or diagnosis.is_library_saving(_stack(frames))


def _slow_phase(frames: Sequence[FrameType], counters: CallCounters) -> str | None:
    slow = diagnosis.slow_phase(_stack(frames))
    if slow is None and counters.tracing and in_tensorflow(frames):
        return diagnosis.COMPILATION
    return slow


def _without_runtime(frames: Sequence[FrameType]) -> list[FrameType]:
    """Inside Python's library or an array library, a call that blocks takes other branches than one that does not."""
    own = list(frames)
    while len(own) > 1 and _is_runtime(own[-1].f_code.co_filename):
        own.pop()
    return own


def _is_runtime(file: str) -> bool:
    return is_standard(file) or file.startswith(PACKAGE_FOLDER) or _RUNTIME.search(file) is not None


def _stack(frames: Sequence[FrameType]) -> list[Frame]:
    return [describe(frame, frame.f_lineno) for frame in frames]

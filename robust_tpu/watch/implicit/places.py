"""Reading from the training thread's stack what it is doing: a step, rare work in the step loop, or something else.

*Slow* work is of a kind that may take much longer than a step: compiling, saving, evaluating or a Keras callback. It is
recognized by the names on the stack. Slow work is *rare*, and gets the long deadline, unless most steps do it.

Every sequence of frames here begins with the outermost.
"""

from __future__ import annotations

import os
import re
from types import FrameType
from typing import NamedTuple, Sequence

from ...base import causes
from ...base.stacks import PACKAGE_FOLDER, Frame, describe, is_standard
from .. import diagnosis, requested
from ..inferred_deadline import Place
from ..timers import STEP
from .bytecode import Loop, awaits_next_item, is_generator
from .counters import CallCounters
from .step_loops import StepLoops, site_of

OWN_WORK = "script"  # The phase outside any loop that makes calls.
FIRST_STEPS = "first steps"  # The phase in a loop that has made calls, but too few to be a step loop.
_ARRAY_LIBRARIES = re.compile(r"-packages/(jax|jaxlib|numpy|tensorflow|torch)/")


class _Snapshot:
    """A thread's frames, and the loops that they were in.

    The thread runs on while its frames are read, and may leave a loop. So the loops are looked up only once.
    """

    def __init__(self, frames: Sequence[FrameType], known_loops: StepLoops) -> None:
        self.frames = frames
        self.loops: list[Loop] = []  # The innermost comes first.
        self.loop_depths: dict[Loop, int] = {}  # For each loop, the index of the innermost frame that runs it.
        for depth in reversed(range(len(frames))):
            for loop in known_loops.around([frames[depth]]):
                self.loops.append(loop)
                self.loop_depths.setdefault(loop, depth)


def locate(frames: Sequence[FrameType], counters: CallCounters) -> Place:
    """Where the thread with these frames is. Each call also teaches `counters.routine` what steps usually do."""
    loops = counters.loops
    snapshot = _Snapshot(frames, loops)
    step_loops = [loop for loop in snapshot.loops if loop in loops.step_loops]
    if step_loops:
        return _place_in_step_loop(snapshot, step_loops, counters)
    for loop in snapshot.loops:
        if loop in loops.calling and loop not in loops.outer:
            return _place_in_first_steps(snapshot, loop, counters)
    return _place_outside_steps(snapshot, counters)


def awaits_batch(frames: Sequence[FrameType], loops: StepLoops) -> bool:
    """Whether a frame waits for an iterator or a queue, in or below the loop that makes the calls."""
    for frame in reversed(frames):
        code = frame.f_code
        awaits_queue = code.co_name == "get" and code.co_filename.endswith("queue.py")
        if awaits_queue or awaits_next_item(frame) or is_generator(frame):
            return True
        if loops.calling.intersection(loops.around([frame])):
            return False
    return False


def in_tensorflow(frames: Sequence[FrameType]) -> bool:
    return any(f"{os.sep}tensorflow{os.sep}" in frame.f_code.co_filename for frame in frames)


def is_named_as_slow(frame: FrameType) -> bool:
    """Whether the frame's function is named like an evaluation or a save, whichever line it is at."""
    without_line = describe(frame, frame.f_lineno)._replace(code="")
    return diagnosis.slow_phase([without_line]) is not None


def describe_all(frames: Sequence[FrameType]) -> list[Frame]:
    return [describe(frame, frame.f_lineno) for frame in frames]


def _place_in_step_loop(snapshot: _Snapshot, step_loops: list[Loop], counters: CallCounters) -> Place:
    loops = counters.loops
    innermost = step_loops[0]
    training_loops = [loop for loop in step_loops if loop in loops.reporting]
    loop = training_loops[0] if training_loops else innermost
    work = _WorkInLoop(snapshot, loop, counters)
    work.record_sample()

    rare_phase = work.rare_phase()
    # The callers of the training loop say nothing about it. But another loop, as in a loader, may serve an evaluation.
    trains_in_another_loop = bool(loops.reporting) and not training_loops
    if rare_phase is None and trains_in_another_loop:
        rare_phase = work.phase_of_callers()

    is_usual_work = rare_phase is None or work.may_become_routine()
    timed_loops = snapshot.loops if is_usual_work else ()
    return Place(
        phase=rare_phase or STEP,
        turning=timed_loops,
        step_loop=innermost,
        reports_steps=innermost in loops.reporting,
        is_rare=rare_phase is not None,
    )


def _place_in_first_steps(snapshot: _Snapshot, loop: Loop, counters: CallCounters) -> Place:
    work = _WorkInLoop(snapshot, loop, counters)
    work.record_sample()
    rare_phase = work.rare_phase() or work.phase_of_callers()
    if rare_phase is not None:
        return Place(rare_phase, is_rare=True)
    return Place(FIRST_STEPS, turning=snapshot.loops)


def _place_outside_steps(snapshot: _Snapshot, counters: CallCounters) -> Place:
    slow_phase = _slow_phase(snapshot.frames, counters)
    if slow_phase is not None:
        return Place(slow_phase, is_rare=True)
    stack = describe_all(snapshot.frames)
    if any(frame.file.endswith("client/session.py") for frame in stack):
        requested.uses_sessions = True
    cause = diagnosis.cause_in(stack)
    if cause is None:
        return Place(OWN_WORK)
    if cause is causes.INPUT:
        return Place("input", turning=snapshot.loops)
    return Place("startup")


class _SlowFunction(NamedTuple):
    depth: int  # 0 for the frame that runs the loop.
    phase: str


class _WorkInLoop:
    """What a thread is doing inside one of its loops, at one moment."""

    def __init__(self, snapshot: _Snapshot, loop: Loop, counters: CallCounters) -> None:
        self._loop = loop
        self._counters = counters
        loop_depth = snapshot.loop_depths[loop]
        self._callers = snapshot.frames[:loop_depth]
        self._frames = snapshot.frames[loop_depth:]  # From the frame that runs the loop inwards.
        self._script_frames = _without_runtime(self._frames)
        self._slow_phase = _slow_phase(self._frames, counters)

    def record_sample(self) -> None:
        """Add this moment to what is known of the work that most steps do."""
        routine = self._counters.routine
        if self._slow_phase is None:
            routine.count_sample([])
            return
        routine.note_sites(map(site_of, self._script_frames), self._counters.iteration_of(self._loop))
        if routine.routine_depth(self._script_frames, self._loop) == len(self._script_frames):
            routine.count_sample(self._script_frames)
        else:
            routine.count_sample([])

    def rare_phase(self) -> str | None:
        """The phase of this work if it is slow, unless most steps do it."""
        if self._slow_phase is None or self._is_never_routine():
            return self._slow_phase
        routine = self._counters.routine
        routine_depth = routine.routine_depth(self._script_frames, self._loop)
        if routine_depth == len(self._script_frames):  # Every step comes here, so the script's names don't count.
            return diagnosis.slow_phase(describe_all(self._frames[routine_depth:]))

        # The frame at `routine_depth` has taken a rare branch. Though every step calls that function, it may now be
        # saving, or starting an evaluation that was due. But an "evaluation" that is busy in ordinary steps too, such
        # as `evaluate_schedule`, is only a helper of the step.
        function = self._innermost_slow_function()
        if function is None:
            return self._slow_phase
        may_be_helper = function.phase == diagnosis.EVALUATION and function.depth == routine_depth
        if may_be_helper and routine.is_busy(self._script_frames[routine_depth]):
            return None
        return function.phase

    def phase_of_callers(self) -> str | None:
        """The slow phase, if any, that the functions around the loop are named after."""
        return diagnosis.slow_phase(describe_all(self._callers))

    def may_become_routine(self) -> bool:
        """Whether the step before did this slow work too. The step deadline must then grow to allow for it."""
        if self._slow_phase is None or self._is_never_routine():
            return False
        routine_depth = self._counters.routine.routine_depth(self._script_frames, self._loop, min_streak=2)
        return routine_depth == len(self._script_frames)

    def _is_never_routine(self) -> bool:
        """Whether the slow phase holds however often the loop does this work."""
        # The loop is an evaluation's own, or a save's.
        if self._loop not in self._counters.loops.reporting and is_named_as_slow(self._frames[0]):
            return True
        # A library shows the phase, and not just the name that someone gave to a function.
        return self._slow_phase == diagnosis.COMPILATION or diagnosis.is_library_saving(describe_all(self._frames))

    def _innermost_slow_function(self) -> _SlowFunction | None:
        """The innermost function that is named like a save or an evaluation."""
        stack = describe_all(self._frames)
        for depth in reversed(range(len(stack))):
            phase = diagnosis.slow_phase(stack[depth:])
            if phase in (diagnosis.CHECKPOINT, diagnosis.EVALUATION):
                return _SlowFunction(depth, str(phase))
        return None


def _slow_phase(frames: Sequence[FrameType], counters: CallCounters) -> str | None:
    """The phase that the names show. TensorFlow compiles in native code, which only `counters.is_tracing` reveals."""
    phase = diagnosis.slow_phase(describe_all(frames))
    if phase is None and counters.is_tracing and in_tensorflow(frames):
        return diagnosis.COMPILATION
    return phase


def _without_runtime(frames: Sequence[FrameType]) -> list[FrameType]:
    """Drop the innermost frames that belong to Python, to this package or to an array library.

    In those, a call that blocks takes other branches than one that does not, so any hang would look like rare work.
    """
    kept = list(frames)
    while len(kept) > 1 and _is_runtime(kept[-1].f_code.co_filename):
        kept.pop()
    return kept


def _is_runtime(file: str) -> bool:
    return is_standard(file) or file.startswith(PACKAGE_FOLDER) or _ARRAY_LIBRARIES.search(file) is not None

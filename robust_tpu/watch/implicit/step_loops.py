"""What the places of a script's calls reveal: which loops make its steps, and which work belongs to every step.

Without step numbers, the end of a training loop looks like a hang: the calls just stop. So the step deadline holds only
while the script is inside a step loop, which is a loop that keeps making the same call.

Nothing here keeps a frame, as that would keep the frame's arrays in the device's memory.
"""

from __future__ import annotations

import collections
import re
from types import CodeType, FrameType
from typing import Counter, Hashable, Iterable, Iterator, NamedTuple, Sequence, Tuple

from ...base.stacks import PACKAGE_FOLDER
from .bytecode import Loop, is_generator, is_unconditional, loops_in

MIN_REPEATS = 3  # A loop that has made the same call this often is a step loop.

# A loop is an outer loop, such as one over epochs, if between two of its own calls the loops inside it make:
_MAX_INNER_CALLS = 4  # more calls than this,
OUTER_LOOP_STEPS = 2  # or at least this many steps. An inner loop over hooks or optimizers makes only one.

_ROUTINE_STEPS = 5  # Work under a condition is routine once it has been seen in this many steps in a row.
_MIN_BUSY_SAMPLES = 3
_MIN_BUSY_SHARE = 0.05

_MAX_CACHED_CODES = 10_000
# The loops in these files run over the leaves of a tree or the arrays of a checkpoint, never over steps.
_FILES_WITHOUT_STEPS = re.compile(r"jax/_src/|orbax/checkpoint/|-packages/tree/|tensorflow/python/util/")
_OPTIMIZER_HOOKS_FILE = "torch/optim/optimizer.py"  # Its loop runs over the hooks of one step.

# A place in a function: its code object's id, and an offset in the bytecode. It is a plain tuple for speed.
Site = Tuple[int, int]
Path = Tuple[Site, ...]  # The sites from a call outwards to its loop. Calls with equal paths are "the same call".


class Call(NamedTuple):
    """A call that has been traced to its loop."""

    loop: Loop
    path: Path
    is_repeated: bool  # The loop has made the same call at least MIN_REPEATS times.


class _CodeLoops(NamedTuple):
    code: CodeType  # Kept alive, so that no other code object gets its id.
    loops: list[Loop]


class StepLoops:
    """Learns from a script's calls which of its loops are step loops."""

    def __init__(self) -> None:
        self.step_loops: dict[Loop, int] = {}  # The step loops, each with its number of calls per iteration.
        self.calling: set[Loop] = set()  # The loops that have made a call.
        self.reporting: set[Loop] = set()  # The loops that have reported a training step.
        self.outer: set[Loop] = set()  # The loops around another loop's steps, such as a loop over epochs.

        self._repeats: dict[Hashable, dict[Path, int]] = collections.defaultdict(collections.Counter)  # By loop.
        self._last_number_by_path: dict[Path, int] = {}
        # What has happened in the loops inside each loop, since that loop's own last call.
        self._inner_calls: Counter[Loop] = collections.Counter()
        self._inner_steps: Counter[Loop] = collections.Counter()
        # The last noted call: its number, and the loops around the loop that made it.
        self._last_number = 0
        self._last_outer_loops: list[Loop] = []

        self._jax_call_sites: set[Site] = set()
        self._loops_by_code: dict[int, _CodeLoops] = {}

    def around(self, frames: Iterable[FrameType]) -> list[Loop]:
        """The loops that these frames are in, frame by frame. Within a frame, the innermost loop comes first."""
        enclosing = []
        for frame in frames:
            for loop in self._loops_of(frame.f_code):
                if loop.start <= frame.f_lasti <= loop.end:
                    enclosing.append(loop)
        return enclosing

    def note_call(self, frame: FrameType, number: int) -> Call | None:
        """Credit a call that `frame` made to the innermost loop around it. None if no loop can be credited.

        `number` counts all the calls, since not every one is noted.
        """
        self._catch_up_to(number)
        frames = self._frames_up_to_loop(frame)
        if not frames:
            return None
        loop_frame = frames[-1]
        if _FILES_WITHOUT_STEPS.search(loop_frame.f_code.co_filename):
            return None
        enclosing = self.around(walk(loop_frame))
        self._last_outer_loops = enclosing[1:]
        path = tuple(map(site_of, frames))
        return self._credit(enclosing[0], path, number)

    def note_report(self, call: Call, new_steps: int) -> None:
        """The call that was just noted has reported a step. A loop around several steps is no step loop after all."""
        self.reporting.add(call.loop)
        for loop in self._last_outer_loops:
            self._inner_steps[loop] += new_steps
            if self._inner_steps[loop] >= OUTER_LOOP_STEPS:
                self.step_loops.pop(loop, None)
                self._mark_as_outer(loop)

    def iterations_noted(self, loop: Hashable) -> int:
        """How often the loop's most frequent call has been noted."""
        counts = list(self._repeats.get(loop, {}).values())  # A copy, since the owner may add to them meanwhile.
        return max(counts, default=0)

    def note_jax_call_site(self, frame: FrameType) -> None:
        """Remember that a JAX function is called here. Such a call leaves no frame of its own on the stack."""
        self._jax_call_sites.add(site_of(frame))

    def is_at_jax_call_site(self, frame: FrameType) -> bool:
        """Whether the frame is at a place where it calls a JAX function."""
        return site_of(frame) in self._jax_call_sites

    def _catch_up_to(self, number: int) -> None:
        """Count the last noted call for its outer loops. The unnoted calls since then are taken to be like it."""
        calls = number - self._last_number
        for loop in self._last_outer_loops:
            self._count_inner_calls(loop, calls)
        if calls != 1:  # An outer loop may have made one of the unnoted calls itself.
            self._inner_steps.clear()
        self._last_number = number
        self._last_outer_loops = []

    def _count_inner_calls(self, loop: Loop, calls: int) -> None:
        self._inner_calls[loop] += calls
        # A step loop stays one if it evaluates now and then, or reports the steps that it makes of micro-batches.
        makes_steps = loop in self.step_loops or loop in self.reporting
        if self._inner_calls[loop] > _MAX_INNER_CALLS and not makes_steps:
            self._mark_as_outer(loop)

    def _mark_as_outer(self, loop: Loop) -> None:
        self.outer.add(loop)
        self._repeats.pop(loop, None)

    def _frames_up_to_loop(self, frame: FrameType) -> list[FrameType]:
        """`frame` and its callers, up to the first that is in a loop which could make steps. Empty if none is."""
        frames = []
        for caller in walk(frame):
            frames.append(caller)
            if self.around([caller]) and not _serves_its_callers_loop(caller):
                return frames
        return []

    def _credit(self, loop: Loop, path: Path, number: int) -> Call:
        self.calling.add(loop)
        self._inner_calls[loop] = 0
        self._inner_steps[loop] = 0
        self._repeats[loop][path] += 1
        is_repeated = self._repeats[loop][path] >= MIN_REPEATS
        if is_repeated and loop not in self.step_loops:
            calls_per_iteration = number - self._last_number_by_path[path]
            self.step_loops[loop] = max(calls_per_iteration, 1)
        self._last_number_by_path[path] = number
        return Call(loop, path, is_repeated)

    def _loops_of(self, code: CodeType) -> list[Loop]:
        cached = self._loops_by_code.get(id(code))
        if cached is not None:
            return cached.loops
        if len(self._loops_by_code) >= _MAX_CACHED_CODES:  # Only a program that generates code gets here.
            return []
        is_ours = code.co_filename.startswith(PACKAGE_FOLDER)
        loops = [] if is_ours else loops_in(code)
        self._loops_by_code[id(code)] = _CodeLoops(code, loops)
        return loops


class _Streak(NamedTuple):
    last_step: int  # The last step in which a site was seen.
    length: int  # In how many steps in a row it was seen.


class RoutineWork:
    """Tells the work that most steps do from the work that only a few do.

    A name alone would mislead: every step may call `maybe_save_checkpoint`, and a hang in there is a hang in the step.
    """

    def __init__(self) -> None:
        self._streaks: dict[Site, _Streak] = {}
        self._samples = 0
        self._samples_by_code: Counter[int] = collections.Counter()  # By the id of a function's code.

    def note_sites(self, sites: Iterable[Site], step: int) -> None:
        """Record that this step has passed these sites. A streak that has become long enough never ends."""
        for site in sites:
            streak = self._streaks.get(site)
            if streak is None:
                length = 1
            elif streak.length >= _ROUTINE_STEPS or step == streak.last_step:
                length = streak.length
            elif step == streak.last_step + 1:
                length = streak.length + 1
            else:
                length = 1
            self._streaks[site] = _Streak(step, length)

    def routine_depth(self, frames: Sequence[FrameType], loop: Loop, min_streak: int = _ROUTINE_STEPS) -> int:
        """How many frames, from the loop's own inwards, are at a place that every step passes.

        Either the bytecode shows that, or the place has been seen in `min_streak` steps in a row.
        """
        for depth, frame in enumerate(frames):
            streak = self._streaks.get(site_of(frame))
            if streak is not None and streak.length >= min_streak:
                continue
            own_loop = loop if depth == 0 else None
            if not is_unconditional(frame.f_code, frame.f_lasti, own_loop):
                return depth
        return len(frames)

    def count_sample(self, routine_frames: Iterable[FrameType]) -> None:
        """Count one reading of the stack, and the functions that it found doing routine work."""
        self._samples += 1
        self._samples_by_code.update(id(frame.f_code) for frame in routine_frames)

    def is_busy(self, frame: FrameType) -> bool:
        """Whether the frame's function takes time in ordinary steps, rather than only checking if its work is due."""
        needed = max(_MIN_BUSY_SAMPLES, _MIN_BUSY_SHARE * self._samples)
        return self._samples_by_code[id(frame.f_code)] >= needed


def site_of(frame: FrameType) -> Site:
    return id(frame.f_code), frame.f_lasti


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers. `traceback.walk_stack` would work out their line numbers too, which is slower."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _serves_its_callers_loop(frame: FrameType) -> bool:
    """Whether the frame's own loop only yields batches or runs hooks, for a step loop further out."""
    return is_generator(frame) or frame.f_code.co_filename.endswith(_OPTIMIZER_HOOKS_FILE)

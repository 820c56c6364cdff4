"""Derives the likely cause of a stall from its evidence."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from typing import Any, Hashable, Sequence

from ..base import causes
from ..base.messages import Meeting
from ..base.stacks import Frame, Stacks, read_frames

RESETS_IN_A_LOOP = 3
_CALLERS = 4  # The name of a function further out says little about what is blocked.
CHECKPOINT, COMPILATION, EVALUATION, CALLBACKS = "checkpoint", "compilation", "evaluation", "callbacks"

# Each is searched for in a frame's "file:function".
_JOINING = re.compile(r"jax/_src/distributed.py:initialize|collective_all_reduce_strategy.py:_initialize_multi_worker")
_STARTING = re.compile(r"jax/_src/xla_bridge.py:backends$")
_CONNECTING = re.compile(r"eager/remote.py:connect_to|eager/context.py:(set|update)_server_def|tpu_strategy_util.py")
_BARRIER = re.compile(r"multihost_utils.py|orbax/.*multihost.py:.*(sync|barrier)|jax/_src/distributed.py:shutdown")
_COMPILING = re.compile(
    r"jax/_src/(compiler.py|.*:(trace_to_jaxpr|lower_jaxpr_to_module))|func_graph.py:func_graph_from_py_func"
)
_LIBRARY_SAVING = re.compile(
    r"orbax/checkpoint/|flax/training/checkpoints|tensorflow/python/(checkpoint/|saved_model/|training/saver)"
    r"|keras/src/(saving/|callbacks/(model_checkpoint|backup_and_restore))"
)
_SAVING = re.compile(r":(?!\w*train)(\w*_)?(save|savez|dump|ckpt|checkpoint|restore)(_\w*)?$")
_SAVING_LINE = re.compile(r"\b(savez?|save_\w+|dump)\(")
_EVALUATING = re.compile(r":(?!\w*train)(\w*_)?(eval|evaluate|evaluation|val|validate|validation|predict)(_\w*)?$")
_AWAITING = re.compile(
    r"jax/_src/(array.py|api.py:.*(block|device_get)|interpreters/pxla.py:__call__)|eager/execute.py|ops.py:_numpy"
)
_READING = re.compile(
    r"(input_fn|generator_py_func|:__next__)$|data/ops/iterator_ops.py|(^|-packages/)grain/|robust_tpu/(corpus|records|data)/"
    r"|keras/src/(trainers/data_adapters/|engine/data_adapter|utils/data_utils)"
)


@dataclass
class Evidence:
    """The core fills in the first four, and adapters the rest."""

    phase: str
    stacks: Stacks  # The stalled thread's first.
    thread: int = 0  # The one that is blocked: the owner, or the thread that makes its call.
    unmoved_steps: int = 0  # Steps that returned since the step count last changed.
    resets: int = 0  # Sessions that ended without getting further than an earlier one.
    worker_silent: bool = False
    blocked_on_input: bool = False
    busy_without_accelerator: bool = False
    in_session_call: bool = False
    in_collective: bool = False  # The job has several hosts, and this one waits for its devices.
    endless: bool = False
    work: Hashable = None  # What the stall has interrupted, as `setbacks` names it.
    details: dict[str, Any] = field(default_factory=dict)


def likely_cause(seen: Evidence) -> causes.Cause:
    stack = [] if seen.in_session_call else next(iter(seen.stacks.values()), [])
    in_python = cause_in(stack)
    names_a_peer = in_python in (causes.PEER, causes.NOT_JOINED)
    candidates = [
        (seen.worker_silent and not in_python, causes.WORKER),
        (seen.resets >= RESETS_IN_A_LOOP, causes.RESET_LOOP),
        (names_a_peer, in_python),
        (seen.in_collective and not input_thread(seen.stacks), causes.PEER),
        (seen.phase == CHECKPOINT, causes.CHECKPOINT),
        (seen.endless, causes.ENDLESS),
        (seen.unmoved_steps > 0, causes.STEP_STUCK),
        (in_python, in_python),
        (seen.blocked_on_input or seen.phase == "input" or input_thread(seen.stacks), causes.INPUT),
        (seen.phase == COMPILATION, causes.COMPILE),
        (seen.busy_without_accelerator, causes.CPU),
    ]
    return next((cause for applies, cause in candidates if applies and cause), causes.UNKNOWN)


def cause_in(stack: list[Frame]) -> causes.Cause | None:
    """The cause that the innermost recognized frame of a stack shows."""
    cause = next(filter(None, map(_cause_at, reversed(stack))), None)
    return cause or (causes.CHECKPOINT if slow_phase(stack[-_CALLERS:]) == CHECKPOINT else None)


def meeting_in(stack: Sequence[Frame]) -> Meeting | None:
    if not any(_BARRIER.search(_place(frame)) for frame in stack):
        return None
    return Meeting.SAVE if is_library_saving(stack) else Meeting.BARRIER


def cause_of_freeze(stacks: Stacks) -> causes.Cause | None:
    """TensorFlow holds the GIL while it waits for its cluster, so that no watchdog can report."""
    cause = cause_in(next(iter(stacks.values()), []))
    return cause if cause in (causes.NOT_JOINED, causes.WORKER, causes.BACKEND) else None


def slow_phase(stack: list[Frame]) -> str | None:
    """The work that a stack shows, if it is of a kind that may take much longer than a step."""
    return _slow_phase(tuple(stack))


@functools.lru_cache(maxsize=1024)
def _slow_phase(stack: tuple[Frame, ...]) -> str | None:
    places = [_place(frame) for frame in stack]
    if any(map(_COMPILING.search, places)):
        return COMPILATION
    if is_library_saving(stack) or any(map(_SAVING.search, places)) or (stack and _SAVING_LINE.search(stack[-1].code)):
        return CHECKPOINT
    if any(map(_EVALUATING.search, places)):
        return EVALUATION
    calls_back = any("keras/src/callbacks" in place for place in places)
    awaits_the_step = any(place.endswith((":pythonify_logs", ":sync_to_numpy_or_python_type")) for place in places)
    return CALLBACKS if calls_back and not awaits_the_step else None


def awaits_devices(stack: list[Frame]) -> bool:
    """Whether a stack ends where the host waits for a result. With several hosts, that may be in a collective."""
    if not stack:
        return False
    return (
        bool(_AWAITING.search(_place(stack[-1])))
        or "block_until_ready" in stack[-1].code
        or cause_in(stack) is causes.PEER
    )


def awaits_input(stacks: Stacks) -> bool:
    return cause_in(next(iter(stacks.values()), [])) is causes.INPUT or input_thread(stacks) is not None


def is_saving(stack: list[Frame]) -> bool:
    """Whether a thread seems to be writing a checkpoint, rather than waiting for the next one to write."""
    awaits_work = any(_place(frame).endswith("queue.py:get") for frame in stack)
    return slow_phase(stack) == CHECKPOINT and not awaits_work and not _is_idle_event_loop(stack)


def is_library_saving(stack: Sequence[Frame]) -> bool:
    return any(_LIBRARY_SAVING.search(frame.file) for frame in stack)


def input_thread(stacks: Stacks) -> str | None:
    """If the stalled thread is in TensorFlow, the thread on which tf.data is running Python code."""
    if not any("tensorflow" in frame.file for frame in next(iter(stacks.values()), [])):
        return None
    return next((name for name, stack in stacks.items() if stack and stack[0].file.endswith("ops/script_ops.py")), None)


def is_debugging() -> bool:
    """Whether some thread is at the prompt of pdb, or of a debugger that is built on it."""
    codes = (frame.f_code for frames in read_frames().values() for frame, _ in frames)
    return any(code.co_name == "interaction" and code.co_filename.endswith(("pdb.py", "debugger.py")) for code in codes)


def _is_idle_event_loop(stack: list[Frame]) -> bool:
    """Orbax keeps such threads for good. A loop that runs until some task is complete is not idle."""
    functions = [frame.function for frame in stack]
    return functions[-3:] == ["run_forever", "_run_once", "select"] and "run_until_complete" not in functions


def _place(frame: Frame) -> str:
    return f"{frame.file}:{frame.function}"


@functools.lru_cache(maxsize=4096)
def _cause_at(frame: Frame) -> causes.Cause | None:
    patterns = (
        (_JOINING, causes.NOT_JOINED),
        (_STARTING, causes.BACKEND),
        (_CONNECTING, causes.WORKER),
        (_BARRIER, causes.PEER),
        (_COMPILING, causes.COMPILE),
        (_LIBRARY_SAVING, causes.CHECKPOINT),
        (_READING, causes.INPUT),
    )
    for pattern, cause in patterns:
        if pattern.search(_place(frame)):
            return cause
    if frame.function.endswith("model_fn"):
        return causes.MODEL_FN
    calls_a_hook = "monitored_session" in frame.file and (".begin(" in frame.code or ".end(" in frame.code)
    return (
        causes.HOOK if calls_a_hook or frame.function in ("after_create_session", "before_run", "after_run") else None
    )

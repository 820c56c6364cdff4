"""What a stack shows a thread to be doing, and the likely cause of a stall.

These are guesses from names. They label a stall or lengthen a deadline, and never end a run.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Hashable, Sequence

from ..base import causes
from ..base.messages import Meeting
from ..base.stacks import Frame, Stacks, read_frames

RESETS_IN_A_LOOP = 3
_NEAREST_CALLERS = 4  # The name of a function further out says little about what is blocked.

# The phases that may take much longer than a step.
CHECKPOINT = "checkpoint"
COMPILATION = "compilation"
EVALUATION = "evaluation"
CALLBACKS = "callbacks"

# Each is searched for in a frame's "file:function", except that _SAVING_LINE is for its line of code.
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

_CAUSE_BY_PATTERN = (  # The first match counts.
    (_JOINING, causes.NOT_JOINED),
    (_STARTING, causes.BACKEND),
    (_CONNECTING, causes.WORKER),
    (_BARRIER, causes.PEER),
    (_COMPILING, causes.COMPILE),
    (_LIBRARY_SAVING, causes.CHECKPOINT),
    (_READING, causes.INPUT),
)
_HOOK_METHODS = ("after_create_session", "before_run", "after_run")
_KERAS_AWAITING_STEP = (":pythonify_logs", ":sync_to_numpy_or_python_type")


@dataclass
class Evidence:
    """What is known about a stall. The core fills in the first four fields and `work`, and adapters the rest."""

    phase: str
    stacks: Stacks  # The stalled thread's comes first.
    thread: int = 0  # The thread that is blocked: the owner, or the one that makes its call.
    unmoved_steps: int = 0  # Steps that returned since the step count last changed.
    resets: int = 0  # Sessions that ended without getting further than an earlier one.
    worker_silent: bool = False
    blocked_on_input: bool = False
    busy_without_accelerator: bool = False
    in_session_call: bool = False  # The thread is in TensorFlow's session, so its Python stack shows no cause.
    in_collective: bool = False  # The job has several hosts, and this one waits for its devices.
    endless: bool = False  # It is in an evaluation that has no end.
    work: Hashable = None  # What the stall has interrupted, as `setbacks` names it.
    details: dict[str, Any] = field(default_factory=dict)  # Further rows for the report.


def likely_cause(evidence: Evidence) -> causes.Cause:
    cause_in_stack = None if evidence.in_session_call else cause_in(_first_stack(evidence.stacks))
    has_input_thread = bool(input_thread(evidence.stacks))
    rules = [  # The first that applies counts.
        (evidence.worker_silent and cause_in_stack is None, causes.WORKER),
        (evidence.resets >= RESETS_IN_A_LOOP, causes.RESET_LOOP),
        (cause_in_stack in (causes.PEER, causes.NOT_JOINED), cause_in_stack),
        (evidence.in_collective and not has_input_thread, causes.PEER),
        (evidence.phase == CHECKPOINT, causes.CHECKPOINT),
        (evidence.endless, causes.ENDLESS),
        (evidence.unmoved_steps > 0, causes.STEP_STUCK),
        (cause_in_stack is not None, cause_in_stack),
        (evidence.blocked_on_input or evidence.phase == "input" or has_input_thread, causes.INPUT),
        (evidence.phase == COMPILATION, causes.COMPILE),
        (evidence.busy_without_accelerator, causes.CPU),
    ]
    for applies, cause in rules:
        if applies and cause is not None:
            return cause
    return causes.UNKNOWN


def cause_of_freeze(stacks: Stacks) -> causes.Cause | None:
    """Why a process is frozen, if its stack tells. TensorFlow holds the GIL while it waits for its cluster."""
    cause = cause_in(_first_stack(stacks))
    if cause in (causes.NOT_JOINED, causes.WORKER, causes.BACKEND):
        return cause
    return None


def cause_in(stack: list[Frame]) -> causes.Cause | None:
    """The cause that the innermost recognized frame of a stack shows."""
    for frame in reversed(stack):
        cause = _cause_at(frame)
        if cause is not None:
            return cause
    if slow_phase(stack[-_NEAREST_CALLERS:]) == CHECKPOINT:
        return causes.CHECKPOINT
    return None


@functools.lru_cache(maxsize=4096)
def _cause_at(frame: Frame) -> causes.Cause | None:
    for pattern, cause in _CAUSE_BY_PATTERN:
        if pattern.search(_place(frame)):
            return cause
    if frame.function.endswith("model_fn"):
        return causes.MODEL_FN
    # "begin" and "end" are too common as names, so those methods are known by the line that calls them.
    calls_begin_or_end = "monitored_session" in frame.file and (".begin(" in frame.code or ".end(" in frame.code)
    if calls_begin_or_end or frame.function in _HOOK_METHODS:
        return causes.HOOK
    return None


def slow_phase(stack: list[Frame]) -> str | None:
    """The work that a stack shows, if it is of a kind that may take much longer than a step."""
    return _slow_phase(tuple(stack))


@functools.lru_cache(maxsize=1024)
def _slow_phase(stack: tuple[Frame, ...]) -> str | None:
    if not stack:
        return None
    if _has_frame(stack, _COMPILING):
        return COMPILATION
    if is_library_saving(stack) or _has_frame(stack, _SAVING) or _SAVING_LINE.search(stack[-1].code):
        return CHECKPOINT
    if _has_frame(stack, _EVALUATING):
        return EVALUATION
    is_in_callback = any("keras/src/callbacks" in frame.file for frame in stack)
    awaits_the_step = any(_place(frame).endswith(_KERAS_AWAITING_STEP) for frame in stack)
    if is_in_callback and not awaits_the_step:
        return CALLBACKS
    return None


def meeting_in(stack: Sequence[Frame]) -> Meeting | None:
    """The kind of call that a stack is in, if that call returns only once every host has made it."""
    if not _has_frame(stack, _BARRIER):
        return None
    if is_library_saving(stack):
        return Meeting.SAVE
    return Meeting.BARRIER


def awaits_devices(stack: list[Frame]) -> bool:
    """Whether a stack ends where the host waits for a result. With several hosts, that may be in a collective."""
    if not stack:
        return False
    innermost = stack[-1]
    if _AWAITING.search(_place(innermost)) or "block_until_ready" in innermost.code:
        return True
    return cause_in(stack) is causes.PEER


def awaits_input(stacks: Stacks) -> bool:
    """Whether the first of the threads waits for a batch."""
    return cause_in(_first_stack(stacks)) is causes.INPUT or input_thread(stacks) is not None


def input_thread(stacks: Stacks) -> str | None:
    """If the stalled thread is in TensorFlow, the name of the thread on which tf.data is running Python code."""
    if not any("tensorflow" in frame.file for frame in _first_stack(stacks)):
        return None
    for name, stack in stacks.items():
        if stack and stack[0].file.endswith("ops/script_ops.py"):
            return name
    return None


def is_saving(stack: list[Frame]) -> bool:
    """Whether a thread seems to be writing a checkpoint, rather than waiting for the next one to write."""
    awaits_work = any(_place(frame).endswith("queue.py:get") for frame in stack)
    return slow_phase(stack) == CHECKPOINT and not awaits_work and not _is_idle_event_loop(stack)


def is_library_saving(stack: Sequence[Frame]) -> bool:
    """Whether a stack is in the checkpoint code of Orbax, Flax, TensorFlow or Keras."""
    return any(_LIBRARY_SAVING.search(frame.file) for frame in stack)


def _is_idle_event_loop(stack: list[Frame]) -> bool:
    """Orbax keeps threads with idle event loops for good. A loop that runs until some task is complete is not idle."""
    functions = [frame.function for frame in stack]
    return functions[-3:] == ["run_forever", "_run_once", "select"] and "run_until_complete" not in functions


def is_debugging() -> bool:
    """Whether some thread is at the prompt of pdb, or of a debugger that is built on it."""
    return any(_is_at_debugger_prompt(frames) for frames in read_frames().values())


def _is_at_debugger_prompt(frames: list[tuple[FrameType, int]]) -> bool:
    for frame, _ in frames:
        code = frame.f_code
        if code.co_name == "interaction" and code.co_filename.endswith(("pdb.py", "debugger.py")):
            return True
    return False


def _first_stack(stacks: Stacks) -> list[Frame]:
    return next(iter(stacks.values()), [])


def _has_frame(stack: Sequence[Frame], pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(_place(frame)) for frame in stack)


def _place(frame: Frame) -> str:
    return f"{frame.file}:{frame.function}"

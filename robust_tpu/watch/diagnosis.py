"""From what was seen at a stall to its likely cause."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..base import causes
from ..base.stacks import Frame, Stacks, read_frames

RESETS_IN_A_LOOP = 3


@dataclass
class Evidence:
    """The core fills in the first three, and adapters the rest."""

    phase: str
    stacks: Stacks  # The stalled thread's first.
    unmoved_steps: int = 0  # Steps that returned since the step count last changed.
    resets: int = 0  # Sessions that ended without getting further than an earlier one.
    worker_silent: bool = False
    blocked_on_input: bool = False
    busy_without_accelerator: bool = False
    in_session_call: bool = False
    details: dict[str, Any] = field(default_factory=dict)


def likely_cause(seen: Evidence) -> causes.Cause:
    stack = [] if seen.in_session_call else next(iter(seen.stacks.values()), [])
    in_python = next(filter(None, map(_cause_in, reversed(stack))), None)
    candidates = [
        (seen.worker_silent and not in_python, causes.WORKER),
        (seen.resets >= RESETS_IN_A_LOOP, causes.RESET_LOOP),
        (seen.phase == "checkpoint", causes.CHECKPOINT),
        (seen.unmoved_steps > 0, causes.STEP_STUCK),
        (in_python, in_python),
        (seen.blocked_on_input or seen.phase == "input" or input_thread(seen.stacks), causes.INPUT),
        (seen.busy_without_accelerator, causes.CPU),
    ]
    return next((cause for applies, cause in candidates if applies and cause), causes.UNKNOWN)


def input_thread(stacks: Stacks) -> str | None:
    """If the stalled thread is in TensorFlow, the thread on which tf.data is running Python code."""
    if not any("tensorflow" in frame.file for frame in next(iter(stacks.values()), [])):
        return None
    return next((name for name, stack in stacks.items() if stack and stack[0].file.endswith("ops/script_ops.py")), None)


def is_debugging() -> bool:
    """Whether some thread is at the prompt of pdb, or of a debugger that is built on it."""
    codes = (frame.f_code for frames in read_frames().values() for frame, _ in frames)
    return any(code.co_name == "interaction" and code.co_filename.endswith(("pdb.py", "debugger.py")) for code in codes)


def _cause_in(frame: Frame) -> causes.Cause | None:
    if frame.function.endswith(("input_fn", "generator_py_func")) or frame.file.endswith("data/ops/iterator_ops.py"):
        return causes.INPUT
    if frame.function.endswith("model_fn"):
        return causes.MODEL_FN
    calls_a_hook = "monitored_session" in frame.file and (".begin(" in frame.code or ".end(" in frame.code)
    return (
        causes.HOOK if calls_a_hook or frame.function in ("after_create_session", "before_run", "after_run") else None
    )

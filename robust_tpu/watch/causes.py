"""From what was seen at a stall to its likely cause, and what to try."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from ..report import StallReport

WAITING_FOR_INPUT = "waiting for input"
WORKER_NOT_ANSWERING = "worker not answering"
STEP_NOT_ADVANCING = "step not advancing"
RUNNING_ON_CPU = "running on the CPU"
SESSION_RESETTING = "session keeps resetting"
BLOCKED_IN_MODEL_FN = "blocked in model_fn"
BLOCKED_IN_HOOK = "blocked in a hook"
CHECKPOINT_STUCK = "checkpoint not finishing"
UNKNOWN = "unknown"

ADVICE = {
    WAITING_FOR_INPUT: "Run robust_tpu.check_input_fn on the pipeline. Look for empty files, a filter that keeps "
    "nothing after repeat(), an unfed queue or a blocked generator.",
    WORKER_NOT_ANSWERING: "Check that the TPU is up and was not preempted, that the address is right, and that this "
    "machine is on the same network. `robust-tpu run` restarts a job after a preemption.",
    STEP_NOT_ADVANCING: "Steps return, but the step count stands still. Make train_op increment it, as "
    "optimizer.minimize(loss, global_step) does, and check for updates skipped over NaNs.",
    RUNNING_ON_CPU: "The CPU is busy, and there is no GPU or TPU. Mend the install, and add RequireDeviceHook to "
    "learn this at once. If the CPU is intended, raise the timeout, or look for an input that spins with "
    "robust_tpu.check_input_fn.",
    SESSION_RESETTING: "Each new session fails before it gets past the last one. See the last error, and the "
    "worker's log.",
    BLOCKED_IN_MODEL_FN: "See the stack. If building the graph really takes this long, raise startup_timeout.",
    BLOCKED_IN_HOOK: "See the stack. If the hook really takes this long, raise the timeout.",
    CHECKPOINT_STUCK: "Check that the model folder can be written. If a save really takes this long, raise "
    "startup_timeout.",
    UNKNOWN: "See the stack. If this phase really takes this long, raise its timeout.",
}
RESETS_IN_A_LOOP = 3
STEPS_STANDING_STILL = 10_000  # So many in a row are a stall even before the deadline.

# Matched against "file:line in function: code". The innermost frame that matches decides.
_FRAME_CAUSES = [
    (re.compile(r" in (\w*input_fn|generator_py_func):|/data/ops/iterator_ops\.py:"), WAITING_FOR_INPUT),
    (re.compile(r" in \w*model_fn:"), BLOCKED_IN_MODEL_FN),
    (
        re.compile(r" in (after_create_session|before_run|after_run):|monitored_session.*\.(begin|end)\("),
        BLOCKED_IN_HOOK,
    ),
]


@dataclass
class Evidence:
    phase: str
    stacks: dict[str, list[str]]  # The stalled thread's first.
    unmoved_steps: int = 0  # Steps that returned since the step count last changed.
    resets: int = 0  # Sessions that ended without getting further than an earlier one.
    worker_silent: bool = False
    blocked_on_input: bool = False
    busy_without_accelerator: bool = False
    in_session_call: bool = False
    details: dict[str, Any] = field(default_factory=dict)


def explain(report: StallReport, seen: Evidence) -> None:
    """Put the likely cause in the report, and the stack that shows it first."""
    report.cause = likely_cause(seen)
    report.advice = ADVICE[report.cause]
    report.details.update(seen.details)
    if seen.unmoved_steps:
        report.details["steps since the count moved"] = seen.unmoved_steps
    feeder = input_thread(seen.stacks)
    if feeder and report.cause == WAITING_FOR_INPUT:
        report.stacks = {feeder: seen.stacks[feeder], **seen.stacks}


def likely_cause(seen: Evidence) -> str:
    in_python = None if seen.in_session_call else _cause_in(next(iter(seen.stacks.values()), []))
    candidates = [
        (seen.worker_silent and not in_python, WORKER_NOT_ANSWERING),
        (seen.resets >= RESETS_IN_A_LOOP, SESSION_RESETTING),
        (seen.phase == "checkpoint", CHECKPOINT_STUCK),
        (seen.unmoved_steps > 0, STEP_NOT_ADVANCING),
        (in_python, in_python),
        (seen.blocked_on_input or seen.phase == "input" or input_thread(seen.stacks), WAITING_FOR_INPUT),
        (seen.busy_without_accelerator, RUNNING_ON_CPU),
    ]
    return next((cause for applies, cause in candidates if applies and cause), UNKNOWN)


def input_thread(stacks: dict[str, list[str]]) -> str | None:
    """If the stalled thread is in TensorFlow, the thread on which tf.data is running Python code."""
    if not any("tensorflow" in frame.partition(":")[0] for frame in next(iter(stacks.values()), [])):
        return None
    return next((name for name, stack in stacks.items() if stack and "ops/script_ops.py:" in stack[0]), None)


def _cause_in(stack: list[str]) -> str | None:
    return next((cause for frame in reversed(stack) for pattern, cause in _FRAME_CAUSES if pattern.search(frame)), None)

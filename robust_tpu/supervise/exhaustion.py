"""Naming in an attempt's cause the memory or the disk that ran out. It changes no decision. No I/O."""

from __future__ import annotations

import signal

from ..base.messages import Resource
from ..model_dir.attempts import Outcome
from .outcomes import Ending, shell_code
from .state import AttemptState

_FIRST_STEPS = 2


def explain(ending: Ending, state: AttemptState) -> Ending:
    reason = _what_ran_out(ending, state) if ending.outcome in (Outcome.FAILED, Outcome.BAD_DATA) else None
    return ending if reason is None else ending._replace(cause=f"{reason}: {ending.cause}")


def _what_ran_out(ending: Ending, state: AttemptState) -> str | None:
    exhausted = ending.failure.exhausted if ending.failure else None
    if exhausted == Resource.DEVICE_MEMORY:
        return _about_the_devices(state)
    if exhausted == Resource.DISK or state.resources.is_disk_full:
        return "the disk is full"
    if exhausted == Resource.HOST_MEMORY or state.has_oom_kill:
        return "the host ran out of memory"
    evidence = state.resources.memory_before_a_kill
    if ending.exit_code == shell_code(-signal.SIGKILL) and evidence is not None:
        return f"the host may have run out of memory ({evidence})"
    return None


def _about_the_devices(state: AttemptState) -> str:
    steps = state.steps
    is_early = (steps.last or 0) - (steps.first or 0) <= _FIRST_STEPS
    has_fitted = any(attempt.advanced for attempt in state.start.past.attempts)
    if is_early and has_fitted and state.start.checkpoints:
        return "device memory ran out only after a resume, which may hold both the restored and the initial state"
    return "device memory ran out"

"""Reports the preemption behind the exit code of TensorFlow's CloudTPUPreemptedHook."""

from __future__ import annotations

import os
import types

from ...base import heartbeat
from ...base.patches import Patches


def follow_preempted_hook(module: types.ModuleType, _options: object) -> None:
    """CloudTPUPreemptedHook calls `os._exit(1)` when the TPU is gone."""

    def exit_now(code: int) -> None:
        heartbeat.report_lifecycle(notice="CloudTPUPreemptedHook found the TPU preempted")
        os._exit(code)

    if hasattr(module, "os"):
        Patches().replace(module, os=types.SimpleNamespace(**{**vars(os), "_exit": exit_now}))

"""Reports the preemption behind the exit code of TensorFlow's CloudTPUPreemptedHook."""

from __future__ import annotations

import os
import types
from typing import Any

from ...base import heartbeat
from ...base.patches import Patches


def follow_preempted_hook(module: types.ModuleType, _options: object) -> None:
    """CloudTPUPreemptedHook calls `os._exit(1)` when the TPU is gone."""

    def exit_now(code: int) -> None:
        heartbeat.report_lifecycle(notice="CloudTPUPreemptedHook found the TPU preempted")
        os._exit(code)

    if hasattr(module, "os"):  # The hook's module gets a copy of `os`, so that no other code is affected.
        patched_os: Any = types.SimpleNamespace(**vars(os))
        patched_os._exit = exit_now
        Patches().replace(module, os=patched_os)

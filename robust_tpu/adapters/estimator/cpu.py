"""Detects whether this process is computing or waiting."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil

_SAMPLE_SECONDS, _BUSY_PERCENT = 0.1, 10
_LOOKS, _SECONDS_BETWEEN_LOOKS = 4, 0.01


def is_busy() -> bool:
    """Whether this process uses the CPU, or would if others on the machine left it any."""
    return psutil.Process().cpu_percent(_SAMPLE_SECONDS) > _BUSY_PERCENT or _keeps_asking_for_the_cpu()


def _keeps_asking_for_the_cpu() -> bool:
    for _ in range(_LOOKS):
        if _runnable_threads() < 2:  # This thread is one.
            return False
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True


def _runnable_threads() -> int:
    """Available on Linux only."""
    count = 0
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # It has ended.
            count += (thread / "stat").read_bytes().rpartition(b")")[2].startswith(b" R")
    return count

"""The worker on which a session runs: whether it answers, and whether it is computing or waiting."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import psutil

from ...watch.diagnosis import Evidence
from ...watch.monitor import Adapter, Monitor
from .tf_internals import tf

_RETRY_SECONDS = 0.25

_CPU_SAMPLE_SECONDS = 0.1
_BUSY_CPU_PERCENT = 10
_RUN_QUEUE_SAMPLES = 4
_SECONDS_BETWEEN_SAMPLES = 0.01


def is_remote(master: str | None) -> bool:
    return "://" in (master or "")


def ping(master: str, config: Any = None) -> None:
    """Run a no-op on the master. Unlike `list_devices`, a run releases the GIL while it waits."""
    with tf.Graph().as_default(), tf.Session(master, config=config) as session:
        session.run(tf.no_op())


def wait_for(master: str, config: Any, monitor: Monitor) -> None:
    """Return when the master answers. The monitor's deadline is the only limit."""
    silent_master = _SilentMaster(master)
    monitor.attach(silent_master)
    monitor.call(_ping_until_answered, master, config, monitor)
    monitor.detach(silent_master)


class _SilentMaster(Adapter):
    """Blames a stall on the master, for as long as it is attached to a monitor."""

    def __init__(self, master: str) -> None:
        self._master = master

    def add_evidence(self, evidence: Evidence) -> None:
        evidence.worker_silent = True
        evidence.details["master"] = self._master


def _ping_until_answered(master: str, config: Any, monitor: Monitor) -> None:
    while not monitor.stopped:
        try:
            ping(master, config)
            return
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError):
            time.sleep(_RETRY_SECONDS)
    raise tf.errors.CancelledError(None, None, f"Gave up waiting for {master}")


def has_accelerator(devices: list[Any]) -> bool:
    return any("CPU" not in device.device_type for device in devices)


def is_cpu_busy() -> bool:
    """Whether this process uses the CPU, or would use it if other processes left it any time."""
    if psutil.Process().cpu_percent(_CPU_SAMPLE_SECONDS) > _BUSY_CPU_PERCENT:
        return True
    return _is_starved_of_cpu()


def _is_starved_of_cpu() -> bool:
    """Whether another thread of this process is ready to run in each of several samples."""
    for _ in range(_RUN_QUEUE_SAMPLES):
        if _count_runnable_threads() < 2:  # The calling thread is always runnable.
            return False
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
    return True


def _count_runnable_threads() -> int:
    """The count comes from Linux's /proc. On other systems it is 0."""
    count = 0
    for thread in Path("/proc/self/task").glob("*"):
        try:
            stat = (thread / "stat").read_bytes()
        except OSError:  # The thread has ended.
            continue
        after_name = stat.rpartition(b")")[2]  # The line is "id (name) state ...".
        if after_name.startswith(b" R"):
            count += 1
    return count

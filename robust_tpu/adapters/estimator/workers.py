"""Asking a session's master whether it is there, and what devices it has."""

from __future__ import annotations

import time
from typing import Any

from ...watch.diagnosis import Evidence
from ...watch.monitor import Adapter, Monitor
from .tf_internals import tf

_RETRY_SECONDS = 0.25


def is_remote(master: str | None) -> bool:
    return "://" in (master or "")


def ping(master: str, config: Any = None) -> None:
    """Run a no-op there. Unlike `list_devices`, that releases the GIL while it waits."""
    with tf.Graph().as_default(), tf.Session(master, config=config) as session:
        session.run(tf.no_op())


def wait_for(master: str, config: Any, monitor: Monitor) -> None:
    """Return when the master answers. The monitor's deadline is the only limit."""
    waiting = _Waiting(master)
    monitor.attach(waiting)
    monitor.call(lambda: _ping_until_answered(master, config, monitor))
    monitor.detach(waiting)


class _Waiting(Adapter):
    def __init__(self, master: str) -> None:
        self._master = master

    def add_evidence(self, evidence: Evidence) -> None:
        evidence.worker_silent, evidence.details["master"] = True, self._master


def _ping_until_answered(master: str, config: Any, monitor: Monitor) -> None:
    while not monitor.stopped:
        try:
            return ping(master, config)
        except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError):
            time.sleep(_RETRY_SECONDS)
    raise tf.errors.CancelledError(None, None, f"Gave up waiting for {master}")


def has_accelerator(devices: list[Any]) -> bool:
    return any("CPU" not in device.device_type for device in devices)


def heavy_ops(ops: list[Any]) -> list[Any]:
    """The ops that should run on an accelerator."""
    return [op for op in ops if op.type.startswith(("MatMul", "BatchMatMul", "Conv", "Einsum"))]

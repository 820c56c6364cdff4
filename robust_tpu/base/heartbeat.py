"""This process's heartbeat, which is sent to its subscribers whenever a part of it changes."""

from __future__ import annotations

import os
import threading
from typing import Any, Callable

from .messages import Failure, Heartbeat, Losses, Saving

# Guards the heartbeat, and also the watchdogs. A fork waits for it, so no child inherits it locked.
lock = threading.RLock()
# Each is called under the lock, and must not block.
subscribers: list[Callable[[Heartbeat], None]] = []
# On a pod, the supervisor keeps this file while another host compiles, saves or evaluates.
busy_peer_file = ""
_current = Heartbeat(os.getpid())


def current() -> Heartbeat:
    return _current


def report_liveness(active: bool = False, **fields: Any) -> None:
    """Change some fields of the Liveness. `active` counts as a sign of life."""
    with lock:
        liveness = _current.liveness
        activity = liveness.activity + 1 if active else liveness.activity
        _send(liveness=liveness._replace(activity=activity, **fields))


def report_lifecycle(**fields: Any) -> None:
    """Change some fields of the Lifecycle."""
    with lock:
        _send(lifecycle=_current.lifecycle._replace(**fields))


def report_training_from(step: int, is_inferred: bool = False) -> None:
    """Training begins, or begins again, at `step`."""
    with lock:
        report_lifecycle(trained=False)
        report_liveness(first_step=step, step=step, step_is_inferred=is_inferred)


def report_failure(failure: Failure) -> None:
    _send(failure=failure)


def report_setback(setback: Failure | None) -> None:
    """None withdraws the setback."""
    _send(setback=setback)


def report_losses(losses: Losses) -> None:
    _send(losses=losses)


def report_saving(saving: Saving) -> None:
    if saving != _current.saving:
        _send(saving=saving)


def is_a_peer_busy() -> bool:
    return os.path.exists(busy_peer_file)


def _send(**parts: Any) -> None:
    global _current
    with lock:
        _current = _current._replace(**parts)
        for send in subscribers:
            send(_current)


def _reset_after_fork() -> None:
    global _current
    _current = Heartbeat(os.getpid())
    lock.release()


os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_reset_after_fork)

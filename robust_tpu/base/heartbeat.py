"""The one liveness message: what a process tells the sentinel, the supervisor or the caller of a build."""

from __future__ import annotations

import contextlib
import json
import os
import threading
from typing import Any, Callable, NamedTuple

FORMAT_VERSION = 1
TRANSIENT, BAD_DATA, BAD_CONFIG, UNCLASSIFIED = "transient", "bad data", "bad config", "unclassified"

# Also guards the watchdogs. A fork waits for it, so no child inherits it locked.
lock = threading.RLock()
# Each is called under the lock with this process's heartbeat whenever that changes, and must not block.
subscribers: list[Callable[[Heartbeat], None]] = []
# On a pod, the supervisor keeps this file while another host compiles, saves or evaluates.
busy_peer_file = ""


class Heartbeat(NamedTuple):
    """Each replaces the one before, so a lost one does no harm. Later releases may add fields, and change none."""

    pid: int
    phase: str | None = None  # That of the watchdog that is nearest to its deadline; None if none is armed.
    seconds_left: float = 0.0  # Negative past the deadline, and infinite while the clock is paused.
    step: int | None = None
    activity: int = 0  # Grows several times a second while a watchdog is armed, or a preparation or scan advances.
    error: str | None = None  # The uncaught exception, in a line.
    exit_code: int | None = None  # Set if that exception has a code of its own.
    version: int = FORMAT_VERSION
    idle: float = 0.0
    deadline: float = 0.0
    cause: str | None = None  # The code of the latest stall.
    stalls: int = 0  # How many there have been in a row, at one step.
    report_dir: str | None = None  # Where the sentinel saves its report.
    first_step: int | None = None
    trained: bool = False  # Training has finished, and has not begun again.
    relative_steps: bool = False  # The script calls train(steps=N), so a restart would add N more steps.
    waiting: bool = False  # For a checkpoint from another job.
    evaluator: bool = False  # It has waited for one in the supervisor's folder.
    notice: str | None = None  # A preemption notice.
    kind: str | None = None  # Of the error: one of the four above.
    place: str | None = None  # The error's type, and where it was raised.
    held_by: str | None = None  # Set once the script has ended: what may be keeping the process alive.
    status: int | None = None  # The script's exit status, if that is known by then.
    pipe: int | None = None  # The inode of standard output, if that is a pipe.
    stall: str | None = None  # The cause and phase of a stall whose error has yet to be raised.
    input_share: float | None = None  # Of the steps' time so far, if it is measured.
    wait_share: float | None = None  # Of the recent steps' time, what went into waiting for devices or other hosts.

    def encode(self) -> bytes:
        """A line of JSON. It begins with a line end too, since a full pipe may have cut the line before."""
        fields = {name: value for name, value in zip(self._fields, self) if value is not None}
        return f"\n{json.dumps(fields, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class Decoder:
    """Turns the bytes of a stream back into heartbeats."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, received: bytes) -> list[Heartbeat]:
        *lines, self._unread = (self._unread + received).split(b"\n")
        beats = []
        for line in filter(None, lines):
            with contextlib.suppress(ValueError):
                beats.append(Heartbeat(**{key: v for key, v in json.loads(line).items() if key in Heartbeat._fields}))
        return beats


def is_a_peer_busy() -> bool:
    return os.path.exists(busy_peer_file)


def current() -> Heartbeat:
    return _current


def update(active: bool = False, **fields: Any) -> None:
    """Change this process's heartbeat, and send it. `active` counts as a sign of life."""
    global _current
    with lock:
        if _current.pid != os.getpid():  # A forked child starts afresh.
            _current = Heartbeat(os.getpid())
        _current = _current._replace(activity=_current.activity + active, **fields)
        for send in subscribers:
            send(_current)


_current = Heartbeat(os.getpid())
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

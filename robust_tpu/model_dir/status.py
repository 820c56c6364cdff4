"""The small objects through which a job's hosts, and anyone else, learn how it is doing. Each has one writer."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import socket
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, TypeVar

from ..base import causes, storage
from ..base.blocking import call_with_deadline
from ..base.failures import why_it_failed
from ..base.output import log_later

T = TypeVar("T")
FORMAT_VERSION = 1
FOLDER, POD_FILE = "robust_tpu_status", "pod.json"
# A host's states. At ENDING it has announced its attempt's end, and at ENDED its processes are gone.
WAITING, RUNNING, ENDING, ENDED, EXITED = "waiting", "running", "ending", "ended", "exited"
_BRIEF_SECONDS = 0.3  # A shorter phase is not reported to the other hosts.


class Timing(NamedTuple):
    """The intervals for reading and writing statuses, in seconds."""

    poll: float  # Between two reads, and at least between two writes: Cloud Storage allows one a second.
    keepalive: float  # At most between two writes.
    silence: float  # A writer that has not written for this long may be gone.

    @classmethod
    def of(cls, model_dir: str) -> Timing:
        return cls(2.0, 5.0, 30.0) if storage.is_remote(model_dir) else cls(0.25, 1.0, 10.0)


@dataclass(frozen=True)
class HostStatus:
    """Later releases may add fields, and change none."""

    host: int = 0
    host_count: int = 1
    hostname: str = field(default_factory=socket.gethostname)
    run: str = field(default_factory=lambda: uuid.uuid4().hex[:12])  # On a pod, the same for all hosts.
    round: int = 0  # On a pod, which of its joint attempts this is about.
    serial: int = 0  # Grows with each write.
    updated_at: float = 0.0  # A Unix time, for people: no decision depends on another machine's clock.
    supervised: bool = True
    evaluator: bool = False
    relays: str | None = None  # If its command runs on another machine, the run that writes a status there.
    state: str = WAITING
    started_at: float | None = None  # This field and the rest describe the current attempt.
    phase: str | None = None
    step: int | None = None
    first_step: int | None = None
    rate: float | None = None  # Steps a second.
    idle: float = 0.0
    between_steps: float = 0.0  # For how long it has been in other phases than a step.
    wait_share: float | None = None  # Of a step's time, what goes into waiting for the devices or the other hosts.
    trained: bool = False
    script_ended: bool = False
    split: dict[str, float] = field(default_factory=dict)
    spans: list[tuple[str, float]] = field(default_factory=list)
    outcome: str | None = None
    cause: str = ""
    exit_code: int | None = None
    error_kind: str | None = None
    error_place: str | None = None
    stall_code: str | None = None  # Where it was blocked, whether or not its deadline had passed.
    stall_place: str | None = None
    bystander: bool = False  # It was ended because another host's attempt had.

    @property
    def file_name(self) -> str:
        return f"host-{self.host}.json" if self.host_count > 1 else f"run-{self.run}.json"

    @property
    def situation(self) -> tuple[object, ...]:
        """The fields whose change is published immediately."""
        return self.run, self.round, self.state, self.script_ended, self.is_busy

    @property
    def is_busy(self) -> bool:
        """Whether it is at work, other than a step, for which the other hosts may have to wait."""
        is_at_work = self.state == RUNNING and not self.script_ended and self.stall_code is None
        return is_at_work and self.between_steps > _BRIEF_SECONDS

    @property
    def is_stepping(self) -> bool:
        return self.phase in ("step", "input")


def path(model_dir: str, name: str = "") -> str:
    return storage.join(model_dir, f"{FOLDER}/{name}".rstrip("/"))


def encode(record: Any) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(record)}).encode()


def decode(cls: Callable[..., T], content: bytes | None) -> T | None:
    """None for anything but such a record."""
    known = {one.name for one in dataclasses.fields(cls)}  # type: ignore[arg-type]
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        fields = json.loads(content or b"")
        return cls(**{name: value for name, value in fields.items() if name in known}) if fields["version"] else None
    return None


def read(cls: Callable[..., T], model_dir: str, name: str) -> T | None:
    content = storage.read_if_there(path(model_dir, name))
    if content is not None and decode(cls, content) is None:  # It may have been caught half rewritten.
        content = storage.read_if_there(path(model_dir, name))
    return decode(cls, content)


class StatusWriter:
    """Rewrites one host's status on a thread, so that slow or unreachable storage blocks nothing.

    On a pod it also rewrites an empty alert object when the situation changes. One listing of the alerts then tells
    the leader whose status is worth reading.
    """

    def __init__(self, model_dir: str, status: HostStatus) -> None:
        self.status = status
        self._model_dir, self._timing = model_dir, Timing.of(model_dir)
        self._name = status.file_name
        self._written: HostStatus | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="robust_tpu status", daemon=True)
        self._serial, self._has_warned, self._exists = 0, False, False

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.status = dataclasses.replace(self.status, **fields)

    def close(self, **fields: Any) -> None:
        """Write a last status, unless none has been written."""
        self.update(state=EXITED, **fields)
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(self._timing.silence / 2)

    def _keep_writing(self) -> None:
        written_at = -self._timing.keepalive
        while True:
            is_last, status = self._closed.is_set(), self.status
            is_news = self._written is None or status.situation != self._written.situation
            if is_news or time.monotonic() - written_at >= self._timing.keepalive:
                written_at = time.monotonic()
                self._try_writing(status, is_news)
            if is_last:
                return
            time.sleep(self._timing.poll / 2)

    def _try_writing(self, status: HostStatus, is_news: bool) -> None:
        def write() -> None:
            self._write(path(self._model_dir, self._name), encode(stamped))
            if is_news and status.host_count > 1:
                storage.write_bytes(path(self._model_dir, f"alert-{status.host}"), b"")

        self._serial += 1
        stamped = dataclasses.replace(status, serial=self._serial, updated_at=time.time())
        try:
            call_with_deadline(write, self._timing.silence / 3, phase="status", cause=causes.STORAGE)
            self._written = status
        except Exception as error:
            if not self._has_warned:
                log_later(
                    logging.WARNING, "Could not write the job's status, and will try again: %s", why_it_failed(error)
                )
            self._has_warned = True

    def _write(self, file: str, content: bytes) -> None:
        """On a disk, a lone host rewrites in place: a new file would fail a script that is deleting the folder.

        BackupAndRestore does that when training ends. So a file that has vanished is made again only the next time.
        """
        if self._exists and self.status.host_count == 1 and not storage.is_remote(file):
            self._exists = False
            with contextlib.suppress(FileNotFoundError), open(file, "r+b", buffering=0) as existing:
                existing.write(content.ljust(os.fstat(existing.fileno()).st_size))
                self._exists = True
            if self._exists or not self._closed.is_set():
                return
        storage.write_bytes(file, content)
        self._exists = True

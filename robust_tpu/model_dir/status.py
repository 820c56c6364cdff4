"""The small files through which a job's hosts, and anyone else, learn how it is doing. Each has one writer."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import json
import logging
import os
import socket
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

from ..base import arguments, causes, storage, threads
from ..base.blocking import call_with_deadline
from ..base.failures import why_it_failed
from ..base.messages import Heartbeat, Liveness, PhaseKind
from ..base.output import log_later

T = TypeVar("T")
FORMAT_VERSION = 1
FOLDER = "robust_tpu_status"
POD_FILE = "pod.json"

# A host's states.
WAITING = "waiting"
RUNNING = "running"
ENDING = "ending"  # It has announced its attempt's end.
ENDED = "ended"  # The attempt's processes are gone.
EXITED = "exited"  # The writer of the status has ended.

_READER_THREADS = 16
_BRIEF_SECONDS = 0.3  # A shorter phase is not reported to the other hosts.


class Timing(NamedTuple):
    """The intervals for reading and writing statuses, in seconds."""

    poll: float  # Between two reads, and at least between two writes: Cloud Storage allows one a second.
    keepalive: float  # At most between two writes.
    silence: float  # A writer that has not written for this long may be gone.

    @classmethod
    def of(cls, model_dir: str) -> Timing:
        if storage.is_remote(model_dir):
            return cls(poll=2.0, keepalive=5.0, silence=30.0)
        return cls(poll=0.25, keepalive=1.0, silence=10.0)


def new_id() -> str:
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class HostStatus:
    """How one host is doing. A stored format: later releases may add fields, and change none."""

    host: int = 0
    host_count: int = 1
    hostname: str = field(default_factory=socket.gethostname)
    run: str = field(default_factory=new_id)  # On a pod, the same for all hosts.
    round: int = 0  # On a pod, which of its joint attempts this is about.
    serial: int = 0  # Grows with each write.
    updated_at: float = 0.0  # A Unix time, for people: no decision depends on another machine's clock.
    supervised: bool = True
    evaluator: bool = False
    relays: str | None = None  # If its command runs on another machine, the run that writes a status there.
    state: str = WAITING

    # The current attempt.
    started_at: float | None = None
    phase: str | None = None
    step: int | None = None
    first_step: int | None = None
    rate: float | None = None  # Steps a second.
    call_rate: float | None = None  # Where there is no step number: the step loop's calls a second.
    until_step: int | None = None
    loss: float | None = None
    loss_is_nan: bool = False
    idle: float = 0.0
    silent: float | None = None  # For how long its armed watchdog has sent no heartbeat.
    between_steps: float = 0.0  # For how long it has been in other phases than a step.
    wait_share: float | None = None  # Of a step's time, what goes into waiting for the devices or the other hosts.
    trained: bool = False
    script_ended: bool = False
    split: dict[str, float] = field(default_factory=dict)
    spans: list[tuple[str, float]] = field(default_factory=list)
    unmeasured: Sequence[str] = ()
    course: dict[str, Any] = field(default_factory=dict)

    # How the attempt has ended.
    outcome: str | None = None
    cause: str = ""
    exit_code: int | None = None
    error_kind: str | None = None
    error_place: str | None = None
    error_source: str | None = None
    lost_peer: bool = False  # Its error only follows from the loss of another host.
    from_runtime: bool = False  # Its error comes from the devices' runtime, which also passes on other hosts' faults.
    meeting: str | None = None  # The save or barrier in which it waited for the other hosts.
    stall_code: str | None = None  # Where it was blocked, whether or not its deadline had passed.
    stall_place: str | None = None
    bystander: bool = False  # It was ended because another host's attempt had.
    ended_early: bool = False  # At a learned deadline.
    suspicion: dict[str, Any] | None = None  # What speaks against its checkpoints.
    open_attempt: dict[str, Any] | None = None  # Until it is logged: its record, in case this supervisor is lost.

    # These are set on a pod only.
    supervisor: str = ""  # The id of the supervisor that writes this status.
    machine: str = ""  # Supervisors with the same value exclude each other by a lock.
    job: str = ""
    is_newcomer: bool = False  # This supervisor has not run the command yet.
    has_finished: bool = False  # The command has finished in this round, whatever became of its supervisor.
    finished_jobs: Sequence[str] = ()  # The commands that the pod has finished in this folder before.
    ballot: dict[str, Any] | None = None  # Its part in agreeing on extra saves.
    final: bool = False  # The job has ended, and this supervisor knows it.

    @property
    def file_name(self) -> str:
        if self.host_count > 1:
            return f"host-{self.host}.json"
        return f"run-{self.run}.json"

    @property
    def situation(self) -> tuple[object, ...]:
        """The fields whose change is published immediately."""
        ballot = self.ballot or {}
        votes = [ballot.get(name) for name in ("voters", "wants_last", "accepted", "rejected")]
        return self.run, self.round, self.state, self.script_ended, self.is_busy, votes

    @property
    def is_busy(self) -> bool:
        """Whether the host is at work, other than a step, for which the other hosts may have to wait."""
        is_at_work = self.state == RUNNING and not self.script_ended and self.stall_code is None
        return is_at_work and self.between_steps > _BRIEF_SECONDS

    @property
    def is_stepping(self) -> bool:
        return self.as_heartbeat().liveness.is_stepping

    def as_heartbeat(self) -> Heartbeat:
        """This status as a heartbeat, for a supervisor that follows this host from another machine."""
        kind = None if self.phase is None else PhaseKind.from_name(self.phase)
        liveness = Liveness(self.phase, kind, idle=self.idle, step=self.step, first_step=self.first_step, activity=1)
        return Heartbeat(-1, liveness)


def path(model_dir: str, name: str = "") -> str:
    """The path of a file in the status folder or, without a name, of that folder."""
    return storage.join(model_dir, f"{FOLDER}/{name}".rstrip("/"))


def encode(record: Any) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, **vars(record)}).encode()


def decode(cls: Callable[..., T], content: bytes | None) -> T | None:
    """The dataclass `cls` that `content` holds, or None if it holds none. Raises a ConfigError for a newer format."""
    try:
        fields = json.loads(content or b"")
        version = fields["version"]
    except (KeyError, TypeError, ValueError):
        return None
    arguments.format_version("a status", version, FORMAT_VERSION)
    try:
        return arguments.collect(cls, fields)
    except TypeError:  # A required field is missing.
        return None


def read(cls: Callable[..., T], model_dir: str, name: str) -> T | None:
    content = storage.read_if_there(path(model_dir, name))
    record = decode(cls, content)
    if content is not None and record is None:  # The file may have been caught half rewritten.
        record = decode(cls, storage.read_if_there(path(model_dir, name)))
    return record


def read_files(model_dir: str, names: Sequence[str]) -> list[bytes | None]:
    """The content of each of the named files of the status folder, or None for a missing file."""
    paths = [path(model_dir, name) for name in names]
    if len(paths) < 2:
        return [storage.read_if_there(file) for file in paths]
    with concurrent.futures.ThreadPoolExecutor(_READER_THREADS) as readers:
        return list(readers.map(storage.read_if_there, paths))


def read_hosts(model_dir: str, names: Iterable[str]) -> list[HostStatus]:
    """The named statuses in the same order, without any that is missing or damaged."""
    with concurrent.futures.ThreadPoolExecutor(_READER_THREADS) as readers:
        hosts = readers.map(lambda name: read(HostStatus, model_dir, name), names)
        return [host for host in hosts if host is not None]


class StatusWriter:
    """Rewrites the status of a job on one host, on a thread, so that slow or unreachable storage blocks nothing."""

    def __init__(self, model_dir: str, status: HostStatus) -> None:
        self.status = status
        self._model_dir = model_dir
        self._file_name = status.file_name
        self._timing = Timing.of(model_dir)
        self._last_written: HostStatus | None = None
        self._serial = 0
        self._file_exists = False
        self._has_warned = False
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread = threads.Thread(target=self._keep_writing, name="robust_tpu status", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.status = dataclasses.replace(self.status, **fields)

    def close(self, **fields: Any) -> None:
        """Write a last status, unless the writer was never started."""
        self.update(state=EXITED, **fields)
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(self._timing.silence / 2)

    def _keep_writing(self) -> None:
        written_at = -self._timing.keepalive
        while True:
            is_last = self._closed.is_set()  # Read before the status, so that the last write has the final fields.
            status = self.status
            has_changed = self._last_written is None or status.situation != self._last_written.situation
            if has_changed or time.monotonic() - written_at >= self._timing.keepalive:
                written_at = time.monotonic()
                self._try_writing(status)
            if is_last:
                return
            time.sleep(self._timing.poll / 2)

    def _try_writing(self, status: HostStatus) -> None:
        self._serial += 1
        stamped = dataclasses.replace(status, serial=self._serial, updated_at=time.time())
        try:
            call_with_deadline(
                lambda: self._write(stamped), self._timing.silence / 3, phase="status", cause=causes.STORAGE
            )
            self._last_written = status
        except Exception as error:
            if not self._has_warned:
                why = why_it_failed(error)
                log_later(logging.WARNING, "Could not write the job's status, and will try again: %s", why)
            self._has_warned = True

    def _write(self, status: HostStatus) -> None:
        """On a disk, the file is rewritten in place: a new file would fail a script that is deleting the folder.

        BackupAndRestore deletes the folder when training ends. So a file that has vanished is created again only by
        the next write, or by the last one.
        """
        file = path(self._model_dir, self._file_name)
        content = encode(status)
        if self._file_exists and not storage.is_remote(file):
            self._file_exists = False  # After any error below, the next write creates the file anew.
            if _overwrite_in_place(file, content):
                self._file_exists = True
                return
            if not self._closed.is_set():
                return
        storage.write_bytes(file, content)
        self._file_exists = True


def _overwrite_in_place(file: str, content: bytes) -> bool:
    """Returns False if the file is missing. Spaces cover what is left of a longer content."""
    try:
        with open(file, "r+b", buffering=0) as existing:
            old_size = os.fstat(existing.fileno()).st_size
            existing.write(content.ljust(old_size))
    except FileNotFoundError:
        return False
    return True

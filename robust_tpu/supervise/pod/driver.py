"""Runs the pod's protocol against the real folder, the real clock and a real file lock."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import socket
import tempfile
import threading
import time
from typing import Any, Callable, TypeVar

from ...base import causes, storage
from ...base.blocking import call_with_deadline
from ...base.output import WarnOnce
from ...model_dir import status
from ...model_dir.listing import list_folder
from ...model_dir.status import HostStatus
from ..events import PodView
from ..peers import Peers
from ..settings import RunSettings
from .arrival import Arrival
from .context import Context
from .member import Member
from .operations import Action, ListFiles, ReadFiles, ReplaceFile, Request, Steps, TakeHostLock, TouchFile
from .pod_status import PodStatus, Verdict
from .sync import Sync

T = TypeVar("T")
Perform = Callable[[Any], Any]  # Carries out an action, and returns its result.
_REQUESTS = (TakeHostLock, ListFiles, ReadFiles, ReplaceFile, TouchFile)


class PodPeers(Peers):
    """This host's connection to its pod. The folder is polled on a thread, so that slow storage blocks nothing."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._model_dir = settings.model_dir
        self._context = Context(settings.model_dir, settings.patience, time.monotonic, WarnOnce())
        self._timing = self._context.timing
        self._initial_status = HostStatus(
            host=settings.host.number,
            host_count=settings.host.total,
            supervisor=status.new_id(),
            job=settings.job,
            is_newcomer=True,
        )
        self._host_lock = HostLock(settings.model_dir, settings.host.number)
        self._sync: Sync | None = None  # Set once this host has its place.
        self._member: Member | None = None
        self._protocol_lock = threading.RLock()  # Held while the protocol's code runs, and never during I/O.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="robust_tpu pod", daemon=True)

    @property
    def status(self) -> HostStatus:
        if self._sync is None:
            return self._initial_status
        return self._sync.own

    @property
    def leads(self) -> bool:
        return self._sync is not None and self._sync.has_led

    @property
    def view(self) -> PodView:
        with self._protocol_lock:
            if self._member is None:
                return PodView()
            return self._member.view

    def arrive(self) -> Verdict | None:
        """Take this host's place and start polling, or else return the verdict with which to exit."""
        arrival = Arrival(self._initial_status, self._context)
        result = self._drive(arrival.join(), perform=lambda _wait: time.sleep(self._timing.poll))
        if isinstance(result, Verdict):
            return result
        self._sync = Sync(result, self._context, time.time)
        self._member = Member(self._sync, self._context, self._settings.max_restarts)
        self._thread.start()
        return None

    def take_part(self, perform: Perform) -> Verdict:
        """Take part until the pod's run is over. `perform` carries out the actions that are not requests."""
        assert self._member is not None
        return self._drive(self._member.run(), perform)

    def wait(self) -> None:
        """Carry out a Wait action. It is short, so that the result of a poll is noticed soon."""
        time.sleep(self._timing.poll / 5)

    def may_repair(self) -> bool:
        # The others may have gone on while this host was frozen, so the pod's status is read afresh.
        pod = status.read(PodStatus, self._model_dir, status.POD_FILE)
        return pod is not None and pod.is_led_between_attempts(self.status)

    def give_up(self, verdict: Verdict) -> None:
        """End the run for the entire pod, if this host leads it."""
        with self._protocol_lock:
            if self._member is not None:
                self._member.give_up(verdict)

    def update_status(self, **fields: object) -> None:
        with self._protocol_lock:
            if self._sync is not None:
                self._sync.update(**fields)

    def start_writing(self) -> None:
        """Does nothing: a host of a pod writes its status from the moment that it has its place."""

    def close(self, **fields: object) -> None:
        self.update_status(state=status.EXITED, **fields)
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(self._timing.silence)
        self._host_lock.release()

    def _keep_polling(self) -> None:
        sync = self._sync
        assert sync is not None
        half_interval = self._timing.poll / 2
        last_poll_seconds = self._timing.poll
        while not self._closed.is_set() or (sync.has_pending_writes and not self._context.is_denied):
            # Cloud Storage allows one write a second to an object, so half of the interval always passes.
            time.sleep(half_interval)
            self._closed.wait(half_interval - last_poll_seconds)
            began = time.monotonic()
            self._drive(sync.poll(), self._send_with_deadline)
            last_poll_seconds = time.monotonic() - began

    def _drive(self, steps: Steps[T], perform: Perform) -> T:
        """Run a generator of the protocol to its end, and return its result."""
        resume: Callable[[], Action] = functools.partial(next, steps)
        while True:
            with self._protocol_lock:
                try:
                    action = resume()
                except StopIteration as end:
                    return end.value
            if isinstance(action, _REQUESTS):
                try:
                    resume = functools.partial(steps.send, self._send_with_deadline(action))
                except Exception as error:
                    resume = functools.partial(steps.throw, error)
            else:
                resume = functools.partial(steps.send, perform(action))

    def _send_with_deadline(self, request: Request) -> object:
        send = functools.partial(self._send, request)
        return call_with_deadline(send, self._timing.silence, phase="pod", cause=causes.STORAGE)

    def _send(self, request: Request) -> object:
        if isinstance(request, TakeHostLock):
            return self._host_lock.take()
        if isinstance(request, ListFiles):
            return list_folder(status.path(self._model_dir))
        if isinstance(request, ReadFiles):
            return status.read_files(self._model_dir, request.names)
        path = status.path(self._model_dir, request.name)
        if isinstance(request, ReplaceFile):
            return storage.replace_if_unchanged(path, request.old, request.new)
        storage.write_bytes(path, b"")
        return None


class HostLock:
    """Lets only one supervisor on a machine be a given host of a given folder's pod.

    The command inherits the lock, so it is free only once a supervisor and all that it has started are gone.
    """

    def __init__(self, model_dir: str, host: int) -> None:
        folder = model_dir.rstrip("/") if storage.is_remote(model_dir) else os.path.realpath(model_dir)
        folder_digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        self._file_name = f"robust_tpu-{os.getuid()}-{folder_digest}-{host}.lock"
        self._descriptor: int | None = None
        self._machine_id: str | None = None

    def take(self) -> str | None:
        """Returns an id that is the same for each holder of this lock, or None while another process has the lock."""
        if self._machine_id is None:
            try:
                self._machine_id = self._lock_and_read_id()
            except BlockingIOError:
                return None
            except OSError:  # Without a lock, an earlier supervisor is judged by its status alone.
                self._machine_id = status.new_id()
        return self._machine_id

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lock_and_read_id(self) -> str:
        if self._descriptor is None:
            path = os.path.join(tempfile.gettempdir(), self._file_name)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.set_inheritable(self._descriptor, True)
        if os.fstat(self._descriptor).st_size == 0:
            os.write(self._descriptor, status.new_id().encode())
        stored_id = os.pread(self._descriptor, 64, 0).decode(errors="replace")
        return f"{socket.gethostname()} {stored_id}"

"""Runs the pod's protocol against the real folder and the real clock."""

from __future__ import annotations

import functools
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
from . import actions
from .actions import Action, Steps
from .arrival import Arrival
from .context import Context
from .culprit import Verdict
from .host_lock import HostLock
from .member import Member
from .shared import PodStatus
from .sync import Sync

T = TypeVar("T")
Perform = Callable[[Any], Any]


class PodPeers(Peers):
    """The folder is polled on a thread, so that slow or unreachable storage blocks nothing."""

    def __init__(self, settings: RunSettings) -> None:
        host = settings.host
        self._settings, self._model_dir = settings, settings.model_dir
        self._context = Context(settings.model_dir, settings.patience, time.monotonic, WarnOnce())
        self._timing = self._context.timing
        self._first = HostStatus(
            host.number, host.total, supervisor=status.new_id(), job=settings.job, is_newcomer=True
        )
        self._host_lock = HostLock(settings.model_dir, host.number)
        self._sync: Sync | None = None
        self._member: Member | None = None
        self._lock = threading.RLock()  # Held while the protocol's code runs, and never during I/O.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, name="robust_tpu pod", daemon=True)

    @property
    def status(self) -> HostStatus:
        return self._sync.own if self._sync else self._first

    @property
    def leads(self) -> bool:
        return self._sync is not None and self._sync.has_led

    @property
    def view(self) -> PodView:
        with self._lock:
            return self._member.view if self._member else PodView()

    def arrive(self) -> Verdict | None:
        """Take this host's place, or else give the verdict with which to exit."""
        found = self._drive(Arrival(self._first, self._context).wait(), lambda _: time.sleep(self._timing.poll))
        if isinstance(found, Verdict):
            return found
        self._sync = Sync(found, self._context, time.time)
        self._member = Member(self._sync, self._context, self._settings.max_restarts)
        self._thread.start()
        return None

    def live(self, perform: Perform) -> Verdict:
        """Take part until the pod is over. `perform` carries out the actions that are not requests."""
        assert self._member is not None
        return self._drive(self._member.life(), perform)

    def wait(self) -> None:
        time.sleep(self._timing.poll / 5)

    def may_repair(self) -> bool:
        """The others may have gone on while this host was frozen, so the pod's status is read afresh."""
        pod = status.read(PodStatus, self._model_dir, status.POD_FILE)
        return pod is not None and pod.is_led_between_attempts(self.status)

    def give_up(self, verdict: Verdict) -> None:
        with self._lock:
            if self._member is not None:
                self._member.give_up(verdict)

    def update_status(self, **fields: object) -> None:
        with self._lock:
            if self._sync is not None:
                self._sync.update(**fields)

    def start_writing(self) -> None:
        """It has, ever since it took its place."""

    def close(self, **fields: object) -> None:
        self.update_status(state=status.EXITED, **fields)
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(self._timing.silence)
        self._host_lock.release()

    def _keep_polling(self) -> None:
        """Cloud Storage allows one write a second to an object, so each poll follows a rest."""
        sync, half = self._sync, self._timing.poll / 2
        assert sync is not None
        took = self._timing.poll
        while not self._closed.is_set() or (sync.has_unwritten_news and not self._context.is_denied):
            time.sleep(half)
            self._closed.wait(half - took)
            began = time.monotonic()
            self._drive(sync.poll(), self._request)
            took = time.monotonic() - began

    def _drive(self, steps: Steps[T], perform: Perform) -> T:
        resume: Callable[[], Action] = functools.partial(next, steps)
        while True:
            with self._lock:
                try:
                    action = resume()
                except StopIteration as end:
                    return end.value
            if not isinstance(action, _REQUESTS):
                resume = functools.partial(steps.send, perform(action))
                continue
            try:
                resume = functools.partial(steps.send, self._request(action))
            except Exception as error:
                resume = functools.partial(steps.throw, error)

    def _request(self, request: actions.Request) -> object:
        answer = functools.partial(self._answer, request)
        return call_with_deadline(answer, self._timing.silence, phase="pod", cause=causes.STORAGE)

    def _answer(self, request: actions.Request) -> object:
        if isinstance(request, actions.Lock):
            return self._host_lock.take()
        if isinstance(request, actions.List):
            return list_folder(status.path(self._model_dir))
        if isinstance(request, actions.Read):
            return status.read_files(self._model_dir, request.names)
        path = status.path(self._model_dir, request.name)
        if isinstance(request, actions.Replace):
            return storage.replace_if_unchanged(path, request.old, request.new)
        storage.write_bytes(path, b"")
        return None


_REQUESTS = (actions.Lock, actions.List, actions.Read, actions.Replace, actions.Touch)

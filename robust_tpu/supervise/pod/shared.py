"""The pod's one shared object, which its leader writes and every host reads."""

from __future__ import annotations

import dataclasses
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Callable

from ...base import causes, storage
from ...base.blocking import call_with_deadline
from ...base.deadline import AwakeClock, Deadline
from ...base.failures import why_it_failed
from ...base.output import log
from ...model_dir import status
from ...model_dir.status import Timing
from ..hosts import Host

# A round goes through these in order. After RECOVERING comes the next round.
STAGES = GATHERING, RUNNING, ENDING, RECOVERING, DONE = "gathering", "running", "ending", "recovering", "done"
_MOST_TURNS = 16


@dataclass(frozen=True)
class PodStatus:
    """Later releases may add fields, and change none."""

    host_count: int
    run: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    leader: int = 0
    serial: int = 0
    round: int = 1
    stage: str = GATHERING
    verdict: dict[str, Any] | None = None  # The latest one.
    busy: int | None = None  # A host that the others may have to wait for.
    finished: int | None = None  # A host whose script has ended.
    all_finished: bool = False
    slow: tuple[int, str] | None = None

    @property
    def position(self) -> tuple[int, int]:
        return self.round, STAGES.index(self.stage)


class SharedStatus:
    """Keeps `pod` up to date on a thread. While this host leads, that calls `lead` and writes `pod` instead.

    Host 0 leads a new pod. When the leader falls silent the others claim its place in turn, and the last writer wins.
    """

    def __init__(self, model_dir: str, host: Host, lead: Callable[[], None]) -> None:
        self._model_dir, self._host, self._lead = model_dir, host, lead
        self._timing = Timing.of(model_dir)
        self._clock = AwakeClock(max_gap=2 * self._timing.poll)  # Read only after a read that succeeded.
        self._stale = Deadline(self._timing.silence + min(host.number, _MOST_TURNS) * self._timing.poll, self._clock)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_syncing, name="robust_tpu pod", daemon=True)
        self._last_read: PodStatus | None = None
        self._written: PodStatus | None = None
        self._written_at = self._synced_at = time.monotonic()
        self._is_unreachable = False
        self.pod = PodStatus(host.total)

    @property
    def leads(self) -> bool:
        """Whether this host leads, which requires that it has read its own claim back."""
        read = self._last_read
        return self._claims and read is not None and (read.leader, read.run) == (self._host.number, self.pod.run)

    @property
    def outage(self) -> float:
        return time.monotonic() - self._synced_at

    def open(self) -> None:
        """Carry on with the pod in the folder, unless that is over or has another size."""
        found = status.read(PodStatus, self._model_dir, status.POD_FILE)
        if found is not None:
            is_over = found.stage == DONE or found.host_count != self._host.total
            self.pod = PodStatus(self._host.total, round=found.round + 1) if is_over else found

    def renew(self) -> None:
        with self._lock:
            self.pod = PodStatus(self._host.total, round=self.pod.round + 1)

    def start(self) -> None:
        self._thread.start()

    def change(self, since: PodStatus, **fields: Any) -> None:
        """Update the pod's status, if this host leads and the pod is still where it was at `since`."""
        with self._lock:
            if self._claims and self.pod.position == since.position:
                self.pod = dataclasses.replace(self.pod, **fields)

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(self._timing.silence)

    @property
    def _claims(self) -> bool:
        return self.pod.leader == self._host.number

    def _keep_syncing(self) -> None:
        while True:
            is_last, began = self._closed.is_set(), time.monotonic()
            self._try_sync()
            if is_last and not (self._claims and self._is_unreachable and self.outage < self._timing.silence):
                return
            rest = max(self._timing.poll - (time.monotonic() - began), self._timing.poll / 2)
            time.sleep(rest) if self._claims else self._closed.wait(rest)

    def _try_sync(self) -> None:
        try:
            call_with_deadline(self._sync, self._timing.silence, phase="pod", cause=causes.STORAGE)
            self._synced_at, self._is_unreachable = time.monotonic(), False
        except Exception as error:
            if not self._is_unreachable:
                log.warning(
                    "Could not reach the other hosts through --model-dir, and will try again: %s", why_it_failed(error)
                )
            self._is_unreachable = True

    def _sync(self) -> None:
        self._take(status.read(PodStatus, self._model_dir, status.POD_FILE))
        if not self._claims:
            return
        self._lead()
        pod = self.pod
        if pod != self._written or time.monotonic() - self._written_at >= self._timing.keepalive:
            stamped = dataclasses.replace(pod, serial=(self._last_read.serial if self._last_read else 0) + 1)
            storage.write_bytes(status.path(self._model_dir, status.POD_FILE), status.encode(stamped))
            self._written, self._written_at = pod, time.monotonic()

    def _take(self, read: PodStatus | None) -> None:
        with self._lock:
            if read != self._last_read and self._last_read is not None:
                self._stale.restart()
            self._last_read = read
            is_ours = read is not None and self._claims and read.leader == self._host.number
            if read and read.host_count == self._host.total and read.position >= self.pod.position and not is_ours:
                self.pod = read
            if self._stale.expired and not self._claims and self.pod.stage != DONE:
                log.warning("Host %d does not lead the pod any more, or never has. Taking over.", self.pod.leader)
                self.pod = dataclasses.replace(self.pod, leader=self._host.number)

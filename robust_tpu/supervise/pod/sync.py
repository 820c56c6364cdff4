"""A host's poll of the status folder: it publishes its own status, reads the pod's, and leads when that is its turn.

Each write replaces only the content that its writer has read, so a late one cannot undo a newer one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Callable

from ...base.deadline import Clock
from ...model_dir import status
from ...model_dir.status import HostStatus
from . import roster
from .actions import Read, Replace, Steps, Touch
from .arrival import Place
from .context import Context, FileWatch
from .leader import Leader
from .shared import DONE, PodStatus

_MOST_TURNS = 8
Change = Callable[[PodStatus], PodStatus]


class Sync:
    """Host 0 leads a new pod. When the leader falls silent, the others claim its place in turn."""

    def __init__(self, place: Place, context: Context, unix_time: Clock) -> None:
        self._context, self._timing, self._unix_time = context, context.timing, unix_time
        self.own = self._published = place.own
        self.pod = place.pod  # Only ever what the folder has held.
        self.leader: Leader | None = None
        self.is_replaced = False  # Another supervisor has taken this host's place.
        self.has_led = False  # It was the last to write the status of its run.
        self._own_content: bytes | None = place.content
        self._pod_content: bytes | None = None
        self._is_pod_lost = False
        self._pod_file = FileWatch(context.poll_clock())
        self._alerted: object = None
        self._published_at = self._led_at = -math.inf
        self._proposal: tuple[tuple[int, int], Change] | None = None

    @property
    def has_proposed(self) -> bool:
        return self._proposal is not None and self._proposal[0] == self.pod.position

    @property
    def has_unwritten_news(self) -> bool:
        has_news = self.own.situation != self._alerted or (self.has_proposed and self.leader is not None)
        return has_news and not self.is_replaced

    @property
    def holds_its_place(self) -> bool:
        """Whether its latest situation is in the folder, and too fresh for another supervisor to have taken over."""
        is_fresh = self._context.clock() - self._published_at < self._timing.silence
        return is_fresh and self.own.situation == self._published.situation

    def update(self, **fields: object) -> None:
        self.own = dataclasses.replace(self.own, **fields)  # type: ignore[arg-type]

    def propose(self, since: PodStatus, change: Change) -> None:
        """Have a later poll make the change, if this host leads and the pod is still where it was at `since`."""
        self._proposal = since.position, change

    def poll(self) -> Steps[None]:
        has_published = yield from self._try(self._publish())
        has_read = yield from self._try(self._read_pod())
        if has_published and has_read and (yield from self._try(self._take_turn())):
            self._context.note_success()

    def _try(self, steps: Steps[None]) -> Steps[bool]:
        try:
            yield from steps
        except Exception as error:
            self._context.note_error(error)
            return False
        return not self.is_replaced

    def _publish(self) -> Steps[None]:
        own, now = self.own, self._context.clock()
        is_news = own.situation != self._published.situation
        if not self.is_replaced and (is_news or now - self._published_at >= self._timing.keepalive):
            yield from self._write(own)
            self._published_at = now
        if not self.is_replaced and self._published.situation != self._alerted:
            yield Touch(roster.alert_file(own.host))
            self._alerted = self._published.situation

    def _write(self, own: HostStatus) -> Steps[None]:
        """A first try fails after a write that landed despite its error, or when the folder has been emptied."""
        stamped = dataclasses.replace(own, serial=self._published.serial + 1, updated_at=self._unix_time())
        content = status.encode(stamped)
        for _ in range(2):
            if (yield Replace(own.file_name, self._own_content, content)):
                self._published, self._own_content = stamped, content
                return
            (found,) = yield Read([own.file_name])
            writer = status.decode(HostStatus, found)
            if writer is not None and writer.supervisor != own.supervisor:
                self.is_replaced, self.leader, self.has_led = True, None, False
                return
            self._own_content = found
        raise TimeoutError(f"{own.file_name} keeps changing")

    def _read_pod(self) -> Steps[None]:
        (content,) = yield Read([status.POD_FILE])
        if content is not None and content == self._pod_content:
            return
        read = status.decode(PodStatus, content)
        self._pod_content = content
        self._is_pod_lost = read is None or not self._continues(read)
        if read is not None and not self._is_pod_lost:
            self._take(read)

    def _continues(self, read: PodStatus) -> bool:
        """If not, something has emptied the folder, and the leader writes the pod's status again."""
        own = self.own
        may_join = read.host_count == own.host_count and (read.run == own.run or own.state == status.WAITING)
        return read.position >= self.pod.position and (may_join or read.ending_of(own.round) is not None)

    def _take(self, pod: PodStatus) -> None:
        self.pod = pod
        if pod.ending_of(self.own.round) is not None:
            self.leader = None
            self.has_led &= pod.leader == self.own.host or pod.stage != DONE
            return
        if pod.run != self.own.run:
            self.update(run=pod.run)
        if pod.leader != self.own.host:
            self.leader, self.has_led = None, False
        if pod.slow is not None:
            self._context.warn_once(f"host {pod.slow[0]} is slow: {pod.slow[1]}.", ("slow", pod.slow[0]))
        if pod.missing is not None:
            self._context.warn_once(
                f"There is no status from host {pod.missing}. If it has started, the hosts do not share this folder: "
                "give all the same --model-dir, in a bucket or on a shared disk. Independent tasks need --host 0/1.",
                "missing",
            )

    def _take_turn(self) -> Steps[None]:
        if self.pod.ending_of(self.own.round) is not None:
            return
        if self.pod.leader == self.own.host:
            yield from self._lead()
            return
        self._pod_file.see(None if self._is_pod_lost else self._pod_content)
        turn = min(self.own.host, _MOST_TURNS) * self._timing.poll
        silent = self.pod.leader
        if self._pod_file.still_for <= self._timing.silence + turn:
            return
        if (yield from self._write_pod(dataclasses.replace(self.pod, leader=self.own.host))):
            warning = f"Host {silent} does not lead the pod any more, or never has. Taking over."
            self._context.warn_once(warning, (silent, self.pod.position))

    def _lead(self) -> Steps[None]:
        leader = self.leader or Leader(self.own, self._context)
        pod = yield from leader.poll(self.pod, self._published)
        self.leader = leader
        if self._proposal is not None and self._proposal[0] == pod.position:
            pod = self._proposal[1](pod)
        is_due = self._context.clock() - self._led_at >= self._timing.keepalive
        if pod != self.pod or is_due or self._is_pod_lost:
            yield from self._write_pod(pod)

    def _write_pod(self, pod: PodStatus) -> Steps[bool]:
        began = self._context.clock()
        stamped = dataclasses.replace(pod, serial=pod.serial + 1)
        content = status.encode(stamped)
        if not (yield Replace(status.POD_FILE, self._pod_content, content)):
            return False
        self._pod_content, self._is_pod_lost = content, False
        self._led_at, self.has_led = began, True
        self._take(stamped)
        return True

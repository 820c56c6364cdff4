"""A host's poll of the status folder: it publishes its own status, reads the pod's, and leads when it is its turn.

Each write replaces only the content that its writer has read, so a late write cannot undo a newer one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, NamedTuple

from ...base.deadline import Clock
from ...model_dir import status
from ...model_dir.status import HostStatus
from . import roster
from .arrival import Place
from .context import Context, FileWatch
from .leader import Leader
from .operations import ReadFiles, ReplaceFile, Steps, TouchFile
from .pod_status import DONE, PodStatus, Position

_MAX_TAKEOVER_DELAY_POLLS = 8  # Host N waits N polls longer before it replaces a silent leader, up to this many.
PodChange = Callable[[PodStatus], PodStatus]


class _Proposal(NamedTuple):
    """A change of the pod's status, which is valid only while the pod is at `position`."""

    position: Position
    apply: PodChange


class Sync:
    """Keeps `own` and `pod` in sync with the folder.

    Host 0 leads a new pod. When the leader falls silent, the other hosts claim its place in turn.
    """

    def __init__(self, place: Place, context: Context, unix_time: Clock) -> None:
        self.own = place.own  # May be ahead of the folder.
        self.pod = place.pod  # Only ever what the folder has held.
        self.leader: Leader | None = None  # Set while this host leads.
        self.has_led = False  # This host was the last to write the status of its run.
        self.is_replaced = False  # Another supervisor has taken this host's place.
        self._context = context
        self._timing = context.timing
        self._unix_time = unix_time

        self._published = place.own
        self._published_at = -math.inf
        self._own_content: bytes | None = place.content
        self._alerted_situation: object = None

        self._pod_content: bytes | None = None
        self._pod_written_at = -math.inf  # By this host.
        self._pod_file = FileWatch(context.new_poll_clock())
        self._is_pod_file_lost = False  # The file is missing, or does not follow on from `pod`.
        self._proposal: _Proposal | None = None

    @property
    def has_proposed(self) -> bool:
        return self._proposal is not None and self._proposal.position == self.pod.position

    @property
    def has_pending_writes(self) -> bool:
        if self.is_replaced:
            return False
        if self.own.situation != self._alerted_situation:
            return True
        return self.has_proposed and self.leader is not None

    @property
    def holds_its_place(self) -> bool:
        """Whether this host's situation is in the folder, and too fresh for another supervisor to have taken over."""
        is_fresh = self._context.clock() - self._published_at < self._timing.silence
        return is_fresh and self.own.situation == self._published.situation

    def update(self, **fields: Any) -> None:
        """Change this host's status. A later poll publishes it."""
        self.own = dataclasses.replace(self.own, **fields)

    def propose(self, based_on: PodStatus, change: PodChange) -> None:
        """Have a later poll make the change, if this host leads and the pod is still at the position of `based_on`."""
        self._proposal = _Proposal(based_on.position, change)

    def poll(self) -> Steps[None]:
        has_published = yield from self._try(self._publish())
        has_read = yield from self._try(self._read_pod())
        if not (has_published and has_read):
            return
        has_succeeded = yield from self._try(self._lead_or_watch_leader())
        if has_succeeded:
            self._context.note_success()

    def _try(self, steps: Steps[None]) -> Steps[bool]:
        """Returns whether the steps succeeded and this supervisor still has its place. An error is only noted."""
        try:
            yield from steps
        except Exception as error:
            self._context.note_error(error)
            return False
        return not self.is_replaced

    # This host's status.

    def _publish(self) -> Steps[None]:
        own = self.own
        now = self._context.clock()
        is_due = own.situation != self._published.situation or now - self._published_at >= self._timing.keepalive
        if is_due and not self.is_replaced:
            yield from self._write_own(own)
            self._published_at = now
        if self._published.situation != self._alerted_situation and not self.is_replaced:
            yield TouchFile(roster.alert_file(own.host))
            self._alerted_situation = self._published.situation

    def _write_own(self, own: HostStatus) -> Steps[None]:
        stamped = dataclasses.replace(own, serial=self._published.serial + 1, updated_at=self._unix_time())
        content = status.encode(stamped)
        # The first try fails if an earlier write landed despite its error, or if the folder has been emptied.
        for _ in range(2):
            is_written = yield ReplaceFile(own.file_name, self._own_content, content)
            if is_written:
                self._published = stamped
                self._own_content = content
                return
            (stored_content,) = yield ReadFiles([own.file_name])
            stored = status.decode(HostStatus, stored_content)
            if stored is not None and stored.supervisor != own.supervisor:
                self.is_replaced = True
                self._step_down()
                return
            self._own_content = stored_content
        raise TimeoutError(f"{own.file_name} keeps changing")

    # The pod's status.

    def _read_pod(self) -> Steps[None]:
        (content,) = yield ReadFiles([status.POD_FILE])
        if content is not None and content == self._pod_content:
            return
        stored = status.decode(PodStatus, content)
        self._pod_content = content
        if stored is not None and self._follows_on(stored):
            self._is_pod_file_lost = False
            self._adopt(stored)
        else:  # Something has emptied the folder. The leader will write the pod's status again.
            self._is_pod_file_lost = True

    def _follows_on(self, stored: PodStatus) -> bool:
        """Whether `stored` can be a later status of the pod that this host knows."""
        if stored.position < self.pod.position:
            return False
        own = self.own
        may_join = stored.host_count == own.host_count and (stored.run == own.run or own.state == status.WAITING)
        return may_join or stored.is_run_over(own.round)

    def _adopt(self, pod: PodStatus) -> None:
        self.pod = pod
        is_led_by_other = pod.leader != self.own.host
        if pod.is_run_over(self.own.round):
            self.leader = None
            if is_led_by_other and pod.stage == DONE:  # At any other stage, `pod.leader` leads a later run.
                self.has_led = False
            return
        if pod.run != self.own.run:
            self.update(run=pod.run)
        if is_led_by_other:
            self._step_down()
        self._warn_about_hosts(pod)

    def _warn_about_hosts(self, pod: PodStatus) -> None:
        if pod.slow is not None:
            host, evidence = pod.slow
            self._context.warn_once(f"host {host} is slow: {evidence}.", ("slow", host))
        if pod.missing is not None:
            self._context.warn_once(
                f"There is no status from host {pod.missing}. If it has started, the hosts do not share this folder: "
                "give all the same --model-dir, in a bucket or on a shared disk. Independent tasks need --host 0/1.",
                "missing",
            )

    # Leading.

    def _lead_or_watch_leader(self) -> Steps[None]:
        if self.pod.is_run_over(self.own.round):
            return
        if self.pod.leader == self.own.host:
            yield from self._lead()
        else:
            yield from self._take_over_if_leader_is_silent()

    def _take_over_if_leader_is_silent(self) -> Steps[None]:
        content = None if self._is_pod_file_lost else self._pod_content
        self._pod_file.observe(content)
        delay = min(self.own.host, _MAX_TAKEOVER_DELAY_POLLS) * self._timing.poll
        if self._pod_file.unchanged_for <= self._timing.silence + delay:
            return
        old_leader = self.pod.leader
        is_written = yield from self._write_pod(dataclasses.replace(self.pod, leader=self.own.host))
        if is_written:
            warning = f"Host {old_leader} does not lead the pod any more, or never has. Taking over."
            self._context.warn_once(warning, (old_leader, self.pod.position))

    def _lead(self) -> Steps[None]:
        leader = self.leader or Leader(self.own, self._context)
        pod = yield from leader.poll(self.pod, self._published)
        self.leader = leader  # Only now, so that nobody consults a leader that has not read the hosts.
        if self._proposal is not None and self._proposal.position == pod.position:
            pod = self._proposal.apply(pod)
        is_keepalive_due = self._context.clock() - self._pod_written_at >= self._timing.keepalive
        if pod != self.pod or is_keepalive_due or self._is_pod_file_lost:
            yield from self._write_pod(pod)

    def _write_pod(self, pod: PodStatus) -> Steps[bool]:
        began = self._context.clock()
        stamped = dataclasses.replace(pod, serial=pod.serial + 1)
        content = status.encode(stamped)
        is_written = yield ReplaceFile(status.POD_FILE, self._pod_content, content)
        if not is_written:
            return False
        self._pod_content = content
        self._pod_written_at = began
        self._is_pod_file_lost = False
        self.has_led = True
        self._adopt(stamped)
        return True

    def _step_down(self) -> None:
        self.leader = None
        self.has_led = False

"""The leader's view of every host."""

from __future__ import annotations

import itertools
import re
from typing import Iterable

from ...errors import ConfigError
from ...model_dir import status
from ...model_dir.status import HostStatus
from .actions import List, Read, Steps
from .context import Context

READS_A_POLL = 4  # With no reason to read a status, so many are read in turn, to find a slow host.
_FILE = re.compile(r"host-(\d+)\.json|alert-(\d+)")


def objection_file(run: str, host: int, host_count: int) -> str:
    """The empty file with which a host tells a run that it was given another count."""
    return f"objection-{run}-{host}-of-{host_count}"


def alert_file(host: int) -> str:
    """The empty file that a host rewrites when its situation changes, so that a listing shows whose status to read."""
    return f"alert-{host}"


class Roster:
    """A poll is one listing, and reads of the hosts that have raised an alert."""

    def __init__(self, count: int, context: Context) -> None:
        self.hosts: dict[int, HostStatus] = {}
        self.objections: dict[int, str] = {}  # By host, why it cannot take part.
        self.age = 0.0
        self._count, self._clock = count, context.poll_clock()
        self._listing: dict[str, object] | None = None
        self._unread: set[int] = set()
        self._wrote_at: dict[int, float] = {}
        self._turns = itertools.cycle(range(count))

    def silence(self, host: int) -> float:
        return self.age - self._wrote_at.get(host, 0.0)

    def has_heard(self, host: int) -> bool:
        """Whether the host has written since the first poll."""
        return host in self._wrote_at

    def poll(self, run: str, also: set[int]) -> Steps[None]:
        listing = yield List()
        changed = {name for name, written in listing.items() - (self._listing or {}).items()}
        wrote = self._numbers(name for name in changed if name.startswith("host-"))
        unread = self._unread | wrote
        wanted = unread if self._listing is None else unread & {*also, *itertools.islice(self._turns, READS_A_POLL)}
        numbers = sorted(wanted | self._numbers(name for name in changed if name.startswith("alert-")))
        contents = yield Read([f"host-{number}.json" for number in numbers])
        self.age = self._clock()
        if self._listing is not None:
            self._wrote_at.update(dict.fromkeys(wrote, self.age))
        self._listing, self._unread = listing, unread - set(numbers)
        for number, content in zip(numbers, contents):
            self._take(number, content)
        for name in changed:
            self._take_objection(run, name)

    def _numbers(self, names: Iterable[str]) -> set[int]:
        numbers = {int(match[1] or match[2]) for match in map(_FILE.fullmatch, names) if match}
        return {number for number in numbers if number < self._count}

    def _take(self, number: int, content: bytes | None) -> None:
        try:
            host = status.decode(HostStatus, content)
        except ConfigError:
            self.objections[number] = "has a status from a newer robust_tpu. Install the same version on every host"
            return
        if host is not None and host.host_count == self._count:
            self.hosts[number] = host

    def _take_objection(self, run: str, name: str) -> None:
        match = re.fullmatch(rf"objection-{re.escape(run)}-(\d+)-of-(\d+)", name)
        if match:
            counts = f"a host count of {match[2]}, and this pod has {self._count}"
            self.objections[int(match[1])] = f"was started with {counts}. Give every host the same count"

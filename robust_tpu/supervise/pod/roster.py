"""The leader's copy of every host's status, kept up to date with few requests."""

from __future__ import annotations

import itertools
import re
from typing import Iterable

from ...errors import ConfigError
from ...model_dir import status
from ...model_dir.status import HostStatus
from .context import Context
from .operations import ListFiles, ReadFiles, Steps

_ROUTINE_READS_PER_POLL = 4  # Without another reason to read them, statuses are read in turn, to find a slow host.
_HOST_FILE = re.compile(r"host-(\d+)\.json")
_ALERT_FILE = re.compile(r"alert-(\d+)")


def objection_file(run: str, host: int, host_count: int) -> str:
    """The empty file with which a host tells a run that it was started with another host count."""
    return f"objection-{run}-{host}-of-{host_count}"


def alert_file(host: int) -> str:
    """The empty file that a host rewrites when its situation changes, so that a listing shows whose status to read."""
    return f"alert-{host}"


class Roster:
    """Each poll lists the status folder once, and reads only some statuses: above all, of hosts with a new alert."""

    def __init__(self, host_count: int, context: Context) -> None:
        self.hosts: dict[int, HostStatus] = {}
        self.objections: dict[int, str] = {}  # By host, why it cannot take part.
        self.age = 0.0  # For how long this roster has been polled, not counting outages of the storage.
        self._host_count = host_count
        self._clock = context.new_poll_clock()
        self._listing: dict[str, object] | None = None
        self._unread: set[int] = set()  # The hosts whose latest write has not been read.
        self._wrote_at: dict[int, float] = {}
        self._rotation = itertools.cycle(range(host_count))

    def silent_for(self, host: int) -> float:
        return self.age - self._wrote_at.get(host, 0.0)

    def has_heard_from(self, host: int) -> bool:
        """Whether the host has written since the first poll."""
        return host in self._wrote_at

    def poll(self, run: str, awaited: set[int]) -> Steps[None]:
        """Every new write of the `awaited` hosts is read, with or without an alert."""
        listing = yield ListFiles()
        previous = self._listing or {}
        changed_files = {name for name, _ in listing.items() - previous.items()}
        writers = self._host_numbers(_HOST_FILE, changed_files)
        alerting = self._host_numbers(_ALERT_FILE, changed_files)
        unread = self._unread | writers
        to_read = sorted(self._choose_reads(unread, awaited) | alerting)
        contents = yield ReadFiles([f"host-{number}.json" for number in to_read])

        # Both requests have succeeded, so the state may change now.
        self.age = self._clock()
        if self._listing is not None:  # The first listing does not tell when its files were written.
            for number in writers:
                self._wrote_at[number] = self.age
        self._listing = listing
        self._unread = unread - set(to_read)
        for number, content in zip(to_read, contents):
            self._store_status(number, content)
        for name in changed_files:
            self._note_if_objection(run, name)

    def _choose_reads(self, unread: set[int], awaited: set[int]) -> set[int]:
        if self._listing is None:
            return unread
        next_in_turn = set(itertools.islice(self._rotation, _ROUTINE_READS_PER_POLL))
        return unread & (awaited | next_in_turn)

    def _host_numbers(self, pattern: re.Pattern[str], names: Iterable[str]) -> set[int]:
        numbers = set()
        for name in names:
            match = pattern.fullmatch(name)
            if match and int(match[1]) < self._host_count:
                numbers.add(int(match[1]))
        return numbers

    def _store_status(self, number: int, content: bytes | None) -> None:
        try:
            host = status.decode(HostStatus, content)
        except ConfigError:
            self.objections[number] = "has a status from a newer robust_tpu. Install the same version on every host"
            return
        if host is not None and host.host_count == self._host_count:
            self.hosts[number] = host

    def _note_if_objection(self, run: str, name: str) -> None:
        match = re.fullmatch(rf"objection-{re.escape(run)}-(?P<host>\d+)-of-(?P<count>\d+)", name)
        if match:
            self.objections[int(match["host"])] = (
                f"was started with a host count of {match['count']}, and this pod has {self._host_count}. "
                "Give every host the same count"
            )

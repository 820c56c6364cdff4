"""The leader's view of every host."""

from __future__ import annotations

import concurrent.futures
import itertools
import re

from ...base.deadline import AwakeClock
from ...model_dir import status
from ...model_dir.listing import list_folder
from ...model_dir.status import HostStatus, Timing

READS_A_POLL = 4  # With no reason to read a status, so many are read in turn, to find a slow host.
_READERS = 16


class Roster:
    """A poll is one listing, and reads of the hosts that have raised an alert."""

    def __init__(self, model_dir: str, count: int) -> None:
        self.hosts: dict[int, HostStatus] = {}
        self._model_dir, self._count = model_dir, count
        # It advances only from one successful listing to the next, so an outage makes no host look silent.
        self._clock = AwakeClock(max_gap=2 * Timing.of(model_dir).poll)
        self.age = 0.0
        self._listed: dict[str, object] = {}  # By object, its generation.
        self._read: dict[str, object] = {}
        self._wrote_at: dict[int, float] = {}
        self._turns = itertools.cycle(range(count))

    def silence(self, host: int) -> float:
        return self.age - self._wrote_at.get(host, 0.0)

    def poll(self, also: set[int]) -> None:
        listing = {name: entry.written for name, entry in list_folder(status.path(self._model_dir)).items()}
        self.age = self._clock()
        changed = {name for name, written in listing.items() if self._listed.get(name) != written}
        self._wrote_at.update(dict.fromkeys(self._numbers(changed, "host-"), self.age))
        self._listed = listing
        unread = {name for name, written in listing.items() if self._read.get(name) != written}
        wanted = {*also, *itertools.islice(self._turns, READS_A_POLL)} & self._numbers(unread, "host-")
        wanted |= self._numbers(unread, "alert-")
        with concurrent.futures.ThreadPoolExecutor(_READERS) as readers:
            found = list(readers.map(self._read_host, wanted))
        self.hosts = {**self.hosts, **{one.host: one for one in found if one and one.host_count == self._count}}
        self._read.update({name: listing.get(name) for n in wanted for name in (f"host-{n}.json", f"alert-{n}")})

    def _read_host(self, number: int) -> HostStatus | None:
        return status.read(HostStatus, self._model_dir, f"host-{number}.json")

    def _numbers(self, names: set[str], prefix: str) -> set[int]:
        matches = (re.fullmatch(rf"{prefix}(\d+)(\.json)?", name) for name in names)
        return {int(match[1]) for match in matches if match and int(match[1]) < self._count}

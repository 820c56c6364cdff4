"""A job's attempts, as its model folder holds them. A supervisor dies with its machine, and the next goes on from here.

An attempt is recorded in its supervisor's status while it runs, and in the log of attempts once it has ended.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from typing import Iterable, NamedTuple, Sequence

from ..base import storage
from . import attempts, status
from .attempts import Attempt, Record
from .folder import ModelFolder
from .listing import Listing
from .status import HostStatus

_MAX_STATUSES = 50  # Only the statuses that were written last are searched for attempts that were never logged.


def job_id(command: Sequence[str]) -> str:
    """Supervisors of the same command in one folder run the same job."""
    return hashlib.sha256(json.dumps(list(command)).encode()).hexdigest()[:12]


class Past(NamedTuple):
    """What a job's earlier attempts mean for its next one."""

    attempts: list[Attempt]  # Those since the job last finished, was given up on, or was stopped from a keyboard.
    series: str | None  # The series of checkpoints that is known to be the job's own.

    def followed_by(self, later: list[Attempt]) -> Past:
        return Past(self.attempts + later, _last_series(later) or self.series)


def past_of(job: str, records: Iterable[Record]) -> Past:
    history = [attempt for attempt in _sorted_attempts(records) if attempt.job == job]
    since_last_end = []
    for attempt in history:
        since_last_end.append(attempt)
        if attempt.final:
            since_last_end.clear()
    return Past(since_last_end, _last_series(history))


class Journal:
    """The attempts of earlier supervisors, which are read once, and those of this supervisor."""

    def __init__(self, folder: ModelFolder, job: str, log_file: str) -> None:
        self.own: list[Attempt] = []  # This supervisor's attempts.
        self._folder = folder
        self._job = job
        self._log_file = log_file
        self._records: list[Record] = []
        self._statuses_at_start: Listing = {}

    def open(self) -> None:
        """Read the statuses and the log that are in the folder's latest listing."""
        folder = self._folder
        self._statuses_at_start = folder.statuses
        names = [name for name in folder.statuses if name.startswith("run-") and name.endswith(".json")]
        names.sort(key=lambda name: folder.statuses[name].written)
        hosts = status.read_hosts(folder.path, names[-_MAX_STATUSES:])
        self._records = [host.open_attempt for host in hosts if host.open_attempt]
        if self._log_file in folder.listing:
            self._records += attempts.parse(storage.read_bytes(storage.join(folder.path, self._log_file)))

    def add_earlier(self, attempt: Attempt) -> bool:
        """Add an attempt of an earlier supervisor. Returns False if the journal has it already."""
        record = attempt.to_record()
        if _identity(record) in [_identity(known) for known in self._records]:
            return False
        self._records.append(record)
        return True

    @property
    def past(self) -> Past:
        """The past of this supervisor's command, including its own attempts."""
        return past_of(self._job, self._earlier_records()).followed_by(self.own)

    def all_attempts(self, as_evaluator: bool) -> list[Attempt]:
        """The attempts of every evaluator or of every trainer in the folder, followed by this supervisor's own."""
        earlier = _sorted_attempts(self._earlier_records())
        return [attempt for attempt in earlier if attempt.evaluator == as_evaluator] + self.own

    def _earlier_records(self) -> list[Record]:
        """The records of supervisors that are gone. One that runs beside this one keeps its attempts to itself."""
        return [record for record in self._records if not self._is_alive(record.get("run", ""))]

    def _is_alive(self, run: str) -> bool:
        """Whether the run's status has changed since this supervisor started."""
        name = HostStatus(run=run).file_name
        return name in self._folder.statuses and self._folder.statuses[name] != self._statuses_at_start.get(name)


def _sorted_attempts(records: Iterable[Record]) -> list[Attempt]:
    """By start time. Where an attempt has several records, the last holds."""
    by_identity = {}
    for record in records:
        with contextlib.suppress(TypeError):  # The record lacks a field.
            by_identity[_identity(record)] = Attempt.of(record)
    return sorted(by_identity.values(), key=lambda attempt: attempt.started_at)


def _identity(record: Record) -> tuple[object, ...]:
    """The start time is needed on a pod, where a host's supervisors share the run and each counts from 1."""
    return record.get("run"), record.get("number"), record.get("started_at")


def _last_series(history: list[Attempt]) -> str | None:
    for attempt in reversed(history):
        if attempt.series:
            return attempt.series
    return None

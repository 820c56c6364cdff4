"""A job's attempts, as its model folder holds them. A supervisor dies with its machine, and the next goes on from here.

An attempt is recorded in its supervisor's status while it runs, and in the log of attempts once it has ended.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from typing import Any, Iterable, NamedTuple, Sequence

from ..base import storage
from . import attempts, status
from .attempts import Attempt
from .folder import ModelFolder
from .listing import Listing
from .status import HostStatus

_MOST_STATUSES = 50


def job_id(command: Sequence[str]) -> str:
    """Supervisors of the same command in one folder run the same job."""
    return hashlib.sha256(json.dumps(list(command)).encode()).hexdigest()[:12]


class Past(NamedTuple):
    """What earlier supervisors of a job have left."""

    attempts: list[Attempt]  # Those since the job last finished, was given up on, or was stopped from a keyboard.
    series: str | None  # The series of checkpoints that is known to be the job's own.

    def followed_by(self, later: list[Attempt]) -> Past:
        return Past(self.attempts + later, _last_series(later) or self.series)


def past_of(job: str, records: Iterable[dict[str, Any]]) -> Past:
    history = [attempt for attempt in _in_order(records) if attempt.job == job]
    ends = [at for at, attempt in enumerate(history, start=1) if attempt.final]
    return Past(history[max(ends, default=0) :], _last_series(history))


def _in_order(records: Iterable[dict[str, Any]]) -> list[Attempt]:
    """Where an attempt has several records, the last holds."""
    by_attempt = {}
    for record in records:
        with contextlib.suppress(TypeError):  # It lacks a field.
            by_attempt[_key(record)] = Attempt.of(record)
    return sorted(by_attempt.values(), key=lambda attempt: attempt.started_at)


def _key(record: dict[str, Any]) -> tuple[object, ...]:
    """On a pod, a host's supervisors share the run, and each counts its attempts from 1."""
    return record.get("run"), record.get("number"), record.get("started_at")


def _last_series(history: list[Attempt]) -> str | None:
    return next((attempt.series for attempt in reversed(history) if attempt.series), None)


class Journal:
    def __init__(self, folder: ModelFolder, job: str, log_file: str) -> None:
        self._folder, self._job, self._log_file = folder, job, log_file
        self._records: list[dict[str, Any]] = []
        self._statuses_at_start: Listing = {}
        self.own: list[Attempt] = []  # This supervisor's.

    def open(self) -> None:
        """Read what is in the folder's latest listing."""
        folder = self._folder
        self._statuses_at_start = folder.statuses
        names = [name for name in folder.statuses if name.startswith("run-") and name.endswith(".json")]
        names.sort(key=lambda name: folder.statuses[name].written)
        hosts = status.read_hosts(folder.path, names[-_MOST_STATUSES:])
        self._records = [host.open_attempt for host in hosts if host.open_attempt]
        if self._log_file in folder.listing:
            self._records += attempts.parse(storage.read_bytes(storage.join(folder.path, self._log_file)))

    def add_earlier(self, attempt: Attempt) -> bool:
        """Returns whether it was unknown."""
        record = attempt.to_record()
        is_new = _key(record) not in map(_key, self._records)
        if is_new:
            self._records.append(record)
        return is_new

    @property
    def earlier(self) -> Past:
        """A supervisor whose status has changed since the start is alive, and keeps its attempts to itself."""
        return past_of(self._job, [record for record in self._records if not self._is_alive(record.get("run", ""))])

    @property
    def past(self) -> Past:
        """With this supervisor's own attempts."""
        return self.earlier.followed_by(self.own)

    def all_attempts(self, as_evaluator: bool) -> list[Attempt]:
        """Those of every command that has had this role in the folder, up to this supervisor's own."""
        records = [record for record in self._records if not self._is_alive(record.get("run", ""))]
        earlier = [one for one in _in_order(records) if one.evaluator == as_evaluator]
        return earlier + self.own

    def _is_alive(self, run: str) -> bool:
        name = HostStatus(run=run).file_name
        return name in self._folder.statuses and self._folder.statuses[name] != self._statuses_at_start.get(name)

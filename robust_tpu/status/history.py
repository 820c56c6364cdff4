"""Merges every host's log and the statuses into one list of the job's attempts. No I/O.

Machines' clocks may differ, so the order is that of a log's lines, and a pod's hosts are matched by round.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
from typing import Iterable, NamedTuple, Sequence

from ..model_dir import status
from ..model_dir.attempts import Attempt, Outcome, Record
from ..model_dir.status import HostStatus
from ..watch import time_split

# The fields that mean the same in a host's status and in an attempt's record.
_SHARED_FIELDS = (
    "run",
    "round",
    "host",
    "host_count",
    "hostname",
    "evaluator",
    "relays",
    "first_step",
    "trained",
    "course",
    "unmeasured",
)


class HostTimes(NamedTuple):
    """When one host began an attempt, and what its time went into."""

    started_at: float
    spans: list[tuple[str, float]]


class JobAttempt(NamedTuple):
    """One attempt of the job, on all its hosts."""

    attempt: Attempt  # As the first host that was read has recorded it.
    record: Record  # The same, as it is stored.
    by_host: dict[int, HostTimes]
    is_logged: bool  # If not, only a status shows it: it is still running, or nothing was there to log it.


class _Key(NamedTuple):
    """What the hosts' records of one attempt have in common."""

    run: str | None
    round: int  # Always 0 on a single host, and in the logs of earlier releases.
    occurrence: int | None  # Counts a log's records of that run and round from 1. None matches no logged record.


def assemble(logs: Iterable[list[Record]], hosts: Sequence[HostStatus]) -> list[JobAttempt]:
    """The first of `logs` should be the longest. The statuses in `hosts` may add attempts that no log has."""
    history = _History()
    for log in logs:
        history.add_log(log)
    for host in hosts:
        history.add_status(host)
    excluded = _excluded_runs([item.record for item in history.attempts], hosts)
    return [item for item in history.attempts if item.attempt.run not in excluded]


class _History:
    def __init__(self) -> None:
        self.attempts: list[JobAttempt] = []
        self._by_key: dict[_Key, JobAttempt] = {}
        self._last_logged: dict[tuple[str | None, int], Record] = {}  # By run and host.

    def add_log(self, log: list[Record]) -> None:
        """The first log keeps its order. An attempt that only a later log has is placed by its start time."""
        is_first_log = not self.attempts
        occurrences: collections.Counter[object] = collections.Counter()
        for record in log:
            run = record.get("run")
            round = record.get("round", 0)
            host = record.get("host", 0)
            self._last_logged[run, host] = record
            occurrences[run, round] += 1
            key = _Key(run, round, occurrences[run, round])
            if key in self._by_key:
                self._by_key[key].by_host[host] = _host_times(record)
            elif is_first_log:
                self._insert(len(self.attempts), key, record, is_logged=True)
            else:
                self._insert(self._index_by_time(record), key, record, is_logged=True)

    def add_status(self, host: HostStatus) -> None:
        """Add the attempt that a status describes, unless the host has logged it."""
        if not _has_unlogged_attempt(host, self._last_logged.get((host.run, host.host))):
            return
        record = _record_from_status(host)
        occurrence = 1 if record["round"] else None  # On a pod, other hosts may have logged the round.
        key = _Key(record["run"], record["round"], occurrence)
        if key in self._by_key:
            self._by_key[key].by_host.setdefault(record["host"], _host_times(record))
            return
        index = max(self._index_by_time(record), self._index_after_run(record["run"]))
        self._insert(index, key, record, is_logged=False)

    def _insert(self, index: int, key: _Key, record: Record, is_logged: bool) -> None:
        try:
            attempt = Attempt.of(record)
            by_host = {attempt.host: _host_times(record)}
        except TypeError:  # The record lacks a field.
            return
        item = JobAttempt(attempt, record, by_host, is_logged)
        self._by_key[key] = item
        self.attempts.insert(index, item)

    def _index_by_time(self, record: Record) -> int:
        start_times = [item.attempt.started_at for item in self.attempts]
        return bisect.bisect(start_times, record.get("started_at", 0))

    def _index_after_run(self, run: str) -> int:
        indexes = [index for index, item in enumerate(self.attempts) if item.attempt.run == run]
        return max(indexes, default=-1) + 1


def _host_times(record: Record) -> HostTimes:
    spans = record.get("spans")
    if not spans:
        split = time_split.of_first_release(record.get("seconds", 0.0), record.get("kept_seconds", 0.0))
        spans = list(split.items())
    return HostTimes(record.get("started_at", 0.0), spans)


def _has_unlogged_attempt(host: HostStatus, last_logged: Record | None) -> bool:
    if host.started_at is None:
        return False
    if last_logged is None:
        return True
    if host.open_attempt is not None:
        return host.open_attempt["started_at"] != last_logged["started_at"]
    return host.started_at > last_logged["started_at"] + last_logged["seconds"]


def _record_from_status(host: HostStatus) -> Record:
    """A script with no supervisor, and a supervisor of an earlier release, leave no `open_attempt` to start from."""
    seconds = sum(host.split.values())
    defaults = dataclasses.replace(
        Attempt.blank(), number=1, outcome=Outcome.INTERRUPTED, last_step=host.step, seconds=seconds
    )
    record = defaults.to_record()
    for name in _SHARED_FIELDS:
        record[name] = getattr(host, name)
    if host.open_attempt is not None:
        record.update(host.open_attempt)
    elif host.state == status.EXITED and host.outcome is not None:
        record.update(outcome=host.outcome, cause=host.cause, exit_code=host.exit_code, final=True)
    record.update(split=host.split, spans=host.spans, seconds=seconds, started_at=host.started_at)
    return record


def _excluded_runs(records: list[Record], hosts: Sequence[HostStatus]) -> set[str]:
    """The runs whose time is not the trainer's, or would be counted twice."""
    runs = {record.get("run", "") for record in records}
    evaluators = {host.run for host in hosts if host.evaluator}
    evaluators |= {record["run"] for record in records if record.get("evaluator")}
    excluded = set()
    if runs - evaluators:  # A folder that has only evaluators shows those.
        excluded |= evaluators

    # A supervisor may relay a run on another machine. That run tells more only if it has a supervisor of its own.
    unsupervised = {host.run for host in hosts if not host.supervised}
    for record in records:
        relayed = record.get("relays")
        if not relayed or relayed not in runs:
            continue
        if relayed in unsupervised:
            excluded.add(relayed)
        else:
            excluded.add(record["run"])
    return excluded

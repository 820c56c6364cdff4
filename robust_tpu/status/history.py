"""A folder's attempts, each once and in order, from every host's log and from the statuses. No I/O.

Machines' clocks may differ, so the order is that of a log's lines, and a pod's hosts are matched by round.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
from typing import Any, Dict, Iterable, NamedTuple, Sequence

from ..model_dir import status
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.status import HostStatus
from ..watch import time_split

Record = Dict[str, Any]


class Joint(NamedTuple):
    """One attempt of the job."""

    attempt: Attempt
    record: Record  # The same, as it is stored.
    by_host: dict[int, Record]  # When each began it, and its spans.
    is_logged: bool


def assemble(logs: Iterable[list[Record]], hosts: Sequence[HostStatus]) -> list[Joint]:
    """The first log should be the fullest. `hosts` are the statuses of any runs, whose attempts it may lack."""
    joints: dict[object, Joint] = {}
    order: list[Joint] = []
    last_logged: dict[object, Record] = {}
    for log in logs:
        _merge(log, joints, order)
        last_logged.update(((record.get("run"), record.get("host", 0)), record) for record in log)
    for host in hosts:
        if _is_unlogged(host, last_logged.get((host.run, host.host))):
            _add_unlogged(_open_record(host), joints, order)
    left_out = _runs_left_out([joint.record for joint in order], hosts)
    return [joint for joint in order if joint.attempt.run not in left_out]


def _is_unlogged(host: HostStatus, last: Record | None) -> bool:
    """`last` is the host's latest line in the log."""
    if host.started_at is None or last is None:
        return host.started_at is not None
    if host.open_attempt is not None:
        return host.open_attempt["started_at"] != last["started_at"]
    return host.started_at > last["started_at"] + last["seconds"]


def _open_record(host: HostStatus) -> Record:
    """A script with no supervisor, or a supervisor of an earlier release, has left only its status."""
    seconds = sum(host.split.values())
    is_over = host.state == status.EXITED and host.outcome is not None
    blank = Attempt(
        1, Outcome.INTERRUPTED, "", 0, False, None, None, host.step, host.started_at or 0.0, 0.0, seconds, 0
    )
    known = {name: getattr(host, name) for name in _SHARED_FIELDS}
    record = {**blank.to_record(), **known, **(host.open_attempt or {})}
    record.update(split=host.split, spans=host.spans, seconds=seconds, started_at=host.started_at)
    if is_over and host.open_attempt is None:
        record.update(outcome=host.outcome, cause=host.cause, exit_code=host.exit_code, final=True)
    return record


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


def _runs_left_out(records: list[Record], hosts: Sequence[HostStatus]) -> set[str]:
    """An evaluator's time is not the trainer's. Of a relayed run, the supervised side's own log tells more."""
    runs = {record.get("run", "") for record in records}
    evaluators = {host.run for host in hosts if host.evaluator} | {
        one["run"] for one in records if one.get("evaluator")
    }
    left_out = evaluators if runs - evaluators else set()
    unsupervised = {host.run for host in hosts if not host.supervised}
    for record in records:
        relayed = record.get("relays") or None
        if relayed in runs:
            left_out.add(relayed if relayed in unsupervised else record["run"])
    return left_out


def _merge(log: list[Record], joints: dict[object, Joint], order: list[Joint]) -> None:
    """The first log keeps its order. What only a later one has goes where its time puts it."""
    is_first = not order
    seen: collections.Counter[object] = collections.Counter()  # A single host and earlier releases have no rounds.
    for record in log:
        round = record.get("run"), record.get("round", 0)
        seen[round] += 1
        key = *round, seen[round]
        if key in joints:
            joints[key].by_host[record.get("host", 0)] = _lane(record)
        else:
            _insert(key, record, joints, order, at=len(order) if is_first else _place_by_time(record, order))


def _lane(record: Record) -> Record:
    """All that is kept of each host's own record. The first release noted only the time of the kept steps."""
    kept = record.get("kept_seconds", 0.0)
    spans = record.get("spans") or [(time_split.STEPS, kept), (time_split.OTHER, record.get("seconds", 0.0) - kept)]
    return {"started_at": record.get("started_at", 0.0), "spans": spans}


def _add_unlogged(record: Record, joints: dict[object, Joint], order: list[Joint]) -> None:
    key = record["run"], record["round"], 1 if record["round"] else "open"
    if key in joints:
        joints[key].by_host.setdefault(record["host"], _lane(record))
        return
    of_its_run = [at + 1 for at, joint in enumerate(order) if joint.attempt.run == record["run"]]
    _insert(key, record, joints, order, max([_place_by_time(record, order), *of_its_run]), is_logged=False)


def _insert(
    key: object, record: Record, joints: dict[object, Joint], order: list[Joint], at: int, is_logged: bool = True
) -> None:
    with contextlib.suppress(TypeError):  # It lacks a field.
        joints[key] = Joint(Attempt.of(record), record, {record.get("host", 0): _lane(record)}, is_logged)
        order.insert(at, joints[key])


def _place_by_time(record: Record, order: list[Joint]) -> int:
    return bisect.bisect([joint.attempt.started_at for joint in order], record.get("started_at", 0))

"""How a job is doing, from its model folder alone.

The summary is the JSON of `robust-tpu status`, plus the key "history" for the tables and the page. Unlike "attempts",
"history" also has the current attempt and the attempts of scripts with no supervisor.
"""

from __future__ import annotations

import collections
import dataclasses
import time
from typing import Any, Dict, NamedTuple

from ..base import storage
from ..model_dir import attempts, reports, status
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.folder import ModelFolder
from ..model_dir.status import HostStatus, Timing
from ..report import StallReport, relevant_frames
from ..supervise import advice
from ..supervise.account import Account, Entry
from ..supervise.pod.pod_status import DONE, PodStatus, Verdict
from ..watch import time_split
from . import snapshot
from .history import JobAttempt
from .snapshot import Snapshot

Json = Dict[str, Any]
FORMAT_VERSION = 1

# A job's states.
RUNNING = "running"
FINISHED = "finished"
FAILED = "failed"

_MAX_REPORTS = 16
_WHAT_TO_TRY: dict[str, str] = {
    Outcome.FAILED: "See the command's output for the full error. Once that is fixed, run the same command again.",
    Outcome.STALLED: "The command's output has its stacks. If this work really takes so long, raise the timeout.",
    Outcome.PREEMPTED: "Run the same command again once a TPU is available.",
    Outcome.INTERRUPTED: "Run the same command again to resume.",
    Outcome.BAD_CONFIG: "Correct the setting that the error names, and run the command again.",
    Outcome.BAD_DATA: "Repair or remove what the error names, and run the command again.",
}


class _JobState(NamedTuple):
    state: str
    cause: str = ""  # Why the job has failed.


class _Row(NamedTuple):
    """An attempt, with the account of its time."""

    item: JobAttempt
    entry: Entry
    is_live: bool


def summarize(model_dir: str) -> Json:
    job = snapshot.read(model_dir)
    state, cause = _job_state(job)
    live = _live_attempt(job) if state == RUNNING else None
    items = [item for item in job.attempts if item is not live]
    if live is not None:
        items.append(live)
    checkpoint = _last_checkpoint(job.folder)
    account = Account([_with_checkpoint(item, checkpoint) for item in items], is_live=live is not None)
    rows = [_Row(item, entry, is_live=item is live) for item, entry in zip(items, account.entries)]
    ended = [row for row in rows if not row.is_live]

    culprit = None
    failure = None
    if state != FINISHED:
        culprit = _culprit(job.pod)
        failure = _last_failure(job, ended, culprit)
    return {
        "version": FORMAT_VERSION,
        "model_dir": model_dir,
        "written_at": time.time(),
        "state": state,
        "cause": cause,
        **_progress(job.hosts, [item.attempt for item in items], state),
        "heartbeat_age_seconds": _heartbeat_age(job),
        "last_checkpoint": checkpoint,
        "culprit": culprit,
        "slow": _slow_host(job.pod, state),
        "failure": failure,
        "advice": [{**tip._asdict(), "text": tip.text} for tip in advice.advise(account)],
        "hosts": _hosts_json(job, rows),
        "attempts": [_attempt_json(row) for row in ended if _had_supervisor(row.item)],
        "history": [_history_json(row) for row in rows],
        "time": _time_json(account),
        "total_seconds": round(account.total, 3),
    }


# The job's state.


def _job_state(job: Snapshot) -> _JobState:
    writers = [*job.relays, *job.hosts]
    if any(job.is_alive(host) for host in writers):
        return _JobState(RUNNING)
    if not writers:  # The first release wrote only the log.
        last = job.attempts[-1].attempt
        return _ended_as(last.outcome, last.cause)
    if job.pod is not None and job.pod.stage == DONE and job.pod.verdict:
        return _ended_as(job.pod.verdict["outcome"], Verdict.of(job.pod.verdict).cause())
    exited = [host for host in writers if host.state == status.EXITED]
    # Without the pod's verdict, one host's success does not show that the job has finished.
    if exited and (job.pod is None or exited[0].outcome != Outcome.FINISHED):
        return _ended_as(exited[0].outcome, exited[0].cause)
    return _ended_as("lost", "its supervisor or script stopped without writing a final status")


def _ended_as(outcome: str | None, cause: str) -> _JobState:
    if outcome == Outcome.FINISHED:
        return _JobState(FINISHED)
    return _JobState(FAILED, f"{outcome}: {cause}".rstrip(": "))


def _culprit(pod: PodStatus | None) -> Json | None:
    """The culprit of the latest round that has ended."""
    if pod is None or not pod.verdict or pod.verdict["host"] is None:
        return None
    verdict = Verdict.of(pod.verdict)
    return {"host": verdict.host, "cause": verdict.cause()}


def _slow_host(pod: PodStatus | None, state: str) -> Json | None:
    if state != RUNNING or pod is None or not pod.slow:
        return None
    host, evidence = pod.slow
    return {"host": host, "evidence": evidence}


def _heartbeat_age(job: Snapshot) -> float | None:
    if not job.hosts:
        return None
    timing = Timing.of(job.folder.path)
    ages = []
    for host in job.hosts:
        status_age = max(time.time() - host.updated_at, 0.0)
        if job.is_alive(host) and snapshot.looks_old(host, timing):
            status_age = 0.0  # A status that is being rewritten is fresh, whatever its writer's clock says.
        ages.append(status_age + (host.silent or 0.0))
    return round(min(ages), 1)


# Its progress.


def _progress(hosts: list[HostStatus], history: list[Attempt], state: str) -> Json:
    host = _representative_host(hosts)
    progress = {
        "step": _latest_step(host, history),
        "rate": host.rate,
        "call_rate": _call_rate(hosts),
        "loss": _latest_loss(host, history),
        "loss_is_nan": host.loss_is_nan,
        "idle_seconds": None,
        "until_step": host.until_step,
        "eta_seconds": None,
    }
    if state == RUNNING:
        progress.update(idle_seconds=host.idle, eta_seconds=_seconds_left(host))
    if state == FAILED and host.state != status.EXITED:  # The host was lost.
        progress.update(rate=None)
    return progress


def _representative_host(hosts: list[HostStatus]) -> HostStatus:
    for host in hosts:
        if host.step is not None:
            return host
    return hosts[0] if hosts else HostStatus()


def _latest_step(host: HostStatus, history: list[Attempt]) -> int | None:
    if host.step is not None:
        return host.step
    for attempt in reversed(history):
        if attempt.last_step:
            return attempt.last_step
    return None


def _latest_loss(host: HostStatus, history: list[Attempt]) -> float | None:
    if host.loss is not None or host.loss_is_nan:
        return host.loss
    for attempt in reversed(history):
        if attempt.loss is not None:
            return attempt.loss
    return None


def _call_rate(hosts: list[HostStatus]) -> float | None:
    for host in hosts:
        if host.call_rate:
            return host.call_rate
    return None


def _seconds_left(host: HostStatus) -> float | None:
    """The time to `until_step` at the attempt's pace so far, which includes its saves and evaluations."""
    points = host.course.get("points", [])
    if host.until_step is None or host.step is None or len(points) < 2:
        return None
    first_time, first_step = points[0]
    last_time, last_step = points[-1]
    if last_step <= first_step or last_time <= first_time:
        return None
    steps_left = max(host.until_step - host.step, 0)
    return round(steps_left * (last_time - first_time) / (last_step - first_step), 1)


def _last_checkpoint(folder: ModelFolder) -> Json | None:
    newest = max(folder.newest.values(), key=lambda saved: (saved.step or -1, saved.written), default=None)
    if newest is None:
        return None
    return {"path": storage.join(folder.path, newest.name), "step": newest.step}


# Its last failure.


def _last_failure(job: Snapshot, ended: list[_Row], culprit: Json | None) -> Json | None:
    """Where the last attempt failed, why restarts stopped, and what to try."""
    if not ended:
        return None
    attempt = ended[-1].item.attempt
    if attempt.outcome == Outcome.FINISHED:
        return None
    cause = culprit["cause"] if culprit else attempts.describe(attempt)
    failure: Json = {
        "cause": cause,
        "step": attempt.last_step,
        "source": attempt.error_source or attempt.error_place,
        "gave_up": attempt.gave_up,
        "try": _WHAT_TO_TRY.get(attempt.outcome),
        "report": None,
        "stack": [],
    }
    report = _stall_report(job, attempt, culprit)
    if report is not None:
        stacks = list(report.stacks.values()) or [[]]
        failure["try"] = report.advice or failure["try"]
        failure["report"] = report.path
        failure["stack"] = relevant_frames(stacks[0])
    return failure


def _stall_report(job: Snapshot, attempt: Attempt, culprit: Json | None) -> StallReport | None:
    """Each host may have saved a report. The culprit's stall code tells its report from those of waiting hosts."""
    is_stall = attempt.outcome == Outcome.STALLED or (attempt.error_place or "").startswith("StallError")
    if not is_stall:
        return None
    latest = reports.read_latest(job.folder.path, job.folder.listing, min(attempt.host_count, _MAX_REPORTS))
    stall_code = _stall_code_of(culprit, job.hosts)
    for report in latest:
        if report.code == stall_code:
            return report
    return latest[0] if latest else None


def _stall_code_of(culprit: Json | None, hosts: list[HostStatus]) -> str | None:
    for host in hosts:
        if culprit and host.host == culprit["host"]:
            return host.stall_code
    return None


# Its hosts.


def _hosts_json(job: Snapshot, rows: list[_Row]) -> list[Json]:
    timelines: dict[int, list[Json]] = collections.defaultdict(list)
    for number, row in enumerate(rows, start=1):
        redone_seconds = row.entry.seconds[time_split.REDONE]
        for host_number, times in row.item.by_host.items():
            spans = time_split.with_last_steps_redone(times.spans, redone_seconds)
            timelines[host_number].append({"attempt": number, "started_at": times.started_at, "spans": spans})
    hosts = sorted([*job.hosts, *_placeholder_hosts(job)], key=lambda host: host.host)
    return [_host_json(host, timelines[host.host], job.is_lost(host)) for host in hosts]


def _placeholder_hosts(job: Snapshot) -> list[HostStatus]:
    """Stand-ins for the hosts that have written no status."""
    if not job.hosts:
        last = job.attempts[-1].record
        return [HostStatus(hostname=last.get("hostname", ""), state=last["outcome"], step=last.get("last_step"))]
    missing = set(range(job.hosts[0].host_count)) - {host.host for host in job.hosts}
    return [HostStatus(number, hostname="", state="never started") for number in missing]


def _host_json(host: HostStatus, timeline: list[Json], is_lost: bool) -> Json:
    fields = {
        "host": host.host,
        "hostname": host.hostname,
        "step": host.step,
        "cause": host.cause,
        "updated_at": host.updated_at,
        "state": host.state,
        "phase": host.phase,
        "rate": host.rate,
        "idle_seconds": host.idle,
        "timeline": timeline,
    }
    if is_lost:
        fields.update(state="lost", rate=None)
    elif host.state == status.EXITED and host.outcome is not None:
        fields.update(state=host.outcome)
    if host.outcome == Outcome.FINISHED:
        fields.update(phase=None)
    return fields


# Its attempts, and where their time went.


def _live_attempt(job: Snapshot) -> JobAttempt | None:
    open_runs = {host.run for host in [*job.hosts, *job.relays] if host.state != status.EXITED}
    for item in reversed(job.attempts):
        if not item.is_logged and item.attempt.run in open_runs:
            return item
    return None


def _had_supervisor(item: JobAttempt) -> bool:
    return item.is_logged or bool(item.attempt.job)


def _with_checkpoint(item: JobAttempt, checkpoint: Json | None) -> Attempt:
    """Credit the newest checkpoint to a script with no supervisor, since nobody has followed that script's files."""
    if _had_supervisor(item) or checkpoint is None:
        return item.attempt
    course = {**item.attempt.course, "unsaved_seconds": 0.0}
    return dataclasses.replace(item.attempt, advanced=True, to_step=checkpoint["step"], course=course)


def _attempt_json(row: _Row) -> Json:
    """The logged record with its times revised: later attempts may have shown that fewer of its steps were kept."""
    record = {key: value for key, value in row.item.record.items() if key != "spans"}
    if "course" in record:  # The record of an earlier release has no such field, and stays as it is.
        record.update(_accounted_seconds(row.entry))
    return record


def _history_json(row: _Row) -> Json:
    record = {**row.item.record, **_accounted_seconds(row.entry)}
    if row.is_live:
        record.update(outcome=RUNNING, cause="")
    return record


def _accounted_seconds(entry: Entry) -> dict[str, float]:
    return {
        "kept_seconds": round(entry.kept, 3),
        "lost_seconds": round(entry.lost, 3),
        "gap_seconds": round(entry.gap, 3),
    }


def _time_json(account: Account) -> dict[str, float | None]:
    """Seconds by kind. None for a kind that mostly went unmeasured, unless it still has 1% of the time."""
    seconds: dict[str, float | None] = {kind: round(value, 3) for kind, value in account.seconds.items()}
    for kind in account.unmeasured:
        if account.seconds[kind] < account.total / 100:
            seconds[kind] = None
    return seconds

"""A job's summary as rows of text, for the terminal and the page. The first row of a table is its header."""

from __future__ import annotations

import collections
import time
from typing import Any, List, Tuple

from ..supervise import account
from ..units import format_seconds
from ..watch import time_split

Rows = List[Tuple[str, ...]]
NOT_MEASURED = "not measured"
LABELS = {
    time_split.STEPS: "steps kept",
    time_split.STARTUP: "start-up",
    time_split.COMPILATION: "compilation",
    time_split.INPUT: "input",
    time_split.SAVING: "saving",
    time_split.REDONE: "redone steps",
    time_split.STALLS: "stalls",
    time_split.OTHER: "evaluation and other",
    account.BETWEEN_RUNS: "between supervisors",
}


def facts(job: dict[str, Any]) -> Rows:
    saved, slow = job["last_checkpoint"], job["slow"]
    rate = _rate(job["rate"]) if job["call_rate"] is None else _rate(job["call_rate"], "call")
    rows = {
        "state": _state(job),
        "step": _number(job["step"]) + (f" of {job['until_step']:,}" if job["until_step"] else ""),
        "loss": "not finite" if job["loss_is_nan"] else job["loss"] is not None and f"{job['loss']:.5g}",
        "rate": job["state"] != "failed" and rate,
        "idle for": _duration(job["idle_seconds"]),
        "time left": _duration(job["eta_seconds"]),
        "last heartbeat": job["heartbeat_age_seconds"] is not None and f"{_duration(job['heartbeat_age_seconds'])} ago",
        "last checkpoint": saved["path"] if saved else "none",
        "slow": slow and f"host {slow['host']}: {slow['evidence']}",
    }
    return [(name, value) for name, value in rows.items() if value]


def failure(job: dict[str, Any]) -> Rows:
    """Without the stack."""
    last = job["failure"]
    if last is None:
        return []
    name = "culprit" if job["culprit"] else "failure"
    rows = {
        name if job["state"] == "failed" else f"last {name}": last["cause"],
        "where": last["source"],
        "no restart because": last["gave_up"],
        "try": job["state"] == "failed" and last["try"],
        "stall report": last["report"],
    }
    return [(name, value) for name, value in rows.items() if value]


def shares(job: dict[str, Any]) -> Rows:
    rows: Rows = [("time", "", "")]
    for kind, seconds in job["time"].items():
        if seconds is None:
            rows.append((LABELS[kind], NOT_MEASURED, ""))
        else:
            rows.append((LABELS[kind], format_seconds(seconds), f"{seconds / (job['total_seconds'] or 1.0):.0%}"))
    return rows


def chosen_hosts(job: dict[str, Any], most: int) -> list[dict[str, Any]]:
    """Of more than `most` hosts, those that differ from the rest."""
    usual = collections.Counter((host["state"], host["phase"]) for host in job["hosts"])
    named = {one["host"] for one in (job["culprit"], job["slow"]) if one}
    odd_first = sorted(job["hosts"], key=lambda host: (host["host"] not in named, usual[host["state"], host["phase"]]))
    return sorted(odd_first[:most], key=lambda host: host["host"])


def host_name(job: dict[str, Any], host: dict[str, Any]) -> str:
    return f"host {host['host']}" + (" (culprit)" if is_culprit(job, host) else "")


def is_culprit(job: dict[str, Any], host: dict[str, Any]) -> bool:
    return job["culprit"] is not None and job["culprit"]["host"] == host["host"]


def hosts(job: dict[str, Any], most: int) -> Rows:
    rows: Rows = [("host", "machine", "state", "phase", "step", "rate")]
    for host in chosen_hosts(job, most):
        work = host["phase"] or "-", _number(host["step"]), _rate(None if job["state"] == "failed" else host["rate"])
        rows.append((host_name(job, host), host["hostname"], host["state"], *work))
    return rows


def attempts(job: dict[str, Any], most: int) -> Rows:
    rows: Rows = [("attempt", "started", "wait before", "time", "time lost", "last step", "ending")]
    for number, one in list(enumerate(job["history"], start=1))[-most:]:
        times = [format_seconds(one[key]) for key in ("gap_seconds", "seconds", "lost_seconds")]
        rows.append((str(number), clock(one["started_at"]), *times, _number(one["last_step"]), _ending(one)))
    return rows


def attempts_left_out(job: dict[str, Any], most: int) -> str | None:
    count = len(job["history"]) - most
    return f"The first {count:,} attempts are left out. --json has them all." if count > 0 else None


def hosts_left_out(job: dict[str, Any], most: int) -> str | None:
    count = len(job["hosts"]) - most
    return f"{count:,} more hosts are left out. --json has them all." if count > 0 else None


def clock(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def _state(job: dict[str, Any]) -> str:
    cause = job["cause"]
    if not cause:
        return job["state"]
    return cause if cause.startswith(job["state"]) else f"{job['state']} ({cause})"


def _ending(attempt: dict[str, Any]) -> str:
    return f"{attempt['outcome']}: {attempt['cause']}" if attempt.get("cause") else attempt["outcome"]


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else format_seconds(seconds)


def _number(step: int | None) -> str:
    return "-" if step is None else f"{step:,}"


def _rate(rate: float | None, unit: str = "step") -> str:
    if not rate:
        return "-"
    return f"{rate:,.1f} {unit}s/s" if rate >= 1 else f"{format_seconds(1 / rate)} a {unit}"

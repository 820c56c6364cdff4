"""A job's summary as rows of text, for the terminal and the page.

`facts` and `failure` give pairs of a name and a value. The other tables begin with a header row.
"""

from __future__ import annotations

import collections
import time
from typing import List, Tuple

from ..supervise import account
from ..units import format_seconds
from ..watch import time_split
from .summary import FAILED, Json

Rows = List[Tuple[str, ...]]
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


def facts(job: Json) -> Rows:
    """The job's state and progress. What is not known has no row."""
    rows: Rows = [("state", _describe_state(job)), ("step", _describe_step(job))]
    if job["loss_is_nan"]:
        rows.append(("loss", "not finite"))
    elif job["loss"] is not None:
        rows.append(("loss", f"{job['loss']:.5g}"))
    if job["state"] != FAILED:
        rows.append(("rate", _describe_rate(job)))
    if job["idle_seconds"] is not None:
        rows.append(("idle for", format_seconds(job["idle_seconds"])))
    if job["eta_seconds"] is not None:
        rows.append(("time left", format_seconds(job["eta_seconds"])))
    if job["heartbeat_age_seconds"] is not None:
        rows.append(("last heartbeat", format_seconds(job["heartbeat_age_seconds"]) + " ago"))
    checkpoint_path = job["last_checkpoint"]["path"] if job["last_checkpoint"] else "none"
    rows.append(("last checkpoint", checkpoint_path))
    if job["slow"]:
        rows.append(("slow", f"host {job['slow']['host']}: {job['slow']['evidence']}"))
    return rows


def failure(job: Json) -> Rows:
    """The last failure, without its stack."""
    last = job["failure"]
    if last is None:
        return []
    heading = "culprit" if job["culprit"] else "failure"
    what_to_try = last["try"]
    if job["state"] != FAILED:  # The job has gone on since.
        heading = f"last {heading}"
        what_to_try = None
    rows = [
        (heading, last["cause"]),
        ("where", last["source"]),
        ("no restart because", last["gave_up"]),
        ("try", what_to_try),
        ("stall report", last["report"]),
    ]
    return [(name, value) for name, value in rows if value]


def shares(job: Json) -> Rows:
    """Where the time went, with a row for each key of `job["time"]`."""
    total = job["total_seconds"] or 1.0
    rows: Rows = [("time", "", "")]
    for kind, seconds in job["time"].items():
        if seconds is None:
            rows.append((LABELS[kind], "not measured", ""))
        else:
            rows.append((LABELS[kind], format_seconds(seconds), f"{seconds / total:.0%}"))
    return rows


def hosts(job: Json, limit: int) -> Rows:
    rows: Rows = [("host", "machine", "state", "phase", "step", "rate")]
    for host in shown_hosts(job, limit):
        phase = host["phase"] or "-"
        step = _format_step(host["step"])
        rate = "-" if job["state"] == FAILED else _format_rate(host["rate"], "step")
        rows.append((host_name(job, host), host["hostname"], host["state"], phase, step, rate))
    return rows


def shown_hosts(job: Json, limit: int) -> list[Json]:
    """At most `limit` hosts. The culprit and a slow host are chosen first, then the hosts in the rarest states."""
    flagged = {finding["host"] for finding in (job["culprit"], job["slow"]) if finding}
    state_counts = collections.Counter((host["state"], host["phase"]) for host in job["hosts"])

    def ordinariness(host: Json) -> tuple[bool, int]:
        return host["host"] not in flagged, state_counts[host["state"], host["phase"]]

    chosen = sorted(job["hosts"], key=ordinariness)[:limit]
    return sorted(chosen, key=lambda host: host["host"])


def hosts_left_out(job: Json, limit: int) -> str | None:
    count = len(job["hosts"]) - limit
    if count <= 0:
        return None
    return f"{count:,} more hosts are left out. --json has them all."


def host_name(job: Json, host: Json) -> str:
    if is_culprit(job, host):
        return f"host {host['host']} (culprit)"
    return f"host {host['host']}"


def is_culprit(job: Json, host: Json) -> bool:
    return job["culprit"] is not None and job["culprit"]["host"] == host["host"]


def attempts(job: Json, limit: int) -> Rows:
    """The last `limit` attempts."""
    rows: Rows = [("attempt", "started", "wait before", "time", "time lost", "last step", "ending")]
    numbered = list(enumerate(job["history"], start=1))
    for number, attempt in numbered[-limit:]:
        row = (
            str(number),
            format_time(attempt["started_at"]),
            format_seconds(attempt["gap_seconds"]),
            format_seconds(attempt["seconds"]),
            format_seconds(attempt["lost_seconds"]),
            _format_step(attempt["last_step"]),
            _describe_ending(attempt),
        )
        rows.append(row)
    return rows


def attempts_left_out(job: Json, limit: int) -> str | None:
    count = len(job["history"]) - limit
    if count <= 0:
        return None
    return f"The first {count:,} attempts are left out. --json has them all."


def format_time(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def _describe_state(job: Json) -> str:
    if not job["cause"]:
        return job["state"]
    if job["cause"].startswith(job["state"]):
        return job["cause"]
    return f"{job['state']} ({job['cause']})"


def _describe_step(job: Json) -> str:
    step = _format_step(job["step"])
    if job["until_step"]:
        return f"{step} of {job['until_step']:,}"
    return step


def _describe_rate(job: Json) -> str:
    if job["call_rate"] is not None:
        return _format_rate(job["call_rate"], "call")
    return _format_rate(job["rate"], "step")


def _describe_ending(attempt: Json) -> str:
    if attempt.get("cause"):
        return f"{attempt['outcome']}: {attempt['cause']}"
    return attempt["outcome"]


def _format_step(step: int | None) -> str:
    if step is None:
        return "-"
    return f"{step:,}"


def _format_rate(per_second: float | None, unit: str) -> str:
    if not per_second:
        return "-"
    if per_second >= 1:
        return f"{per_second:,.1f} {unit}s/s"
    return f"{format_seconds(1 / per_second)} a {unit}"

"""A job's summary as rows of text, for the terminal and the page. The first row of a table is its header."""

from __future__ import annotations

import collections
from typing import Any, List, Tuple

from ..units import format_seconds
from ..watch import time_split

Rows = List[Tuple[str, ...]]
LABELS = dict(
    zip(
        time_split.KINDS,
        ("steps kept", "start-up", "compilation", "input", "saving", "redone steps", "stalls", "evaluation and other"),
    )
)


def facts(job: dict[str, Any]) -> Rows:
    saved, culprit, slow = job["last_checkpoint"], job["culprit"], job["slow"]
    rows = {
        "state": job["state"] + (f" ({job['cause']})" if job["cause"] else ""),
        "step": _number(job["step"]),
        "rate": _rate(job["rate"]) if job["call_rate"] is None else _rate(job["call_rate"], "call"),
        "last checkpoint": saved["path"] if saved else "none",
        "culprit" if job["state"] == "failed" else "last culprit": culprit and culprit["cause"],
        "slow": slow and f"host {slow['host']}: {slow['evidence']}",
    }
    return [(name, value) for name, value in rows.items() if value]


def hosts(job: dict[str, Any], most: int) -> Rows:
    """Of more than `most` hosts, those that differ from the rest are shown."""
    usual = collections.Counter((host["state"], host["phase"]) for host in job["hosts"])
    named = {one["host"] for one in (job["culprit"], job["slow"]) if one}
    odd_first = sorted(job["hosts"], key=lambda host: (host["host"] not in named, usual[host["state"], host["phase"]]))
    rows: Rows = [
        (
            f"host {one['host']}",
            one["hostname"],
            one["state"],
            one["phase"] or "-",
            _number(one["step"]),
            _rate(one["rate"]),
        )
        for one in sorted(odd_first[:most], key=lambda host: host["host"])
    ]
    more = [(f"{len(odd_first) - most} more", "", "", "", "", "")] if odd_first[most:] else []
    return [("host", "machine", "state", "phase", "step", "rate"), *rows, *more]


def attempts(job: dict[str, Any], most: int) -> Rows:
    rows: Rows = [
        (str(number), format_seconds(one.get("seconds", 0)), _number(one.get("last_step")), _ending(one))
        for number, one in enumerate(job["attempts"], 1)
    ]
    return [("attempt", "time", "last step", "ending"), *rows[-most:]]


def _ending(attempt: dict[str, Any]) -> str:
    return f"{attempt['outcome']}: {attempt['cause']}" if attempt.get("cause") else attempt["outcome"]


def _number(step: int | None) -> str:
    return "-" if step is None else f"{step:,}"


def _rate(rate: float | None, unit: str = "step") -> str:
    if not rate:
        return "-"
    return f"{rate:,.1f} {unit}s/s" if rate >= 1 else f"{format_seconds(1 / rate)} a {unit}"

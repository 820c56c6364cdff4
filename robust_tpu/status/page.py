"""A job's summary as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import pkgutil
import time
from typing import Any, Sequence

from ..base.failures import printable
from . import tables, timeline
from .tables import Rows

_MOST_ATTEMPTS, _MOST_HOSTS, _MOST_LANES = 500, 256, 12


def render(job: dict[str, Any]) -> str:
    state, folder = _text(job["state"]), _text(job["model_dir"])
    style = (pkgutil.get_data(__name__, "page.css") or b"").decode()
    written = f"{tables.clock(job['written_at'])} {time.strftime('%Z', time.localtime(job['written_at']))}"
    culprits = [tables.is_culprit(job, host) for host in tables.chosen_hosts(job, _MOST_HOSTS)]
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{state}: {folder}</title><style>{style}</style></head><body>
<h1><span class="state {state}">{state}</span> {folder}</h1>
<p class="note">Written at {_text(written)}. This page does not update itself.</p>
{_failure(job)}{_list(tables.facts(job))}{_advice(job["advice"])}
<h2>Where the time went</h2>{_split(job)}
{_timeline(job)}
<h2>Attempts</h2>{_note(tables.attempts_left_out(job, _MOST_ATTEMPTS))}
{_table("attempts", tables.attempts(job, _MOST_ATTEMPTS))}
<h2>Hosts</h2>{_note(tables.hosts_left_out(job, _MOST_HOSTS))}
{_table("hosts", tables.hosts(job, _MOST_HOSTS), culprits)}
</body></html>
"""


def _failure(job: dict[str, Any]) -> str:
    if job["failure"] is None:
        return ""
    stack = "\n".join(map(_text, job["failure"]["stack"]))
    return f'<section class="failure">{_list(tables.failure(job))}{stack and f"<pre>{stack}</pre>"}</section>'


def _advice(advice: Sequence[dict[str, Any]]) -> str:
    return "".join(f'<p class="advice"><b>{_text(one["code"])}</b>: {_text(one["text"])}</p>' for one in advice)


def _split(job: dict[str, Any]) -> str:
    measured = [(kind, seconds) for kind, seconds in job["time"].items() if seconds]
    bar = timeline.blocks(measured, 0.0, 100 / (job["total_seconds"] or 1.0))
    legend = [
        f'<li><i class="{kind}"></i>{label} <span>{", ".join(filter(None, amounts))}</span></li>'
        for kind, (label, *amounts) in zip(job["time"], tables.shares(job)[1:])
    ]
    return f'<div class="bar">{bar}</div><ul>{"".join(legend)}</ul>'


def _timeline(job: dict[str, Any]) -> str:
    attempts = job["history"]
    if not attempts:
        return ""
    shown = attempts[-_MOST_ATTEMPTS:]
    axis = timeline.Axis(shown, first_number=len(attempts) - len(shown) + 1)
    lanes = [
        timeline.lane(axis, _text(tables.host_name(job, host)), host["timeline"], tables.is_culprit(job, host))
        for host in tables.chosen_hosts(job, _MOST_LANES)
    ]
    parts = [timeline.numbers(axis), timeline.chart(axis), *lanes, timeline.waits(axis), timeline.ends(axis)]
    notes = _note(tables.attempts_left_out(job, _MOST_ATTEMPTS)) + _note(tables.hosts_left_out(job, _MOST_LANES))
    return f"<h2>Timeline</h2>{''.join(parts)}{notes}"


def _list(rows: Rows) -> str:
    return "<dl>" + "".join(f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in rows) + "</dl>"


def _table(name: str, rows: Rows, culprits: Sequence[bool] = ()) -> str:
    """On a narrow screen each row becomes a paragraph, in which a cell shows its column's name."""
    header, *body = rows
    lines = []
    for at, row in enumerate(body):
        cells = "".join(f'<td data-name="{column}">{_text(cell)}</td>' for column, cell in zip(header, row))
        lines.append(f'<tr class="culprit">{cells}</tr>' if any(culprits[at : at + 1]) else f"<tr>{cells}</tr>")
    head = "".join(f"<th>{column}</th>" for column in header)
    return f'<table class="{name}"><thead><tr>{head}</tr></thead><tbody>{"".join(lines)}</tbody></table>'


def _note(text: str | None) -> str:
    return f'<p class="note">{text}</p>' if text else ""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))

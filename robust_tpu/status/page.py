"""A job's summary as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import pkgutil
import time
from typing import Container

from ..base.failures import printable
from . import tables, timeline
from .summary import Json
from .tables import Rows

_MAX_ATTEMPTS = 500
_MAX_HOSTS = 256
_MAX_LANES = 12


def render(job: Json) -> str:
    state = _escape(job["state"])
    folder = _escape(job["model_dir"])
    style = (pkgutil.get_data(__name__, "page.css") or b"").decode()
    time_zone = time.strftime("%Z", time.localtime(job["written_at"]))
    written_at = _escape(f"{tables.format_time(job['written_at'])} {time_zone}")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{state}: {folder}</title><style>{style}</style></head><body>
<h1><span class="state {state}">{state}</span> {folder}</h1>
<p class="note">Written at {written_at}. This page does not update itself.</p>
{_failure_section(job)}{_definition_list(tables.facts(job))}{_advice_section(job)}
{_time_section(job)}
{_timeline_section(job)}
{_attempts_section(job)}
{_hosts_section(job)}
</body></html>
"""


def _failure_section(job: Json) -> str:
    if job["failure"] is None:
        return ""
    content = _definition_list(tables.failure(job))
    stack = "\n".join(_escape(frame) for frame in job["failure"]["stack"])
    if stack:
        content += f"<pre>{stack}</pre>"
    return f'<section class="failure">{content}</section>'


def _advice_section(job: Json) -> str:
    paragraphs = []
    for advice in job["advice"]:
        code = _escape(advice["code"])
        text = _escape(advice["text"])
        paragraphs.append(f'<p class="advice"><b>{code}</b>: {text}</p>')
    return "".join(paragraphs)


def _time_section(job: Json) -> str:
    spans = [(kind, seconds) for kind, seconds in job["time"].items() if seconds]
    bar = timeline.blocks(spans, left=0.0, scale=100 / (job["total_seconds"] or 1.0))
    _header, *rows = tables.shares(job)
    legend = ""
    for kind, (label, duration, share) in zip(job["time"], rows):
        amount = f"{duration}, {share}" if share else duration
        legend += f'<li><i class="{kind}"></i>{label} <span>{amount}</span></li>'
    return f'<h2>Where the time went</h2><div class="bar">{bar}</div><ul>{legend}</ul>'


def _timeline_section(job: Json) -> str:
    attempts = job["history"]
    if not attempts:
        return ""
    shown = attempts[-_MAX_ATTEMPTS:]
    axis = timeline.Axis(shown, first_number=len(attempts) - len(shown) + 1)
    parts = ["<h2>Timeline</h2>", timeline.attempt_numbers(axis), timeline.step_chart(axis)]
    for host in tables.shown_hosts(job, _MAX_LANES):
        name = _escape(tables.host_name(job, host))
        parts.append(timeline.host_lane(axis, name, host["timeline"], tables.is_culprit(job, host)))
    parts += [
        timeline.wait_labels(axis),
        timeline.start_and_end(axis),
        _note(tables.attempts_left_out(job, _MAX_ATTEMPTS)),
        _note(tables.hosts_left_out(job, _MAX_LANES)),
    ]
    return "".join(parts)


def _attempts_section(job: Json) -> str:
    note = _note(tables.attempts_left_out(job, _MAX_ATTEMPTS))
    table = _table("attempts", tables.attempts(job, _MAX_ATTEMPTS))
    return f"<h2>Attempts</h2>{note}\n{table}"


def _hosts_section(job: Json) -> str:
    note = _note(tables.hosts_left_out(job, _MAX_HOSTS))
    hosts = tables.shown_hosts(job, _MAX_HOSTS)
    culprit_rows = [index for index, host in enumerate(hosts) if tables.is_culprit(job, host)]
    table = _table("hosts", tables.hosts(job, _MAX_HOSTS), culprit_rows)
    return f"<h2>Hosts</h2>{note}\n{table}"


def _definition_list(rows: Rows) -> str:
    items = "".join(f"<dt>{name}</dt><dd>{_escape(value)}</dd>" for name, value in rows)
    return f"<dl>{items}</dl>"


def _table(css_class: str, rows: Rows, culprit_rows: Container[int] = ()) -> str:
    """On a narrow screen each row becomes a paragraph, in which a cell shows its column's name from `data-name`."""
    columns, *body_rows = rows
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = ""
    for index, row in enumerate(body_rows):
        cells = "".join(f'<td data-name="{column}">{_escape(cell)}</td>' for column, cell in zip(columns, row))
        if index in culprit_rows:
            body += f'<tr class="culprit">{cells}</tr>'
        else:
            body += f"<tr>{cells}</tr>"
    return f'<table class="{css_class}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _note(text: str | None) -> str:
    if not text:
        return ""
    return f'<p class="note">{text}</p>'


def _escape(value: object) -> str:
    return html.escape(printable(str(value)))

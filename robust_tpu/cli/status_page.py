"""A job's summary as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from typing import Any

from ..base.failures import printable
from ..units import format_seconds
from ..watch import time_split
from . import status_tables
from .status_tables import LABELS, Rows

_MOST_ROWS = 500
# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#009e73", "#b8bec6", "#0072b2", "#e69f00", "#56b4e9", "#cc79a7", "#d55e00", "#f0e442")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1040px; margin: 28px auto; padding: 0 20px }
h1 { font-size: 21px; overflow-wrap: anywhere } h2 { font-size: 16px; margin: 26px 0 8px }
table { border-collapse: collapse } th { text-align: left; font-weight: normal; color: #59636e; white-space: nowrap }
th, td { padding: 2px 24px 2px 0; vertical-align: top } td { white-space: nowrap }
td:last-child { white-space: normal; overflow-wrap: anywhere }
.state { color: white; border-radius: 4px; padding: 2px 9px; margin-right: 10px; background: #0072b2 }
.finished { background: #007a58 } .failed { background: #b34700 }
.bar { position: relative; flex: 1; height: 24px; background: #f3f4f6 } .bar i { position: absolute; height: 100% }
.lane { display: flex; align-items: center; margin: 3px 0 } .lane > span { width: 76px }
.axis { display: flex; justify-content: space-between; margin-left: 76px; color: #59636e }
ul { display: grid; grid-template-columns: repeat(auto-fill, minmax(245px, 1fr)); padding: 0; list-style: none }
li i { display: inline-block; width: 12px; height: 12px; margin-right: 7px } li span { color: #59636e }
""" + "".join(f".{kind} {{ background: {colour} }}\n" for kind, colour in zip(time_split.KINDS, _COLOURS))


def render(job: dict[str, Any]) -> str:
    state, folder = _text(job["state"]), _text(job["model_dir"])
    facts = "".join(f"<tr><th>{name}</th><td>{_text(value)}</td></tr>" for name, value in status_tables.facts(job))
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{state}: {folder}</title><style>{_STYLE}</style></head><body>
<h1><span class="state {state}">{state}</span>{folder}</h1><table>{facts}</table>
<h2>Where the time went</h2>{_split(job["time"])}
<h2>Timeline</h2>{_timelines(job["hosts"])}
<h2>Attempts</h2>{_table(status_tables.attempts(job, _MOST_ROWS))}
<h2>Hosts</h2>{_table(status_tables.hosts(job, _MOST_ROWS))}
</body></html>
"""


def _split(seconds_by_kind: dict[str, float]) -> str:
    total = sum(seconds_by_kind.values()) or 1.0
    legend = "".join(
        f'<li><i class="{kind}"></i>{LABELS[kind]} <span>{format_seconds(seconds)}, {seconds / total:.0%}</span></li>'
        for kind, seconds in seconds_by_kind.items()
    )
    return f'<div class="bar">{_blocks(list(seconds_by_kind.items()), 0.0, total)}</div><ul>{legend}</ul>'


def _timelines(hosts: list[dict[str, Any]]) -> str:
    """Attempts are placed by their own hosts' clocks."""
    attempts = [attempt for host in hosts for attempt in host["timeline"]]
    start = min((attempt["started_at"] for attempt in attempts), default=0.0)
    ends = (attempt["started_at"] + sum(seconds for _, seconds in attempt["spans"]) for attempt in attempts)
    total = max(ends, default=start) - start or 1.0
    lanes = "".join(
        f'<div class="lane"><span>host {int(host["host"])}</span><div class="bar">'
        + "".join(_blocks(attempt["spans"], attempt["started_at"] - start, total) for attempt in host["timeline"])
        + "</div></div>"
        for host in hosts
    )
    ticks = "".join(f"<span>{format_seconds(total * quarter / 4) if quarter else 0}</span>" for quarter in range(5))
    return f'{lanes}<div class="axis">{ticks}</div>'


def _blocks(spans: list[tuple[str, float]], offset: float, total: float) -> str:
    blocks = []
    for name, seconds in spans:
        kind = name if name in LABELS else time_split.OTHER
        place = f"left:{offset / total:.3%};width:{seconds / total:.3%}"
        blocks.append(f'<i class="{kind}" style="{place}" title="{LABELS[kind]}: {format_seconds(seconds)}"></i>')
        offset += seconds
    return "".join(blocks)


def _table(rows: Rows) -> str:
    lines = [
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row) for tag, row in zip(["th"] + ["td"] * len(rows), rows)
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))

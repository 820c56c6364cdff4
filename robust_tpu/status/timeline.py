"""The page's chart of the step and its lanes of hosts, on one axis of time. Positions are percentages of its width."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple, Sequence

from ..units import format_seconds
from ..watch import time_split
from . import tables
from .tables import LABELS

_LONG_WAIT = 0.05  # Of the attempts' time. A longer wait is cut short, and labelled.
_ALL_CUTS = 0.3  # Together, the cuts take no more than this share.
_NARROWEST_BLOCK = 0.2
_NUMBER_WIDTH, _LABEL_WIDTH = 8.0, 34.0  # What a number and a wait's label need, on a phone.


class Slot(NamedTuple):
    number: int
    attempt: dict[str, Any]
    left: float
    cut: float  # The width of the shortened wait before it, if there is one.


class Axis:
    """The attempts follow each other, so hosts whose clocks differ stay in line."""

    def __init__(self, attempts: Sequence[dict[str, Any]], first_number: int) -> None:
        busy = sum(attempt["seconds"] for attempt in attempts) or 1.0
        waits = [0.0, *(attempt["gap_seconds"] for attempt in attempts[1:])]
        is_long = [wait > _LONG_WAIT * busy for wait in waits]
        cut = busy * min(_LONG_WAIT, _ALL_CUTS / max(sum(is_long), 1))
        widths = [cut if long else wait for wait, long in zip(waits, is_long)]
        self.scale = 100 / (busy + sum(widths))
        self.slots: list[Slot] = []
        seconds = 0.0
        for at, attempt in enumerate(attempts):
            seconds += widths[at]
            self.slots.append(Slot(first_number + at, attempt, seconds * self.scale, cut * self.scale * is_long[at]))
            seconds += attempt["seconds"]


def chart(axis: Axis) -> str:
    """Empty if no step is known. Steps that were lost are dashed, and a stall is level."""
    curves = [(slot, _points(slot.attempt)) for slot in axis.slots]
    steps = [step for _, points in curves for _, step in points]
    if not steps:
        return ""
    lowest, highest = min(steps), max(steps)
    lines = []
    for slot, points in curves:
        for kind, part in _parts(slot.attempt, points):
            heights = [97 - 94 * (step - lowest) / (highest - lowest or 1) for _, step in part]
            path = " ".join(f"{slot.left + at * axis.scale:.2f},{y:.1f}" for (at, _), y in zip(part, heights))
            lines.append(f'<polyline class="{kind}" points="{path}"/>')
    svg = '<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="The step over time">'
    scale = f'<span class="scale"><span>step {highest:,}</span><span>step {lowest:,}</span></span>'
    return f'<div class="lane">{scale}<div class="chart">{_cuts(axis)}{svg}{"".join(lines)}</svg></div></div>'


def lane(axis: Axis, name: str, timeline: Sequence[dict[str, Any]], is_culprit: bool) -> str:
    slots = {slot.number: slot for slot in axis.slots}
    shown = [(slots[one["attempt"]], one["spans"]) for one in timeline if one["attempt"] in slots]
    bar = "".join(blocks(spans, slot.left, axis.scale) for slot, spans in shown)
    marks = "lane culprit" if is_culprit else "lane"
    return f'<div class="{marks}"><span>{name}</span><div class="bar">{_cuts(axis)}{bar}</div></div>'


def numbers(axis: Axis) -> str:
    return _labels("attempt", [(slot.left, str(slot.number)) for slot in axis.slots], _NUMBER_WIDTH)


def waits(axis: Axis) -> str:
    cuts = [(slot.left - slot.cut, format_seconds(slot.attempt["gap_seconds"])) for slot in axis.slots if slot.cut]
    return _labels("waited", cuts, _LABEL_WIDTH) if cuts else ""


def ends(axis: Axis) -> str:
    first, last = axis.slots[0].attempt, axis.slots[-1].attempt
    times = (tables.clock(first["started_at"]), tables.clock(last["started_at"] + last["seconds"]))
    return '<div class="lane"><span></span><div class="ends"><span>{}</span><span>{}</span></div></div>'.format(*times)


def blocks(spans: Sequence[tuple[str, float]], left: float, scale: float) -> str:
    drawn = []
    for kind, seconds in _wide_enough(spans, _NARROWEST_BLOCK / scale):
        place = f"left:{left:.2f}%;width:{seconds * scale:.2f}%"
        drawn.append(f'<i class="{kind}" style="{place}" title="{LABELS[kind]}: {format_seconds(seconds)}"></i>')
        left += seconds * scale
    return "".join(drawn)


def _wide_enough(spans: Sequence[tuple[str, float]], shortest: float) -> list[tuple[str, float]]:
    """Short spans are joined, under the kind that took most of their time."""
    joined = []
    group: dict[str, float] = collections.defaultdict(float)
    for at, (kind, seconds) in enumerate(spans, start=1):
        group[kind if kind in LABELS else time_split.OTHER] += seconds
        if sum(group.values()) >= shortest or at == len(spans):
            joined.append((max(group, key=group.__getitem__), sum(group.values())))
            group.clear()
    return joined


def _cuts(axis: Axis) -> str:
    cuts = [slot for slot in axis.slots if slot.cut]
    return "".join(
        f'<i class="cut" style="left:{slot.left - slot.cut:.2f}%;width:{slot.cut:.2f}%"></i>' for slot in cuts
    )


def _labels(name: str, labels: Sequence[tuple[float, str]], width: float) -> str:
    """Those that would overlap the one before are left out. The table of attempts has them all."""
    spans, free_from = [], 0.0
    for left, text in labels:
        left = min(left, 100 - width)
        if left >= free_from:
            spans.append(f'<span style="left:{left:.2f}%">{text}</span>')
            free_from = left + width
    return f'<div class="lane"><span>{name}</span><div class="labels">{"".join(spans)}</div></div>'


def _points(attempt: dict[str, Any]) -> list[tuple[float, float]]:
    """Earlier releases kept only the first and the last step."""
    points = [(at, step) for at, step in attempt.get("course", {}).get("points", [])]
    if points or attempt["last_step"] is None:
        return points
    began = attempt.get("split", {}).get(time_split.STARTUP, 0.0)
    ended = max(attempt["seconds"] - attempt.get("idle_seconds", 0.0), began)
    return [(began, attempt.get("first_step") or attempt["from_step"] or 0), (ended, attempt["last_step"])]


def _parts(attempt: dict[str, Any], points: list[tuple[float, float]]) -> list[tuple[str, list[tuple[float, float]]]]:
    if not points:
        return []
    (began, _), (ended, last) = points[0], points[-1]
    split = attempt.get("split", {})
    in_steps = split.get(time_split.STEPS, 0.0) + split.get(time_split.REDONE, 0.0)
    kept_until = began + (ended - began) * (min(attempt["kept_seconds"] / in_steps, 1.0) if in_steps else 1.0)
    border = kept_until, _step_at(points, kept_until)
    parts = [(time_split.STEPS, [*(point for point in points if point[0] < kept_until), border])]
    parts.append((time_split.REDONE, [border, *(point for point in points if point[0] > kept_until + 0.01)]))
    if split.get(time_split.STALLS):
        parts.append((time_split.STALLS, [(ended, last), (attempt["seconds"], last)]))
    return [(kind, part) for kind, part in parts if len(part) > 1]


def _step_at(points: list[tuple[float, float]], moment: float) -> float:
    for (before, low), (after, high) in zip(points, points[1:]):
        if before <= moment < after:
            return low + (high - low) * (moment - before) / (after - before)
    return points[-1][1]

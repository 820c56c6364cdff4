"""The HTML of the page's timeline: a chart of the step and a lane for each host, on one axis of time.

Horizontal positions are percentages of the timeline's width.
"""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from ..units import format_seconds
from ..watch import time_split
from .summary import Json
from .tables import LABELS, format_time

# These two are shares of the attempts' total time.
_LONG_WAIT_SHARE = 0.05  # A longer wait between attempts is drawn as a short *cut*, with a label.
_MAX_CUTS_SHARE = 0.3  # Of all cuts together.

_MIN_BLOCK_WIDTH = 0.2
_NUMBER_WIDTH = 8.0  # What an attempt's number needs, on a phone.
_WAIT_LABEL_WIDTH = 34.0  # What a cut's label needs, on a phone.

# The chart is 100 units high, and its y axis points down.
_LOWEST_STEP_Y = 97
_CURVE_HEIGHT = 94


class Slot(NamedTuple):
    """An attempt's place on the axis."""

    number: int
    attempt: Json
    left: float
    cut_width: float  # 0 unless a long wait came before the attempt.

    @property
    def cut_left(self) -> float:
        return self.left - self.cut_width


class Axis:
    """Lays the attempts out one after the other, so that hosts whose clocks differ stay in line."""

    def __init__(self, attempts: Sequence[Json], first_number: int) -> None:
        attempt_seconds = sum(attempt["seconds"] for attempt in attempts) or 1.0
        waits = [0.0] + [attempt["gap_seconds"] for attempt in attempts[1:]]
        longest_uncut = _LONG_WAIT_SHARE * attempt_seconds
        cut_count = sum(wait > longest_uncut for wait in waits)
        cut_seconds = attempt_seconds * min(_LONG_WAIT_SHARE, _MAX_CUTS_SHARE / max(cut_count, 1))
        drawn_waits = []
        for wait in waits:
            drawn_wait = cut_seconds if wait > longest_uncut else wait
            drawn_waits.append(drawn_wait)

        self.scale = 100 / (attempt_seconds + sum(drawn_waits))  # The width of one second.
        self.slots: list[Slot] = []
        elapsed = 0.0
        for index, attempt in enumerate(attempts):
            elapsed += drawn_waits[index]
            cut_width = cut_seconds * self.scale if waits[index] > longest_uncut else 0.0
            self.slots.append(Slot(first_number + index, attempt, elapsed * self.scale, cut_width))
            elapsed += attempt["seconds"]

    @property
    def slots_with_cut(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.cut_width]


# Lanes of blocks.


def host_lane(axis: Axis, name_html: str, timeline: Sequence[Json], is_culprit: bool) -> str:
    slots = {slot.number: slot for slot in axis.slots}
    bar = _cuts(axis)
    for entry in timeline:
        if entry["attempt"] in slots:
            bar += blocks(entry["spans"], slots[entry["attempt"]].left, axis.scale)
    classes = "lane culprit" if is_culprit else "lane"
    return f'<div class="{classes}"><span>{name_html}</span><div class="bar">{bar}</div></div>'


def blocks(spans: Sequence[tuple[str, float]], left: float, scale: float) -> str:
    """A coloured block for each span of a kind and its seconds, side by side from `left` on."""
    html = []
    for kind, seconds in _merge_short_spans(spans, _MIN_BLOCK_WIDTH / scale):
        width = seconds * scale
        title = f"{LABELS[kind]}: {format_seconds(seconds)}"
        html.append(f'<i class="{kind}" style="left:{left:.2f}%;width:{width:.2f}%" title="{title}"></i>')
        left += width
    return "".join(html)


def _merge_short_spans(spans: Sequence[tuple[str, float]], min_seconds: float) -> list[tuple[str, float]]:
    """Join spans until they last `min_seconds`. A joined span has the kind that took most of its time."""
    merged = []
    pending: dict[str, float] = collections.defaultdict(float)
    for count, (kind, seconds) in enumerate(spans, start=1):
        known_kind = kind if kind in LABELS else time_split.OTHER
        pending[known_kind] += seconds
        total = sum(pending.values())
        if total >= min_seconds or count == len(spans):
            main_kind = max(pending, key=lambda kind: pending[kind])
            merged.append((main_kind, total))
            pending.clear()
    return merged


def _cuts(axis: Axis) -> str:
    return "".join(
        f'<i class="cut" style="left:{slot.cut_left:.2f}%;width:{slot.cut_width:.2f}%"></i>'
        for slot in axis.slots_with_cut
    )


# Lanes of text.


class _Label(NamedTuple):
    left: float
    text: str


def attempt_numbers(axis: Axis) -> str:
    labels = [_Label(slot.left, str(slot.number)) for slot in axis.slots]
    return _label_lane("attempt", labels, _NUMBER_WIDTH)


def wait_labels(axis: Axis) -> str:
    labels = [_Label(slot.cut_left, format_seconds(slot.attempt["gap_seconds"])) for slot in axis.slots_with_cut]
    if not labels:
        return ""
    return _label_lane("waited", labels, _WAIT_LABEL_WIDTH)


def start_and_end(axis: Axis) -> str:
    first = axis.slots[0].attempt
    last = axis.slots[-1].attempt
    start = format_time(first["started_at"])
    end = format_time(last["started_at"] + last["seconds"])
    return f'<div class="lane"><span></span><div class="ends"><span>{start}</span><span>{end}</span></div></div>'


def _label_lane(name: str, labels: Sequence[_Label], label_width: float) -> str:
    """A label that would overlap the label before it is left out. The table of attempts has them all."""
    html = ""
    free_from = 0.0
    for label in labels:
        left = min(label.left, 100 - label_width)
        if left >= free_from:
            html += f'<span style="left:{left:.2f}%">{label.text}</span>'
            free_from = left + label_width
    return f'<div class="lane"><span>{name}</span><div class="labels">{html}</div></div>'


# The chart of the step.


class _Point(NamedTuple):
    seconds: float  # Since the attempt's start.
    step: float


class _Line(NamedTuple):
    kind: str  # A kind of time, which is also the line's CSS class.
    points: list[_Point]


def step_chart(axis: Axis) -> str:
    """Empty if no step is known. Steps that were lost are dashed, and a stall is level."""
    curves = [_curve_of(slot.attempt) for slot in axis.slots]
    steps = []
    for curve in curves:
        steps += [point.step for point in curve]
    if not steps:
        return ""
    lowest = min(steps)
    highest = max(steps)

    def coordinates(slot: Slot, point: _Point) -> str:
        x = slot.left + point.seconds * axis.scale
        y = _LOWEST_STEP_Y - _CURVE_HEIGHT * (point.step - lowest) / (highest - lowest or 1)
        return f"{x:.2f},{y:.1f}"

    svg = '<svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="The step over time">'
    for slot, curve in zip(axis.slots, curves):
        for line in _split_into_lines(slot.attempt, curve):
            points = " ".join(coordinates(slot, point) for point in line.points)
            svg += f'<polyline class="{line.kind}" points="{points}"/>'
    svg += "</svg>"
    scale = f'<span class="scale"><span>step {highest:,}</span><span>step {lowest:,}</span></span>'
    return f'<div class="lane">{scale}<div class="chart">{_cuts(axis)}{svg}</div></div>'


def _curve_of(attempt: Json) -> list[_Point]:
    curve = [_Point(seconds, step) for seconds, step in attempt.get("course", {}).get("points", [])]
    if curve or attempt["last_step"] is None:
        return curve
    # Earlier releases kept only the first and the last step.
    began = attempt.get("split", {}).get(time_split.STARTUP, 0.0)
    ended = max(attempt["seconds"] - attempt.get("idle_seconds", 0.0), began)
    first_step = attempt.get("first_step") or attempt["from_step"] or 0
    return [_Point(began, first_step), _Point(ended, attempt["last_step"])]


def _split_into_lines(attempt: Json, curve: list[_Point]) -> list[_Line]:
    """The steps that were kept, the steps that were lost, and the stall at the end."""
    if not curve:
        return []
    first = curve[0]
    last = curve[-1]
    kept_until = first.seconds + (last.seconds - first.seconds) * _kept_share(attempt)
    last_kept = _Point(kept_until, _step_at(curve, kept_until))
    kept = [point for point in curve if point.seconds < kept_until]
    lost = [point for point in curve if point.seconds > kept_until + 0.01]  # The margin is for rounding errors.

    lines = []
    if kept:
        lines.append(_Line(time_split.STEPS, [*kept, last_kept]))
    if lost:
        lines.append(_Line(time_split.REDONE, [last_kept, *lost]))
    if attempt.get("split", {}).get(time_split.STALLS):
        lines.append(_Line(time_split.STALLS, [last, _Point(attempt["seconds"], last.step)]))
    return lines


def _kept_share(attempt: Json) -> float:
    """Of the time that an attempt spent in steps, the share that was kept."""
    split = attempt.get("split", {})
    step_seconds = split.get(time_split.STEPS, 0.0) + split.get(time_split.REDONE, 0.0)
    if not step_seconds:
        return 1.0
    return min(attempt["kept_seconds"] / step_seconds, 1.0)


def _step_at(curve: list[_Point], seconds: float) -> float:
    """Interpolates between the curve's points."""
    for before, after in zip(curve, curve[1:]):
        if before.seconds <= seconds < after.seconds:
            rise = (after.step - before.step) * (seconds - before.seconds) / (after.seconds - before.seconds)
            return before.step + rise
    return curve[-1].step

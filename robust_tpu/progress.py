"""The one way to show progress: bars on a terminal, lines in a log, JSON lines, and typed events."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable, TextIO

from . import arguments
from .clock import AwakeClock, format_seconds

STYLES = ("auto", "bars", "lines", "json", "none")
FORMAT_VERSION = 1
_TICK_SECONDS = 0.2

log = logging.getLogger("robust_tpu")
_advances = 0


def advances() -> int:
    """A count that grows whenever any Reporter's work advances. Watchdogs take that for progress."""
    return _advances


@dataclass(frozen=True)
class ProgressEvent:
    """The state of one phase of a task. Durations are seconds; `total` and `eta` are None when unknown."""

    task: str
    phase: str
    done: int
    total: int | None
    unit: str
    rate: float
    eta: float | None
    elapsed: float
    idle: float
    advancing: bool  # False: alive, but nothing was done since the last event.
    finished: bool = False
    note: str = ""

    def __str__(self) -> str:
        head = f"{self.task}: {self.phase}"
        if self.note:
            return f"{head}: {self.note}"
        amount = format_amount(self.done, self.unit)
        if self.finished:
            return f"{head}: {amount} in {format_seconds(self.elapsed)}"
        if self.total is not None:
            amount += f" of {format_amount(self.total, self.unit)}"
        if not self.advancing:
            return f"{head}: {amount}, alive but not advancing for {format_seconds(self.idle)}"
        rate = f", {format_amount(self.rate, self.unit)}/s" if self.rate else ""
        eta = f", {format_seconds(self.eta)} left" if self.eta else ""
        return f"{head}: {amount}{rate}{eta}"


def format_amount(amount: float, unit: str) -> str:
    """A count with its unit.

    >>> format_amount(3_900_000, "bytes"), format_amount(2003, "files"), format_amount(0.25, "files")
    ('3.7 MiB', '2,003 files', '0.25 files')
    """
    if unit == "bytes":
        for power, name in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
            if amount >= 2**power:
                return f"{amount / 2**power:.1f} {name}"
    return f"{amount:.2g} {unit}" if amount < 10 else f"{amount:,.0f} {unit}"


class Reporter:
    """Shows a task's phases, one after another. Inside `with`, it is never silent for longer than `report_every`."""

    def __init__(
        self,
        task: str,
        *,
        style: str = "auto",
        report_every: float = 10.0,
        on_progress: Callable[[ProgressEvent], None] | None = None,
        stream: TextIO | None = None,
    ) -> None:
        if style not in STYLES:
            arguments.refuse("progress", style, "not a progress style", f"Use one of {', '.join(STYLES)}.")
        self._task = task
        self._interval = arguments.seconds("report_every", report_every)
        self._on_progress = on_progress
        self._stream = stream or sys.stderr
        self._style = style if style != "auto" else "bars" if _is_interactive(self._stream) else "lines"
        self._clock = AwakeClock()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="robust_tpu progress", daemon=True)
        self._bar: Any = None
        self.phase = ""
        self._unit = ""
        self._done = self._done_at_start = 0
        self._total: int | None = None
        self._started = self._advanced = self._reported = 0.0

    def __enter__(self) -> Reporter:
        self._ticker.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._closed.set()
        self._ticker.join()
        self._end_phase(finished=error_type is None)

    @property
    def idle(self) -> float:
        """Seconds since the work last advanced."""
        return self._clock() - self._advanced

    def start(self, phase: str, unit: str, total: int | None = None, done: int = 0) -> None:
        """End the current phase, and begin another."""
        with self._lock:
            self._end_phase(finished=True)
            self.phase, self._unit, self._total = phase, unit, total
            self._done = self._done_at_start = done
            self._started = self._clock()
            self._mark_advance()
            self._report()

    def update(self, done: int, total: int | None = None) -> None:
        """Set how much of this phase is done and, if it has become known, the total."""
        with self._lock:
            if total is not None:
                self._total = total
            if done > self._done:
                self._mark_advance()
            self._done = done

    def add(self, amount: int = 1) -> None:
        with self._lock:
            self.update(self._done + amount)

    def touch(self) -> None:
        """Work advanced, though not in this phase's unit."""
        with self._lock:
            self._mark_advance()

    def note(self, text: str) -> None:
        """Say something at once, such as that a download is being retried. This is no advance."""
        with self._lock:
            self._report(note=text)

    def _mark_advance(self) -> None:
        global _advances
        _advances += 1
        self._advanced = self._clock()

    def _tick(self) -> None:
        tick = min(_TICK_SECONDS, self._interval / 5)
        while not self._closed.wait(tick):
            with self._lock:
                if not self.phase:
                    continue
                if self._clock() - self._reported >= self._interval - 2 * tick:
                    self._report()
                elif self._style == "bars":
                    self._draw(self._event())

    def _end_phase(self, finished: bool) -> None:
        if self.phase and finished:
            self._report(finished=True)
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _event(self, finished: bool = False, note: str = "") -> ProgressEvent:
        elapsed = self._clock() - self._started
        rate = max(self._done - self._done_at_start, 0) / elapsed if elapsed else 0.0
        eta = max(self._total - self._done, 0) / rate if self._total is not None and rate else None
        advancing = finished or self._advanced >= self._reported
        amounts = (self._done, self._total, self._unit, rate, eta)
        return ProgressEvent(self._task, self.phase, *amounts, elapsed, self.idle, advancing, finished, note)

    def _report(self, finished: bool = False, note: str = "") -> None:
        event = self._event(finished, note)
        self._reported = self._clock()
        try:
            self._show(event)
            if self._on_progress is not None:
                self._on_progress(event)
        except Exception:
            log.exception("Could not report the progress of %s; the work goes on", self._task)

    def _show(self, event: ProgressEvent) -> None:
        if self._style == "bars":
            self._draw(event)
        elif self._style == "lines":
            print(event, file=self._stream, flush=True)
        elif self._style == "json":
            record = {"version": FORMAT_VERSION, "time": time.time(), **dataclasses.asdict(event)}
            print(json.dumps(record), file=self._stream, flush=True)

    def _draw(self, event: ProgressEvent) -> None:
        from tqdm.auto import tqdm

        if event.note:
            tqdm.write(str(event), file=self._stream)
            return
        if self._bar is None:
            in_bytes = event.unit == "bytes"
            self._bar = tqdm(
                desc=f"{event.task}: {event.phase}",
                total=event.total,
                initial=event.done,
                unit="B" if in_bytes else f" {event.unit}",
                unit_scale=in_bytes,
                unit_divisor=1024,
                file=self._stream,
            )
        self._bar.n, self._bar.total = event.done, event.total
        stuck = event.idle > 2 and not event.finished
        self._bar.set_postfix_str(f"not advancing for {format_seconds(event.idle)}" if stuck else "")


def _is_interactive(stream: TextIO) -> bool:
    """A terminal with no width, as `docker -t` gives in a script, would show no bar at all."""
    if "ipykernel" in type(stream).__module__:
        return True
    try:
        return os.get_terminal_size(stream.fileno()).columns > 0
    except (AttributeError, OSError, ValueError):
        return False

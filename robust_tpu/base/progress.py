"""The one way to show progress: bars on a terminal, lines in a log, JSON lines, and typed events."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, Callable, Iterable, TextIO

from ..units import format_amount, format_seconds
from . import arguments, heartbeat
from .deadline import AwakeClock, Deadline
from .meter import Message, Meter, Reading
from .output import Outbox, logs, wait_until_writable

STYLES = ("auto", "bars", "lines", "json", "none")
FORMAT_VERSION = 1
_TICK_SECONDS = 0.2
_BRIEF_SECONDS = 1.0  # Bars and lines leave out a phase that is over sooner.
_FLUSH_SECONDS = 2.0  # How long the end of the work waits for a stream or a callback.

# Each is called when any work advances, with the thread that started the work and the Unix time of its start.
listeners: list[Callable[[int, float], None]] = []


@dataclass(frozen=True)
class ProgressEvent:
    """The state of one phase of a task, as passed to `on_progress`. `str(event)` is a line for a log.

    Attributes:
        task: What is being worked on, such as a dataset's name.
        phase: Such as "download" or "generate".
        done: The amount done in this phase.
        total: The amount to do, or None if unknown.
        unit: What the amounts count, such as "bytes".
        rate: Units per second.
        eta: The seconds left, or None if unknown.
        elapsed: The seconds since the phase began.
        idle: The seconds since the work last advanced.
        advancing: False if nothing was done since the previous event.
        finished: Whether the phase has ended.
        note: A message, such as a retry or a line that the builder printed.
        split: The split that is being generated or written, if any.

    Examples:
        >>> events = []
        >>> builder = robust_tpu.prepare_tfds(MyBuilder, data_dir="data", offline=True, on_progress=events.append)
        >>> [(event.split, event.done) for event in events if event.phase == "write" and event.finished]
        [('train', 40), ('test', 10)]
    """

    task: str
    phase: str
    done: int
    total: int | None
    unit: str
    rate: float
    eta: float | None
    elapsed: float
    idle: float
    advancing: bool
    finished: bool = False
    note: str = ""
    split: str = ""

    def __str__(self) -> str:
        head = f"{self.task}: {self.phase}"
        if self.note:
            return f"{head}: {self.note}"
        return f"{head}: {self._counts()}{f' ({self.split} split)' if self.split else ''}"

    def _counts(self) -> str:
        is_importing = self.unit == "modules"  # Their number shows that it advances, but means nothing to a person.
        amount = "importing libraries" if is_importing else format_amount(self.done, self.unit)
        if is_importing and self.advancing:
            return f"imported libraries in {format_seconds(self.elapsed)}" if self.finished else amount
        if self.finished:
            return f"{amount} in {format_seconds(self.elapsed)}"
        if self.total is not None:
            amount += f" of {format_amount(self.total, self.unit)}"
        if not self.advancing:
            return f"{amount}, alive but not advancing for {format_seconds(self.idle)}"
        rate = f", {format_amount(self.rate, self.unit)}/s" if self.rate else ""
        eta = f", {format_seconds(self.eta)} left" if self.eta else ""
        return f"{amount}{rate}{eta}"


class Reporter:
    """Displays the phases of a task. Inside `with`, it is never silent for longer than `report_every`.

    Work in this process is counted on `meter`, and another process's messages go to `receive`. `deadline` restarts
    whenever either advances. No stream or callback can hold up the work or that deadline.
    """

    def __init__(
        self,
        task: str,
        *,
        style: str = "auto",
        report_every: float = 10.0,
        on_progress: Callable[[ProgressEvent], None] | None = None,
        stream: TextIO | None = None,
        meter: Meter | None = None,
        stall_timeout: float = math.inf,
    ) -> None:
        if style not in STYLES:
            arguments.refuse("progress", style, "not a progress style", f"Use one of {', '.join(STYLES)}.")
        self._task, self._on_progress, self._stall_timeout = task, on_progress, stall_timeout
        self._interval = arguments.seconds("report_every", report_every)
        self._stream = stream or sys.stderr
        self._style = style if style != "auto" else "bars" if _is_interactive(self._stream) else "lines"
        self._origin = threading.get_ident(), time.time()
        self._clock, self._lock, self._closed = AwakeClock(), threading.RLock(), threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="robust_tpu progress", daemon=True)
        self._display, self._callbacks = Outbox(), Outbox()
        self._bar: Any = None
        self._activity = (0, 0)
        self._started = self._reported = self._shown_at = 0.0
        self._is_visible = False  # Whether the current phase has a bar or lines.
        self._shown_splits = {""}
        self.meter = meter or Meter()
        self.deadline = Deadline(stall_timeout, self._clock)
        self.reading = self._first_reading = Reading(False, "", "", 0)

    def __enter__(self) -> Reporter:
        self._ticker.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._closed.set()
        self._ticker.join()
        self.receive()
        self._end_phase(finished=error_type is None)
        for outbox in (self._display, self._callbacks, logs):
            outbox.flush(_FLUSH_SECONDS)

    def receive(self, messages: Iterable[Message] = ()) -> None:
        """Take in what `meter` has counted, and then `messages`."""
        with self._lock:
            for message in [*self.meter.drain(), *messages]:
                if isinstance(message, str):
                    self._report(note=message)
                elif isinstance(message, Reading):
                    self._read(message)
                else:
                    self.deadline.timeout = self._stall_timeout + message.liveness.seconds_left
                    if (message.pid, message.liveness.activity) != self._activity:
                        self._activity = message.pid, message.liveness.activity
                        self.touch()

    def touch(self) -> None:
        """Work advanced. That is progress to watchdogs and to the supervisor too."""
        self.deadline.restart()
        heartbeat.report_liveness(active=True)
        for listener in listeners:
            listener(*self._origin)

    def _read(self, reading: Reading) -> None:
        if not reading.begins or self.reading[1:] == (reading.phase, reading.unit, 0, None, False, ""):
            self.reading = reading  # A phase that was announced, with nothing done yet, simply goes on.
            return
        self._end_phase(finished=True)
        self.reading = self._first_reading = reading
        self._started, self._is_visible = self._clock(), self._style == "json"
        self.touch()
        self._report()

    def _tick(self) -> None:
        tick = min(_TICK_SECONDS, self._interval / 5)
        while not self._closed.wait(tick):
            with self._lock:
                self.receive()
                if self.reading.phase:
                    self._report_if_due(self._interval - 2 * tick)

    def _report_if_due(self, interval: float) -> None:
        now = self._clock()
        appears = now - self._started >= _BRIEF_SECONDS or now - self._shown_at >= interval
        if now - self._reported >= interval or (appears and not self._is_visible):
            self._is_visible = True
            self._report()
        elif self._is_visible and self._style == "bars":
            self._display.put(self._show, self._event())

    def _end_phase(self, finished: bool) -> None:
        if self.reading.phase and finished:
            self._report(finished=True)
        self._display.put(self._close_bar)

    def _event(self, finished: bool = False, note: str = "") -> ProgressEvent:
        _, phase, unit, done, total, _, split = self.reading
        idle, now = self.deadline.idle, self._clock()
        elapsed = now - self._started
        rate = max(done - self._first_reading.done, 0) / elapsed if elapsed else 0.0
        eta = max(total - done, 0) / rate if total is not None and rate else None
        advancing = finished or now - idle >= self._reported
        return ProgressEvent(
            self._task, phase, done, total, unit, rate, eta, elapsed, idle, advancing, finished, note, split
        )

    def _report(self, finished: bool = False, note: str = "") -> None:
        event = self._event(finished, note)
        self._reported = self._clock()
        if self._on_progress is not None:
            self._callbacks.put(self._on_progress, event)
        if finished and not self._is_visible and event.split not in self._shown_splits:
            size = f"{format_amount(event.done, event.unit)} in the {event.split} split"
            event = dataclasses.replace(event, note=size)
        if self._is_visible or event.note:
            self._shown_at = self._reported
            self._shown_splits.add(event.split)
            if self._style != "none":
                self._display.put(self._show, event)

    def _show(self, event: ProgressEvent) -> None:
        wait_until_writable(self._stream)
        if self._style == "bars":
            self._draw(event)
        else:
            record = {"version": FORMAT_VERSION, "time": time.time(), **dataclasses.asdict(event)}
            line = json.dumps(record) if self._style == "json" else str(event)
            print(f"{line}\n", end="", file=self._stream, flush=True)  # One write, as other tasks share the stream.

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _draw(self, event: ProgressEvent) -> None:
        from tqdm.auto import tqdm

        if event.note:
            tqdm.write(str(event), file=self._stream)
            return
        if self._bar is None:
            in_bytes = event.unit == "bytes"
            self._bar = tqdm(
                desc=f"{event.task}: {event.phase} {event.split}".rstrip(),
                total=event.total,
                initial=event.done,
                unit="B" if in_bytes else f" {event.unit}",
                unit_scale=in_bytes,
                unit_divisor=1024,
                bar_format="{desc}: importing libraries [{elapsed}{postfix}]" if event.unit == "modules" else None,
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

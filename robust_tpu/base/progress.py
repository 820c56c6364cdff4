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
from .meter import Activity, Message, Meter, Reading
from .output import Outbox, logs, wait_until_writable

STYLES = ("auto", "bars", "lines", "json", "none")
FORMAT_VERSION = 1
_TICK_SECONDS = 0.2
_BRIEF_SECONDS = 1.0  # Bars and lines leave out a phase that is over sooner.
_FLUSH_SECONDS = 2.0  # How long the end of the work waits for a stream or a callback.
_BAR_IDLE_SECONDS = 2.0  # After this long without progress, a bar says so.
_MODULES = "modules"  # The unit of imports. Their number shows that work advances, but means nothing to a person.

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
        if self.split:
            return f"{head}: {self._describe_counts()} ({self.split} split)"
        return f"{head}: {self._describe_counts()}"

    def _describe_counts(self) -> str:
        if self.unit != _MODULES:
            text = format_amount(self.done, self.unit)
        elif self.advancing and self.finished:
            text = "imported libraries"
        else:
            text = "importing libraries"

        if self.finished:
            return f"{text} in {format_seconds(self.elapsed)}"
        if self.unit == _MODULES and self.advancing:
            return text
        if self.total is not None:
            text += f" of {format_amount(self.total, self.unit)}"
        if not self.advancing:
            return f"{text}, alive but not advancing for {format_seconds(self.idle)}"
        if self.rate:
            text += f", {format_amount(self.rate, self.unit)}/s"
        if self.eta:
            text += f", {format_seconds(self.eta)} left"
        return text


class Reporter:
    """Displays the phases of a task. Inside `with`, it is never silent for longer than `report_every`.

    Work in this process is counted on `meter`. The messages of another process's meter go to `update`. `deadline`
    restarts whenever either meter advances. No stream or callback can hold up the work or that deadline.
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
        self._task = task
        self._report_every = arguments.seconds("report_every", report_every)
        self._on_progress = on_progress
        self._stall_timeout = stall_timeout
        self._owner_thread = threading.get_ident()
        self._created_at = time.time()

        self._clock = AwakeClock()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick_until_closed, name="robust_tpu progress", daemon=True)
        self._display = _Display(style, stream or sys.stderr)
        self._callbacks = Outbox()

        self.meter = meter or Meter()
        self.deadline = Deadline(stall_timeout, self._clock)
        self.reading = Reading(phase="", unit="")
        self._advances_seen = (0, 0)  # The pid and the advances of the last Activity.
        self._phase_began_at = 0.0
        self._done_at_phase_start = 0
        self._is_phase_visible = False  # Whether the current phase has a bar or lines.
        self._reported_at = 0.0  # When the last event was made, even if only the callback got it.
        self._shown_at = 0.0
        self._shown_splits: set[str] = set()

    def __enter__(self) -> Reporter:
        self._ticker.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._closed.set()
        self._ticker.join()
        self.update()
        self._end_phase(finished=error_type is None)
        self._display.flush()
        self._callbacks.flush(_FLUSH_SECONDS)
        logs.flush(_FLUSH_SECONDS)

    def update(self, messages: Iterable[Message] = ()) -> None:
        """Read `meter`, and then `messages`, which come from another process's meter."""
        with self._lock:
            for message in [*self.meter.drain(), *messages]:
                if isinstance(message, Reading):
                    self._apply_reading(message)
                elif isinstance(message, Activity):
                    self._apply_activity(message)
                else:
                    self._report(note=message)

    def restart_deadlines(self) -> None:
        """Restart `deadline`, and tell the watchdogs and the supervisor that work has advanced."""
        self.deadline.restart()
        heartbeat.report_liveness(active=True)
        for listener in listeners:
            listener(self._owner_thread, self._created_at)

    def _apply_activity(self, activity: Activity) -> None:
        self.deadline.timeout = self._stall_timeout + activity.extra_seconds
        advances = (activity.pid, activity.advances)
        if advances != self._advances_seen:
            self._advances_seen = advances
            self.restart_deadlines()

    def _apply_reading(self, reading: Reading) -> None:
        # A phase that was only announced, with nothing done yet, goes on instead of beginning again.
        was_announced = self.reading._replace(begins=False) == Reading(reading.phase, reading.unit)
        if reading.begins and not was_announced:
            self._end_phase(finished=True)
            self._begin_phase(reading)
        else:
            self.reading = reading

    def _begin_phase(self, reading: Reading) -> None:
        self.reading = reading
        self._done_at_phase_start = reading.done
        self._phase_began_at = self._clock()
        self._is_phase_visible = self._display.style == "json"
        self.restart_deadlines()
        self._report()

    def _end_phase(self, finished: bool) -> None:
        if self.reading.phase and finished:
            self._report(finished=True)
        self._display.end_phase()

    def _tick_until_closed(self) -> None:
        tick = min(_TICK_SECONDS, self._report_every / 5)
        while not self._closed.wait(tick):
            with self._lock:
                self.update()
                if self.reading.phase:
                    self._report_if_due(self._report_every - 2 * tick)

    def _report_if_due(self, interval: float) -> None:
        now = self._clock()
        has_lasted = now - self._phase_began_at >= _BRIEF_SECONDS
        has_been_silent = now - self._shown_at >= interval
        becomes_visible = not self._is_phase_visible and (has_lasted or has_been_silent)
        if becomes_visible or now - self._reported_at >= interval:
            self._is_phase_visible = True
            self._report()
        elif self._is_phase_visible and self._display.style == "bars":
            self._display.show(self._make_event())

    def _report(self, finished: bool = False, note: str = "") -> None:
        """Send an event to the callback, and to the display if the phase is visible or there is a note."""
        event = self._make_event(finished, note)
        self._reported_at = self._clock()
        if self._on_progress is not None:
            self._callbacks.put(self._on_progress, event)

        is_new_split = bool(event.split) and event.split not in self._shown_splits
        if finished and is_new_split and not self._is_phase_visible:  # Even a brief split has its size shown.
            size = f"{format_amount(event.done, event.unit)} in the {event.split} split"
            event = dataclasses.replace(event, note=size)
        if self._is_phase_visible or event.note:
            self._shown_at = self._reported_at
            self._shown_splits.add(event.split)
            self._display.show(event)

    def _make_event(self, finished: bool = False, note: str = "") -> ProgressEvent:
        reading = self.reading
        idle = self.deadline.idle
        now = self._clock()
        elapsed = now - self._phase_began_at
        rate = 0.0
        if elapsed:
            rate = max(reading.done - self._done_at_phase_start, 0) / elapsed
        eta = None
        if reading.total is not None and rate:
            eta = max(reading.total - reading.done, 0) / rate
        advanced_at = now - idle
        return ProgressEvent(
            task=self._task,
            phase=reading.phase,
            done=reading.done,
            total=reading.total,
            unit=reading.unit,
            rate=rate,
            eta=eta,
            elapsed=elapsed,
            idle=idle,
            advancing=finished or advanced_at >= self._reported_at,
            finished=finished,
            note=note,
            split=reading.split,
        )


class _Display:
    """Writes events to a stream in one style. It writes on a thread of its own, since the stream may block."""

    def __init__(self, style: str, stream: TextIO) -> None:
        if style == "auto":
            style = "bars" if _can_show_bars(stream) else "lines"
        self.style = style
        self._stream = stream
        self._outbox = Outbox()
        self._bar: Any = None

    def show(self, event: ProgressEvent) -> None:
        if self.style != "none":
            self._outbox.put(self._write, event)

    def end_phase(self) -> None:
        self._outbox.put(self._close_bar)

    def flush(self) -> None:
        self._outbox.flush(_FLUSH_SECONDS)

    def _write(self, event: ProgressEvent) -> None:
        wait_until_writable(self._stream)
        if self.style == "bars":
            self._draw_bar(event)
        elif self.style == "json":
            record = {"version": FORMAT_VERSION, "time": time.time(), **dataclasses.asdict(event)}
            print_line(json.dumps(record), self._stream)
        else:
            print_line(str(event), self._stream)

    def _draw_bar(self, event: ProgressEvent) -> None:
        from tqdm.auto import tqdm

        if event.note:
            tqdm.write(str(event), file=self._stream)
            return
        if self._bar is None:
            self._bar = tqdm(file=self._stream, **_bar_options(event))
        self._bar.n = event.done
        self._bar.total = event.total
        postfix = ""
        if event.idle > _BAR_IDLE_SECONDS and not event.finished:
            postfix = f"not advancing for {format_seconds(event.idle)}"
        self._bar.set_postfix_str(postfix)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def print_line(text: str, stream: TextIO | None = None) -> None:
    """Print the text and its newline in one write, so that tasks that share the stream do not mix their lines."""
    print(f"{text}\n", end="", file=stream, flush=True)


def _bar_options(event: ProgressEvent) -> dict[str, Any]:
    options = {
        "desc": f"{event.task}: {event.phase} {event.split}".rstrip(),
        "total": event.total,
        "initial": event.done,
        "unit": f" {event.unit}",
        "unit_scale": False,
        "unit_divisor": 1024,
        "bar_format": None,
    }
    if event.unit == "bytes":
        options.update(unit="B", unit_scale=True)
    elif event.unit == _MODULES:
        options.update(bar_format="{desc}: importing libraries [{elapsed}{postfix}]")
    return options


def _can_show_bars(stream: TextIO) -> bool:
    """Whether the stream is a notebook's, or a terminal with a width. `docker -t` in a script gives no width."""
    if "ipykernel" in type(stream).__module__:
        return True
    try:
        return os.get_terminal_size(stream.fileno()).columns > 0
    except (AttributeError, OSError, ValueError):
        return False

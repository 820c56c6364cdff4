"""The one way to count work, in any thread or process. A Reporter shows the counts."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar, Union

from .messages import Heartbeat, Liveness

T = TypeVar("T")
_LINGER_SECONDS = 1.0


class Reading(NamedTuple):
    """The state of the phase that is shown."""

    begins: bool
    phase: str
    unit: str
    done: int
    total: int | None = None
    remote: bool = False  # The work is done on other machines.
    split: str = ""


Message = Union[Reading, Heartbeat, str]  # A heartbeat's `seconds_left` adds to the stall deadline. A str is a note.


class Count:
    """The work of one phase. It is in progress inside `with`, which several threads may enter at once."""

    def __init__(self, meter: Meter, phase: str, unit: str, total: int | None, extra_seconds: float) -> None:
        self._meter = meter
        self.phase, self.unit, self.total, self.extra_seconds = phase, unit, total, extra_seconds
        self.done = 0
        self.remote = self.seen = False
        self.split = ""
        self.measure: Callable[[], int] | None = None  # For work that cannot call `add`.

    def __enter__(self) -> Count:
        self._meter.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._meter.leave(self)

    def add(self, amount: int = 1) -> None:
        with self._meter.lock:
            self.done += amount
            self._meter.advances += amount > 0

    def each(self, items: Iterable[T]) -> Iterator[T]:
        with self:
            for item in items:
                self.add()
                yield item


class Meter:
    """Turns the counts of overlapping phases into one sequence of messages. The first in `order` is shown."""

    def __init__(self, order: Sequence[str] = ()) -> None:
        self._order = {phase: rank for rank, phase in enumerate(order)}
        self.lock = threading.RLock()
        self.advances = 0
        self.news = threading.Event()  # Set when a phase begins or there is a note.
        self._active: list[Count] = []
        self._shown: Count | None = None
        self._shown_active_at = time.monotonic()
        self._last: Reading | None = None
        self._beat = Heartbeat(os.getpid())
        self._excused_at, self._excuse = -1, 0.0
        self._messages: list[Message] = []

    def count(self, phase: str, unit: str, total: int | None = None, extra_seconds: float = 0.0) -> Count:
        return Count(self, phase, unit, total, extra_seconds)

    @contextlib.contextmanager
    def otherwise(self, phase: str, unit: str) -> Iterator[None]:
        """Name the phase for the gaps between others, to be shown only if a gap lasts."""
        count = self.count(phase, unit)
        count.seen = True
        with count:
            yield

    def touch(self) -> None:
        """Work advanced, though in no phase's unit."""
        with self.lock:
            self.advances += 1

    def excuse(self, seconds: float) -> None:
        """Extend the stall deadline until work next advances."""
        with self.lock:
            self._excuse = self._current_excuse() + seconds
            self._excused_at = self.advances

    def note(self, text: str) -> None:
        with self.lock:
            self._read()
            self._messages.append(text)
            self.news.set()

    def drain(self) -> list[Message]:
        """What has happened since the last call."""
        with self.lock:
            self.news.clear()
            self._read()
            self._choose()
            messages, self._messages = self._messages, []
            return messages

    def enter(self, count: Count) -> None:
        with self.lock:
            self._active.insert(0, count)
            self._choose()

    def leave(self, count: Count) -> None:
        with self.lock:
            self._choose()
            if count.measure:
                self._read()
            self._active.remove(count)

    def _choose(self) -> None:
        """Show a new phase at once, and an old one again only after a pause, so that 10,000 downloads print little."""
        wanted = min(self._active, key=lambda count: self._order.get(count.phase, 0), default=None)
        if wanted is None:
            return
        if wanted is not self._shown:
            if wanted.seen and time.monotonic() - self._shown_active_at < _LINGER_SECONDS:
                return
            self._read()
            self._shown, self._last, wanted.seen = wanted, None, True
            self.news.set()
            self._read()
        self._shown_active_at = time.monotonic()

    def _read(self) -> None:
        count, last = self._shown, self._last
        if count is None:
            return
        if count.measure and count in self._active:
            count.add(count.measure() - count.done)
        self._last = Reading(False, count.phase, count.unit, count.done, count.total, count.remote, count.split)
        if self._last != last:
            begins = last is None or (count.total is None and last.total is not None)
            self._messages.append(self._last._replace(begins=begins))
        extra_seconds = count.extra_seconds + self._current_excuse()
        beat = Heartbeat(os.getpid(), Liveness(count.phase, seconds_left=extra_seconds, activity=self.advances))
        if beat != self._beat:
            self._beat = beat
            self._messages.append(beat)

    def _current_excuse(self) -> float:
        return self._excuse if self._excused_at == self.advances else 0.0

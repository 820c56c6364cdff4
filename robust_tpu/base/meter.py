"""The one way to count work, in any thread or process. A `progress.Reporter` reads the counts and shows them."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar, Union

T = TypeVar("T")
_LINGER_SECONDS = 1.0  # How long a phase stays on show after its work ends, unless a new phase begins.


class Reading(NamedTuple):
    """The state of the phase that is shown."""

    phase: str
    unit: str
    done: int = 0
    total: int | None = None
    remote: bool = False  # The work is done on other machines.
    split: str = ""
    begins: bool = False  # This is the phase's first reading.


class Activity(NamedTuple):
    """What a stall deadline needs to know about the work of one process."""

    pid: int
    phase: str
    advances: int  # How many times any work has advanced.
    extra_seconds: float  # To add to the stall timeout.


Message = Union[Reading, Activity, str]  # A str is a note for the user.


class Count:
    """The work of one phase. The phase is active inside `with`, which several threads may enter at once."""

    def __init__(self, meter: Meter, phase: str, unit: str, total: int | None, extra_seconds: float) -> None:
        self._meter = meter
        self.phase = phase
        self.unit = unit
        self.total = total
        self.extra_seconds = extra_seconds  # To add to the stall timeout in this phase.
        self.done = 0
        self.remote = False
        self.split = ""
        self.measure: Callable[[], int] | None = None  # Gives `done`, for work that cannot call `add`.
        self.is_shown_at_once = True  # If not, it is shown only after the previous phase has lingered.

    def __enter__(self) -> Count:
        self._meter.activate(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._meter.deactivate(self)

    def add(self, amount: int = 1) -> None:
        with self._meter.lock:
            self.done += amount
            if amount > 0:
                self._meter.advances += 1

    def each(self, items: Iterable[T]) -> Iterator[T]:
        """Yield and count the items. The phase is active meanwhile."""
        with self:
            for item in items:
                self.add()
                yield item


class Meter:
    """Holds the counts of overlapping phases, and chooses which to show: of the active phases, the first in `order`.

    Changes are queued as messages. So a reader sees even a phase that begins and ends between two calls of `drain`,
    and the reader can be in another process.
    """

    def __init__(self, order: Sequence[str] = ()) -> None:
        self.lock = threading.RLock()
        self.advances = 0
        self.has_news = threading.Event()  # Set when a phase begins or there is a note.
        self._ranks = {phase: rank for rank, phase in enumerate(order)}
        self._active: list[Count] = []  # The newest first.
        self._shown: Count | None = None
        self._shown_active_at = time.monotonic()
        self._extension_seconds = 0.0
        self._advances_when_extended = -1
        self._messages: list[Message] = []
        self._last_reading: Reading | None = None
        self._last_activity: Activity | None = None

    def count(self, phase: str, unit: str, total: int | None = None, extra_seconds: float = 0.0) -> Count:
        return Count(self, phase, unit, total, extra_seconds)

    @contextlib.contextmanager
    def default_phase(self, phase: str, unit: str) -> Iterator[None]:
        """Name the phase for the gaps between other phases. It is shown only if a gap lasts."""
        count = self.count(phase, unit)
        count.is_shown_at_once = False
        with count:
            yield

    def touch(self) -> None:
        """Record that work advanced, though in no phase's unit."""
        with self.lock:
            self.advances += 1

    def extend_deadline(self, seconds: float) -> None:
        """Add to the stall timeout until work next advances."""
        with self.lock:
            self._extension_seconds = self._current_extension() + seconds
            self._advances_when_extended = self.advances

    def note(self, text: str) -> None:
        with self.lock:
            self._queue_changes()
            self._messages.append(text)
            self.has_news.set()

    def drain(self) -> list[Message]:
        """Take the messages for all that has happened since the last call."""
        with self.lock:
            self.has_news.clear()
            self._queue_changes()
            self._choose_shown_phase()
            messages = self._messages
            self._messages = []
            return messages

    def activate(self, count: Count) -> None:
        with self.lock:
            self._active.insert(0, count)
            self._choose_shown_phase()

    def deactivate(self, count: Count) -> None:
        with self.lock:
            self._choose_shown_phase()
            if count.measure:
                self._queue_changes()  # Only an active count is measured, so this is the last chance.
            self._active.remove(count)

    def _choose_shown_phase(self) -> None:
        """Show a new phase at once, and an old phase only after a pause, so that 10,000 downloads print little."""
        if not self._active:
            return
        wanted = min(self._active, key=lambda count: self._ranks.get(count.phase, 0))
        if wanted is not self._shown:
            is_lingering = time.monotonic() - self._shown_active_at < _LINGER_SECONDS
            if is_lingering and not wanted.is_shown_at_once:
                return
            self._switch_to(wanted)
        self._shown_active_at = time.monotonic()

    def _switch_to(self, count: Count) -> None:
        self._queue_changes()
        self._shown = count
        self._last_reading = None
        count.is_shown_at_once = False
        self.has_news.set()
        self._queue_changes()

    def _queue_changes(self) -> None:
        count = self._shown
        if count is None:
            return
        if count.measure and count in self._active:
            count.add(count.measure() - count.done)
        self._queue_reading(count)
        self._queue_activity(count)

    def _queue_reading(self, count: Count) -> None:
        reading = Reading(count.phase, count.unit, count.done, count.total, count.remote, count.split)
        previous = self._last_reading
        if reading == previous:
            return
        self._last_reading = reading
        has_lost_total = previous is not None and previous.total is not None and reading.total is None
        self._messages.append(reading._replace(begins=previous is None or has_lost_total))

    def _queue_activity(self, count: Count) -> None:
        extra_seconds = count.extra_seconds + self._current_extension()
        activity = Activity(os.getpid(), count.phase, self.advances, extra_seconds)
        if activity != self._last_activity:
            self._last_activity = activity
            self._messages.append(activity)

    def _current_extension(self) -> float:
        if self.advances != self._advances_when_extended:
            return 0.0
        return self._extension_seconds

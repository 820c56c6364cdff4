"""What the parts of one host's protocol share: its time limits, its clocks, and the health of the storage."""

from __future__ import annotations

import errno
from typing import Callable

from ...base import failures
from ...base.deadline import AwakeClock, Clock
from ...model_dir.status import Timing

_DENIAL_SECONDS = 30.0  # Credentials can fail in a container's first seconds.
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Context:
    """`patience` is how long the pod waits for a host to come back, and how long this host waits for the storage."""

    def __init__(self, model_dir: str, patience: float, clock: Clock, warn_once: Callable[..., None]) -> None:
        self.model_dir = model_dir
        self.patience = patience
        self.warn_once = warn_once
        self.timing = Timing.of(model_dir)
        self.clock = AwakeClock(max_gap=self.timing.silence + self.timing.poll, source=clock)
        self.error: Exception | None = None  # The error of the latest poll.
        self._source_clock = clock
        self._failing_since = 0.0

    def new_poll_clock(self) -> Clock:
        """A clock to read only after a poll has succeeded, so that an outage makes no host look silent."""
        return AwakeClock(max_gap=2 * self.timing.poll, source=self._source_clock)

    def note_success(self) -> None:
        self.error = None

    def note_error(self, error: Exception) -> None:
        if self.error is None:
            self._failing_since = self.clock()
        self.error = error
        why = failures.why_it_failed(error)
        self.warn_once(f"Could not reach the other hosts through --model-dir, and will try again: {why}", type(error))

    @property
    def is_denied(self) -> bool:
        """Whether the latest error is of a kind that does not pass by itself, such as missing rights."""
        if self.error is None or failures.is_transient(self.error):
            return False
        return getattr(self.error, "errno", None) not in _FULL_DISK

    def has_failed_too_long(self, waiting_since: float = 0.0) -> bool:
        """Whether to give up on the storage. Failures before `waiting_since` do not count."""
        now = self.clock()  # Read even without an error: the clock skips long gaps between its readings.
        if self.error is None:
            return False
        allowed = max(self.patience, self.timing.silence)
        if self.is_denied:
            allowed = min(allowed, _DENIAL_SECONDS)
        return now - max(self._failing_since, waiting_since) > allowed


class FileWatch:
    """Follows a file's content from one poll to the next."""

    def __init__(self, clock: Clock) -> None:
        self.content: bytes | None = None
        self.has_changed = False  # At any time since the first poll.
        self.unchanged_for = 0.0
        self._clock = clock
        self._changed_at: float | None = None

    def observe(self, content: bytes | None) -> None:
        now = self._clock()
        if self._changed_at is None:
            self._changed_at = now
        elif content != self.content:
            self.has_changed = True
            self._changed_at = now
        self.content = content
        self.unchanged_for = now - self._changed_at

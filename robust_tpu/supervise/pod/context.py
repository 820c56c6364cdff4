"""What the parts of one host's protocol share: its limits, its clock, and how the storage is doing."""

from __future__ import annotations

import errno
from typing import Callable

from ...base import failures
from ...base.deadline import AwakeClock, Clock
from ...model_dir.status import Timing

_DENIAL_SECONDS = 30.0  # Credentials can fail in a container's first seconds.
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Context:
    """`patience` is how long the pod waits for a host to come back, and this host for the storage."""

    def __init__(self, model_dir: str, patience: float, clock: Clock, warn_once: Callable[..., None]) -> None:
        self.model_dir, self.patience, self.warn_once = model_dir, patience, warn_once
        self.timing = Timing.of(model_dir)
        self.clock = AwakeClock(max_gap=self.timing.silence + self.timing.poll, source=clock)
        self._source = clock
        self.error: Exception | None = None  # That of the latest poll.
        self._failed_at = 0.0

    def poll_clock(self) -> Clock:
        """A clock to read only after a poll has succeeded, so that an outage makes no host look silent."""
        return AwakeClock(max_gap=2 * self.timing.poll, source=self._source)

    def note_success(self) -> None:
        self.error = None

    def note_error(self, error: Exception) -> None:
        if self.error is None:
            self._failed_at = self.clock()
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
        now = self.clock()
        allowed = max(self.patience, self.timing.silence)
        if self.is_denied:
            allowed = min(allowed, _DENIAL_SECONDS)
        return self.error is not None and now - max(self._failed_at, waiting_since) > allowed


class FileWatch:
    """A file's content from one poll to the next."""

    def __init__(self, clock: Clock) -> None:
        self.content: bytes | None = None
        self.has_changed = False
        self.still_for = 0.0
        self._clock = clock
        self._changed_at: float | None = None

    def see(self, content: bytes | None) -> None:
        now = self._clock()
        if self._changed_at is None or content != self.content:
            self.has_changed = self._changed_at is not None
            self._changed_at = now
        self.content, self.still_for = content, now - self._changed_at

"""Asking a slow or unreliable source again and again, without holding up the watch on the command."""

from __future__ import annotations

import threading
import time
from typing import Callable, Generic, TypeVar

from ..base import causes
from ..base.blocking import call_with_deadline
from ..base.output import log

T = TypeVar("T")
_REST, _LONGEST_REST = 30, 300.0  # After a call, rest this many times as long as it took, but no longer than this.
_STORAGE_SECONDS = 120.0


def bounded(function: Callable[[], T]) -> T:
    """Call a function that uses the model folder, and raise a StallError if it does not return."""
    return call_with_deadline(function, _STORAGE_SECONDS, phase="model folder", cause=causes.STORAGE)


class Poller(Generic[T]):
    """Inside `with`, keeps `value` at the last answer of `ask()`. After a failed call, `error` is set."""

    def __init__(self, what: str, ask: Callable[[], T], value: T, interval: float) -> None:
        self.value = value
        self.error: Exception | None = None
        self._what, self._ask, self._interval = what, ask, interval
        self._closed = threading.Event()

    def __enter__(self) -> Poller[T]:
        threading.Thread(target=self._poll, name=f"robust_tpu {self._what}", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _poll(self) -> None:
        took = 0.0
        while not self._closed.wait(max(self._interval, min(_REST * took, _LONGEST_REST))):
            began = time.monotonic()
            try:
                self.value, self.error = self._ask(), None
            except Exception as error:
                if self.error is None:
                    log.warning("Could not read %s, and will ask again: %s", self._what, error)
                self.error = error
            took = time.monotonic() - began

"""Calls to a slow or unreliable service, such as a bucket, that must not hold up the watch on the command."""

from __future__ import annotations

import threading
import time
from typing import Callable, Generic, TypeVar

from ..base import causes, threads
from ..base.blocking import call_with_deadline
from ..base.output import log

T = TypeVar("T")
_STORAGE_SECONDS = 120.0
_REST_FACTOR = 30  # After a call, a poller rests this many times as long as the call took,
_LONGEST_REST_SECONDS = 300.0  # but no longer than this.


def call_with_storage_deadline(function: Callable[[], T]) -> T:
    """Call a function that uses the model folder, and raise a StallError if it does not return in time."""
    return call_with_deadline(function, _STORAGE_SECONDS, phase="model folder", cause=causes.STORAGE)


class Poller(Generic[T]):
    """Inside `with`, a thread keeps calling `ask`, at least `interval` seconds apart.

    `value` is the latest answer. `error` is set while the calls fail. `what` names the service in the log.
    """

    def __init__(self, what: str, ask: Callable[[], T], value: T, interval: float) -> None:
        self.value = value
        self.error: Exception | None = None
        self._what = what
        self._ask = ask
        self._interval = interval
        self._closed = threading.Event()

    def __enter__(self) -> Poller[T]:
        threads.Thread(target=self._poll, name=f"robust_tpu {self._what}", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _poll(self) -> None:
        rest = 0.0
        while not self._closed.wait(max(self._interval, rest)):
            began = time.monotonic()
            self._ask_once()
            took = time.monotonic() - began
            rest = min(_REST_FACTOR * took, _LONGEST_REST_SECONDS)

    def _ask_once(self) -> None:
        try:
            self.value = self._ask()
        except Exception as error:
            if self.error is None:
                log.warning("Could not read %s, and will ask again: %s", self._what, error)
            self.error = error
        else:
            self.error = None

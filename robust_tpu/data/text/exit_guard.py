"""Letting a process exit while tf.data still prefetches from one of our generators.

A thread that wants the GIL after Python has begun to shut down never gets it, and the iterator's destructor waits for
that thread forever. So an exit handler ends the generators, and waits until TensorFlow has stopped calling them.
"""

from __future__ import annotations

import atexit
import functools
import threading
import time
from typing import Iterator, TypeVar

from ...base.deadline import wait_until

T = TypeVar("T")
_QUIET_SECONDS = 0.5
_WAIT_SECONDS = 30.0

_exiting = threading.Event()
_working: set[object] = set()
_left_at = -_QUIET_SECONDS  # When a generator last returned to TensorFlow.


@functools.lru_cache(maxsize=None)
def install() -> None:
    atexit.register(_settle)


def until_exit(items: Iterator[T]) -> Iterator[T]:
    global _left_at
    me = object()
    while True:
        _working.add(me)
        try:
            item = None if _exiting.is_set() else next(items, None)
        finally:
            _left_at = time.monotonic()
            _working.discard(me)
        if item is None:
            return
        yield item


def _settle() -> None:
    _exiting.set()
    wait_until(lambda: not _working and time.monotonic() - _left_at > _QUIET_SECONDS, _WAIT_SECONDS)

"""Many small reads at once, under one deadline.

`access.guarded` would start a second thread for each read, which slows streaming by a tenth or more.
"""

from __future__ import annotations

import functools
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, Callable, TypeVar

from ..base import causes
from ..base.blocking import POLL_SECONDS
from ..base.deadline import Deadline
from ..base.stacks import thread_stacks
from ..errors import StallError
from . import access

T = TypeVar("T")


class ReadPool:
    """Threads that read from `folder`. A wait is a stall once no read at all has ended for `REMOTE_TIMEOUT`."""

    def __init__(self, threads: int, folder: str) -> None:
        self._pool = ThreadPool(threads)
        self._phase = f"reading {folder}"
        self._deadline = Deadline(access.REMOTE_TIMEOUT)

    def submit(self, read: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Queue `read(*args)`, and return a function that waits for its result."""
        result = self._pool.apply_async(read, args, callback=lambda _: self._deadline.restart())
        return functools.partial(self._wait, result)

    def close(self) -> None:
        """Drop the reads that have not begun, and wait for none."""
        self._pool.terminate()

    def _wait(self, result: AsyncResult[T]) -> T:
        deadline = self._deadline
        deadline.restart()
        while not result.ready():
            if deadline.expired:
                raise StallError(causes.STORAGE.report(self._phase, deadline.idle, deadline.timeout, thread_stacks()))
            result.wait(POLL_SECONDS)
        return result.get()

"""Many small reads at once, under one deadline.

`access.guarded` would start a second thread for each read, which slows streaming by a tenth or more.
"""

from __future__ import annotations

import functools
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, Callable, TypeVar

from ..base import causes
from ..base.blocking import POLL_SECONDS, raise_if_expired
from ..base.deadline import Deadline
from . import access

T = TypeVar("T")


class ReadPool:
    """Threads that read files. A wait is a stall once no read at all has ended for `REMOTE_TIMEOUT`."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPool(threads)
        self._deadline = Deadline(access.REMOTE_TIMEOUT)

    def submit(self, files: str, read: Callable[..., T], *args: Any) -> Callable[[], T]:
        """Queue `read(*args)`, and return a function that waits for its result. A stall names `files`."""
        result = self._pool.apply_async(read, args, callback=lambda _: self._deadline.restart())
        return functools.partial(self._wait, result, f"reading {files}")

    def close(self) -> None:
        """Drop the reads that have not begun, and wait for none."""
        self._pool.terminate()

    def _wait(self, result: AsyncResult[T], phase: str) -> T:
        self._deadline.restart()
        while not result.ready():
            raise_if_expired(self._deadline, phase, causes.STORAGE)
            result.wait(POLL_SECONDS)
        return result.get()

"""Threads that can be started after the script's last line.

Python 3.12 refuses that: "can't create new thread at interpreter shutdown". So a few spare threads are started in
advance, and one of them stands in for a thread that is refused.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import queue
import signal
import sys
import threading
import traceback
from typing import Callable

REFUSED_AT_EXIT = sys.version_info[:2] == (3, 12)
_SPARES = 8  # Two each for a watchdog, a stall's report and the status. One each for the log and the loss.

_spares: list[_Spare] = []
_idle: list[_Spare] = []


class Thread(threading.Thread):
    """Use it for any thread that may start while the process exits."""

    _spare: _Spare | None = None

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError:
            if not _idle:
                raise
            self._done = threading.Event()
            self._spare = _idle.pop()
            self._spare.run(self.run, self._done)

    @property
    def ident(self) -> int | None:
        if self._spare is None:
            return super().ident
        return self._spare.ident

    def is_alive(self) -> bool:
        if self._spare is None:
            return super().is_alive()
        return not self._done.is_set()

    def join(self, timeout: float | None = None) -> None:
        if self._spare is None:
            super().join(timeout)
        else:
            self._done.wait(timeout)


def reserve() -> None:
    """Start the spare threads, once."""
    with contextlib.suppress(RuntimeError):  # It is too late already.
        while len(_spares) < _SPARES:
            spare = _Spare()
            _spares.append(spare)
            _idle.append(spare)


class _Spare:
    """It is not in `threading.enumerate()`, so a script that joins all of its threads does not wait for it."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = queue.SimpleQueue()
        self.ident = _thread.start_new_thread(self._stand_by, ())

    def run(self, task: Callable[[], None], done: threading.Event) -> None:
        self._tasks.put((task, done))

    def _stand_by(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # They are for the script's own threads.
        while True:
            task, done = self._tasks.get()
            try:
                task()
            except Exception:
                traceback.print_exc()
            _idle.append(self)
            done.set()


def _forget() -> None:
    """A forked child has none of the threads."""
    _spares.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget)

"""Threads for code that runs inside the user's script.

`start_unlisted` starts a thread that the script cannot see, and so cannot wait for.

A `Thread` can be started after the script's last line. Python 3.12 refuses that: "can't create new thread at
interpreter shutdown". So a few spare threads are started in advance, and one stands in for a thread that is refused.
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
_SPARE_COUNT = 8  # Two each for a watchdog, a stall's report and the status. One each for the log and the loss.

_spares: list[_Spare] = []
_idle: list[_Spare] = []


def start_unlisted(function: Callable[..., object], *args: object) -> int:
    """Call `function(*args)` on a new thread, and return the thread's id.

    The thread is not in `threading.enumerate()`, so a script that joins all of its threads does not wait for it.
    """
    return _thread.start_new_thread(function, args)


def block_signals() -> None:
    """Keep signals from the current thread, so that they reach the script's own threads."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)


class Thread(threading.Thread):
    """Use this for any thread that may start while the process exits."""

    _spare: _Spare | None = None  # The thread that stands in, if this one was refused.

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
    with contextlib.suppress(RuntimeError):  # Python is exiting already.
        while len(_spares) < _SPARE_COUNT:
            spare = _Spare()
            _spares.append(spare)
            _idle.append(spare)


class _Spare:
    """A thread that waits to run the task of one that Python has refused to start."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = queue.SimpleQueue()
        self.ident = start_unlisted(self._stand_by)

    def run(self, task: Callable[[], None], done: threading.Event) -> None:
        self._tasks.put((task, done))

    def _stand_by(self) -> None:
        """Its name keeps an idle spare out of stall reports: see `stacks.STANDING_BY`."""
        block_signals()
        while True:
            task, done = self._tasks.get()
            try:
                task()
            except Exception:
                traceback.print_exc()
            _idle.append(self)
            done.set()


def _forget_spares() -> None:
    """A forked child has none of the threads."""
    _spares.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_spares)

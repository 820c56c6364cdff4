"""Passing the supervisor's signals on to the command."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any, Iterator

from ..base.process_tree import ProcessTree

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Interrupted(BaseException):
    """A signal ended the run while no attempt was running."""


class Signals:
    """Inside `with`, forwards signals to the running attempt, and keeps those that end the run in `received`."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._tree: ProcessTree | None = None
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        for number in (*_ENDING, *_PASSED, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN:  # What nohup ignores stays ignored.
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextlib.contextmanager
    def forwarded_to(self, tree: ProcessTree) -> Iterator[None]:
        self._tree = tree
        for number in self.received[:1]:  # It came while the command was being started.
            tree.signal_group(number)
        try:
            yield
        finally:
            self._tree = None

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """In here, a new signal that ends the run raises Interrupted."""
        before, self._interruptible = self._interruptible, True
        try:
            yield
        finally:
            self._interruptible = before and self._interruptible

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number in _ENDING:
            self.received.append(number)
            if self._tree is not None:
                self._tree.signal_group(number)
                self._tree.signal_group(signal.SIGCONT)
            if self._interruptible:
                self._interruptible = False
                raise Interrupted
        elif self._tree is not None:
            with contextlib.suppress(OSError):
                os.kill(self._tree.pid, number)  # Not its group: these end a process that doesn't expect them.

    def _suspend(self) -> None:
        if self._tree is not None:
            self._tree.signal_group(signal.SIGSTOP)  # A group without a terminal ignores TSTP.
        os.kill(os.getpid(), signal.SIGSTOP)
        if self._tree is not None:
            self._tree.signal_group(signal.SIGCONT)

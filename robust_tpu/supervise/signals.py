"""Passing the supervisor's signals on to the command."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any, Iterator

from ..base.process_tree import WARNING_SIGNALS, ProcessTree

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FROM_A_KEYBOARD = ("SIGINT", "SIGQUIT")  # These stop the job. A scheduler's signals only take a host away.
_PASSED = (*WARNING_SIGNALS, signal.SIGWINCH)


class Interrupted(BaseException):
    """A signal ended the run while no attempt was running."""


class Signals:
    """Inside `with`, forwards signals to the running attempt, and keeps those that end the run in `received`."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._tree: ProcessTree | None = None
        self._interruptible = self._holds_term = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        for number in (*_ENDING, *_PASSED, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN:  # What nohup ignores stays ignored.
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def is_hurried(self) -> bool:
        """Whether the user has pressed Ctrl-C while the run was ending already."""
        return any(map(_is_from_a_keyboard, self.received[1:]))

    @contextlib.contextmanager
    def forwarded_to(self, tree: ProcessTree, holds_term: bool = False) -> Iterator[None]:
        """With `holds_term`, the caller forwards TERM when it sees fit."""
        self._tree, self._holds_term = tree, holds_term
        for number in self.received[:1]:  # It came while the command was being started.
            if not self._is_held(number):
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
            self._end_the_run(number)
        elif self._tree is not None:
            self._tree.forward(number, to_group=False)  # These end a process that doesn't expect them.

    def _end_the_run(self, number: int) -> None:
        """A scheduler's further signals change nothing: Slurm sends TERM twice at a time limit."""
        if self.received and not _is_from_a_keyboard(number):
            return
        self.received.append(number)
        if self._tree is not None and not self._is_held(number):
            self._tree.forward(number, to_group=True)
            self._tree.signal_group(signal.SIGCONT)
        if self._interruptible:
            self._interruptible = False
            raise Interrupted

    def _is_held(self, number: int) -> bool:
        return self._holds_term and number == signal.SIGTERM

    def _suspend(self) -> None:
        if self._tree is not None:
            self._tree.signal_group(signal.SIGSTOP)  # A group without a terminal ignores TSTP.
        os.kill(os.getpid(), signal.SIGSTOP)
        if self._tree is not None:
            self._tree.signal_group(signal.SIGCONT)


def _is_from_a_keyboard(number: int) -> bool:
    return signal.Signals(number).name in FROM_A_KEYBOARD

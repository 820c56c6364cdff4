"""Passing the supervisor's signals on to the command."""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any, Iterator

from ..base.process_tree import WARNING_SIGNALS, ProcessTree

FROM_A_KEYBOARD = ("SIGINT", "SIGQUIT")  # These stop the job. A scheduler's signals only take a host away.
_ENDING_THE_RUN = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_ONLY_FORWARDED = (*WARNING_SIGNALS, signal.SIGWINCH)


class Interrupted(BaseException):
    """A signal ended the run while no attempt was running."""


class Signals:
    """Inside `with`, forwards signals to the running attempt. `received` collects the signals that end the run."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._tree: ProcessTree | None = None
        self._holds_term = False
        self._is_interruptible = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        for number in (*_ENDING_THE_RUN, *_ONLY_FORWARDED, signal.SIGTSTP):
            if signal.getsignal(number) != signal.SIG_IGN:  # What nohup ignores stays ignored.
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @property
    def is_hurried(self) -> bool:
        """Whether the user has pressed Ctrl-C while the run was ending already."""
        return any(_is_from_a_keyboard(number) for number in self.received[1:])

    @contextlib.contextmanager
    def forwarded_to(self, tree: ProcessTree, holds_term: bool = False) -> Iterator[None]:
        """In here, signals go on to those processes. With `holds_term`, the caller forwards TERM when it sees fit."""
        self._holds_term = holds_term
        self._tree = tree
        if self.received and not self._is_held(self.received[0]):  # A signal came while the command was being started.
            tree.signal_group(self.received[0])
        try:
            yield
        finally:
            self._tree = None

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """In here, a new signal that ends the run raises Interrupted."""
        is_nested = self._is_interruptible
        self._is_interruptible = True
        try:
            yield
        finally:
            if not is_nested:
                self._is_interruptible = False

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGTSTP:
            self._suspend()
        elif number in _ENDING_THE_RUN:
            self._end_the_run(number)
        elif self._tree is not None:
            # Not to the whole group: a warning signal ends any process that does not expect it.
            self._tree.forward(number, to_group=False)

    def _end_the_run(self, number: int) -> None:
        if self.received and not _is_from_a_keyboard(number):
            return  # A scheduler's further signals change nothing: Slurm sends TERM twice at a time limit.
        self.received.append(number)
        if self._tree is not None and not self._is_held(number):
            self._tree.forward(number, to_group=True)
            self._tree.signal_group(signal.SIGCONT)
        if self._is_interruptible:
            self._is_interruptible = False
            raise Interrupted

    def _is_held(self, number: int) -> bool:
        return self._holds_term and number == signal.SIGTERM

    def _suspend(self) -> None:
        """Stop the command and this process, as Ctrl-Z asks. Once this process is continued, continue the command."""
        if self._tree is not None:
            self._tree.signal_group(signal.SIGSTOP)  # A group without a terminal ignores TSTP.
        os.kill(os.getpid(), signal.SIGSTOP)
        if self._tree is not None:
            self._tree.signal_group(signal.SIGCONT)


def _is_from_a_keyboard(number: int) -> bool:
    return signal.Signals(number).name in FROM_A_KEYBOARD

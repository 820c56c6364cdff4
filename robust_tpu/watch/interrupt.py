"""Raising an error in a thread that is running, or waiting in, Python code."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
import time
from typing import Callable

from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import StallError

_TURNS_TO_ARRIVE = 1000  # Far more than it takes.
_set_pending_error = ctypes.pythonapi.PyThreadState_SetAsyncExc
_pending: list[Callable[[], None]] = []


class _AllClear(BaseException):
    """Raised and caught in `withdraw`."""


def prepare_this_thread() -> None:
    """Only the main thread may set a handler. It stays in place, and does nothing unless `interrupt` asks."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(INTERRUPT_SIGNAL, _run_pending)


def interrupt(thread: int, error: StallError, check: Callable[[], None]) -> None:
    """Make `thread` call `check`, which raises `error` if that is still due, as soon as it runs Python code.

    A signal also wakes the main thread from a sleep, a lock or a socket. Nothing wakes another thread.
    """
    if thread != threading.main_thread().ident:
        _set_pending_error(ctypes.c_ulong(thread), ctypes.py_object(_error_class(error, check)))
    else:
        call_on_main_thread(check)


def call_on_main_thread(function: Callable[[], None]) -> None:
    if signal.getsignal(INTERRUPT_SIGNAL) is _run_pending:
        _pending.append(function)
        signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)


def withdraw(thread: int) -> None:
    """Take back an interrupt that has not arrived. The main thread's is harmless: its check then does nothing."""
    if thread in (threading.main_thread().ident, threading.get_ident()):  # This thread's own has arrived by now.
        return
    # Python stays on the alert until some thread takes an error. Meanwhile, on Python 3.11, a thread with a profile or
    # trace function spins forever at its next call. So this thread takes one, and calls no Python function before.
    this_thread, all_clear = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_AllClear)
    try:
        _set_pending_error(ctypes.c_ulong(thread), None)
        _set_pending_error(this_thread, all_clear)
        for _ in range(_TURNS_TO_ARRIVE):
            time.sleep(0)
    except _AllClear:
        pass


def _run_pending(*_: object) -> None:
    while _pending:
        _pending.pop()()


def _error_class(error: StallError, check: Callable[[], None]) -> type:
    """Python can send only a class to a thread, and makes the instance there."""

    def arrive(self: StallError) -> None:
        StallError.__init__(self, error.report)
        with contextlib.suppress(StallError):
            check()

    return type("StallError", (StallError,), {"__init__": arrive})

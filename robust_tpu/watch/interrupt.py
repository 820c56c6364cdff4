"""Raising an error in a thread that is running, or waiting in, Python code."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
from typing import Any, Callable

from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import StallError

_pending: list[Callable[[], None]] = []


def prepare_this_thread() -> None:
    """Only the main thread may set a handler. It stays in place, and does nothing unless `interrupt` asks."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(INTERRUPT_SIGNAL, _run_pending)


def interrupt(thread: int, error: StallError, check: Callable[[], None]) -> None:
    """Make `thread` call `check`, which raises `error` if that is still due, as soon as it runs Python code.

    A signal also wakes the main thread from a sleep, a lock or a socket. Nothing wakes another thread.
    """
    if thread != threading.main_thread().ident:
        _set_pending_error(thread, ctypes.py_object(_error_class(error, check)))
    else:
        call_on_main_thread(check)


def call_on_main_thread(function: Callable[[], None]) -> None:
    if signal.getsignal(INTERRUPT_SIGNAL) is _run_pending:
        _pending.append(function)
        signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)


def withdraw(thread: int) -> None:
    """Take back an interrupt that has not arrived. The main thread's is harmless: its check then does nothing."""
    if thread != threading.main_thread().ident:
        _set_pending_error(thread, None)


def _run_pending(*_: object) -> None:
    while _pending:
        _pending.pop()()


def _set_pending_error(thread: int, error_class: Any) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error_class)


def _error_class(error: StallError, check: Callable[[], None]) -> type:
    """Python can send only a class to a thread, and makes the instance there."""

    def arrive(self: StallError) -> None:
        StallError.__init__(self, error.report)
        with contextlib.suppress(StallError):
            check()

    return type("StallError", (StallError,), {"__init__": arrive})

"""Raising an error in a thread that is running, or waiting in, Python code.

The main thread gets a signal. Any other thread gets one of CPython's asynchronous exceptions.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import threading
import time
from typing import Callable

from ..base.stacks import INTERRUPT_SIGNAL
from ..errors import StallError

_MAX_YIELDS = 1000  # Far more than an asynchronous exception needs to arrive.
_set_async_exception = ctypes.pythonapi.PyThreadState_SetAsyncExc
_main_thread_calls: list[Callable[[], None]] = []  # For the signal's handler to make.


class _AllClear(BaseException):
    """Raised and caught in `withdraw`."""


def prepare_this_thread() -> None:
    """On the main thread, set the signal's handler. It stays in place, and does nothing unless a call is pending."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(INTERRUPT_SIGNAL, _make_pending_calls)


def interrupt(thread: int, error: StallError, check: Callable[[], None]) -> None:
    """Make `thread` call `check`, which raises `error` if that is still due, as soon as it runs Python code.

    A signal also wakes the main thread from a sleep, a lock or a socket. Nothing wakes another thread.
    """
    if thread == threading.main_thread().ident:
        call_on_main_thread(check)
    else:
        error_class = _error_class(error, check)
        _set_async_exception(ctypes.c_ulong(thread), ctypes.py_object(error_class))


def call_on_main_thread(function: Callable[[], None]) -> None:
    """Have the signal's handler call `function`. Nothing happens if the handler is not ours."""
    if signal.getsignal(INTERRUPT_SIGNAL) is _make_pending_calls:
        _main_thread_calls.append(function)
        signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)


def withdraw(thread: int) -> None:
    """Take back an interrupt that has not arrived."""
    if thread == threading.main_thread().ident:  # A late signal is harmless: its `check` then does nothing.
        return
    if thread == threading.get_ident():  # This thread runs Python code, so its interrupt has arrived by now.
        return

    # After an asynchronous exception is cleared, Python keeps looking for one until some thread receives one.
    # Meanwhile, on Python 3.11, a thread with a profile or trace function spins forever at its next call. So this
    # thread sends itself an exception, and calls no Python function between the clearing and its arrival.
    this_thread = ctypes.c_ulong(threading.get_ident())
    all_clear = ctypes.py_object(_AllClear)
    try:
        _set_async_exception(ctypes.c_ulong(thread), None)
        _set_async_exception(this_thread, all_clear)
        for _ in range(_MAX_YIELDS):
            time.sleep(0)
    except _AllClear:
        pass


def raise_if_wrapped(error: BaseException | None) -> None:
    """If `error` is Python's wrapping of a StallError, raise the StallError itself.

    An interrupt can arrive in Python code that native code has called. If the native code ignores the error and
    returns a result, as TensorFlow 1's does, Python raises a SystemError whose cause is that error.
    """
    if not isinstance(error, SystemError):
        return
    if isinstance(error.__cause__, StallError):
        raise error.__cause__ from None
    raise_if_wrapped(error.__cause__)


def _make_pending_calls(*_: object) -> None:
    while _main_thread_calls:
        function = _main_thread_calls.pop()
        function()


def _error_class(error: StallError, check: Callable[[], None]) -> type:
    """A class whose instances copy `error`. Python can send a thread only a class, and instantiates it there."""

    def initialize(self: StallError) -> None:
        StallError.__init__(self, error.report)
        # `check` records the stall as raised. What Python then raises is this instance.
        with contextlib.suppress(StallError):
            check()

    return type("StallError", (StallError,), {"__init__": initialize})

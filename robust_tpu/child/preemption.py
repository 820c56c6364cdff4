"""SIGTERM in a supervised script: reporting it to the supervisor, and holding it back until a save is made.

A trainer that handles SIGTERM saves and exits with 0, so its exit code would hide the preemption. Therefore each
handler that the script sets is wrapped. When the script asks for its handler, it still gets its own back.
"""

from __future__ import annotations

import os
import signal
import sys
from typing import Any, Callable

from ..base import heartbeat
from ..base.patches import Patches

_native_signal = sys.modules["_signal"]  # Beneath `signal`, so that `from signal import signal` is covered too.
_set_handler_directly = _native_signal.signal


class _TermHandler:
    """Stands in front of the script's SIGTERM handler, or of the default action."""

    def __init__(self, wrapped: Any, try_to_hold: Callable[[], bool] | None) -> None:
        self.wrapped = wrapped  # A function, or SIG_DFL.
        self._try_to_hold = try_to_hold
        self._pid = os.getpid()

    def __call__(self, *args: Any) -> object:
        if self._try_to_hold is not None and os.getpid() == self._pid and self._try_to_hold():
            return None
        if callable(self.wrapped):
            heartbeat.report_lifecycle(notice="the command got SIGTERM")
            return self.wrapped(*args)
        # Take the default action, which ends the process.
        _set_handler_directly(signal.SIGTERM, self.wrapped)
        os.kill(os.getpid(), signal.SIGTERM)
        return None


def wrap_term_handlers(try_to_hold: Callable[[], bool] | None = None) -> None:
    """From now on, wrap each SIGTERM handler that the script sets.

    `try_to_hold()` is called at each SIGTERM, and returns whether to keep the signal from the script. If it is given,
    the default action is wrapped too.
    """

    def set_handler(stock: Callable[..., Any], number: int, handler: Any) -> Any:
        if number != signal.SIGTERM:
            return stock(number, handler)
        holds_default_action = try_to_hold is not None and handler == signal.SIG_DFL
        if callable(handler) or holds_default_action:
            previous = stock(number, _TermHandler(handler, try_to_hold))
        else:
            previous = stock(number, handler)
        heartbeat.report_lifecycle(handles_term=callable(handler))
        return _unwrap(previous)

    def get_handler(stock: Callable[[int], Any], number: int) -> Any:
        return _unwrap(stock(number))

    Patches().wrap(_native_signal, "signal", set_handler)
    Patches().wrap(_native_signal, "getsignal", get_handler)
    current_handler = signal.getsignal(signal.SIGTERM)
    heartbeat.report_lifecycle(handles_term=callable(current_handler))
    if try_to_hold is not None:
        signal.signal(signal.SIGTERM, current_handler)  # Setting it again wraps it.
        os.register_at_fork(after_in_child=_unwrap_default_action)


def _unwrap(handler: Any) -> Any:
    if isinstance(handler, _TermHandler):
        return handler.wrapped
    return handler


def _unwrap_default_action() -> None:
    """For a forked child. A data loader ends its workers with SIGTERM, and they may be blocked in native code.

    Python runs no handler there, so the default action must be the system's own again.
    """
    handler = _native_signal.getsignal(signal.SIGTERM)  # As the script sees it, without the wrapper.
    if handler == signal.SIG_DFL:
        _set_handler_directly(signal.SIGTERM, handler)

"""Reports to the supervisor a preemption notice that the exit code would hide."""

from __future__ import annotations

import signal
import sys
from typing import Any, Callable

from ..base import heartbeat
from ..base.patches import Patches


class _Noting:
    """Wraps the script's SIGTERM handler."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler

    def __call__(self, *args: Any) -> object:
        heartbeat.report_lifecycle(notice="the command got SIGTERM")
        return self.handler(*args)


def follow_term_handlers() -> None:
    """A trainer that handles TERM saves and exits with 0. The script still gets its own handlers back."""

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Noting) else handler

    def set_handler(stock: Callable[..., Any], number: int, handler: Any) -> Any:
        return unwrapped(stock(number, _Noting(handler) if number == signal.SIGTERM and callable(handler) else handler))

    native = sys.modules["_signal"]  # Beneath `signal`, so that `from signal import signal` is covered too.
    Patches().wrap(native, "signal", set_handler)
    Patches().wrap(native, "getsignal", lambda stock, number: unwrapped(stock(number)))

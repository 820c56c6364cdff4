"""Reports to the supervisor a preemption notice that the exit code would hide, and holds one back for a save."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any, Callable

from ..base import heartbeat
from ..base.patches import Patches


class _Handler:
    """Stands in front of the script's SIGTERM handler, or of the default action."""

    def __init__(self, own: Any, hold: Callable[[], bool] | None) -> None:
        self.own, self._hold, self._pid = own, hold, os.getpid()

    def __call__(self, *args: Any) -> object:
        if self._hold is not None and os.getpid() == self._pid and self._hold():
            return None
        if callable(self.own):
            heartbeat.report_lifecycle(notice="the command got SIGTERM")
            return self.own(*args)
        _set_handler(signal.SIGTERM, self.own)
        os.kill(os.getpid(), signal.SIGTERM)
        return None


_native = sys.modules["_signal"]  # Beneath `signal`, so that `from signal import signal` is covered too.
_set_handler = _native.signal


def follow_term_handlers(hold: Callable[[], bool] | None = None) -> None:
    """A trainer that handles TERM saves and exits with 0. The script still gets its own handlers back.

    `hold()` is asked at each TERM, and says whether to keep it from the script.
    """

    def set_handler(stock: Callable[..., Any], number: int, handler: Any) -> Any:
        if number != signal.SIGTERM:
            return stock(number, handler)
        is_followed = callable(handler) or (hold is not None and handler == signal.SIG_DFL)
        previous = stock(number, _Handler(handler, hold) if is_followed else handler)
        heartbeat.report_lifecycle(handles_term=callable(handler))
        return _own(previous)

    def drop_in_a_fork() -> None:
        """A data loader ends its workers with TERM, and they may be blocked where Python handles no signal."""
        handler = _native.getsignal(signal.SIGTERM)
        if handler == signal.SIG_DFL:
            _set_handler(signal.SIGTERM, handler)

    Patches().wrap(_native, "signal", set_handler)
    Patches().wrap(_native, "getsignal", lambda stock, number: _own(stock(number)))
    heartbeat.report_lifecycle(handles_term=callable(signal.getsignal(signal.SIGTERM)))
    if hold is not None:
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        os.register_at_fork(after_in_child=drop_in_a_fork)


def _own(handler: Any) -> Any:
    return handler.own if isinstance(handler, _Handler) else handler

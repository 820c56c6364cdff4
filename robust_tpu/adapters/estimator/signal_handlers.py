"""Signal handlers, for code that runs on a call thread and expects the main one."""

from __future__ import annotations

import concurrent.futures
import contextlib
import signal
import threading
from typing import Any, Callable, Iterator

from ...base.patches import Patches
from ...watch import interrupt


@contextlib.contextmanager
def signal_handlers_settable() -> Iterator[None]:
    """Let other threads call `signal.signal`, as TPUEstimator and users' hooks do, by passing it to the main one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stock = signal.signal

    def set_handler(number: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return stock(number, handler)
        previous = signal.getsignal(number)
        if previous is not handler:
            _on_main_thread(lambda: stock(number, handler))
        return previous

    with Patches().replace(signal, signal=set_handler):
        yield


def remember_ctrl_c() -> Callable[[], None]:
    """TPUEstimator makes Ctrl-C kill the process, and undoes that only on success. The function returned undoes it."""
    handler = signal.getsignal(signal.SIGINT)

    def restore() -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and callable(handler) and signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, handler)

    return restore


def _on_main_thread(function: Callable[[], object]) -> None:
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    interrupt.call_on_main_thread(run)
    outcome.result()

"""Signal handlers for an Estimator, whose code runs on the monitor's call thread but expects the main thread."""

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
    """Let any thread call `signal.signal`, as TPUEstimator and users' hooks do. The main thread makes the call."""
    if not _is_main_thread():
        yield
        return
    stock = signal.signal

    def set_handler(number: int, handler: Any) -> Any:
        if _is_main_thread():
            return stock(number, handler)
        previous = signal.getsignal(number)
        if previous is not handler:
            _run_on_main_thread(lambda: stock(number, handler))
        return previous

    with Patches().replace(signal, signal=set_handler):
        yield


def remember_ctrl_c() -> Callable[[], None]:
    """Return a function that restores the current handler of Ctrl-C.

    TPUEstimator makes Ctrl-C kill the process, and undoes that only if it succeeds.
    """
    handler = signal.getsignal(signal.SIGINT)

    def restore() -> None:
        if not _is_main_thread() or not callable(handler):
            return
        if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, handler)

    return restore


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_on_main_thread(function: Callable[[], object]) -> None:
    """Wait until the main thread has called `function`, and raise its error here."""
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    interrupt.call_on_main_thread(run)
    outcome.result()

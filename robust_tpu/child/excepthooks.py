"""Acting on an error that nothing has caught, on the main thread or on the thread that trains."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from types import TracebackType
from typing import Any, Callable

from ..base import causes, failures
from ..base.patches import Patches
from ..errors import StallError
from ..watch import requested
from . import uncaught

listeners: list[Callable[[BaseException, int], None]] = []  # Each is told of an uncaught error and its exit code.


class ExitOnKnownErrors:
    """A `sys.excepthook` that calls the previous hook, and then exits with the error's own code if it has one."""

    def __init__(self) -> None:
        self._previous_hook = sys.excepthook

    def __call__(self, error_type: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._previous_hook(error_type, error, trace)
        classified = uncaught.classify(error)
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if is_interactive:
            return
        for listener in listeners:
            listener(classified.error, classified.exit_code or 1)
        if classified.exit_code is None:
            return
        if not isinstance(classified.error, StallError):
            sys.exit(classified.exit_code)
        _finish_writing(classified.error)
        failures.exit_at_once(classified.exit_code)  # A normal exit would wait for the threads that are stuck.


def _finish_writing(stall: StallError) -> None:
    """Wait for the stall's report, and for a checkpoint that is being written, unless that is what has stalled."""
    from ..watch import implicit, reporting, saves

    reporting.finish(stall.report)
    implicit.watchdog.close()
    if stall.report.code != causes.CHECKPOINT.code and requested.options is not None:
        with contextlib.suppress(StallError):
            saves.wait(requested.options)


def report_thread_deaths() -> None:
    """From now on, report the death of the thread that trains. Python would still exit with 0 after it.

    This hooks in beneath `threading.excepthook`, which the script may replace and which Python 3.7 does not have.
    """

    def report_then_call(stock: Callable[..., Any], *args: Any) -> Any:
        with contextlib.suppress(Exception):  # The thread's own error must be printed as usual.
            _report_if_training_thread(sys.exc_info()[1])
        return stock(*args)

    def make_hook(stock: Callable[[], Callable[..., None]]) -> Callable[..., None]:
        stock_hook = stock()
        return lambda thread: report_then_call(stock_hook, thread)

    if hasattr(threading, "_make_invoke_excepthook"):
        Patches().wrap(threading, "_make_invoke_excepthook", make_hook)
    elif hasattr(threading, "_format_exc"):  # Python 3.7.
        Patches().wrap(threading, "_format_exc", report_then_call)


def _report_if_training_thread(error: BaseException | None) -> None:
    """The current thread is dying of `error`. If it trained, report a setback, which stands until training goes on."""
    has_been_watched = "robust_tpu.watch.setbacks" in sys.modules
    if error is None or isinstance(error, SystemExit) or not has_been_watched:
        return
    from ..watch.implicit import watchdog
    from ..watch.setbacks import setbacks

    work = setbacks.work_of_this_thread()
    if work is None and not watchdog.is_only_caller():
        return
    failure = uncaught.describe(error)
    text = failures.printable(f"{failure.error}, in thread {threading.current_thread().name!r}")
    failure = failure._replace(error=failures.shorten(text, failures.LINE_LIMIT))
    loops = watchdog.loops.around(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    setbacks.report(failure, [work, *loops[:1]])

"""Reports the death of the thread that trains, after which Python would still exit with 0."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from typing import Any, Callable

from ..base import failures
from ..base.patches import Patches
from . import uncaught


def follow_deaths() -> None:
    """This hooks in beneath `threading.excepthook`, which the script may replace and Python 3.7 does not have."""

    def handle(stock: Callable[..., Any], *args: Any) -> Any:
        with contextlib.suppress(Exception):  # The thread's own error must be printed as usual.
            _report_death(sys.exc_info()[1])
        return stock(*args)

    def make_handler(stock: Callable[[], Callable[..., None]]) -> Callable[..., None]:
        handler = stock()
        return lambda thread: handle(handler, thread)

    if hasattr(threading, "_make_invoke_excepthook"):
        Patches().wrap(threading, "_make_invoke_excepthook", make_handler)
    elif hasattr(threading, "_format_exc"):
        Patches().wrap(threading, "_format_exc", handle)


def _report_death(error: BaseException | None) -> None:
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
    loops = watchdog.loops.around(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    setbacks.report(failure._replace(error=failures.shorten(text, failures.LINE_LIMIT)), [work, *loops[:1]])

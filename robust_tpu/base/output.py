"""The library's logger, and the way to log, print or call a user's callback without being held up by it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import logging
import os
import re
import select
import sys
import threading
from typing import Any, Callable

from . import threads

log = logging.getLogger("robust_tpu")
# Characters that a terminal would obey, except for tabs and line ends.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _add_logger_name(record: logging.LogRecord) -> bool:
    """If logging is not configured, Python prints the bare message, which would not say where it comes from."""
    if not log.hasHandlers():
        record.msg = f"{log.name}: {record.msg}"
    return True


def _remove_control_characters(record: logging.LogRecord) -> bool:
    """A job's errors and file names appear in our lines, and a terminal must not obey them."""
    message = record.getMessage()
    if _CONTROL.search(message):
        record.msg = _CONTROL.sub(" ", message)
        record.args = ()
    return True


class WarnOnce:
    """A function that logs each distinct warning once."""

    def __init__(self) -> None:
        self._logged: set[object] = set()

    def __call__(self, warning: str, key: object = None, level: int = logging.WARNING) -> None:
        """Warnings with the same `key` count as one."""
        key = key or warning
        if key not in self._logged:
            self._logged.add(key)
            log.log(level, "%s", warning)


class Outbox:
    """Makes calls in order on a daemon thread. While one blocks, only the latest thousand are kept."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Drop the calls, the thread and the lock, as a forked child must."""
        self._lock = threading.RLock()
        self._calls: collections.deque[Callable[[], object]] = collections.deque(maxlen=1000)
        self._thread: threading.Thread | None = None

    def put(self, function: Callable[..., object], *args: Any) -> None:
        """Have `function(*args)` called soon."""
        with self._lock:
            self._calls.append(lambda: function(*args))
            has_thread = self._thread is not None or self._try_to_start_thread()
        if not has_thread:  # A call that holds up this thread is better than a lost one.
            self._drain()

    def flush(self, seconds: float) -> bool:
        """Whether all calls are made within `seconds`."""
        with self._lock:
            thread = self._thread
        if thread is not None:
            thread.join(seconds)
        return self._thread is None

    def _try_to_start_thread(self) -> bool:
        self._thread = threads.Thread(target=self._drain, name="robust_tpu output", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
            return False
        return True

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._thread = None
                    return
                call = self._calls.popleft()
            try:
                call()
            except (Exception, SystemExit) as error:
                if self is not logs:  # A failure to log cannot be logged.
                    log_later(logging.ERROR, "could not report progress; the work continues", error=error)


def wait_until_writable(stream: Any) -> None:
    """A thread that blocked in a write would hold the stream's lock, and Python could not exit."""
    with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):  # Not every stream is a file.
        select.select([], [stream], [])


def log_later(level: int, message: str, *args: object, error: BaseException | None = None) -> None:
    """Log from a thread that keeps a deadline, which a blocked handler or a full pipe must not stop."""
    if log.isEnabledFor(level):
        logs.put(wait_until_writable, sys.stderr)
        logs.put(lambda: log.log(level, message, *args, exc_info=error))


@atexit.register
def _abandon_blocked_handlers() -> None:
    """`logging.shutdown` comes next, and would wait forever for the lock of a handler that blocks on our line."""
    if not logs.flush(1.0):
        for handler in [*log.handlers, *logging.root.handlers]:
            handler.createLock()


logs = Outbox()
log.addFilter(_add_logger_name)
log.addFilter(_remove_control_characters)
os.register_at_fork(after_in_child=logs.clear)

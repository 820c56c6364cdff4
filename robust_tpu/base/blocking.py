"""The one way to bound a blocking call: make it on a daemon thread while the caller waits.

Signals and TensorFlow's own timeouts miss most hangs in native code; a waiting caller can always give up. The call
itself cannot be killed, so work that must really end goes in a child process instead.
"""

from __future__ import annotations

import atexit
import contextlib
import queue
import threading
import weakref
from typing import Any, Callable, TypeVar

from ..errors import StallError
from . import causes, threads
from .deadline import Deadline, wait_until
from .stacks import thread_stacks

T = TypeVar("T")
POLL_SECONDS = 0.1
EXIT_WAIT_SECONDS = 2.0

_abandoned: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class CallThread:
    """A reusable daemon thread that makes calls for one waiting caller."""

    def __init__(self, name: str) -> None:
        # Plain tuples, because each step may be a call: a function and its arguments, and then a result and an error.
        self._calls: queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]] | None] = queue.SimpleQueue()
        self._outcomes: list[tuple[Any, BaseException | None]] = []
        # Released once for each outcome. SimpleQueue.get would not do: before Python 3.13, it waits forever if its
        # timeout passes during a signal handler.
        self._finished = threading.Lock()
        self._finished.acquire()
        self._thread = threads.Thread(target=self._serve, name=f"robust_tpu {name}", daemon=True)
        self._thread.start()
        self.ident = self._thread.ident or 0
        self.busy = False  # A call has been started, and its outcome has not been taken.

    def call(self, function: Callable[..., T], check: Callable[[], None], *args: Any) -> T:
        """Return `function(*args)`, calling `check` often meanwhile. If that raises, the thread stays `busy`."""
        self.start(function, *args)
        return self.wait(check)

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        """The first half of `call`, for a caller that has other work meanwhile."""
        self.busy = True
        self._calls.put((function, args))

    def wait(self, check: Callable[[], None] = lambda: None) -> Any:
        """The second half of `call`."""
        while not self._finished.acquire(timeout=POLL_SECONDS):
            check()
        result, error = self._outcomes.pop()
        self.busy = False
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame, and that cycle would keep the failed call's objects alive.

    def close(self, patience: float = 0.0) -> None:
        """End the thread, giving a call in progress `patience` seconds."""
        self._calls.put(None)
        if self.busy:
            self._thread.join(patience)
        else:
            self._thread.join()
        if self._thread.is_alive():
            _abandoned.add(self._thread)

    def _serve(self) -> None:
        for function, args in iter(self._calls.get, None):
            try:
                self._outcomes.append((function(*args), None))
            except BaseException as error:
                self._outcomes.append((None, error))
            del function, args  # Keep nothing alive between calls.
            self._finished.release()


def call_with_deadline(
    function: Callable[[], T], timeout: float | Deadline, *, phase: str, cause: causes.Cause = causes.UNKNOWN
) -> T:
    """Return `function()`, or raise a StallError with its stack. The function may restart a Deadline as it advances."""
    deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
    with contextlib.closing(CallThread(phase)) as thread:
        return thread.call(function, lambda: raise_if_expired(deadline, phase, cause, thread.ident))


def raise_if_expired(deadline: Deadline, phase: str, cause: causes.Cause, thread: int | None = None) -> None:
    """Once the deadline has passed, raise a StallError whose stacks begin with that of `thread`."""
    if deadline.expired:
        report = cause.report(phase, deadline.idle, deadline.timeout, thread_stacks(thread))
        raise StallError(report)


def returns_within(function: Callable[[], object], seconds: float) -> bool:
    """Whether `function()` returns or raises in time."""
    try:
        call_with_deadline(function, seconds, phase="probe")
    except StallError:
        return False
    except Exception:
        return True
    return True


@atexit.register
def _wait_for_abandoned_calls() -> None:
    """A thread that comes back from native code while Python shuts down aborts the process."""
    wait_until(lambda: not any(thread.is_alive() for thread in list(_abandoned)), EXIT_WAIT_SECONDS)

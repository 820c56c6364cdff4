"""A watchdog for any loop. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, SupportsInt, TypeVar

from .. import arguments
from . import thread_state
from .monitor import Monitor
from .options import STARTUP_TIMEOUT, STEP_TIMEOUT, Options

T = TypeVar("T")


class Watchdog:
    """Raises a StallError in a `with` block that stops making progress.

    >>> with Watchdog(step_timeout=600) as watchdog:
    ...     for step in range(3):
    ...         total = watchdog.call(sum, [step, 1])
    ...         watchdog.beat(step)

    Args:
        step_timeout: Seconds allowed between two steps. It grows to three times the longest step seen.
        startup_timeout: Seconds allowed until the first step is done.
        grace: Seconds after a deadline at which, if the error could not be raised, the stacks are dumped and the
            process ends with code 75. None turns that off. The default is 60.
        report_every: Seconds between the lines about a slow run or a long wait. The default is 60.
        model_dir: Where the JSON report goes, and where the last checkpoint is looked for.
        on_stall: Called with the report, on another thread. If it fails or blocks, the error is still raised.
    """

    def __init__(
        self, step_timeout: float = STEP_TIMEOUT, startup_timeout: float = STARTUP_TIMEOUT, **options: Any
    ) -> None:
        self._options = Options(step_timeout, startup_timeout, **options)
        self._monitor: Monitor | None = None
        self._in_call = threading.local()
        self._beaten_at = 0.0

    def __enter__(self) -> Watchdog:
        if self._monitor is not None and not self._monitor.stopped:
            raise RuntimeError("This Watchdog is already in use. Use watchdog.phase() inside it, or another Watchdog.")
        self._monitor = Monitor(self._options)
        self._beaten_at = 0.0
        return self

    def __exit__(self, *_: object) -> None:
        if self._monitor is not None:
            self._monitor.stop()

    def beat(self, step: SupportsInt | None = None) -> None:
        """Say that a step is done. With `step`, that counts only if the number has changed."""
        monitor = self._armed()
        monitor.beat(None if step is None else int(step))
        now = monitor.clock()
        monitor.pace.add_input_wait(0, out_of=now - self._beaten_at)
        self._beaten_at = now

    @contextlib.contextmanager
    def phase(self, name: str, timeout: float | None = None) -> Iterator[None]:
        """Give a block its own name and deadline: by default the step's, and none at all with `math.inf`.

        Its time does not count against the deadline around it, and a `beat` inside it starts its deadline again.
        The time in a phase named "input" is reported as waiting for input.
        """
        monitor = self._armed()
        began = monitor.clock()
        with monitor.phase(name, None if timeout is None else arguments.seconds("timeout", timeout)):
            yield
        if name == "input":
            monitor.pace.add_input_wait(monitor.clock() - began, out_of=0)

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Return `function(*args, **kwargs)`, or raise the StallError even if it is blocked in native code.

        The function runs on another thread, which is left behind after a stall. If it ever wakes, its next `beat`
        or `phase` raises too.
        """
        monitor = self._armed()
        earlier_error = monitor.error

        def run() -> T:
            self._in_call.began_with = (monitor, earlier_error)
            try:
                return function(*args, **kwargs)
            finally:
                self._in_call.began_with = None

        return monitor.call(thread_state.carry(run))

    def _armed(self) -> Monitor:
        began_with = getattr(self._in_call, "began_with", None)
        if began_with is not None and began_with[0].error is not began_with[1]:
            raise began_with[0].error
        if self._monitor is None or self._monitor.stopped:
            raise RuntimeError("This Watchdog is not armed. Use it inside `with Watchdog(...) as watchdog:`.")
        self._monitor.check()
        return self._monitor

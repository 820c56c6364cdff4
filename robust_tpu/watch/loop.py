"""The public interface for a training loop of any kind: `Watchdog`, `beat` and `should_save`."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from typing import Any, Callable, Iterator, NamedTuple, SupportsInt, TypeVar

from ..base import arguments, scopes
from ..base.failures import printable
from ..base.stacks import Frame
from ..base.storage import PathLike
from ..errors import StallError
from . import extra_saves, implicit, interrupt, requested
from .diagnosis import Evidence
from .libraries import Libraries
from .monitor import OWN_STEPS, Adapter, Monitor, running
from .options import GRACE, REPORT_EVERY, STARTUP_TIMEOUT, STEP_TIMEOUT, OnStall, Options, StepTimeout

T = TypeVar("T")
_BLOCKED_LOOP_SECONDS = 0.3  # An event loop that runs no callback for this long is blocked.
_entered_watchdogs: list[Watchdog] = []  # The latest comes last.


def beat(step: SupportsInt | None = None, *, loss: Any = None) -> None:
    """Report a completed step to whatever watches this process. If nothing does, this does nothing.

    Args:
        step: The step's number. With it, a call counts as progress only if the number has changed.
        loss: A number or a tensor, to be checked for NaN. A tensor is read on another thread, so the loop never waits.

    Raises:
        RobustTPUError: With `stop_on_nan`, this loss or a recent one is NaN.

    Examples:
        >>> for step in range(3):
        ...     robust_tpu.beat(step, loss=0.5)
    """
    if requested.options is None and not running:
        return
    number = None if step is None else int(step)
    has_own_watchdog = _entered_watchdogs or (running and implicit.watchdog.armed is None)
    if not has_own_watchdog:
        implicit.watchdog.stepped(number, implicit.BEAT, loss)
        return

    if _entered_watchdogs:
        _entered_watchdogs[-1].beat(number)
    else:  # A StallHook or a StallCallback, which counts the steps itself.
        for monitor in list(running.values()):
            monitor.touch()
    if loss is not None:
        implicit.watchdog.check_loss(loss, number)


def should_save(step: SupportsInt) -> bool:
    """Whether `robust-tpu run` wants a checkpoint now, for `--save-every` or `--save-on-notice`.

    Call it once after each step, on every host: all get the same answer for a step. After True, save before the next
    call. If nothing watches this process, it returns False.

    Args:
        step: The number of the step that has just been made.

    Returns:
        Whether to save.

    Raises:
        StallError: A deadline has passed while it waited for the other hosts to agree.

    Examples:
        >>> for step in range(1, 4):
        ...     if robust_tpu.should_save(step) or step % 3 == 0:
        ...         print("saved at", step)
        saved at 3
    """
    if extra_saves.follower is None:
        return False
    return extra_saves.offer(int(step), extra_saves.SCRIPT)


class _CallStart(NamedTuple):
    """How things stood when `Watchdog.call` began. A newer error on the monitor means that the call was abandoned."""

    monitor: Monitor
    error: StallError | None


class Watchdog:
    """A context manager that raises a StallError if its block stops making progress.

    Args:
        step_timeout: Seconds allowed between two steps. It grows to three times the longest step seen. With "auto",
            `robust-tpu run` learns shorter deadlines from the job's history, and restarts it at those.
        startup_timeout: Seconds allowed until the first step is done. Checkpoints and recovery get the longer of the
            two timeouts.
        grace: Seconds after a deadline at which the process exits with 75, if no error could be raised. None turns that
            off.
        report_every: Seconds between the log lines about a slow run or a long wait.
        model_dir: Where the stall report is saved, and where the last checkpoint is looked up.
        on_stall: Called with the report, on another thread. If it fails or blocks, the error is still raised.

    Raises:
        ConfigError: An argument is invalid.
        StallError: In the block, when a deadline passes.

    Examples:
        >>> with robust_tpu.Watchdog(step_timeout=600) as watchdog:
        ...     for step in range(3):
        ...         total = watchdog.call(sum, [step, 1])
        ...         watchdog.beat(step)
        ...     with watchdog.phase("checkpoint", timeout=3600):
        ...         print("saved", total)
        saved 3
    """

    def __init__(
        self,
        step_timeout: StepTimeout = STEP_TIMEOUT,
        startup_timeout: float = STARTUP_TIMEOUT,
        *,
        grace: float | None = GRACE,
        report_every: float = REPORT_EVERY,
        model_dir: PathLike | None = None,
        on_stall: OnStall | None = None,
    ) -> None:
        self._options = Options.pick_from(locals())
        self._monitor: Monitor | None = None
        self._this_thread = threading.local()  # On the thread that runs a `call`, its `call_start` is set.
        self._asyncio_task: _AsyncioTask | None = None
        self._pid = os.getpid()
        self._last_beat_at = 0.0

    def __enter__(self) -> Watchdog:
        if self._monitor is not None and not self._monitor.stopped:
            raise RuntimeError("This Watchdog is already in use. Use watchdog.phase() inside it, or another Watchdog.")
        self._monitor = Monitor(self._options, Libraries(), work=OWN_STEPS)
        self._asyncio_task = _AsyncioTask.current(self._monitor)
        if self._asyncio_task is not None:
            self._monitor.attach(self._asyncio_task)
        self._pid = os.getpid()
        self._last_beat_at = 0.0
        _entered_watchdogs.append(self)
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None = None, *_: object) -> None:
        if self in _entered_watchdogs:
            _entered_watchdogs.remove(self)
        if self._monitor is not None:
            self._monitor.stop(finished=error_type is None)
        if self._asyncio_task is not None:
            self._asyncio_task.raise_stall_if_cancelled(error_type)
        interrupt.raise_if_wrapped(error)

    def beat(self, step: SupportsInt | None = None) -> None:
        """Report a completed step.

        Args:
            step: The step's number. With it, a call counts as progress only if the number has changed.

        Raises:
            StallError: A deadline has passed.
            RuntimeError: The call is outside the `with` block.
        """
        monitor = self._checked_monitor()
        number = None if step is None else int(step)
        monitor.beat(number)
        # The share of waiting for input is out of all the time between beats. `phase("input")` adds the waits.
        now = monitor.clock()
        monitor.pace.add_input_wait(0, out_of=now - self._last_beat_at)
        self._last_beat_at = now

    @contextlib.contextmanager
    def phase(self, name: str, timeout: float | None = None) -> Iterator[None]:
        """Give a block its own name and deadline. Use it in a `with` statement, on any thread.

        A `beat` inside restarts the deadline. The block's time does not count against the enclosing deadline, until
        blocks of that name have taken three times their timeout with no step in between.

        Args:
            name: The name in reports. Time in a phase named "input" is reported as waiting for input.
            timeout: Seconds, or `math.inf` for no deadline. By default the step deadline, or `startup_timeout` until
                the first step.

        Yields:
            Nothing.

        Raises:
            StallError: A deadline has passed.
            RuntimeError: The call is outside the `with` block.
        """
        monitor = self._checked_monitor()
        began = monitor.clock()
        if timeout is not None:
            timeout = arguments.seconds("timeout", timeout)
        with monitor.phase(printable(str(name)), timeout):
            yield
        if name == "input":
            monitor.pace.add_input_wait(monitor.clock() - began, out_of=0)

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a function so that a stall is raised even if the function is blocked in native code.

        The function runs on another thread, which is abandoned after a stall. If it ever resumes, its next `beat` or
        `phase` raises too.

        Args:
            function: What to call.
            *args: Its positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The function's result.

        Raises:
            StallError: A deadline has passed.
            RuntimeError: The call is outside the `with` block.
        """
        monitor = self._checked_monitor()
        call_start = _CallStart(monitor, monitor.error)

        def run() -> T:
            self._this_thread.call_start = call_start
            try:
                return function(*args, **kwargs)
            finally:
                self._this_thread.call_start = None

        return monitor.call(scopes.carry(run))

    def _checked_monitor(self) -> Monitor:
        """The monitor. Raises instead if there is a stall, if this thread was abandoned, or outside the block."""
        call_start = getattr(self._this_thread, "call_start", None)
        if call_start is not None and call_start.monitor.error is not call_start.error:
            raise call_start.monitor.error
        # In a forked child the monitor counts as stopped too. The child is not watched, but may go on calling this.
        if self._monitor is None or (self._monitor.stopped and os.getpid() == self._pid):
            raise RuntimeError("This Watchdog is not armed. Use it inside `with Watchdog(...) as watchdog:`.")
        self._monitor.check()
        return self._monitor


class _AsyncioTask(Adapter):
    """Delivers a stall by cancelling the asyncio task. A signal would raise it in the event loop, and end the loop."""

    def __init__(self, task: Any, event_loop: Any, monitor: Monitor) -> None:
        self._task = task
        self._event_loop = event_loop
        self._monitor = monitor
        self._error: StallError | None = None  # The stall for which the task was cancelled.

    @classmethod
    def current(cls, monitor: Monitor) -> _AsyncioTask | None:
        """An adapter for the task that is running on this thread, if there is one."""
        with contextlib.suppress(KeyError, AttributeError, RuntimeError):  # Not imported, half imported, or no loop.
            asyncio = sys.modules["asyncio"]
            task = asyncio.current_task()
            if task is not None:
                return cls(task, asyncio.get_running_loop(), monitor)
        return None

    def add_evidence(self, evidence: Evidence) -> None:
        """While the task waits, its thread's stack ends in the event loop. Add the task's own frames to that."""
        stack = next(iter(evidence.stacks.values()))
        if stack[-1].file.endswith(("selectors.py", "runners.py")):
            for frame in self._task.get_stack():
                stack.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))

    def deliver(self) -> bool:
        has_run = threading.Event()
        with contextlib.suppress(RuntimeError):  # The event loop is closed.
            self._event_loop.call_soon_threadsafe(self._cancel_if_stalled, has_run)
        return has_run.wait(_BLOCKED_LOOP_SECONDS)

    def raise_stall_if_cancelled(self, error_type: type | None) -> None:
        """At the end of the `with` block, replace the CancelledError by the stall that caused it."""
        if self._error is None or error_type is not sys.modules["asyncio"].CancelledError:
            return
        if hasattr(self._task, "uncancel"):  # From Python 3.11 on.
            self._task.uncancel()
        raise self._error from None

    def _cancel_if_stalled(self, has_run: threading.Event) -> None:
        has_run.set()
        try:
            self._monitor.check()
        except StallError as error:
            self._error = error
            self._task.cancel()

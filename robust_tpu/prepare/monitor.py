"""Shows a Meter's readings in the calling process, and decides when work has stalled."""

from __future__ import annotations

from typing import Callable, Iterable, TypeVar

from ..blocking import CallThread
from ..errors import StallError
from ..progress import Reporter, format_amount
from ..report import StallReport, thread_stacks
from .meter import START_GRACE, Meter, Reading

T = TypeVar("T")
Stacks = Callable[[], "dict[str, list[str]]"]

_STARTING = Reading(True, "start", "modules", 0, None, 0, START_GRACE, False)
_SLOW_STORE = "the disk or bucket does not answer", "Check the network and the credentials, and run again."
_CAUSES = {
    "start": ("an import or the builder's constructor is blocked", "See the stack."),
    "wait": ("another prepare holds this dataset and is stuck", "End it, and run again."),
    "download": ("the server has stopped sending", "Run again: the download resumes where the server allows."),
    "generate": (
        "the builder is blocked, or computes for long without reading or yielding",
        "See the stack. If that is healthy work, raise stall_timeout.",
    ),
}


class Monitor:
    def __init__(self, reporter: Reporter, stall_timeout: float) -> None:
        self.reporter = reporter
        self._stall_timeout = stall_timeout
        self.restart()

    def restart(self) -> None:
        """Show that imports have begun, here or in a new process, whose own readings are yet to come."""
        self.reporter.start(_STARTING.phase, _STARTING.unit)
        self.reading = _STARTING

    def show(self, messages: Iterable[Reading | str]) -> None:
        for message in messages:
            if isinstance(message, str):
                self.reporter.note(message)
                continue
            if message.begins and not (self.reading.phase == message.phase == "start"):
                self.reporter.start(message.phase, message.unit, message.total, message.done)
            elif message.advances != self.reading.advances:
                self.reporter.touch()
            self.reporter.update(message.done, message.total)
            self.reading = message

    def check(self, stacks: Stacks) -> None:
        """Raise a StallError if nothing has advanced for too long."""
        reading, idle = self.reading, self.reporter.idle
        deadline = self._stall_timeout + reading.grace
        if idle > deadline:
            cause, advice = _CAUSES.get(reading.phase, _SLOW_STORE)
            details = {"done in this phase": format_amount(reading.done, reading.unit)}
            raise StallError(
                StallReport(reading.phase, idle, deadline, cause, advice, details=details, stacks=stacks())
            )

    def call(self, function: Callable[[Meter], T]) -> T:
        """Return `function(meter)`, run in this process, with its progress shown and under the stall deadline."""
        meter, thread = Meter(), CallThread("prepare")

        def check() -> None:
            self.show(meter.drain())
            self.check(lambda: thread_stacks(thread.ident))

        try:
            return thread.call(lambda: function(meter), check)
        finally:
            self.show(meter.drain())
            thread.close()

"""The phases of a prepare, and what a stall in each means."""

from __future__ import annotations

import sys
import threading
from typing import Callable, TypeVar

from ..base import causes
from ..base.blocking import CallThread
from ..base.meter import Count, Meter
from ..base.progress import Reporter
from ..base.stacks import Stacks, thread_stacks
from ..errors import StallError
from ..units import format_amount

T = TypeVar("T")
# Phases overlap. Of those in progress, the first in this order is shown.
PHASES = ("look-up", "wait", "download", "checksum", "extract", "start", "write", "generate", "publish", "verify")
IMPORT_TIMEOUT = 120.0  # Importing TensorFlow can take this long on a cold disk, however short the stall timeout.
_CAUSES = {
    "start": causes.IMPORT,
    "wait": causes.OTHER_PREPARE,
    "download": causes.DOWNLOAD,
    "generate": causes.BUILDER,
}
interrupted = threading.Event()  # Passes Ctrl-C on to prepares on other threads.


def starting(meter: Meter) -> Count:
    """The phase of imports, which counts the modules that are loaded."""
    count = meter.count("start", "modules", extra_seconds=IMPORT_TIMEOUT)
    count.measure = lambda: len(sys.modules)
    return count


def check(reporter: Reporter, read_stacks: Callable[[], Stacks]) -> None:
    """Raise a StallError if nothing has advanced for too long."""
    if interrupted.is_set():
        raise KeyboardInterrupt
    reporter.update()
    reading, deadline = reporter.reading, reporter.deadline
    if deadline.expired:
        details = {"done in this phase": format_amount(reading.done, reading.unit)}
        cause = _CAUSES.get(reading.phase, causes.STORAGE)
        raise StallError(cause.report(reading.phase, deadline.idle, deadline.timeout, read_stacks(), details=details))


def call(reporter: Reporter, function: Callable[[Meter], T]) -> T:
    """Return `function(meter)`, run in this process under the stall deadline."""
    thread = CallThread("prepare")
    try:
        return thread.call(function, lambda: check(reporter, lambda: thread_stacks(thread.ident)), reporter.meter)
    finally:
        reporter.update()
        thread.close()

"""The stall deadline of a prepare: its phases, what counts as progress, and the report of a stall."""

from __future__ import annotations

import re
import sys
import threading
from typing import Callable, TypeVar

from ..base import causes, stacks
from ..base.blocking import CallThread
from ..base.deadline import Deadline
from ..base.meter import Count, Meter
from ..base.process_tree import ProcessTree
from ..base.progress import Reporter
from ..errors import StallError
from ..units import format_amount
from . import resources

T = TypeVar("T")
# Phases overlap. Of those in progress, the first in this order is shown.
PHASES = ("look-up", "wait", "download", "checksum", "extract", "start", "write", "generate", "publish", "verify")
IMPORT_TIMEOUT = 120.0  # Importing TensorFlow can take this long on a cold disk, however short the stall timeout.
_CAUSE_BY_PHASE = {
    "start": causes.IMPORT,
    "wait": causes.OTHER_PREPARE,
    "download": causes.DOWNLOAD,
    "generate": causes.BUILDER,
}
# Reading this many bytes in this time is progress, though no phase counts it.
_READ_SAMPLE_BYTES = 2**15
_READ_SAMPLE_SECONDS = 0.5
# These tell a thread that only waits for other threads, so that a report can list it last.
_THREADING_FILE = re.compile(r"(threading|queue|selectors|futures/thread|multiprocessing/\w+|build/worker)\.py$")
_WAITING_LIBRARY = re.compile(r"\b(promise|apache_beam|grpc)/")
_WAITING_FUNCTIONS = ("in_parallel", "_renew_until_released", "_poll_until_ended")

interrupted = threading.Event()  # Passes Ctrl-C on to prepares on other threads.


def count_imports(meter: Meter) -> Count:
    """The phase "start", which advances as modules are loaded."""
    count = meter.count("start", "modules", extra_seconds=IMPORT_TIMEOUT)
    count.measure = lambda: len(sys.modules)
    return count


def raise_if_stalled(reporter: Reporter, read_stacks: Callable[[], stacks.Stacks]) -> None:
    """Raise a StallError if nothing has advanced for too long, or a KeyboardInterrupt if `interrupted` is set."""
    if interrupted.is_set():
        raise KeyboardInterrupt
    reporter.update()
    reading = reporter.reading
    deadline = reporter.deadline
    if deadline.expired:
        details = {"done in this phase": format_amount(reading.done, reading.unit)}
        cause = _CAUSE_BY_PHASE.get(reading.phase, causes.STORAGE)
        raise StallError(cause.report(reading.phase, deadline.idle, deadline.timeout, read_stacks(), details=details))


def call_watched(reporter: Reporter, function: Callable[[Meter], T]) -> T:
    """Return `function(meter)`, run in this process under the stall deadline."""
    thread = CallThread("prepare")

    def check() -> None:
        raise_if_stalled(reporter, lambda: stacks.thread_stacks(thread.ident))

    try:
        return thread.call(function, check, reporter.meter)
    finally:
        reporter.update()
        thread.close()


class ReadSampler:
    """Notices a builder that works through large files for long before it yields an example."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._bytes_read = 0
        self._next_sample = Deadline(_READ_SAMPLE_SECONDS)

    def sample(self) -> bool:
        """Take a sample if one is due. Returns whether it shows progress."""
        if not self._next_sample.expired:
            return False
        self._next_sample.restart()
        before = self._bytes_read
        self._bytes_read = sum(resources.bytes_read(process) for process in self._tree.members())
        return self._bytes_read - before >= _READ_SAMPLE_BYTES


def build_process_stacks(pid: int, dump_file: str) -> stacks.Stacks:
    """The stacks of a build process, with its idle threads last."""
    dump = stacks.request_dump(pid, stacks.PARENT_SIGNAL, dump_file)
    threads = sorted(dump, key=lambda thread: _is_idle(dump[thread]))
    return {f"build {thread}": dump[thread] for thread in threads}


def _is_idle(stack: list[stacks.Frame]) -> bool:
    """Whether a thread only waits for other threads. A thread that waits in the builder's code is not idle."""
    for frame in reversed(stack):
        if not _THREADING_FILE.search(frame.file):
            return frame.function in _WAITING_FUNCTIONS or bool(_WAITING_LIBRARY.search(frame.file))
    return True

"""Working on many files at once: a thread for each core and, for work that holds the GIL, a process behind each.

The processes are new interpreters. A fork is unsafe beside TensorFlow's or JAX's threads, and `multiprocessing`'s
spawn would run the user's script again.
"""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing.connection
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from ..base.blocking import POLL_SECONDS
from ..base.deadline import wait_until
from ..base.failures import transient
from ..base.process_tree import signals_blocked
from ..datafiles.access import File
from ..errors import CorpusError

R = TypeVar("R")
_START = "import sys; sys.path[:] = sys.argv[2:]; from robust_tpu.data.parallel import serve; serve(int(sys.argv[1]))"
_STOP_SECONDS = 5.0
_cores_for_a_worker: int | None = None  # Set in a worker process.


def cores() -> int:
    """The number of cores that this process should use."""
    if _cores_for_a_worker:
        return _cores_for_a_worker
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Cancelled(Exception):
    """Work on another file has failed, or the caller was interrupted."""


class Worker:
    """Makes calls on its own thread."""

    def __init__(self, cancelled: threading.Event) -> None:
        self._cancelled = cancelled

    def call(self, function: Callable[..., R], *args: Any, report: Callable[[Any], None]) -> R:
        """Return `function(*args, report)`."""
        return function(*args, report)

    def stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def close(self) -> None:
        pass


class _Process(Worker):
    """Makes calls in a child process, which starts on first use and ends when its parent does."""

    def __init__(self, cancelled: threading.Event, threads: int) -> None:
        super().__init__(cancelled)
        self._threads = threads
        self._child: subprocess.Popen[bytes] | None = None
        self._function: object = None

    def call(self, function: Callable[..., R], *args: Any, report: Callable[[Any], None]) -> R:
        child = self._child or self._start()
        try:
            new_function = None if function is self._function else function  # It may hold a large tokenizer.
            self._pipe.send((new_function, args))
            self._function = function
            while True:
                kind, value = self._pipe.recv()
                if kind != "report":
                    break
                report(value)
        except (EOFError, ConnectionError):
            fault = f"The scan of {args[0].path} ended with code {child.wait()}. It may have run out of memory."
            raise transient(CorpusError(fault)) from None
        if kind == "error":
            raise value
        return value

    def close(self) -> None:
        if self._child is not None:
            self._pipe.close()
            if self._cancelled.is_set():  # The child may have a partial file to delete.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_STOP_SECONDS)
            self._child.kill()
            self._child.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = multiprocessing.connection.Pipe()
        path = [*map(str, sys.path), str(Path(__file__).parents[2])]
        command = [sys.executable, "-S", "-c", _START, str(theirs.fileno()), *path]  # -S: no supervisor's hooks.
        env = dict(os.environ, RAYON_NUM_THREADS=str(self._threads), OPENBLAS_NUM_THREADS="1")
        with theirs, signals_blocked():
            self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=env)
        storage_options = getattr(sys.modules.get("fsspec.config"), "conf", {})  # Such as a bucket's credentials.
        self._pipe.send((self._threads, storage_options))
        return self._child


class Pool(NamedTuple):
    size: int
    process_bytes: float = float("inf")  # Files of this size in all are worth starting processes for.

    def map(self, function: Callable[[File, Worker], R], found: Sequence[File]) -> list[R]:
        """`function(file, worker)` for each file. The first error cancels the rest, and is raised."""
        count = min(self.size, len(found))
        cancelled = threading.Event()
        in_processes = count > 1 and sum(file.size for file in found) >= self.process_bytes
        tasks: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        for number in [*range(len(found)), *[None] * count]:
            tasks.put(number)
        results: dict[int, R] = {}
        errors: list[BaseException] = []

        def work() -> None:
            spare = min(-(-2 * cores() // count), cores())  # Threads beyond its share help with the last files.
            worker = _Process(cancelled, spare) if in_processes else Worker(cancelled)
            with contextlib.closing(worker):
                try:
                    for number in iter(tasks.get, None):
                        worker.stop_if_cancelled()
                        results[number] = function(found[number], worker)
                except BaseException as error:
                    errors.append(error)
                    cancelled.set()

        _run_threads(work, count, cancelled)
        if errors:
            raise errors[0]
        return [results[number] for number in range(len(found))]


def _run_threads(work: Callable[[], None], count: int, cancelled: threading.Event) -> None:
    """The wait can be interrupted, and does not last for a thread that hangs after another has failed."""
    threads = [threading.Thread(target=work, name="robust_tpu scan", daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not cancelled.is_set():
                thread.join(POLL_SECONDS)
    finally:
        cancelled.set()
        wait_until(lambda: not any(thread.is_alive() for thread in threads), _STOP_SECONDS)


def serve(descriptor: int) -> None:
    """A worker process's main function."""
    global _cores_for_a_worker
    pipe = multiprocessing.connection.Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        _cores_for_a_worker, storage_options = pipe.recv()
        if storage_options:
            importlib.import_module("fsspec.config").conf.update(storage_options)
        function: Any = None
        while True:
            new, args = pipe.recv()
            function = new or function
            try:
                pipe.send(("result", function(*args, lambda value: pipe.send(("report", value)))))
            except Exception as error:
                pipe.send(("error", error))

"""Runs a build in a process of its own, because only a process can be ended whatever it is stuck in."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Iterator

from ..base import arguments, stacks
from ..base.deadline import Deadline
from ..base.failures import transient
from ..base.meter import Meter
from ..base.process_tree import ProcessTree, python_command
from ..base.progress import Reporter
from ..base.storage import is_remote
from ..errors import PrepareError
from . import claims, job, resources, stalls
from .job import JOB, OUTPUT, STACKS
from .options import BUILDING, PrepareOptions
from .plan import Plan
from .streams import Streams

_FOLDER_PREFIX = "robust_tpu-prepare-"
_POLL_SECONDS = 0.1
_SAMPLE_SECONDS, _SAMPLE_BYTES = 0.5, 2**15  # Reading this much in this time is work, though no phase counts it.
_CANCEL_SECONDS = 10.0
_PLUMBING = re.compile(r"(threading|queue|selectors|futures/thread|multiprocessing/\w+|build/worker)\.py$")
_WAITING_LIBRARY = re.compile(r"\b(promise|apache_beam|grpc)/")
_spawning = threading.Lock()  # A process would inherit the socket that another thread is handing to its own.
_pools: list[list[_Worker]] = []  # The idle workers of each `reusing_workers`.


def run_build(plan: Plan, options: PrepareOptions, reporter: Reporter) -> None:
    """Build in another process. Nothing of it is left afterwards, unless it succeeded within `reusing_workers`."""
    if os.environ.get(BUILDING) == str(plan.target.folder):
        fix = "Put the call under `if __name__ == '__main__':`."
        arguments.refuse("dataset", plan.target.name, "is prepared again by its own builder or module", fix)
    with contextlib.closing(Streams()) as streams:
        order = job.pack(plan, options, streams)
        stand_in = Meter()
        with stand_in.count("start", "modules", extra_seconds=stalls.IMPORT_TIMEOUT):
            reporter.update(stand_in.drain())
        worker = _idle_worker(options) or _Worker(options.offline, is_remote(plan.target.root))
        try:
            worker.build(str(plan.target.folder), order, reporter)
        except BaseException:
            worker.close(reporter)
            raise
    if _pools and worker.is_reusable():
        _pools[-1].append(worker)
    else:
        worker.close()


@contextlib.contextmanager
def reusing_workers(count: int, offline: bool, preload_tensorflow: bool) -> Iterator[None]:
    """Start `count` build processes now, and let each take one build after another until the end of the block."""
    _pools.append([_Worker(offline, preload_tensorflow) for _ in range(count)])
    try:
        yield
    finally:
        for worker in _pools.pop():
            worker.close()


def _idle_worker(options: PrepareOptions) -> _Worker | None:
    with contextlib.suppress(IndexError):
        worker = _pools[-1].pop()
        if worker.offline == options.offline and worker.is_reusable():
            return worker
        worker.close()
    return None


class _Worker:
    """A build process."""

    def __init__(self, offline: bool, preload_tensorflow: bool) -> None:
        self.offline, self._folder = offline, _new_folder()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with _spawning, theirs:
            theirs.set_inheritable(True)
            settings = theirs.fileno(), str(self._folder), offline, preload_tensorflow
            command = python_command(f"{__package__}.build.worker", *settings)
            self._tree = ProcessTree(command, {"TMPDIR": str(self._folder)}, str(self._folder))

    def build(self, destination: str, order: bytes, reporter: Reporter) -> None:
        (self._folder / JOB).write_bytes(order)
        with contextlib.suppress(ConnectionError):  # `_follow` reports how it ended.
            self._connection.send(destination)
        _follow(self._tree, self._connection, self._folder, reporter)

    def is_reusable(self) -> bool:
        """Whether it is alive, and has no process left of an earlier build."""
        return self._tree.wait(0) is None and len(self._tree.members()) == 1

    def close(self, failed: Reporter | None = None) -> None:
        """End it. After a `failed` build, it is first given time to cancel a job on other machines."""
        try:
            if failed and failed.reading.remote and self._tree.wait(0) is None:
                failed.meter.note("cancelling the Beam job; check with its runner that it has ended")
                self._tree.signal_group(signal.SIGTERM)
                self._tree.wait(_CANCEL_SECONDS)
        finally:
            self._tree.close()
            self._connection.close()


def _new_folder() -> Path:
    """A temporary folder for the build process, after removing any that outlived one."""
    for old in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        if claims.has_ended(old.name[len(_FOLDER_PREFIX) :]):
            shutil.rmtree(old, ignore_errors=True)
    folder = Path(tempfile.gettempdir(), _FOLDER_PREFIX + claims.new_owner())
    folder.mkdir(mode=0o700)
    return folder


def _follow(tree: ProcessTree, connection: Connection, folder: Path, reporter: Reporter) -> None:
    reads = _Reads(tree)
    while True:
        code = tree.wait(0)
        try:
            if connection.poll(_POLL_SECONDS):
                message = connection.recv()
                if message is None:
                    return
                if isinstance(message, Exception):
                    raise message
                reporter.update(message)
            elif code is not None:
                raise EOFError
        except (EOFError, ConnectionError):
            raise _crash(tree.wait(_CANCEL_SECONDS), folder, reporter.reading.phase) from None
        if reads.have_grown() and not reporter.reading.remote:
            reporter.restart_deadlines()
        stalls.check(reporter, lambda: _stacks(tree, folder))


class _Reads:
    """Notices a builder that works through large files for long before it yields an example."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._read = 0
        self._next_sample = Deadline(_SAMPLE_SECONDS)

    def have_grown(self) -> bool:
        if not self._next_sample.expired:
            return False
        self._next_sample.restart()
        before, self._read = self._read, sum(map(resources.bytes_read, self._tree.members()))
        return self._read - before >= _SAMPLE_BYTES


def _stacks(tree: ProcessTree, folder: Path) -> stacks.Stacks:
    """The build's stacks, the busiest thread first."""
    dump = stacks.request_dump(tree.pid, stacks.PARENT_SIGNAL, str(folder / STACKS))
    return {f"build {thread}": dump[thread] for thread in sorted(dump, key=lambda thread: _is_idle(dump[thread]))}


def _is_idle(stack: list[stacks.Frame]) -> bool:
    """Whether a thread only waits for others. One that waits in the builder's code is not idle."""
    last = next((frame for frame in reversed(stack) if not _PLUMBING.search(frame.file)), None)
    return not last or last.function in ("in_parallel", "_renew", "_poll") or bool(_WAITING_LIBRARY.search(last.file))


def _crash(code: int | None, folder: Path, phase: str) -> PrepareError:
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
    hint = " Most often the machine has run out of memory." if code == -signal.SIGKILL else ""
    output = ""
    with contextlib.suppress(OSError), open(folder / OUTPUT, "rb") as file:
        file.seek(max(os.path.getsize(file.name) - 4000, 0))
        output = file.read().decode(errors="replace").strip()
    tail = f" Its last output:\n{output}" if output else ""
    crash = PrepareError(f"The build process {how} in phase '{phase}'.{hint}{tail}")
    return transient(crash) if code and code < 0 else crash

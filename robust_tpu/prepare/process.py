"""Runs a build in a process of its own, because only a process can be ended whatever it is stuck in."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Iterator

from ..base import arguments, stacks
from ..base.meter import Message, Meter
from ..base.process_tree import ProcessTree, python_command
from ..base.progress import Reporter
from ..base.storage import is_remote
from . import claims, job, stalls
from .error_reports import crash_error
from .options import PrepareOptions
from .plan import Plan
from .streams import StreamServer

_FOLDER_PREFIX = "robust_tpu-prepare-"
_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10.0  # How long a process that is ending is waited for.
_spawn_lock = threading.Lock()  # Or a new process would inherit the socket that another thread is handing on.
_idle_pools: list[list[_Worker]] = []  # The idle workers of each `reusing_workers` block, the innermost last.


def run_build(plan: Plan, options: PrepareOptions, reporter: Reporter) -> None:
    """Build in another process. That process is ended afterwards, unless it succeeded within `reusing_workers`."""
    destination = str(plan.target.folder)
    if os.environ.get(job.BUILDING_VARIABLE) == destination:
        fix = "Put the call under `if __name__ == '__main__':`."
        arguments.refuse("dataset", plan.target.name, "is prepared again by its own builder or module", fix)

    with contextlib.closing(StreamServer()) as streams:
        packed_job = job.pack(plan, options, streams)
        _announce_start(reporter)
        worker = _take_idle_worker(options) or _Worker(options.offline, preload_tensorflow=is_remote(plan.target.root))
        try:
            worker.build(destination, packed_job, reporter)
        except BaseException:
            with contextlib.closing(worker):
                worker.cancel_remote_job(reporter)
            raise

    if _idle_pools and worker.is_reusable():
        _idle_pools[-1].append(worker)
    else:
        worker.close()


@contextlib.contextmanager
def reusing_workers(count: int, offline: bool, preload_tensorflow: bool) -> Iterator[None]:
    """Start `count` build processes now, and let each take one build after another until the end of the block."""
    _idle_pools.append([_Worker(offline, preload_tensorflow) for _ in range(count)])
    try:
        yield
    finally:
        for worker in _idle_pools.pop():
            worker.close()


def _announce_start(reporter: Reporter) -> None:
    """Begin the phase "start" on behalf of the build process, which cannot count until Python has started."""
    meter = Meter()
    with meter.count("start", "modules", extra_seconds=stalls.IMPORT_TIMEOUT):
        reporter.update(meter.drain())


def _take_idle_worker(options: PrepareOptions) -> _Worker | None:
    try:
        worker = _idle_pools[-1].pop()  # In one step, since other threads take workers too.
    except IndexError:
        return None
    if worker.offline == options.offline and worker.is_reusable():
        return worker
    worker.close()
    return None


class _Worker:
    """The caller's handle on a build process, which runs `build.worker`."""

    def __init__(self, offline: bool, preload_tensorflow: bool) -> None:
        self.offline = offline
        _remove_abandoned_folders()
        self._folder = Path(tempfile.gettempdir(), _FOLDER_PREFIX + claims.new_owner())
        self._folder.mkdir(mode=0o700)
        folder = str(self._folder)

        our_end, their_end = socket.socketpair()
        self._connection = Connection(our_end.detach())
        with _spawn_lock, their_end:
            their_end.set_inheritable(True)
            module = f"{__package__}.build.worker"
            command = python_command(module, their_end.fileno(), folder, offline, preload_tensorflow)
            self._tree = ProcessTree(command, {"TMPDIR": folder}, folder)

    def build(self, destination: str, packed_job: bytes, reporter: Reporter) -> None:
        """Hand over a job, and report its progress until it ends, fails or stalls."""
        (self._folder / job.JOB_FILE).write_bytes(packed_job)
        with contextlib.suppress(ConnectionError):  # `_receive` will report how the process ended.
            self._connection.send(destination)

        reads = stalls.ReadSampler(self._tree)
        while True:
            received = self._receive(reporter)
            if received is None:
                return
            if isinstance(received, Exception):
                raise received
            reporter.update(received)
            has_read_much = reads.sample()
            if has_read_much and not reporter.reading.remote:
                reporter.restart_deadlines()
            stalls.raise_if_stalled(reporter, self._read_stacks)

    def is_reusable(self) -> bool:
        """Whether the process is alive, and has no child left of an earlier build."""
        return self._is_alive() and len(self._tree.members()) == 1

    def cancel_remote_job(self, reporter: Reporter) -> None:
        """If the build has a Beam job on other machines, give the process time to cancel the job."""
        if reporter.reading.remote and self._is_alive():
            reporter.meter.note("cancelling the Beam job; check with its runner that it has ended")
            self._tree.signal_group(signal.SIGTERM)
            self._tree.wait(_EXIT_SECONDS)

    def close(self) -> None:
        self._tree.close()
        self._connection.close()

    def _receive(self, reporter: Reporter) -> list[Message] | Exception | None:
        """Wait briefly for the meter's messages, the build's error, or None for success. Raises if the process died."""
        was_alive = self._is_alive()  # Before the poll, so that a dead process's last message is still read.
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll(_POLL_SECONDS):
                return self._connection.recv()
            if was_alive:
                return []
        exit_code = self._tree.wait(_EXIT_SECONDS)
        raise crash_error(exit_code, reporter.reading.phase, self._folder / job.OUTPUT_FILE) from None

    def _is_alive(self) -> bool:
        return self._tree.wait(0) is None

    def _read_stacks(self) -> stacks.Stacks:
        return stalls.build_process_stacks(self._tree.pid, str(self._folder / job.STACKS_FILE))


def _remove_abandoned_folders() -> None:
    """Remove the temporary folders of build processes whose callers have ended."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        owner = folder.name[len(_FOLDER_PREFIX) :]
        if claims.has_ended(owner):
            shutil.rmtree(folder, ignore_errors=True)

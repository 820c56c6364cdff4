"""Runs a build in a process of its own, because only a process can be ended whatever it is stuck in."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from .. import arguments
from ..errors import PrepareError
from ..tree import ProcessTree
from . import claims, job, resources
from .monitor import Monitor
from .options import BUILDING, Options
from .plan import Plan

JOB, OUTPUT, STACKS = "job.pickle", "output.log", "stacks.txt"  # In the build's temporary folder.
_START = (
    "import json, sys; sys.path[:], descriptor, folder = json.loads(sys.argv.pop()); "
    "from robust_tpu.prepare.worker import main; main(descriptor, folder)"
)
_FOLDER_PREFIX = "robust_tpu-prepare-"
_POLL_SECONDS = 0.1
_SAMPLE_SECONDS, _SAMPLE_BYTES = 0.5, 2**15  # Reading this much in this time is work, though no phase counts it.
_CANCEL_SECONDS = 10.0
_IDLE_FRAME = re.compile(r"(threading|queue|selectors|futures/thread|multiprocessing/\w+|prepare/worker)\.py:")
_WAITER = re.compile(r"\b(promise|apache_beam|grpc)/| in (in_parallel|_renew|_poll)$")


def run_build(plan: Plan, options: Options, monitor: Monitor) -> None:
    """Build in a new process, of which nothing is left when this returns or raises."""
    if os.environ.get(BUILDING) == str(plan.target.folder):
        fix = "Put the call under `if __name__ == '__main__':`."
        arguments.refuse("dataset", plan.target.name, "is prepared again by its own builder or module", fix)
    order = pickle.dumps(options.offline) + job.pack(plan, options)
    monitor.restart()
    folder = _new_folder()
    (folder / JOB).write_bytes(order)
    ours, theirs = socket.socketpair()
    with Connection(ours.detach()) as connection:
        with theirs:
            theirs.set_inheritable(True)
            command = [
                sys.executable,
                "-c",
                _START,
                json.dumps([list(map(str, sys.path)), theirs.fileno(), str(folder)]),
            ]
            tree = ProcessTree(command, {BUILDING: str(plan.target.folder), "TMPDIR": str(folder)}, str(folder))
        try:
            _follow(tree, connection, folder, monitor)
        finally:
            try:
                if monitor.reading.remote and tree.wait(0) is None:
                    monitor.reporter.note("cancelling the Beam job; check with its runner that it has ended")
                    tree.signal_group(signal.SIGTERM)
                    tree.wait(_CANCEL_SECONDS)
            finally:
                tree.close()


def _new_folder() -> Path:
    """A temporary folder for the build process, after removing any that outlived one."""
    for old in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        if claims.has_ended(old.name[len(_FOLDER_PREFIX) :]):
            shutil.rmtree(old, ignore_errors=True)
    folder = Path(tempfile.gettempdir(), _FOLDER_PREFIX + claims.new_owner())
    folder.mkdir(mode=0o700)
    return folder


def _follow(tree: ProcessTree, connection: Connection, folder: Path, monitor: Monitor) -> None:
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
                monitor.show(message)
            elif code is not None:
                raise EOFError
        except (EOFError, ConnectionError):
            raise _crash(tree.wait(_CANCEL_SECONDS), folder, monitor.reading.phase) from None
        if reads.have_grown() and not monitor.reading.remote:
            monitor.reporter.touch()
        monitor.check(lambda: _stacks(tree, folder))


class _Reads:
    """Notices a builder that works through large files for long before it yields an example."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._read = 0
        self._sampled_at = time.monotonic()

    def have_grown(self) -> bool:
        if time.monotonic() - self._sampled_at < _SAMPLE_SECONDS:
            return False
        before, self._sampled_at = self._read, time.monotonic()
        self._read = sum(map(resources.bytes_read, self._tree.members()))
        return self._read - before >= _SAMPLE_BYTES


def _stacks(tree: ProcessTree, folder: Path) -> dict[str, list[str]]:
    """The build's stacks, the busiest thread first. A signal handler in C writes them, even if the GIL is held."""
    text, file = "", folder / STACKS
    with contextlib.suppress(OSError):
        os.kill(tree.pid, signal.SIGUSR1)
        for _ in range(20):
            time.sleep(_POLL_SECONDS)
            text, before = file.read_text(errors="replace"), text
            if text and text == before:
                break
    stacks = {}
    for ident, lines in re.findall(r"hread (0x\w+).*\n((?:  .*\n)+)", text):
        frames = re.findall(r'File "(?:.*site-packages/)?(.*)", line (\d+) in (.*)', lines)
        stacks[f"build thread {ident}"] = [f"{file}:{line} in {name}" for file, line, name in reversed(frames)]
    main_first = reversed(list(stacks.items()))
    return dict(sorted(main_first, key=lambda item: _is_idle(item[1])))


def _is_idle(frames: list[str]) -> bool:
    """Whether a thread only waits for others. One that waits in the builder's code is not idle."""
    busy = [frame for frame in frames if not _IDLE_FRAME.search(frame)]
    return not busy or _WAITER.search(busy[-1]) is not None


def _crash(code: int | None, folder: Path, phase: str) -> PrepareError:
    how = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
    hint = " Most often the machine has run out of memory." if code == -signal.SIGKILL else ""
    output = ""
    with contextlib.suppress(OSError), open(folder / OUTPUT, "rb") as file:
        file.seek(max(os.path.getsize(file.name) - 4000, 0))
        output = file.read().decode(errors="replace").strip()
    tail = f" Its last output:\n{output}" if output else ""
    return PrepareError(f"The build process {how} in phase '{phase}'.{hint}{tail}")

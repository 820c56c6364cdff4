"""The build process. For each job, it sends its parent lists of its meter's messages, and last an error or None."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...base import stacks
from ...base.failures import transient
from ...base.imports import after_import, before_import
from ...base.meter import Count, Meter
from ...base.process_tree import WARNING_SIGNALS
from ...errors import PrepareError, RobustTPUError
from .. import job, stalls, tfds_internals
from ..error_reports import describe_error
from ..plan import Plan
from . import beam_progress
from .explain import explain_shortage
from .run import build

_SEND_SECONDS = 0.1
_SLOW_IMPORTS = ("tensorflow", "apache_beam")
_IMPORT_GC_THRESHOLD = 10**6


def main(descriptor: int, folder: str, offline: bool, preload_tensorflow: bool) -> None:
    """Run the jobs that the parent announces on the socket `descriptor`. `folder` is this process's temporary one."""
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    parent = _ParentLink(connection)
    _capture_output(folder, parent)
    _handle_signals(folder)
    threading.Thread(target=parent.send_progress_forever, name="robust_tpu meter", daemon=True).start()
    if offline:
        sys.addaudithook(_forbid_network)
    _watch_slow_imports(parent)

    with stalls.count_imports(parent.meter), contextlib.suppress(Exception):  # The job will meet the same error.
        importlib.import_module("tensorflow_datasets.core")
        if preload_tensorflow:
            importlib.import_module("tensorflow")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            os.environ[job.BUILDING_VARIABLE] = connection.recv()
            error = _run_job(Path(folder, job.JOB_FILE), parent.meter)
            parent.send_result(error)
    os._exit(0)  # Without waiting for the threads of TFDS and Beam.


def _run_job(file: Path, meter: Meter) -> RobustTPUError | None:
    """Returns None on success, or else an error that can be pickled."""
    plan = None
    try:
        with tfds_internals.allowing_redefined_builders(), tfds_internals.without_public_bucket():
            with meter.default_phase("start", "modules"):
                meter.extend_deadline(stalls.IMPORT_TIMEOUT)
                plan, options, _ = job.unpack(file.read_bytes())
            meter.touch()
            build(plan, options, meter)
    except BaseException as error:
        return transient(_as_prepare_error(error, plan), because=error)
    return None


def _as_prepare_error(error: BaseException, plan: Plan | None) -> PrepareError:
    if isinstance(error, RobustTPUError):
        return PrepareError(str(error))
    if plan is not None:
        shortage = explain_shortage(error, plan)
        if shortage is not None:
            return shortage
    return PrepareError(f"The build failed: {describe_error(error)}")


class _ParentLink:
    """Holds the current job's meter, and sends its messages and the job's result to the parent process."""

    def __init__(self, connection: Connection) -> None:
        self.meter = Meter(stalls.PHASES)
        self._connection = connection
        self._lock = threading.RLock()

    def send_progress_forever(self) -> None:
        while True:
            self._send_progress()
            self.meter.has_news.wait(_SEND_SECONDS)

    def send_result(self, error: RobustTPUError | None) -> None:
        """End a job, and make a new meter for the next job."""
        with self._lock:
            self._send_progress()
            self._connection.send(error)
            self.meter = Meter(stalls.PHASES)

    def _send_progress(self) -> None:
        with self._lock:
            messages = self.meter.drain()
            if messages:
                self._connection.send(messages)


# Imports


def _watch_slow_imports(parent: _ParentLink) -> None:
    """Give the slow imports the deadline of the phase "start", whenever TFDS or the builder comes to them.

    These imports make many lasting objects, and little garbage. Collecting rarely meanwhile saves a fifth of the time.
    """
    usual_threshold = gc.get_threshold()[0]

    def begin(name: str) -> None:
        count = stalls.count_imports(parent.meter)
        count.__enter__()
        gc.set_threshold(_IMPORT_GC_THRESHOLD)
        after_import(name, functools.partial(end, count))

    def end(count: Count, _module: object) -> None:
        gc.freeze()
        gc.set_threshold(usual_threshold)
        count.__exit__()

    for name in _SLOW_IMPORTS:
        before_import(name, functools.partial(begin, name))


# Signals


def _handle_signals(folder: str) -> None:
    stacks.serve_dumps(stacks.PARENT_SIGNAL, os.path.join(folder, job.STACKS_FILE))
    signal.signal(signal.SIGTERM, _cancel_jobs_and_die)
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _cancel_jobs_and_die(number: int, _frame: object) -> None:
    beam_progress.cancel_jobs()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


# Output


def _capture_output(folder: str, parent: _ParentLink) -> None:
    """Pass on what the builder prints and warns of. Other output goes to a file, which is shown after a crash."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(os.path.join(folder, job.OUTPUT_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    sys.stdout = _NoteStream(parent)

    handler = logging.StreamHandler(_NoteStream(parent))
    handler.setLevel(logging.WARNING)
    handler.addFilter(lambda record: record.name != "tensorflow")
    logging.getLogger().addHandler(handler)


class _NoteStream(io.TextIOBase):
    """A stream whose lines become the meter's notes, which reach a notebook and keep JSON lines intact."""

    encoding = "utf-8"

    def __init__(self, parent: _ParentLink) -> None:
        self._parent = parent
        self._pid = os.getpid()
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # In a forked process, nobody reads the meter, and its lock may be held forever.
            return sys.stderr.write(text)
        lines = (self._unfinished_line + text).split("\n")
        self._unfinished_line = lines.pop()
        for line in lines:
            if line.strip():
                self._parent.meter.note(line)
        return len(text)

    def fileno(self) -> int:
        return 1


# offline=True


def _forbid_network(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook that stops a builder's own Python code from reaching another machine."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        _require_local_host(args[0])
    elif event in ("socket.connect", "socket.sendto"):
        sock, address = args
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            _require_local_host(address[0])


def _require_local_host(host: Any) -> None:
    if host in (None, "", "localhost"):
        return
    with contextlib.suppress(ValueError):  # The host is a name, not an address.
        if ipaddress.ip_address(host).is_loopback:
            return
    raise PrepareError(f"The builder tried to reach {host}, which offline=True forbids.")

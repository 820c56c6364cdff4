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
from .. import beam, job, stalls, tfds_internals
from ..job import JOB, OUTPUT, STACKS
from ..options import BUILDING
from ..tracebacks import describe
from .explain import explain_shortage
from .run import build

_SEND_SECONDS = 0.1
_IMPORT_GC_THRESHOLD = 10**6


def main(descriptor: int, folder: str, offline: bool, preload_tensorflow: bool) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    parent = _Parent(connection)
    _capture_output(folder, parent)
    stacks.serve_dumps(stacks.PARENT_SIGNAL, os.path.join(folder, STACKS))
    signal.signal(signal.SIGTERM, _terminate)
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=parent.keep_informed, name="robust_tpu meter", daemon=True).start()
    if offline:
        sys.addaudithook(_forbid_network)
    _count_imports(parent)
    with stalls.starting(parent.meter), contextlib.suppress(Exception):  # The job will meet the same error.
        importlib.import_module("tensorflow_datasets.core")
        if preload_tensorflow:
            importlib.import_module("tensorflow")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            os.environ[BUILDING] = connection.recv()
            parent.finish(_run(Path(folder, JOB), parent.meter))
    os._exit(0)  # Without waiting for the threads of TFDS and Beam.


def _count_imports(parent: _Parent) -> None:
    """Give the slow imports the deadline of the phase "start", whenever TFDS or the builder comes to them.

    They make much that lives permanently, and little garbage. Collecting rarely meanwhile saves a fifth of their time.
    """
    usual_threshold = gc.get_threshold()[0]

    def begin(name: str) -> None:
        count = stalls.starting(parent.meter).__enter__()
        gc.set_threshold(_IMPORT_GC_THRESHOLD)
        after_import(name, functools.partial(end, count))

    def end(count: Count, _module: object) -> None:
        gc.freeze()
        gc.set_threshold(usual_threshold)
        count.__exit__()

    for name in ("tensorflow", "apache_beam"):
        before_import(name, functools.partial(begin, name))


def _terminate(number: int, _: object) -> None:
    beam.cancel()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _run(file: Path, meter: Meter) -> RobustTPUError | None:
    plan: Any = None
    try:
        with tfds_internals.as_in_caller():
            with meter.default_phase("start", "modules"):
                meter.extend_deadline(stalls.IMPORT_TIMEOUT)
                plan, options = job.unpack(file.read_bytes())
            meter.touch()
            build(plan, options, meter)
    except RobustTPUError as error:
        return transient(PrepareError(str(error)), because=error)
    except BaseException as error:
        failure = (plan and explain_shortage(error, plan)) or PrepareError(f"The build failed: {describe(error)}")
        return transient(failure, because=error)
    return None


class _Parent:
    def __init__(self, connection: Connection) -> None:
        self._connection, self.meter = connection, Meter(stalls.PHASES)
        self._lock = threading.RLock()

    def keep_informed(self) -> None:
        while True:
            self._send_news()
            self.meter.has_news.wait(_SEND_SECONDS)

    def finish(self, error: RobustTPUError | None) -> None:
        with self._lock:
            self._send_news()
            self._connection.send(error)
            self.meter = Meter(stalls.PHASES)

    def _send_news(self) -> None:
        with self._lock:
            messages = self.meter.drain()
            if messages:
                self._connection.send(messages)


class _Notes(io.TextIOBase):
    """A stream whose lines become notes, which reach a notebook and keep JSON lines intact."""

    encoding = "utf-8"

    def __init__(self, parent: _Parent) -> None:
        self._parent, self._pid = parent, os.getpid()
        self._unfinished = ""

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:  # In a forked process, nobody reads the meter, and its lock may be held forever.
            return sys.stderr.write(text)
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(str.strip, lines):
            self._parent.meter.note(line)
        return len(text)

    def fileno(self) -> int:
        return 1


def _capture_output(folder: str, parent: _Parent) -> None:
    """Pass on what the builder prints and warns of. Other output goes to a file, which is shown after a crash."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(os.path.join(folder, OUTPUT), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    sys.stdout = _Notes(parent)
    warnings = logging.StreamHandler(_Notes(parent))
    warnings.setLevel(logging.WARNING)
    warnings.addFilter(lambda record: record.name != "tensorflow")
    logging.getLogger().addHandler(warnings)


def _forbid_network(event: str, details: tuple[Any, ...]) -> None:
    """Stop a builder's own Python code from reaching another machine."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = details[0]
    elif event in ("socket.connect", "socket.sendto") and details[0].family in (socket.AF_INET, socket.AF_INET6):
        host = details[1][0]
    else:
        return
    with contextlib.suppress(ValueError):
        if host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback:
            return
    raise PrepareError(f"The builder tried to reach {host}, which offline=True forbids.")

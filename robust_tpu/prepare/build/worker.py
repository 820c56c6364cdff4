"""The build process. It tells its parent lists of its meter's messages, and last an error or None."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import io
import ipaddress
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from ...base import stacks
from ...base.failures import transient
from ...base.meter import Meter
from ...errors import PrepareError, RobustTPUError
from .. import beam, stalls, tfds_internals
from ..job import JOB, OUTPUT, STACKS
from .run import build, describe, explain_shortage

_SEND_SECONDS = 0.1


def main(descriptor: int, folder: str) -> None:
    os.set_inheritable(descriptor, False)
    meter = Meter(stalls.PHASES)
    parent = _Parent(Connection(descriptor), meter)
    _capture_output(folder, meter)
    stacks.serve_dumps(stacks.PARENT_SIGNAL, os.path.join(folder, STACKS))
    signal.signal(signal.SIGTERM, _terminate)
    threading.Thread(target=parent.keep_informed, name="robust_tpu meter", daemon=True).start()
    parent.finish(_run(folder, meter))
    os._exit(0)  # Without waiting for the threads of TFDS and Beam.


def _terminate(number: int, _: object) -> None:
    beam.cancel()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _run(folder: str, meter: Meter) -> RobustTPUError | None:
    plan: Any = None
    try:
        with contextlib.ExitStack() as stack, open(os.path.join(folder, JOB), "rb") as job:
            if pickle.load(job):
                sys.addaudithook(_forbid_network)
            with stalls.starting(meter):
                importlib.import_module("tensorflow")  # Now, or TFDS would import it under a short deadline.
                stack.enter_context(tfds_internals.as_in_caller())
                plan, options, checksums = pickle.load(job)
                tfds_internals.set_checksums(plan.builder_class, checksums)
                if plan.uses_beam and beam.is_installed():
                    importlib.import_module("apache_beam")
            build(plan, options, meter)
    except RobustTPUError as error:
        return transient(PrepareError(str(error)), because=error)
    except BaseException as error:
        failure = (plan and explain_shortage(error, plan)) or PrepareError(f"The build failed: {describe(error)}")
        return transient(failure, because=error)
    return None


class _Parent:
    def __init__(self, connection: Connection, meter: Meter) -> None:
        self._connection, self._meter = connection, meter
        self._lock = threading.RLock()

    def keep_informed(self) -> None:
        while True:
            self._send_news()
            self._meter.news.wait(_SEND_SECONDS)

    def finish(self, error: RobustTPUError | None) -> None:
        with self._lock:
            self._send_news()
            self._connection.send(error)

    def _send_news(self) -> None:
        with self._lock:
            messages = self._meter.drain()
            if messages:
                self._connection.send(messages)


class _Notes(io.TextIOBase):
    """A stream whose lines become notes, which reach a notebook and keep JSON lines whole."""

    encoding = "utf-8"

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(str.strip, lines):
            self._meter.note(line)
        return len(text)

    def fileno(self) -> int:
        return 1


def _capture_output(folder: str, meter: Meter) -> None:
    """Pass on what the builder prints and warns of. Other output goes to a file, which is shown after a crash."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(os.path.join(folder, OUTPUT), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    sys.stdout = _Notes(meter)
    warnings = logging.StreamHandler(_Notes(meter))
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

"""Ends the process when a StallError cannot be delivered. One sentinel process serves all of its watchdogs."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from typing import Any

from .. import storage
from ..errors import EXIT_STALLED
from ..report import StallReport
from . import sentinel
from .heartbeat import Heartbeat
from .interrupt import DUMP_SIGNAL
from .options import Options
from .reporting import report_path

_SIGEV_THREAD = 2


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("padding", ctypes.c_char * 64),
    )


def _open_exit_queue() -> int:
    """A POSIX message queue on which any message makes the C library call `_exit(75)`, or -1 if there are none.

    No Python runs for that, so it works while the GIL is held. A signal could not choose the exit code.
    """
    if sys.platform != "linux":
        return -1
    name = f"/robust_tpu.{uuid.uuid4().hex}".encode()
    one_short_message = (ctypes.c_long * 8)(0, 1, 1)
    queue = sentinel.from_c_library("mq_open")(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600, one_short_message)
    if queue >= 0:
        sentinel.from_c_library("mq_unlink")(name)
        exit_now = ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p)
        sentinel.from_c_library("mq_notify")(
            queue, ctypes.byref(_SignalEvent(EXIT_STALLED, 0, _SIGEV_THREAD, exit_now))
        )
    return queue


class _Sentinel:
    def __init__(self) -> None:
        with contextlib.ExitStack() as resources:
            dump_file = resources.enter_context(tempfile.TemporaryFile()).fileno()
            faulthandler.register(DUMP_SIGNAL, dump_file, all_threads=True)
            resources.callback(faulthandler.unregister, DUMP_SIGNAL)
            queue = _open_exit_queue()
            if queue >= 0:
                resources.callback(os.close, queue)
            blank_report = json.loads(StallReport("", 0, 0).to_json())
            settings = json.dumps([os.getpid(), DUMP_SIGNAL, dump_file, queue, blank_report])
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", sentinel.__file__, settings],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in (dump_file, queue) if descriptor >= 0],
                start_new_session=True,  # Ctrl-C is not meant for it.
            )
            resources.enter_context(process)
            resources.callback(process.kill)
            assert process.stdin is not None
            self._pipe = process.stdin.fileno()
            os.set_blocking(self._pipe, False)
            self.close = resources.pop_all().close

    def send(self, message: dict[str, Any]) -> None:
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._pipe, json.dumps(message).encode() + b"\n")


class _LastResort:
    """Keeps a sentinel running while any watchdog wants one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._watchdogs: set[int] = set()
        self._sentinel: _Sentinel | None = None

    def update(self, beat: Heartbeat, deadline: float, options: Options) -> None:
        wanted = beat.armed and options.grace is not None
        with self._lock:
            if wanted and beat.watchdog not in self._watchdogs:
                self._watchdogs.add(beat.watchdog)
                self._sentinel = self._sentinel or _Sentinel()
            if not wanted:
                self._watchdogs.discard(beat.watchdog)
            if self._sentinel is None:
                return
            self._sentinel.send(_message(beat, deadline if wanted else math.inf, options))
            if not self._watchdogs:
                self._sentinel.close()
                self._sentinel = None


def _message(beat: Heartbeat, deadline: float, options: Options) -> dict[str, Any]:
    folder = options.model_dir
    return {
        "watchdog": beat.watchdog,
        "phase": beat.phase,
        "step": beat.step,
        "idle": deadline - beat.seconds_left if math.isfinite(deadline) else 0,
        "deadline": deadline,
        "grace": float(options.grace or 0),
        "report_path": None if folder is None or storage.is_remote(folder) else storage.absolute(report_path(folder)),
    }


last_resort = _LastResort()
os.register_at_fork(after_in_child=last_resort.reset)

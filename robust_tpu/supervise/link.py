"""The child's end of the channel to the supervisor: a folder with the guard's options and a named pipe.

The two ends may be different releases in different environments. Later releases may add fields, and change none.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from types import ModuleType, TracebackType
from typing import NamedTuple

from ..errors import StallError
from ..imports import after_import
from ..watch import heartbeat
from .auto import guard_all, our_error

FORMAT_VERSION = 1
OPTIONS_FILE, PIPE_FILE, STACKS_FILE = "options.json", "pipe", "stacks"
STACKS_SIGNAL: int = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGINFO", 0)
_POLL_SECONDS = 0.25
_TEXT_LIMIT = 160  # Keeps a message within the size that a pipe takes in one piece.


class Status(NamedTuple):
    """All that one process has to say. Each replaces the one before, so a lost message does no harm."""

    pid: int
    phase: str | None = None  # That of the watchdog that is nearest to its deadline; None if none is armed.
    seconds_left: float = 0.0
    step: int | None = None
    activity: int = 0  # Grows with every heartbeat, and every advance of a preparation or scan.
    error: str | None = None  # The uncaught exception, in a line.
    exit_code: int | None = None  # Set if that exception is the library's.
    version: int = FORMAT_VERSION


def connect(folder: str) -> None:
    """Guard this process, and keep the supervisor informed."""
    with open(os.path.join(folder, OPTIONS_FILE)) as file:
        options = json.load(file)
    stacks = os.open(os.path.join(folder, STACKS_FILE), os.O_WRONLY | os.O_APPEND)
    faulthandler.register(STACKS_SIGNAL, stacks)
    link = _Link(os.path.join(folder, PIPE_FILE))
    sys.excepthook = link.on_uncaught
    guard_all(grace=None, **options)  # The supervisor is the last resort.
    heartbeat.subscribers.append(link.on_beat)
    after_import("robust_tpu.progress", link.follow)
    atexit.register(link.send)  # For a script that has its own excepthook.
    os.register_at_fork(after_in_child=link.reset)
    link.send()


class _Link:
    def __init__(self, pipe: str) -> None:
        self._pipe = pipe
        self._excepthook = sys.excepthook
        self._first_pid = os.getpid()
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._armed: dict[int, heartbeat.Heartbeat] = {}
        self._step: int | None = None
        self._activity = 0

    def on_beat(self, beat: heartbeat.Heartbeat) -> None:
        if beat.armed:
            self._armed[beat.watchdog] = beat
        else:
            self._armed.pop(beat.watchdog, None)
        if beat.step is not None:
            self._step = int(beat.step)
        self._activity += 1
        self.send()

    def on_uncaught(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self.send()
        self._excepthook(kind, error, traceback)

    def follow(self, progress: ModuleType) -> None:
        def poll() -> None:
            seen = 0
            while True:
                time.sleep(_POLL_SECONDS)
                if progress.advances() != seen:
                    seen = progress.advances()
                    self._activity += 1
                    self.send()

        threading.Thread(target=poll, name="robust_tpu link", daemon=True).start()

    def send(self) -> None:
        if os.getpid() != self._first_pid and not self._activity:  # A forked copy speaks only if it trains.
            return
        # The pipe is opened each time, since a script may close descriptors that it doesn't know.
        with self._lock, contextlib.suppress(OSError):
            pipe = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, f"\n{json.dumps(self._status()._asdict())}\n".encode())
            finally:
                os.close(pipe)

    def _status(self) -> Status:
        status = Status(os.getpid(), step=self._step, activity=self._activity)
        beat = min(self._armed.copy().values(), key=lambda beat: beat.seconds_left, default=None)
        if beat is not None:
            status = status._replace(phase=beat.phase[:_TEXT_LIMIT], seconds_left=beat.seconds_left)
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None and not hasattr(sys, "ps1"):
            code, error = our_error(uncaught) or (None, uncaught)
            status = status._replace(error=_describe(error)[:_TEXT_LIMIT], exit_code=code)
        return status


def _describe(error: BaseException) -> str:
    if isinstance(error, StallError):
        return f"{error.report.cause}, in phase '{error.report.phase}'"
    text = " ".join(str(error).split())
    return re.sub(r".*?(?=\bCorpusError: )", "", f"{type(error).__name__}: {text}", count=1).rstrip(": ")

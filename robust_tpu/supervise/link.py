"""The child's end of the channel to the supervisor: a folder with the options, a named pipe and a file for stacks.

The two ends may be different releases in different environments, so `connect` stays at this path.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import sys
from types import TracebackType
from typing import Any

from ..adapters import auto
from ..adapters.uncaught import our_error
from ..base import heartbeat, stacks
from ..errors import StallError
from ..model_dir import reports
from ..watch.options import Options

PIPE_FILE, STACKS_FILE = "pipe", "stacks"
# A child of the first release fails on a key that it doesn't know, so only the second file gains new ones.
OPTIONS_FILES = {
    "options.json": ("step_timeout", "startup_timeout", "require_device", "tpu_type", "ignore"),
    "more_options.json": ("model_dir",),
}
_TEXT_LIMIT = 160  # Keeps a message within the size that a pipe takes in one piece.


def connect(folder: str) -> None:
    """Guard this process, and keep the supervisor informed."""
    options: dict[str, Any] = {}
    for name, keys in OPTIONS_FILES.items():
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, name)) as file:
            options.update((key, value) for key, value in json.load(file).items() if key in keys)
    stacks.dump_on_signal(stacks.PARENT_SIGNAL, os.path.join(folder, STACKS_FILE))
    link = _Link(os.path.join(folder, PIPE_FILE))
    sys.excepthook = link.on_uncaught
    reports.supervised_dir = options.pop("model_dir", None)  # Each estimator keeps a folder of its own.
    auto.install(Options(grace=None, **options))  # The supervisor is the last resort.
    heartbeat.subscribers.append(link.send)
    atexit.register(_tell_error)  # For a script that has its own excepthook.
    heartbeat.update()


class _Link:
    def __init__(self, pipe: str) -> None:
        self._pipe, self._excepthook, self._first_pid = pipe, sys.excepthook, os.getpid()

    def on_uncaught(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        _tell_error()
        self._excepthook(kind, error, traceback)

    def send(self, beat: heartbeat.Heartbeat) -> None:
        if beat.pid != self._first_pid and not beat.activity:  # A forked copy speaks only if it trains.
            return
        with contextlib.suppress(
            OSError
        ):  # Opened each time, since a script may close descriptors that it doesn't know.
            pipe = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, beat.encode())
            finally:
                os.close(pipe)


def _tell_error() -> None:
    uncaught = getattr(sys, "last_value", None)
    if uncaught is None or hasattr(sys, "ps1"):
        return
    code, error = our_error(uncaught) or (None, uncaught)
    if isinstance(error, StallError):
        text, cause = f"{error.report.cause}, in phase '{error.report.phase}'", error.report.code
    else:
        text, cause = " ".join(f"{type(error).__name__}: {error}".split()), None
    text = re.sub(r".*?(?=\bCorpusError: )", "", text, count=1).rstrip(": ")
    heartbeat.update(error=text[:_TEXT_LIMIT], exit_code=code, cause=cause)

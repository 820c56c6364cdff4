"""The child's end of the channel to the supervisor: a folder with the options, a named pipe and a file for stacks.

The two ends may be different releases, in different environments.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
from types import TracebackType
from typing import Any

from ..base import heartbeat, stacks
from ..base.messages import Heartbeat
from ..model_dir import reports
from ..watch.options import Options
from ..watch.save_plan import ORDERS_FILE
from ..watch.skipping import lookout
from . import auto, preemption
from .script_end import ScriptEnd

PIPE_FILE, STACKS_FILE, BUSY_PEER_FILE = "pipe", "stacks", "busy-peer"
# A child of the first release fails on a key that it doesn't know, so only the second file gains new ones.
OPTIONS_FILES = {
    "options.json": ("step_timeout", "startup_timeout", "require_device", "tpu_type", "ignore"),
    "more_options.json": ("model_dir", "stop_on_nan", "substitute_versions", "learns_deadlines", "rollback_on_nan"),
}


def connect(folder: str) -> None:
    """Guard this process, and keep the supervisor informed."""
    options: dict[str, Any] = {}
    for name, keys in OPTIONS_FILES.items():
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, name)) as file:
            options.update((key, value) for key, value in json.load(file).items() if key in keys)
    stacks.serve_dumps(stacks.PARENT_SIGNAL, os.path.join(folder, STACKS_FILE))
    link = _Link(os.path.join(folder, PIPE_FILE), ScriptEnd(folder))
    sys.excepthook = link.on_uncaught
    reports.supervised_dir = options.pop("model_dir", None)  # Each estimator keeps a folder of its own.
    heartbeat.busy_peer_file = os.path.join(folder, BUSY_PEER_FILE)
    auto.install(Options(grace=None, **options))  # The supervisor is the last resort.
    heartbeat.report_lifecycle(pipe=output_pipe())
    heartbeat.subscribers.append(link.send)
    _follow_orders(os.path.join(folder, ORDERS_FILE), options.get("stop_on_nan", False))
    lookout.start()


def _follow_orders(file: str, checks_loss: bool) -> None:
    """The file exists only if the supervisor asks for saves."""
    hold_term = None
    if os.path.exists(file):
        from ..watch import extra_saves

        extra_saves.follower = extra_saves.Follower(file)
        if extra_saves.follower.orders.hold_term:
            hold_term = extra_saves.follower.hold_term
    if os.path.exists(file) or checks_loss:
        auto.control_saves()
    preemption.follow_term_handlers(hold_term)


def output_pipe() -> int | None:
    """The inode of this process's standard output, if that is a pipe."""
    with contextlib.suppress(OSError):
        output = os.fstat(1)
        return output.st_ino if stat.S_ISFIFO(output.st_mode) else None
    return None


class _Link:
    def __init__(self, pipe: str, end: ScriptEnd) -> None:
        self._end = end
        self._pipe, self._excepthook, self._first_pid = pipe, sys.excepthook, os.getpid()

    def on_uncaught(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._excepthook(kind, error, traceback)
        self._end.send_error()

    def send(self, beat: Heartbeat) -> None:
        if beat.pid != self._first_pid and not beat.liveness.activity:  # A forked copy reports only if it trains.
            return
        # Opened each time, since a script may close descriptors that it doesn't know.
        with contextlib.suppress(OSError):
            pipe = os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(pipe, beat.encode())
            finally:
                os.close(pipe)

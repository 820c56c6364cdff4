"""The child's end of the channel to the supervisor: a folder with the options, a named pipe and a file for stacks.

The two ends may be different releases, in different environments.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
from typing import Any

from ..base import heartbeat, stacks
from ..base.messages import Heartbeat
from ..model_dir import reports
from ..watch.options import Options
from ..watch.save_plan import ORDERS_FILE
from ..watch.skipping import skip_detector
from . import auto, preemption
from .script_end import ScriptEnd

PIPE_FILE = "pipe"
STACKS_FILE = "stacks"
BUSY_PEER_FILE = "busy-peer"
# A child of the first release fails on a key that it doesn't know, so only the second file gains new ones.
OPTIONS_FILES = {
    "options.json": ("step_timeout", "startup_timeout", "require_device", "tpu_type", "ignore"),
    "more_options.json": ("model_dir", "stop_on_nan", "substitute_versions", "learns_deadlines", "rollback_on_nan"),
}


def connect(folder: str) -> None:
    """Guard this process, and keep the supervisor informed. This runs before the script's first line."""
    options = _read_options(folder)
    stacks.serve_dumps(stacks.PARENT_SIGNAL, os.path.join(folder, STACKS_FILE))
    ScriptEnd(folder).install_hooks()
    # The supervisor's model folder is no option of the watchdogs, since each estimator keeps a folder of its own.
    reports.supervised_dir = options.pop("model_dir", None)
    heartbeat.busy_peer_file = os.path.join(folder, BUSY_PEER_FILE)
    auto.install(Options(grace=None, **options))  # No grace: the supervisor ends a process that cannot raise.
    heartbeat.report_lifecycle(pipe=output_pipe())
    heartbeat.subscribers.append(_HeartbeatPipe(os.path.join(folder, PIPE_FILE)).send)

    orders_file = os.path.join(folder, ORDERS_FILE)
    if os.path.exists(orders_file):  # The supervisor asks for saves.
        _follow_orders(orders_file)
    else:
        if options.get("stop_on_nan"):
            auto.install_save_controls()
        preemption.wrap_term_handlers()
    skip_detector.start()


def output_pipe() -> int | None:
    """The inode of this process's standard output, if that is a pipe."""
    with contextlib.suppress(OSError):
        output = os.fstat(1)
        if stat.S_ISFIFO(output.st_mode):
            return output.st_ino
    return None


def _read_options(folder: str) -> dict[str, Any]:
    """An older supervisor may leave out a file, and a newer one may add keys."""
    options = {}
    for name, known_keys in OPTIONS_FILES.items():
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, name)) as file:
            for key, value in json.load(file).items():
                if key in known_keys:
                    options[key] = value
    return options


def _follow_orders(orders_file: str) -> None:
    """Make the saves that the supervisor asks for. With `--save-on-notice`, hold back SIGTERM until one is made."""
    from ..watch import extra_saves

    follower = extra_saves.start_following(orders_file)
    try_to_hold = follower.try_to_hold_term if follower.orders.hold_term else None
    auto.install_save_controls()
    preemption.wrap_term_handlers(try_to_hold)


class _HeartbeatPipe:
    """Writes heartbeats to the supervisor's named pipe. It never blocks, and never raises."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._original_pid = os.getpid()

    def send(self, beat: Heartbeat) -> None:
        is_forked = beat.pid != self._original_pid
        if is_forked and not beat.liveness.activity:  # A forked copy reports only if it trains.
            return
        # The pipe is opened each time, since a script may close descriptors that it doesn't know.
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, beat.encode())
            finally:
                os.close(descriptor)

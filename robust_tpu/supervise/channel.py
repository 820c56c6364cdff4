"""The supervisor's end of the channel to the Python processes of one attempt. `child.link` is the other end."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import re
import shutil
import tempfile
from pathlib import Path

from ..base import arguments, stacks
from ..base.messages import Decoder, Heartbeat
from ..base.process_tree import is_alive
from ..child.link import BUSY_PEER_FILE, OPTIONS_FILES, PIPE_FILE, STACKS_FILE
from ..child.script_end import RELEASE_FILE
from ..watch.options import Options
from ..watch.save_plan import ORDERS_FILE, Orders

_FOLDER_PREFIX = "robust-tpu-"
_READ_BYTES = 1 << 20


class Channel:
    """A temporary folder, with a named pipe for the heartbeats and small files for what the supervisor has to say.

    The folder goes first on the command's PYTHONPATH. Its `sitecustomize.py`, a copy of `startup.py`, connects each
    Python that the command starts.
    """

    def __init__(self, options: Options) -> None:
        self.folder = Path(os.devnull)
        try:
            self._create(options)
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            tmpdir = os.environ.get("TMPDIR", "/tmp")
            rule = f"the supervisor cannot write its few small files there ({error.strerror})"
            arguments.refuse("TMPDIR", tmpdir, rule, "Free some space, or name another folder.")
        self._decoder = Decoder()
        self._sent_orders: Orders | None = None

    def _create(self, options: Options) -> None:
        self.folder = Path(os.path.abspath(tempfile.mkdtemp(prefix=_FOLDER_PREFIX)))
        startup_code = pkgutil.get_data(__name__, "startup.py") or b""
        (self.folder / "sitecustomize.py").write_bytes(startup_code)
        for name, keys in OPTIONS_FILES.items():
            values = {key: getattr(options, key) for key in keys}
            (self.folder / name).write_text(json.dumps(values))
        (self.folder / STACKS_FILE).touch()
        os.mkfifo(self.folder / PIPE_FILE)
        # The pipe is opened for writing too, so that it does not reach its end when a Python exits.
        self._pipe = os.open(self.folder / PIPE_FILE, os.O_RDWR | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._pipe)
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self) -> dict[str, str]:
        """The variables that make a Python connect."""
        paths = [str(self.folder)]
        if os.environ.get("PYTHONPATH"):
            paths.append(os.environ["PYTHONPATH"])
        return {"PYTHONPATH": os.pathsep.join(paths)}

    def read(self) -> list[Heartbeat]:
        """The heartbeats that have come since the last call."""
        try:
            received = os.read(self._pipe, _READ_BYTES)
        except BlockingIOError:
            return []
        return self._decoder.feed(received)

    def read_stacks(self, pid: int) -> stacks.Stacks:
        return stacks.request_dump(pid, stacks.PARENT_SIGNAL, str(self.folder / STACKS_FILE))

    def why_unguarded(self, pid: int) -> str | None:
        """The reason, if that process is a Python that cannot import robust_tpu."""
        try:
            note = (self.folder / f"unguarded-{pid}").read_text(errors="replace")
        except FileNotFoundError:
            return None
        return note.strip() or None

    def release(self, pid: int) -> None:
        """Ask a process whose script has ended to wait no longer for its threads and exit handlers."""
        with contextlib.suppress(OSError):
            (self.folder / RELEASE_FILE.format(pid=pid)).touch()

    def send_orders(self, orders: Orders) -> None:
        """Tell the processes when to save."""
        if orders == self._sent_orders:
            return
        staged = self.folder / f"new-{ORDERS_FILE}"
        with contextlib.suppress(OSError):
            staged.write_bytes(orders.encode())
            staged.replace(self.folder / ORDERS_FILE)
            self._sent_orders = orders

    def set_busy_peer(self, is_busy: bool) -> None:
        """Tell the watchdogs whether another host is busy, which puts off a step's deadline."""
        file = self.folder / BUSY_PEER_FILE
        with contextlib.suppress(OSError):
            if is_busy:
                file.touch()
            else:
                file.unlink()


def attempt_started_at(model_dir: str) -> float | None:
    """When a supervisor on this machine began its current attempt in that model folder, if any supervisor has."""
    for options_file in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*/more_options.json"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            options = json.loads(options_file.read_text())
            if options["model_dir"].rstrip("/") != model_dir.rstrip("/"):
                continue
            # Opening the pipe raises an OSError unless its reader, the supervisor, is alive.
            pipe = os.open(options_file.with_name(PIPE_FILE), os.O_WRONLY | os.O_NONBLOCK)
            os.close(pipe)
            return options_file.stat().st_mtime
    return None


def is_connected(beat: Heartbeat) -> bool:
    """Whether the Python that sent the heartbeat still runs."""
    # After `exec` a process lives on, but no longer catches the signal that asks for its stacks.
    if not beat.lifecycle.held_by and _lacks_handler(beat.pid, stacks.PARENT_SIGNAL):
        return False
    return is_alive(beat.pid)


def _lacks_handler(pid: int, signal_number: int) -> bool:
    """Whether the process is known not to catch that signal. Only Linux tells."""
    try:
        process_status = Path(f"/proc/{pid}/status").read_text("latin-1")
    except OSError:
        return False
    match = re.search(r"SigCgt:\s*(\w+)", process_status)
    if match is None:
        return False
    caught_signals = int(match[1], 16)
    signal_bit = 1 << (signal_number - 1)
    return not caught_signals & signal_bit

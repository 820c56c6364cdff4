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

_PREFIX = "robust-tpu-"


class Channel:
    def __init__(self, options: Options) -> None:
        self.folder = Path(os.devnull)
        try:
            self._open(options)
        except OSError as error:
            shutil.rmtree(self.folder, ignore_errors=True)
            rule = f"the supervisor cannot write its few small files there ({error.strerror})"
            arguments.refuse(
                "TMPDIR", os.environ.get("TMPDIR", "/tmp"), rule, "Free some space, or name another folder."
            )
        self._decoder = Decoder()
        self._orders: Orders | None = None

    def _open(self, options: Options) -> None:
        self.folder = Path(os.path.abspath(tempfile.mkdtemp(prefix=_PREFIX)))
        (self.folder / "sitecustomize.py").write_bytes(pkgutil.get_data(__name__, "startup.py") or b"")
        for name, keys in OPTIONS_FILES.items():
            (self.folder / name).write_text(json.dumps({key: getattr(options, key) for key in keys}))
        (self.folder / STACKS_FILE).touch()
        os.mkfifo(self.folder / PIPE_FILE)
        self._pipe = os.open(self.folder / PIPE_FILE, os.O_RDWR | os.O_NONBLOCK)  # As a writer too: it never ends.

    def close(self) -> None:
        os.close(self._pipe)
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self) -> dict[str, str]:
        """The variables that make a Python connect."""
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))}

    def read(self) -> list[Heartbeat]:
        """The messages that have come since the last call."""
        with contextlib.suppress(BlockingIOError):
            return self._decoder.feed(os.read(self._pipe, 1 << 20))
        return []

    def why_unguarded(self, pid: int) -> str | None:
        """The reason, if that process is a Python that cannot import robust_tpu."""
        try:
            return (self.folder / f"unguarded-{pid}").read_text(errors="replace").strip() or None
        except FileNotFoundError:
            return None

    def release(self, pid: int) -> None:
        """Ask a process whose script has ended to wait no longer for its threads and exit handlers."""
        with contextlib.suppress(OSError):
            (self.folder / RELEASE_FILE.format(pid=pid)).touch()

    def give(self, orders: Orders) -> None:
        """A Python follows orders only if there are some when it starts."""
        if orders == self._orders:
            return
        staged = self.folder / f"new-{ORDERS_FILE}"
        with contextlib.suppress(OSError):
            staged.write_bytes(orders.encode())
            staged.replace(self.folder / ORDERS_FILE)
            self._orders = orders

    def show_busy_peer(self, is_busy: bool) -> None:
        file = self.folder / BUSY_PEER_FILE
        with contextlib.suppress(OSError):
            if is_busy:
                file.touch()
            else:
                file.unlink()

    def read_stacks(self, pid: int) -> stacks.Stacks:
        return stacks.request_dump(pid, stacks.PARENT_SIGNAL, str(self.folder / STACKS_FILE))


def started_for(model_dir: str) -> float | None:
    """When a supervisor on this machine began its current attempt in that folder, if one has."""
    for options in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/more_options.json"):
        with contextlib.suppress(OSError, KeyError, ValueError):  # Opening the pipe fails unless its reader is alive.
            if json.loads(options.read_text())["model_dir"].rstrip("/") == model_dir.rstrip("/"):
                os.close(os.open(options.with_name(PIPE_FILE), os.O_WRONLY | os.O_NONBLOCK))
                return options.stat().st_mtime
    return None


def is_connected(beat: Heartbeat) -> bool:
    """Whether the sender still runs. After `exec` its process lives on, but no longer catches our signal."""
    with contextlib.suppress(OSError):  # Linux only.
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{beat.pid}/status").read_text("latin-1"))
        if caught and not beat.lifecycle.held_by and not int(caught[0], 16) >> (stacks.PARENT_SIGNAL - 1) & 1:
            return False
    return is_alive(beat.pid)

"""The supervisor's end of the channel to the Python processes of one attempt. `link` is the other end."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from .link import OPTIONS_FILE, PIPE_FILE, STACKS_FILE, STACKS_SIGNAL, Status

_STACKS_SECONDS = 2.0


class Channel:
    def __init__(self, guard_options: dict[str, Any]) -> None:
        self.folder = Path(os.path.abspath(tempfile.mkdtemp(prefix="robust-tpu-")))
        (self.folder / "sitecustomize.py").write_bytes(pkgutil.get_data(__name__, "startup.py") or b"")
        (self.folder / OPTIONS_FILE).write_text(json.dumps(guard_options))
        (self.folder / STACKS_FILE).touch()
        os.mkfifo(self.folder / PIPE_FILE)
        self._pipe = os.open(self.folder / PIPE_FILE, os.O_RDWR | os.O_NONBLOCK)  # As a writer too: it never ends.
        self._unread = b""

    def close(self) -> None:
        os.close(self._pipe)
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self) -> dict[str, str]:
        """The variables that make a Python connect."""
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))}

    def read(self) -> list[Status]:
        """The messages that have come since the last call."""
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._pipe, 1 << 20)
        *lines, self._unread = self._unread.split(b"\n")
        statuses = []
        for line in filter(None, lines):
            with contextlib.suppress(ValueError):  # A full pipe may have taken only a part.
                statuses.append(Status(**{key: v for key, v in json.loads(line).items() if key in Status._fields}))
        return statuses

    def why_unguarded(self, pid: int) -> str | None:
        """The reason, if that process is a Python that cannot import robust_tpu."""
        try:
            return (self.folder / f"unguarded-{pid}").read_text(errors="replace").strip() or None
        except FileNotFoundError:
            return None

    def stacks(self, pid: int) -> str:
        """The stacks of a connected process, even if it is stopped or holds the GIL. Empty if it gives none."""
        with contextlib.suppress(OSError), open(self.folder / STACKS_FILE, errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, STACKS_SIGNAL)
            with contextlib.suppress(ProcessLookupError):  # The first signal may have woken it, and it has ended.
                os.kill(pid, signal.SIGCONT)
            text = ""
            deadline = time.monotonic() + _STACKS_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.1)
                more = file.read()
                if text and not more:
                    break
                text += more
            return text
        return ""

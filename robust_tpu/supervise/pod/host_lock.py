"""The lock that lets one supervisor on a machine be a given host of a given folder's pod."""

from __future__ import annotations

import fcntl
import hashlib
import os
import socket
import tempfile

from ...base import storage
from ...model_dir import status


class HostLock:
    """The command inherits it, so it is free only once a supervisor and all that it has started are gone."""

    def __init__(self, model_dir: str, host: int) -> None:
        folder = model_dir.rstrip("/") if storage.is_remote(model_dir) else os.path.realpath(model_dir)
        self._name = f"robust_tpu-{os.getuid()}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}-{host}.lock"
        self._descriptor: int | None = None
        self._machine: str | None = None

    def take(self) -> str | None:
        """Gives an id that each holder of this lock gets, or None while another process has it."""
        if self._machine is None:
            try:
                self._machine = self._lock()
            except BlockingIOError:
                return None
            except OSError:  # Then an earlier supervisor is judged by its status alone.
                self._machine = status.new_id()
        return self._machine

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _lock(self) -> str:
        if self._descriptor is None:
            path = os.path.join(tempfile.gettempdir(), self._name)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.set_inheritable(self._descriptor, True)
        if not os.fstat(self._descriptor).st_size:
            os.write(self._descriptor, status.new_id().encode())
        return f"{socket.gethostname()} {os.pread(self._descriptor, 64, 0).decode(errors='replace')}"

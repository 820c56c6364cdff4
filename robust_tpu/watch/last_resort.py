"""Ends the process when a StallError cannot. One sentinel process serves all of its watchdogs."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import socket
import subprocess
import sys
import tempfile

from ..base import stacks
from ..base.messages import Heartbeat
from ..base.output import log_later
from ..base.process_tree import python_command, signals_blocked
from ..errors import EXIT_STALLED

_SIGEV_THREAD = 2


class _AsyncRead(ctypes.Structure):
    """Linux's `struct aiocb`, as far as its `sigevent`."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("descriptor", "operation", "priority")),
        *((name, ctypes.c_void_p) for name in ("buffer", "size", "argument")),
        *((name, ctypes.c_int) for name in ("signal", "notify")),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 256),
    )


def _open_exit_trigger() -> int:
    """An eventfd, a write to which makes the C library call `_exit(75)`. No Python runs, so a held GIL cannot stop it.

    A signal could not choose the exit code, and cannot kill a container's process 1.
    """
    libc = ctypes.CDLL("librt.so.1")  # It holds aio_read before glibc 2.34, and leads to the rest of libc.
    libc.malloc.restype = ctypes.c_void_p
    memory = libc.malloc(ctypes.sizeof(_AsyncRead) + 8)  # Never freed: the read outlives the interpreter.
    trigger, exit_now = libc.eventfd(0, os.O_CLOEXEC), ctypes.cast(libc._exit, ctypes.c_void_p)
    if trigger < 0:  # A read that fails would call `_exit` too.
        raise OSError("no eventfd can be opened")
    read = _AsyncRead(trigger, 0, 0, memory + ctypes.sizeof(_AsyncRead), 8, EXIT_STALLED, 0, _SIGEV_THREAD, exit_now)
    ctypes.memmove(memory, ctypes.byref(read), ctypes.sizeof(read))
    libc.aio_read(ctypes.c_void_p(memory))
    return trigger


class _LastResort:
    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._descriptors: list[int] = []  # The file for stack dumps and, on Linux, the exit trigger.
        self._child: int | None = None  # The sentinel, if it is this process's child.
        self._failed = False

    def send(self, beat: Heartbeat | None) -> None:
        """Have the process ended unless another call comes within its `seconds_left`. None cancels that."""
        if self._socket is not None:
            try:
                self._socket.send((beat or Heartbeat(0)).encode(), getattr(socket, "MSG_NOSIGNAL", 0))
            except BlockingIOError:
                pass
            except OSError:  # Someone has killed the sentinel.
                self._close()
        if beat is None and self._child is not None:
            self._close()
        if beat is not None and self._socket is None and not self._failed:
            try:
                self._start(beat)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                self._failed = True
                log_later(logging.WARNING, "cannot end a hang in native code in this process: %s", error)

    def forget(self) -> None:
        """A forked child needs a sentinel of its own."""
        self._descriptors, self._child = [], None
        self._close()

    def _start(self, beat: Heartbeat) -> None:
        if not self._descriptors:
            with tempfile.TemporaryFile() as dumps:
                stacks.serve_dumps(stacks.SENTINEL_SIGNAL, os.dup(dumps.fileno()))
                self._descriptors = [os.dup(dumps.fileno())]
            self._descriptors += [_open_exit_trigger()] if sys.platform == "linux" else []
        ours, theirs = socket.socketpair()
        with theirs, signals_blocked():
            ours.send(beat.encode())
            ours.setblocking(False)
            command = python_command(f"{__package__}.sentinel", *self._descriptors, flags=["-I", "-S"])
            pid = subprocess.check_output(
                command, stdin=theirs.fileno(), pass_fds=self._descriptors, start_new_session=True
            )
        self._socket = ours
        with contextlib.suppress(ChildProcessError):  # It is an orphan, and only process 1 or a subreaper adopts it.
            os.waitpid(int(pid), os.WNOHANG)
            self._child = int(pid)

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.close()
            if self._child is not None:
                os.waitpid(self._child, 0)
        self._socket = self._child = None


last_resort = _LastResort()
os.register_at_fork(after_in_child=last_resort.forget)

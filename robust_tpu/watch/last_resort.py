"""Ends the process when a StallError cannot. One sentinel process, which runs `sentinel.py`, serves all watchdogs."""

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

_SIGEV_THREAD = 2  # Notify by calling a function on a new thread.
_EVENTFD_BYTES = 8
_DISARM = Heartbeat(0)  # It has no phase, and so no deadline.


class _AsyncRead(ctypes.Structure):
    """Linux's `struct aiocb`, as far as its `sigevent`."""

    _fields_ = (
        ("descriptor", ctypes.c_int),
        ("operation", ctypes.c_int),
        ("priority", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("size", ctypes.c_void_p),
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 256),
    )


def _open_exit_trigger() -> int:
    """An eventfd, a write to which makes the C library call `_exit(75)`. No Python runs, so a held GIL cannot stop it.

    It works by an asynchronous read whose completion callback is `_exit`. A signal could not choose the exit code, and
    cannot kill a container's process 1.
    """
    libc = ctypes.CDLL("librt.so.1")  # It holds aio_read before glibc 2.34, and leads to the rest of libc.
    libc.malloc.restype = ctypes.c_void_p
    request_size = ctypes.sizeof(_AsyncRead)
    # For the request and, after it, the buffer. Never freed: the read outlives the interpreter.
    memory = libc.malloc(request_size + _EVENTFD_BYTES)

    trigger = libc.eventfd(0, os.O_CLOEXEC)
    if trigger < 0:  # A read that fails would call `_exit` too.
        raise OSError("no eventfd can be opened")
    request = _AsyncRead(
        descriptor=trigger,
        buffer=memory + request_size,
        size=_EVENTFD_BYTES,
        notify=_SIGEV_THREAD,
        function=ctypes.cast(libc._exit, ctypes.c_void_p),
        argument=EXIT_STALLED,
    )
    ctypes.memmove(memory, ctypes.byref(request), request_size)
    libc.aio_read(ctypes.c_void_p(memory))
    return trigger


class _LastResort:
    """This process's end of the connection to its sentinel, which it starts when needed."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._descriptors: list[int] = []  # For the sentinel: the file for stack dumps and, on Linux, the exit trigger.
        self._child_pid: int | None = None  # The sentinel's, if it is a child of this process.
        self._has_failed_to_start = False

    def send(self, beat: Heartbeat | None) -> None:
        """Have the process ended unless another call comes within the beat's `seconds_left`. None cancels that."""
        if beat is None:
            self._send_if_connected(_DISARM)
            if self._child_pid is not None:  # The script may wait for all of its children.
                self._disconnect()
            return

        self._send_if_connected(beat)
        if self._socket is None and not self._has_failed_to_start:
            try:
                self._start_sentinel(beat)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                self._has_failed_to_start = True
                log_later(logging.WARNING, "cannot end a hang in native code in this process: %s", error)

    def reset_after_fork(self) -> None:
        """A forked child needs a sentinel of its own."""
        self._descriptors = []
        self._child_pid = None
        self._disconnect()

    def _send_if_connected(self, beat: Heartbeat) -> None:
        if self._socket is None:
            return
        try:
            self._socket.send(beat.encode(), getattr(socket, "MSG_NOSIGNAL", 0))
        except BlockingIOError:  # The sentinel is behind. A later heartbeat makes up for this one.
            pass
        except OSError:  # Someone has killed the sentinel.
            self._disconnect()

    def _start_sentinel(self, first_beat: Heartbeat) -> None:
        if not self._descriptors:
            self._open_descriptors()
        our_end, sentinels_end = socket.socketpair()
        with sentinels_end, signals_blocked():
            our_end.send(first_beat.encode())
            our_end.setblocking(False)
            command = python_command(f"{__package__}.sentinel", *self._descriptors, flags=["-I", "-S"])
            output = subprocess.check_output(
                command, stdin=sentinels_end.fileno(), pass_fds=self._descriptors, start_new_session=True
            )
        self._socket = our_end

        # The sentinel is an orphan. It is a child of this process only if that is process 1 or a subreaper.
        pid = int(output)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
            self._child_pid = pid

    def _open_descriptors(self) -> None:
        with tempfile.TemporaryFile() as dumps:
            stacks.serve_dumps(stacks.SENTINEL_SIGNAL, os.dup(dumps.fileno()))
            self._descriptors = [os.dup(dumps.fileno())]
        if sys.platform == "linux":
            self._descriptors.append(_open_exit_trigger())

    def _disconnect(self) -> None:
        """Close the socket, which ends the sentinel."""
        with contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.close()
            if self._child_pid is not None:
                os.waitpid(self._child_pid, 0)
        self._socket = None
        self._child_pid = None


last_resort = _LastResort()
os.register_at_fork(after_in_child=last_resort.reset_after_fork)

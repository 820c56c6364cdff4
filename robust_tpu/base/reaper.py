"""The process between a ProcessTree's owner and its command, which ensures that the command leaves no orphan.

It adopts every descendant whose parent ends, and kills them all when its socket closes, as it does however the
owner ends. It is run by its path with its signals blocked, and imports nothing of the package. Messages are lines of
JSON.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10.0
_BROADCAST_SECONDS = 0.5  # Slurm signals a job's processes one after another.


def main(owner: socket.socket) -> None:
    owner.set_inheritable(False)
    messages = owner.makefile("rb")
    order = json.loads(messages.readline())
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    prepare = functools.partial(_prepare_command, order["blocked_signals"])
    try:
        command = subprocess.Popen(order["command"], env=order["env"], close_fds=False, preexec_fn=prepare)
    except OSError as error:
        _tell(owner, error=error.strerror)
        return
    _tell(owner, pid=command.pid)

    waiter = threading.Thread(target=_reap, args=(owner, command.pid), daemon=True)
    waiter.start()
    with contextlib.suppress(OSError):
        for line in messages:
            _forward(**json.loads(line))

    # The socket has closed.
    _kill_all(waiter, command.pid)
    if order["scratch"]:
        shutil.rmtree(order["scratch"], ignore_errors=True)


def _forward(number: int, target: int) -> None:
    """Pass a signal on, unless Slurm has sent it to every process: a second one may interrupt the command's save."""
    if "SLURM_JOB_ID" in os.environ and signal.sigtimedwait([number], _BROADCAST_SECONDS):
        return
    with contextlib.suppress(OSError):
        os.kill(target, number)


def _prepare_command(blocked_signals: list[int]) -> None:
    """Runs in the command's process, before the command."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # In case this process is killed together with the owner.


def _reap(owner: socket.socket, command_pid: int) -> None:
    """Collect children until there are none, and report the command's end."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == command_pid:
                _tell(owner, code=_exit_code(status))


def _exit_code(wait_status: int) -> int:
    """Negative for a signal, as `subprocess` gives it."""
    if os.WIFSIGNALED(wait_status):
        return -os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


def _kill_all(waiter: threading.Thread, group: int) -> None:
    """Kill descendants until `waiter` has reaped the last."""
    if sys.platform != "linux":  # Orphans are not adopted there, but most stay in the command's group.
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_SECONDS
    while waiter.is_alive() and time.monotonic() < deadline:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        waiter.join(0.05)


def _tell(owner: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        owner.sendall(f"{json.dumps(message)}\n".encode())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        unused = ctypes.c_ulong(0)
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), unused, unused, unused)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))

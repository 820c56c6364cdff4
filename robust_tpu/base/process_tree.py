"""A command with all its descendants."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from typing import Any, Callable, Iterator, Mapping, Sequence

import psutil

from ..units import format_seconds
from . import arguments
from .deadline import Deadline, wait_until
from .output import log

_REAPER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "reaper.py")
# What schedulers send before a time limit, often to every process of the job.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)


class ProcessTree:
    """Starts `command` in a session of its own, under a reaper. `env` is added to the environment.

    Nothing of the tree outlives `close` or this process, and neither does the folder `scratch`.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], scratch: str | None = None) -> None:
        self._socket, reapers_end = socket.socketpair()
        with reapers_end, signals_blocked() as blocked_before:
            reaper = [sys.executable, _REAPER, str(reapers_end.fileno())]
            reapers_end.set_inheritable(True)
            # Inherited descriptors stay open, for arguments such as the shell's <(...).
            self._reaper = subprocess.Popen(reaper, close_fds=False, start_new_session=True)
        self._messages = self._socket.makefile("rb", buffering=0)
        self._code: int | None = None
        self._send(command=list(command), env={**os.environ, **env}, scratch=scratch, blocked_signals=blocked_before)
        answer = self._receive()
        self.pid: int = answer.get("pid", 0)
        if not self.pid:
            self.close()
            rule = f"cannot be started: {answer.get('error', 'its reaper process ended')}"
            arguments.refuse("command", command[0], rule, "Name a program, as in: python train.py")

    def wait(self, seconds: float | None) -> int | None:
        """The command's exit code, negative for a signal, or None if it still runs after `seconds`."""
        if self._code is None and select.select([self._socket], [], [], seconds)[0]:
            self._code = self._receive().get("code")
            if self._code is None:  # Someone killed the reaper.
                self.signal_group(signal.SIGKILL)
                self._code = -signal.SIGKILL
        return self._code

    def members(self) -> list[psutil.Process]:
        """The processes that are still alive."""
        with contextlib.suppress(psutil.Error):
            return [process for process in psutil.Process(self._reaper.pid).children(True) if is_alive(process.pid)]
        return []

    def usage(self) -> tuple[float, list[int], int]:
        """The processes' seconds of CPU, the ids of those that a signal has stopped, and their bytes of memory."""
        seconds, stopped, memory = 0.0, [], 0
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
                if process.status() == psutil.STATUS_STOPPED:
                    stopped.append(process.pid)
        return seconds, stopped, memory

    def forward(self, number: int, to_group: bool) -> None:
        """Pass on a signal that this process has got, unless the command has got it from the same sender."""
        with contextlib.suppress(OSError):
            self._send(number=number, target=-self.pid if to_group else self.pid)

    def signal_group(self, number: int) -> None:
        """Signal the command's process group, as a terminal would."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    def signal_all(self, number: int) -> None:
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def wait_for_all(self, seconds: float, hurry: Callable[[], bool] = bool, only_group: bool = False) -> bool:
        """Whether every process, or each one in the command's group, ends within `seconds` and before `hurry()`."""

        def have_ended() -> bool:
            return not any(not only_group or _group_of(process) == self.pid for process in self.members())

        return wait_until(lambda: hurry() or have_ended(), seconds) and have_ended()

    def end(self, exit_timeout: float, hurry: Callable[[], bool] = bool) -> None:
        """Send TERM to every process, and KILL to those that are left after `exit_timeout` seconds."""
        self.terminate()
        self.kill_after(Deadline(exit_timeout), hurry)

    def terminate(self) -> None:
        self.signal_all(signal.SIGTERM)
        self.signal_all(signal.SIGCONT)

    def kill_after(self, grace: Deadline, hurry: Callable[[], bool] = bool) -> None:
        if not self.wait_for_all(grace.left, hurry):
            log.warning("Killing the processes that TERM did not end within %s.", format_seconds(grace.timeout))
            self.signal_all(signal.SIGKILL)

    def close(self) -> None:
        """Kill whatever is left."""
        self._messages.close()
        self._socket.close()
        self._reaper.wait()

    def _send(self, **message: object) -> None:
        self._socket.sendall(f"{json.dumps(message)}\n".encode())

    def _receive(self) -> dict[str, Any]:
        with contextlib.suppress(ConnectionError):
            return json.loads(self._messages.readline() or "{}")
        return {}


@contextlib.contextmanager
def signals_blocked() -> Iterator[list[int]]:
    """A helper process that is started in here survives signals that are sent to every process, except for KILL.

    Yields the signals that were blocked before.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, set(signal.Signals) - {signal.SIGTSTP})
    try:
        yield list(before)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def python_command(module: str, *args: Any, flags: Sequence[str] = ()) -> list[str]:
    """The command that calls `module.main(*args)` in a new Python with this one's path."""
    path = [*map(str, sys.path), os.path.dirname(os.path.dirname(os.path.dirname(_REAPER)))]
    code = f"import json, sys; sys.path[:], args = json.loads(sys.argv.pop()); from {module} import main; main(*args)"
    return [sys.executable, *flags, "-c", code, json.dumps([path, args])]


def _group_of(process: psutil.Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(process.pid)
    return None


def is_alive(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False

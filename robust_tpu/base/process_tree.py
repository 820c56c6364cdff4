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
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import psutil

from ..units import format_seconds
from . import arguments
from .deadline import Deadline, wait_until
from .output import log

_THIS_FOLDER = os.path.dirname(os.path.abspath(__file__))
_REAPER = os.path.join(_THIS_FOLDER, "reaper.py")
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(_THIS_FOLDER))
# What schedulers send before a time limit, often to every process of the job.
WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)


class Usage(NamedTuple):
    """What the living processes of a tree use."""

    cpu_seconds: float
    stopped_pids: list[int]  # The processes that a signal has stopped.
    memory_bytes: int


def _never() -> bool:
    return False


class ProcessTree:
    """Starts `command` in a session of its own, under `reaper.py`. `env` is added to the environment.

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
        self._exit_code: int | None = None

        self._send(command=list(command), env={**os.environ, **env}, scratch=scratch, blocked_signals=blocked_before)
        answer = self._receive()
        self.pid: int = answer.get("pid", 0)
        if not self.pid:
            self.close()
            rule = f"cannot be started: {answer.get('error', 'its reaper process ended')}"
            arguments.refuse("command", command[0], rule, "Name a program, as in: python train.py")

    def wait(self, seconds: float | None) -> int | None:
        """The command's exit code, negative for a signal, or None if it still runs after `seconds`."""
        if self._exit_code is not None:
            return self._exit_code
        readable, _, _ = select.select([self._socket], [], [], seconds)
        if readable:
            self._exit_code = self._receive().get("code")
            if self._exit_code is None:  # Someone killed the reaper.
                self.signal_group(signal.SIGKILL)
                self._exit_code = -signal.SIGKILL
        return self._exit_code

    def members(self) -> list[psutil.Process]:
        """The processes that are still alive."""
        try:
            descendants = psutil.Process(self._reaper.pid).children(recursive=True)
        except psutil.Error:
            return []
        return [process for process in descendants if is_alive(process.pid)]

    def usage(self) -> Usage:
        cpu_seconds = 0.0
        stopped_pids = []
        memory_bytes = 0
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])  # User and system time, and those of ended children.
                memory_bytes += process.memory_info().rss
                if process.status() == psutil.STATUS_STOPPED:
                    stopped_pids.append(process.pid)
        return Usage(cpu_seconds, stopped_pids, memory_bytes)

    def forward(self, number: int, to_group: bool) -> None:
        """Pass on a signal that this process has got, unless the command has got it from the same sender."""
        target = -self.pid if to_group else self.pid  # As `os.kill` takes it.
        with contextlib.suppress(OSError):
            self._send(number=number, target=target)

    def signal_group(self, number: int) -> None:
        """Signal the command's process group, as a terminal would."""
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    def signal_all(self, number: int) -> None:
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def wait_for_all(self, seconds: float, hurry: Callable[[], bool] = _never, only_group: bool = False) -> bool:
        """Whether every process, or each one in the command's group, ends within `seconds` and before `hurry()`."""

        def have_ended() -> bool:
            if only_group:
                return all(_group_of(process) != self.pid for process in self.members())
            return not self.members()

        return wait_until(lambda: hurry() or have_ended(), seconds) and have_ended()

    def end(self, exit_timeout: float, hurry: Callable[[], bool] = _never) -> None:
        """Send TERM to every process, and KILL to those that are left after `exit_timeout` seconds."""
        self.terminate()
        self.kill_after(Deadline(exit_timeout), hurry)

    def terminate(self) -> None:
        """Send TERM to every process, and wake any that is stopped."""
        self.signal_all(signal.SIGTERM)
        self.signal_all(signal.SIGCONT)

    def kill_after(self, grace: Deadline, hurry: Callable[[], bool] = _never) -> None:
        """Send KILL to the processes that are left when `grace` expires, or as soon as `hurry()`."""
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
        """The reaper's next message. Empty if the reaper has ended."""
        try:
            line = self._messages.readline()
        except ConnectionError:
            return {}
        return json.loads(line or "{}")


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
    path = [*map(str, sys.path), _PACKAGE_PARENT]
    code = f"import json, sys; sys.path[:], args = json.loads(sys.argv.pop()); from {module} import main; main(*args)"
    return [sys.executable, *flags, "-c", code, json.dumps([path, args])]


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def is_alive(pid: int) -> bool:
    """A process whose main thread has ended looks like a zombie, but is alive while it has other threads."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False

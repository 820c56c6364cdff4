"""The I/O that the pod's protocol asks for.

The protocol does no I/O itself: its generators yield these actions, and are sent the results. The supervisor carries
the actions out, and so does the simulator. File names are relative to the status folder.
"""

from __future__ import annotations

from typing import Any, Generator, NamedTuple, Sequence, TypeVar, Union

from .pod_status import Verdict

T = TypeVar("T")


class TakeHostLock(NamedTuple):
    """Take and keep this host's lock on this machine. Returns the machine's id, or None if another process has it."""


class ListFiles(NamedTuple):
    """Returns, for each file's name, a value that changes with each write."""


class ReadFiles(NamedTuple):
    """Returns the content of each file, or None for a missing file."""

    names: Sequence[str]


class ReplaceFile(NamedTuple):
    """Write a file if it still holds `old`, and return whether it did. After an error, the write may still land."""

    name: str
    old: bytes | None
    new: bytes


class TouchFile(NamedTuple):
    """Write an empty file."""

    name: str


class Wait(NamedTuple):
    """Let the time of one poll pass."""


class Run(NamedTuple):
    """Run the command once, and keep this host's status up to date meanwhile."""


class Decide(NamedTuple):
    """Returns the verdict, completed with whether and when to restart. Only the leader is asked."""

    verdict: Verdict


class LogAttempt(NamedTuple):
    """Log this host's attempt, if it has made one that is not logged yet."""

    verdict: Verdict


class BackOff(NamedTuple):
    """Sleep before a restart."""

    seconds: float


class RecreateTpu(NamedTuple):
    """Recreate the TPU, if the user has asked for that. Only the leader is asked."""


class RunBeforeRestart(NamedTuple):
    """Run the user's --before-restart command."""


class PrepareRound(NamedTuple):
    """Wait for the TPU, and repair the checkpoints. Only the leader is asked."""


# Requests go to a file system. The error of a request is raised in the generator that yielded it.
Request = Union[TakeHostLock, ListFiles, ReadFiles, ReplaceFile, TouchFile]
Action = Union[Request, Wait, Run, Decide, LogAttempt, BackOff, RecreateTpu, RunBeforeRestart, PrepareRound]
Steps = Generator[Action, Any, T]  # A part of the protocol, which yields actions and returns a T.

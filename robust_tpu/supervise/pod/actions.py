"""What the pod's protocol asks for. It does no I/O: its generators yield these, and are sent the results.

The supervisor carries them out, and so does the simulator. File names are relative to the status folder.
"""

from __future__ import annotations

from typing import Any, Generator, NamedTuple, Sequence, TypeVar, Union

from .culprit import Verdict

T = TypeVar("T")


class Lock(NamedTuple):
    """Take this host's lock on this machine, for good. Gives the machine's id, or None while another has the lock."""


class List(NamedTuple):
    """Gives, for each file's name, a value that changes with each write."""


class Read(NamedTuple):
    """Gives the content of each file, or None for one that is missing."""

    names: Sequence[str]


class Replace(NamedTuple):
    """Write a file if it still holds `old`. Gives whether it did. After an error, the write may yet land."""

    name: str
    old: bytes | None
    new: bytes


class Touch(NamedTuple):
    """Write an empty file."""

    name: str


class Wait(NamedTuple):
    """Let the time of one poll pass."""


class Run(NamedTuple):
    """Run the command once, and keep this host's status up to date meanwhile."""


class Decide(NamedTuple):
    """Gives the verdict, with whether and when to restart. Only the leader is asked."""

    verdict: Verdict


class Conclude(NamedTuple):
    """Log this host's attempt, if it has made one that is not logged yet."""

    verdict: Verdict


class BackOff(NamedTuple):
    seconds: float


class BringBack(NamedTuple):
    """Recreate the TPU. Only the leader is asked."""


class BeforeRestart(NamedTuple):
    """Run the user's command."""


class Prepare(NamedTuple):
    """Wait for the TPU, and repair the checkpoints. Only the leader is asked."""


# The error of a request is raised where it was yielded.
Request = Union[Lock, List, Read, Replace, Touch]
Action = Union[Request, Wait, Run, Decide, Conclude, BackOff, BringBack, BeforeRestart, Prepare]
Steps = Generator[Action, Any, T]

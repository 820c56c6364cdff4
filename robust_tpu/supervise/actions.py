"""What the judge can decide."""

from __future__ import annotations

from typing import NamedTuple, Union

from .outcomes import Ending


class Wait(NamedTuple):
    """Nothing is due."""


class Look(NamedTuple):
    """List the model folder now. A large one is polled rarely."""


class ReadStacks(NamedTuple):
    """Read those of every Python that is running."""


class Release(NamedTuple):
    """Ask a process whose script has ended to wait no longer for its threads and exit handlers."""

    pid: int


class Kill(NamedTuple):
    """Kill one process, so that the shell script around it goes on."""

    pid: int


Action = Union[Ending, Wait, Look, ReadStacks, Release, Kill]

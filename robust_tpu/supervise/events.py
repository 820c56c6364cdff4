"""The events that can happen during an attempt, and the actions that the judge can ask for.

`sources.py` finds the events, and `AttemptState.apply` takes them in. `AttemptRunner` carries out the actions.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from ..base.messages import Heartbeat
from ..base.stacks import Stacks
from ..model_dir.folder import Change
from ..model_dir.status import HostStatus
from .save_agreement import Agreement


class Started(NamedTuple):
    """The command has been started."""

    pid: int


class Disconnected(NamedTuple):
    """A Python that sent heartbeats has ended, or replaced itself with another program."""

    pid: int


class Unguarded(NamedTuple):
    """The command is a Python that cannot import robust_tpu."""

    reason: str


class Exited(NamedTuple):
    """The command has exited."""

    code: int  # Negative for a signal.
    has_oom_kill: bool = False  # Linux has just killed a process for lack of memory.


class Signalled(NamedTuple):
    """The supervisor got a signal that ends the run."""

    number: int


class TpuLost(NamedTuple):
    """The Cloud TPU that the command uses is gone."""

    cause: str


class Usage(NamedTuple):
    """What the kernel says of the command's processes, about once a second."""

    cpu_seconds: float  # The total so far.
    stopped: Sequence[int] = ()  # The ids of the processes that a signal has stopped.
    memory: int = 0  # Bytes.
    free_memory: int | None = None


class DiskSpace(NamedTuple):
    """The space for a model folder that is on a disk, in bytes."""

    free: int
    checkpoint: int  # The size of the latest checkpoint.


class PodView(NamedTuple):
    """What an attempt needs to know of the other hosts. The defaults describe a job on a single host."""

    has_ended: bool = False  # Another host's attempt has ended, so this host's must end too.
    is_busy: bool = False  # Another host compiles, saves or evaluates, so this host's step may have to wait.
    one_has_finished: bool = False
    is_running: bool = False  # Another host's script has yet to end.
    is_replaced: bool = False  # Another supervisor has taken this host's place.
    saves: Agreement = Agreement()


class TrainerStatus(NamedTuple):
    """What an evaluator's supervisor has read of the trainer, the job that saves the checkpoints."""

    gave_up: str | None = None  # The reason, if the trainer has given up.
    is_recent: bool = False  # A trainer that gave up before this attempt may be about to be started again.


class FolderListed(NamedTuple):
    """The answer to ListFolder. It follows any Change that the listing has found."""

    cpu_seconds: float  # The total of all the command's processes so far.
    is_writing: bool = False  # A process has a file open in the folder that may be a checkpoint.
    error: str | None = None  # Why the folder cannot be read.


class StacksRead(NamedTuple):
    """The answer to ReadStacks."""

    by_process: dict[int, Stacks]


class Released(NamedTuple):
    """The answer to Release: the process has been asked to exit."""

    pid: int


Event = Union[
    Heartbeat,
    Change,  # Of the files in the model folder.
    HostStatus,  # Of a command that does its training on another machine.
    Started,
    Disconnected,
    Unguarded,
    Exited,
    Signalled,
    TpuLost,
    Usage,
    DiskSpace,
    PodView,
    TrainerStatus,
    FolderListed,
    StacksRead,
    Released,
]


class Wait(NamedTuple):
    """Do nothing until the next events."""


class ListFolder(NamedTuple):
    """List the model folder now. A large folder is polled rarely, so its last listing may be old."""


class ReadStacks(NamedTuple):
    """Read the stacks of every Python that is running."""


class Release(NamedTuple):
    """Ask a process whose script has ended to wait no longer for its threads and exit handlers."""

    pid: int


class Kill(NamedTuple):
    """Kill one process, so that the shell script around it goes on."""

    pid: int


Action = Union[Wait, ListFolder, ReadStacks, Release, Kill]

"""All that can happen during an attempt. `sources.py` finds these, and `AttemptState.apply` takes them in."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union

from ..base.messages import Heartbeat
from ..base.stacks import Stacks
from ..model_dir.folder import Change
from ..model_dir.status import HostStatus
from .save_agreement import Agreement


class PodView(NamedTuple):
    """What an attempt needs to know of the other hosts. The defaults are those of a single host."""

    has_ended: bool = False  # Another host's attempt has ended, so this one must.
    is_busy: bool = False  # Another host compiles, saves or evaluates, so this one's step may have to wait.
    one_has_finished: bool = False
    is_running: bool = False  # Another host's script has yet to end.
    is_replaced: bool = False  # Another supervisor has taken this host's place.
    saves: Agreement = Agreement()


class TrainerStatus(NamedTuple):
    """What an evaluator's supervisor has read of the job that saves the checkpoints."""

    gave_up: str | None  # Why, if it has.
    is_recent: bool  # If not, it did so before this attempt, and may be about to be started again.


class Started(NamedTuple):
    pid: int


class Disconnected(NamedTuple):
    """A Python that sent heartbeats has ended, or replaced itself with another program."""

    pid: int


class Unguarded(NamedTuple):
    """The command is a Python that cannot import robust_tpu."""

    reason: str


class Exited(NamedTuple):
    code: int  # Negative for a signal.
    has_oom_kill: bool = False  # Linux has just killed a process for lack of memory.


class Signalled(NamedTuple):
    """The supervisor got a signal that ends the run."""

    number: int


class TpuLost(NamedTuple):
    cause: str


class Looked(NamedTuple):
    """The model folder has just been listed, because the judge asked for that."""

    cpu_seconds: float  # Those of all the command's processes, so far.
    is_writing: bool = False  # One of them has a file open in the folder that may be a checkpoint.
    error: str | None = None  # Why the folder cannot be read.


class Usage(NamedTuple):
    """What the kernel says of the command's processes, about once a second."""

    cpu_seconds: float  # So far.
    stopped: Sequence[int] = ()  # Their ids.
    memory: int = 0  # Bytes.
    free_memory: int | None = None


class DiskSpace(NamedTuple):
    """That of a model folder on a disk, in bytes."""

    free: int
    checkpoint: int  # The size of the latest.


class StacksRead(NamedTuple):
    by_process: dict[int, Stacks]


class Released(NamedTuple):
    """A lingering process has been asked to exit."""

    pid: int


# A HostStatus is that of a command on another machine.
Event = Union[
    Heartbeat,
    Change,
    HostStatus,
    PodView,
    TrainerStatus,
    Started,
    Disconnected,
    Unguarded,
    Exited,
    Signalled,
    TpuLost,
    Looked,
    Usage,
    DiskSpace,
    StacksRead,
    Released,
]

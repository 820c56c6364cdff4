"""What a process tells its supervisor or its sentinel, and the line of JSON that carries it.

Each heartbeat holds the sender's entire state, so a lost one does no harm. The two ends may be different releases:
a later one may add keys to the line, and may change none.
"""

from __future__ import annotations

import contextlib
import enum
import json
import re
from typing import Any, Mapping, NamedTuple, Sequence, TypeVar

from . import causes, error_texts

R = TypeVar("R", bound=NamedTuple)
C = TypeVar("C", bound="Code")
FORMAT_VERSION = 1


class Code(str, enum.Enum):
    """An enum that is stored and printed as its value."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def known(cls: type[C], value: object) -> C | None:
        """The member with this value. None for a value that only a later release knows."""
        for code in cls:
            if code == value:
                return code
        return None


class ErrorKind(Code):
    """What an error says about trying again."""

    TRANSIENT = "transient"
    BAD_DATA = "bad data"
    BAD_CONFIG = "bad config"
    UNCLASSIFIED = "unclassified"
    NO_TRAINER = "no trainer"  # An evaluator's trainer has given up.


class Meeting(Code):
    """A call that returns only once every host has made it, other than a step."""

    SAVE = "save"
    BARRIER = "barrier"


class Occupation(Code):
    """What a step's thread is doing."""

    INPUT = "input"
    DEVICES = "devices"
    HOST = "host"


class Resource(Code):
    """What a process can run out of."""

    HOST_MEMORY = "host memory"
    DEVICE_MEMORY = "device memory"
    DISK = "disk"


class PhaseKind(Code):
    """What a phase is for, whatever its name."""

    STARTUP = "startup"
    FIRST_STEP = "first step"
    STEP = "step"
    INPUT = "input"
    COMPILATION = "compilation"
    SAVING = "saving"
    OTHER_WORK = "other work"  # Evaluation, and the script's own work.
    UNKNOWN = "unknown"

    @classmethod
    def from_name(cls, phase: str) -> PhaseKind:
        """Guess the kind from a phase's name, which may be the user's. The kind labels time, and sets no deadline."""
        for pattern, kind in _PHASE_NAMES:
            if pattern.search(phase):
                return kind
        return cls.UNKNOWN


_PHASE_NAMES = [
    (re.compile("^step$"), PhaseKind.STEP),
    (re.compile("^input$"), PhaseKind.INPUT),
    (re.compile("^first step$"), PhaseKind.FIRST_STEP),
    (re.compile("^(startup|session creation|recovery)$"), PhaseKind.STARTUP),
    (re.compile("checkpoint|sav(e|ing)"), PhaseKind.SAVING),
    (re.compile("compil"), PhaseKind.COMPILATION),
    (re.compile("eval|valid|^(script|end|close|run)$"), PhaseKind.OTHER_WORK),
]


class Liveness(NamedTuple):
    """How the work is going, by the armed watchdog that is nearest to its deadline."""

    phase: str | None = None  # None if no watchdog is armed.
    phase_kind: PhaseKind | None = None
    paused: bool = False  # The watchdog's clock is stopped while the script runs code of its own.
    seconds_left: float = 0.0  # Negative past the deadline.
    idle: float = 0.0
    deadline: float = 0.0
    step_deadline: float | None = None  # The deadline of a plain step, whatever the phase.
    step: int | None = None
    first_step: int | None = None
    step_is_inferred: bool = False  # `step` is an optimizer's count, which a script may resume without.
    calls: int | None = None  # Made by the step loop so far. They give a rate where there is no step number.
    activity: int = 0  # Grows several times a second while a deadline runs, or a preparation or scan advances.
    stall: str | None = None  # The cause and phase of a stall whose error has yet to be raised.
    cause: str | None = None  # The code of the latest stall.
    stalls: int = 0  # How many stalls there have been in a row, at one step.
    input_share: float | None = None  # The wait for input, as a share of the steps' time so far, if it is measured.
    wait_share: float | None = None  # The wait for devices or other hosts, as a share of the recent steps' time.
    occupation: str | None = None  # What a step that has gone on for a while is doing.
    compilations: int = 0  # The most that one function has had.
    learns: bool = False  # The step timeout is "auto", so the supervisor may end the job sooner.
    cleaning_up: bool = False  # A stall's error is held up in a `with` or a `finally`.
    report_dir: str | None = None  # Where the sentinel saves its report.

    @property
    def has_deadline(self) -> bool:
        """Whether a watchdog's deadline runs. If none does, the supervisor's applies."""
        return self.phase is not None and not self.paused

    @property
    def is_stepping(self) -> bool:
        return self.phase_kind in (PhaseKind.STEP, PhaseKind.INPUT)


class Failure(NamedTuple):
    """An error, classified in the process that had the exception."""

    error: str  # Its type and message, in a line.
    kind: ErrorKind | None = None
    place: str | None = None  # Its type, and where it was raised.
    exit_code: int | None = None  # Set if it has a code of its own.
    cause: str | None = None  # Set if it is a stall.
    lost_peer: bool = False  # It only follows from the loss of another host.
    from_runtime: bool = False  # The devices' runtime raised it.
    meeting: str | None = None  # The kind of meeting in which it was raised.
    source: str | None = None  # The file and the line of the user's code.
    exhausted: str | None = None  # The resource that ran out.
    is_nan: bool = False  # The framework has found a NaN by itself.
    paths: Sequence[str] = ()  # The files in the supervisor's folder that it may be about.


class Lifecycle(NamedTuple):
    """What the script is for, and how far it is from its end."""

    pipe: int | None = None  # The inode of standard output, if that is a pipe.
    evaluator: bool = False  # It has waited for a checkpoint in the supervisor's folder.
    waiting: bool = False  # It waits for a checkpoint from another job.
    relative_steps: bool = False  # It calls train(steps=N), so a restart would add N more steps.
    trained: bool = False  # Training has finished, and has not begun again.
    loss: str | None = None  # Which value is checked for NaN.
    first_batch: Sequence[int] | None = None  # Digests of the first batch's arrays.
    batch_may_recur: bool | None = None  # The first batch may rightly come again right after a checkpoint.
    unsaved: str | None = None  # Why the latest checkpoint that it began is not complete.
    notice: str | None = None  # A preemption notice.
    handles_term: bool | None = None  # Whether the script has set a handler. Earlier releases do not say.
    held_by: str | None = None  # Set once the script has ended: what may be keeping the process alive.
    status: int | None = None  # The script's exit status, if that is known by then.


class Losses(NamedTuple):
    """The losses that have been checked so far."""

    finite: int = 0  # How many were not NaN.
    finite_step: int | None = None  # The step of the last of those.
    value: float | None = None  # Its value.
    is_nan: bool = False  # There was a NaN, and no finite loss has followed it.
    nan_step: int | None = None


class Saving(NamedTuple):
    """The state of a process that follows the supervisor's orders to save. Times are seconds."""

    step: int | None = None  # The latest step at which the trainer could have saved.
    rate: float | None = None  # Steps a second, without the saves.
    gap: float | None = None  # From one chance to save to the next.
    cost: float | None = None  # For how long an extra save holds up the steps.
    own_interval: float | None = None  # The training time between two of the script's own saves.
    processes: int = 1  # How many train together, by their framework's count.
    limit: str | None = None  # Why it cannot save at every step.
    vote: tuple[int, bool] | None = None  # The number of the latest plan that was proposed, and whether it can keep it.
    holds_term: bool = False  # It has got TERM, and has kept that from the script.
    last_save: int | None = None  # The step of the save for a notice, once that is complete.


class Heartbeat(NamedTuple):
    """The entire state of one process."""

    pid: int
    liveness: Liveness = Liveness()
    lifecycle: Lifecycle = Lifecycle()
    failure: Failure | None = None  # The uncaught error.
    # A failure that the exit code will not show: a stall of the automatic watch, which the script may catch, or the
    # death of the thread that trained. It is withdrawn if training goes on.
    setback: Failure | None = None
    losses: Losses = Losses()
    saving: Saving | None = None

    def encode(self) -> bytes:
        """A line of JSON. It begins with a line end too, since a full pipe may have cut the line before."""
        fields = {"version": FORMAT_VERSION, "pid": self.pid, **self.liveness._asdict(), **self.lifecycle._asdict()}
        if self.failure is not None:
            fields.update(self.failure._asdict())
        if self.setback is not None:
            fields["setback"] = self.setback._asdict()
        if self.losses != Losses():
            fields["losses"] = self.losses._asdict()
        if self.saving is not None:
            fields["saving"] = self.saving._asdict()
        fields = {name: value for name, value in fields.items() if value is not None}
        return f"\n{json.dumps(fields, ensure_ascii=False)}\n".encode(errors="backslashreplace")


class Decoder:
    """Turns the bytes of a stream back into heartbeats."""

    def __init__(self) -> None:
        self._partial_line = b""

    def feed(self, received: bytes) -> list[Heartbeat]:
        """The heartbeats that these bytes complete. A line that was cut short is dropped."""
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        beats = []
        for line in lines:
            if not line:
                continue
            with contextlib.suppress(ValueError):
                beats.append(_decode_heartbeat(json.loads(line)))
        return beats


def from_fields(record_type: type[R], fields: Mapping[str, Any]) -> R:
    """A NamedTuple from stored or received fields. Keys that it lacks, such as a later release's, are ignored."""
    known = {name: value for name, value in fields.items() if name in record_type._fields}
    return record_type(**known)  # type: ignore[call-overload]


def _decode_heartbeat(fields: dict[str, Any]) -> Heartbeat:
    saving = from_fields(Saving, fields["saving"]) if "saving" in fields else None
    return Heartbeat(
        pid=fields["pid"],
        liveness=_decode_liveness(fields),
        lifecycle=from_fields(Lifecycle, fields),
        failure=_decode_failure(fields),
        setback=_decode_failure(fields.get("setback") or {}),
        losses=from_fields(Losses, fields.get("losses", {})),
        saving=saving,
    )


def _decode_liveness(fields: dict[str, Any]) -> Liveness:
    liveness = from_fields(Liveness, fields)
    if liveness.phase is None:
        return liveness
    kind = PhaseKind.known(liveness.phase_kind) or PhaseKind.from_name(liveness.phase)
    return liveness._replace(phase_kind=kind)


def _decode_failure(fields: dict[str, Any]) -> Failure | None:
    if fields.get("error") is None:
        return None
    failure = from_fields(Failure, fields)
    failure = failure._replace(kind=ErrorKind.known(failure.kind), paths=tuple(failure.paths))
    if "lost_peer" not in fields:  # Earlier releases sent only the text.
        failure = failure._replace(lost_peer=error_texts.LOST_PEER.search(failure.error) is not None)
    if failure.cause is None and failure.error.startswith(causes.WORKER.text):  # The first release sent no cause.
        failure = failure._replace(cause=causes.WORKER.code)
    return failure

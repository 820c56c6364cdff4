"""The record of an attempt, and the log in the model folder that keeps these records."""

from __future__ import annotations

import dataclasses
import json
import re
import socket
from typing import Any, Dict, Mapping, Sequence

from ..base import arguments, storage
from ..base.messages import Code

FORMAT_VERSION = 1
LOG_FILE = "robust_tpu_attempts.jsonl"
LOG_FILES = re.compile(r"robust_tpu_attempts(\.host-\d+)?\.jsonl")  # Each host of a pod has its own.
Record = Dict[str, Any]  # An Attempt as it is stored.


class Outcome(Code):
    FINISHED = "finished"
    FAILED = "failed"
    STALLED = "stalled"
    PREEMPTED = "preempted"
    BAD_CONFIG = "bad config"
    BAD_DATA = "bad data"
    INTERRUPTED = "interrupted"


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One run of the command, as the log keeps it. Durations are seconds, and `started_at` is a Unix time."""

    number: int
    outcome: str
    cause: str
    exit_code: int
    advanced: bool  # Whether the files show a new, complete checkpoint.
    from_step: int | None
    to_step: int | None
    last_step: int | None  # The last step that was reported. `from_step` and `to_step` are of checkpoints.
    started_at: float
    waited_seconds: float  # Before it started: backing off, and bringing the TPU back.
    seconds: float
    kept_seconds: float
    run: str = ""  # Which supervisor made it.
    job: str = ""
    final: bool = False  # The job ended with it, so a later supervisor starts with a new budget.
    error_kind: str | None = None  # None for a bare exit code or a signal.
    error_place: str | None = None
    error_source: str | None = None  # The file and the line.
    gave_up: str | None = None  # Why no restart followed.
    first_step: int | None = None
    steps_made: int | None = None  # From its first step to its last.
    idle_seconds: float = 0.0  # From its last new step, or without steps its last checkpoint, to its end.
    step_fell: bool = False  # Its count began again, as in a new fold or trial.
    step_is_inferred: bool = False  # From an optimizer or TensorBoard, whose count a resume may not restore.
    began_anew: bool = False  # It did not resume from the job's checkpoint.
    series: str | None = None  # The series of checkpoints that is known to be the job's own.
    higher_checkpoint: bool = False  # Whether its new checkpoint is of a later step, epoch, save or trial.
    overwrote: bool = False  # It saved a number that the series had reached before.
    evaluator: bool = False
    stalls_survived: int = 0
    trained: bool = False
    relative_steps: bool = False
    ended_early: bool = False  # At a learned deadline, which does not count as a failure.
    outlasted_deadline: bool = False  # A healthy wait was longer than its learned deadline.
    waits: dict[str, tuple[int, float]] = dataclasses.field(default_factory=dict)  # By kind: how many, and the longest.
    save_seconds: float | None = None  # For how long an extra save held up the steps.
    own_save_interval: float | None = None
    saved_on_notice: int | None = None  # The step that was saved on a preemption notice.
    suspicion: dict[str, Any] | None = None  # What speaks against its checkpoints.
    rollback: dict[str, Any] | None = None  # What was done about the suspicion.
    loss: float | None = None
    compilations: int = 0  # The most times that one function was compiled.
    first_batch: Sequence[int] = ()  # Digests of the batch's arrays.
    batch_may_recur: bool = False  # The first batch may rightly come again right after a checkpoint.
    shortages: dict[str, str] = dataclasses.field(default_factory=dict)  # By code, the evidence.
    round: int = 0  # On a pod, the same for all hosts.
    host: int = 0
    host_count: int = 1
    culprit: int | None = None
    culprit_steps: tuple[int, int] | None = None  # The culprit's first and last step.
    relays: str | None = None  # The run on another machine whose steps it followed.
    split: dict[str, float] = dataclasses.field(default_factory=dict)  # Seconds, by what they went into.
    spans: list[tuple[str, float]] = dataclasses.field(default_factory=list)  # `split` in order, and coarser.
    unmeasured: Sequence[str] = ()  # The kinds of time that could not be told apart from the steps.
    course: dict[str, Any] = dataclasses.field(default_factory=dict)  # The step over time.

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Attempt:
        """Fields that a later release has added are ignored."""
        return arguments.collect(cls, record)

    @classmethod
    def blank(cls) -> Attempt:
        """Placeholders for the required fields, from which to build an attempt that is only partly known."""
        return cls(
            number=0,
            outcome="",
            cause="",
            exit_code=0,
            advanced=False,
            from_step=None,
            to_step=None,
            last_step=None,
            started_at=0.0,
            waited_seconds=0.0,
            seconds=0.0,
            kept_seconds=0.0,
        )

    @property
    def lost_seconds(self) -> float:
        return self.waited_seconds + self.seconds - self.kept_seconds

    @property
    def steps_gained(self) -> int | None:
        if self.to_step is None:
            return None
        if not self.advanced:
            return 0
        return max(self.to_step - (self.from_step or 0), 0)

    def to_record(self) -> Record:
        record = {
            "version": FORMAT_VERSION,
            "hostname": socket.gethostname(),
            **vars(self),
            "steps_gained": self.steps_gained,
            "lost_seconds": self.lost_seconds,
        }
        for name, value in record.items():
            if isinstance(value, float):
                record[name] = round(value, 3)
        return record


def append(model_dir: str, attempt: Attempt) -> None:
    path = storage.join(model_dir, log_file(attempt.host, attempt.host_count))
    storage.append_line(path, json.dumps(attempt.to_record()).encode())


def parse(content: bytes) -> list[Record]:
    """The records in a log, without any line that is incomplete. Raises a ConfigError for a newer format."""
    records = []
    for line in content.splitlines():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if not isinstance(record, dict):
            continue
        arguments.format_version("a log of attempts", record.get("version"), FORMAT_VERSION)
        if "outcome" in record:
            records.append(record)
    return records


def log_file(host: int, host_count: int) -> str:
    if host_count == 1:
        return LOG_FILE
    return f"robust_tpu_attempts.host-{host}.jsonl"


def describe(attempt: Attempt) -> str:
    if attempt.cause:
        return f"{attempt.outcome}: {attempt.cause}"
    return attempt.outcome

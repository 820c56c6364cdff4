"""Where the time went: the log of attempts, and the table at the end of a run."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import socket
from typing import Any, Sequence

from ..base import storage
from ..base.failures import shorten
from ..units import format_seconds

FORMAT_VERSION = 1
LOG_FILE = "robust_tpu_attempts.jsonl"
LOG_FILES = re.compile(r"robust_tpu_attempts(\.host-\d+)?\.jsonl")  # Each host of a pod has its own.
_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One run of the command, as the log keeps it. Durations are seconds, and `started_at` is a Unix time."""

    number: int
    outcome: str
    cause: str
    exit_code: int
    advanced: bool  # Whether it left a new, complete checkpoint, and resumed from the one before.
    from_step: int | None
    to_step: int | None
    last_step: int | None  # The last step that a heartbeat reported.
    started_at: float
    waited_seconds: float  # Before it started: backing off, and bringing the TPU back.
    seconds: float
    kept_seconds: float
    error_kind: str | None = None  # None for a bare exit code or a signal.
    error_place: str | None = None
    steps_made: int | None = None  # From its first heartbeat to its last.
    higher_checkpoint: bool = False  # Whether its new checkpoint has a higher number: of a step, an epoch or a save.
    trained: bool = False
    relative_steps: bool = False
    host: int = 0
    host_count: int = 1
    culprit: int | None = None
    relays: str | None = None  # The run on another machine whose steps it followed.
    split: dict[str, float] = dataclasses.field(default_factory=dict)  # Seconds, by what they went into.
    spans: list[tuple[str, float]] = dataclasses.field(default_factory=list)  # The same in order, and coarser.

    @property
    def lost_seconds(self) -> float:
        return self.waited_seconds + self.seconds - self.kept_seconds

    @property
    def steps_gained(self) -> int | None:
        if self.to_step is None:
            return None
        return max(self.to_step - (self.from_step or 0), 0) if self.advanced else 0


def append(model_dir: str, run: str, attempt: Attempt) -> None:
    record = {"version": FORMAT_VERSION, "run": run, "hostname": socket.gethostname(), **dataclasses.asdict(attempt)}
    record.update(steps_gained=attempt.steps_gained, lost_seconds=attempt.lost_seconds)
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in record.items()}
    storage.append_line(storage.join(model_dir, _log_file(attempt)), json.dumps(rounded).encode())


def read(path: str) -> list[dict[str, Any]]:
    """The complete lines of a log."""
    records = []
    for line in storage.read_bytes(path).splitlines():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "outcome" in record]


def _log_file(attempt: Attempt) -> str:
    return LOG_FILE if attempt.host_count == 1 else LOG_FILE.replace(".", f".host-{attempt.host}.")


def table(attempts: Sequence[Attempt], wall_seconds: float) -> str:
    lines = [f"{'attempt':>7}  {'steps gained':>12}  {'time lost':>12}  cause"]
    if len(attempts) > _ROWS:
        lines.append(f"{'...':>7}  the first {len(attempts) - _ROWS} are in {_log_file(attempts[0])}")
    for attempt in attempts[-_ROWS:]:
        gained = "-" if attempt.steps_gained is None else f"{attempt.steps_gained:,}"
        cause = shorten(describe(attempt), 84)
        lines.append(f"{attempt.number:>7}  {gained:>12}  {format_seconds(attempt.lost_seconds):>12}  {cause}")
    kept = sum(attempt.kept_seconds for attempt in attempts)
    lines.append(f"{kept / wall_seconds:.0%} of {format_seconds(wall_seconds)} went into steps that were kept.")
    return "\n".join(lines)


def describe(attempt: Attempt) -> str:
    return f"{attempt.outcome}: {attempt.cause}" if attempt.cause else attempt.outcome

"""What mixtures of text and of records share: the schedule, the epochs that it needs, and the fingerprint."""

from __future__ import annotations

import json
import logging
from typing import Any, Generic, NamedTuple, Sequence, TypeVar

from ...base.output import log
from ...base.progress import Reporter
from ...errors import ConfigError, CorpusError, Problem
from .. import fingerprint
from ..batches import Batches, Share
from . import schedule
from .schedule import Phase, Schedule

Source = TypeVar("Source", bound=Batches)


class Use(NamedTuple):
    """Of one source, in all steps."""

    rows: int
    epochs: float  # On average over the rows.
    needed_epochs: int  # By the row that is furthest ahead.


class MixedBatches(Batches, Generic[Source]):
    """All steps make one epoch. `names` tell the sources apart in messages."""

    epochs = 1

    def __init__(
        self, sources: Sequence[Source], names: Sequence[str], phases: Sequence[Phase], steps: int, progress: str
    ) -> None:
        self._sources = sources
        self._names = names
        self._phases = phases
        self._steps = steps
        self._progress = progress
        self._schedules: dict[tuple[int, int], Schedule] = {}

    @property
    def is_shuffled(self) -> bool:
        return any(source.is_shuffled for source in self._sources)

    @property
    def length_argument(self) -> tuple[str, int]:
        return "steps", self._steps

    def per_epoch(self, share: Share) -> int:
        return self.schedule(share).steps

    def schedule(self, share: Share) -> Schedule:
        """The first call for a global batch reports what each source gives, and refuses one that would run out."""
        shape = share.global_rows, share.num_steps
        if shape not in self._schedules:
            made = Schedule(self._phases, len(self._sources), self._steps, share.global_rows)
            uses = [self._use(number, made, share) for number in range(len(self._sources))]
            self._require_enough(uses)
            self._report(uses)
            self._schedules[shape] = made
        return self._schedules[shape]

    def fingerprint(self, share: Share) -> str:
        """Weights, and sources that have had none yet, may change for the steps that are still to come."""
        parts: dict[str, Any] = {}
        first_steps: dict[str, int] = {}
        for phase in self._phases:
            shares = {f"source {number}": share for number, share in phase.shares.items()}
            parts[f"weights from step {phase.start}"] = shares
            for name in (f"weights from step {phase.start}", *shares):
                first_steps.setdefault(name, phase.start)
        for number, source in enumerate(self._sources):
            if f"source {number}" in first_steps:
                parts[f"source {number}"] = json.loads(source.fingerprint(share))
        return fingerprint.make(mixture=f"version {schedule.VERSION}", **parts, first_steps=first_steps)

    def _use(self, number: int, made: Schedule, share: Share) -> Use:
        used = made.used(number, self._steps)
        if not used.any():
            return Use(0, 0.0, 0)
        try:
            per_epoch = self._sources[number].per_epoch(share)
        except CorpusError as error:
            raise CorpusError(f"sources[{number}], {self._names[number]}: {error}") from None
        return Use(int(used.sum()), float(used.mean()) / per_epoch, -(-int(used.max()) // per_epoch))

    def _require_enough(self, uses: Sequence[Use]) -> None:
        problems = []
        for number, (source, use) in enumerate(zip(self._sources, uses)):
            if use.needed_epochs > source.epochs:
                rule = f"{self._names[number]} would run out: {self._steps:,} steps read it {use.epochs:,.2f} times"
                fix = f"Give it epochs={use.needed_epochs}, or lower its weight or the steps."
                problems.append(Problem("bad-argument", f"sources[{number}].epochs", source.epochs, rule, fix))
        if problems:
            raise ConfigError(problems)

    def _report(self, uses: Sequence[Use]) -> None:
        total = sum(use.rows for use in uses)
        lines = [
            f"source {number}, {name}: {use.rows:,} rows ({use.rows / total:.1%}), {use.epochs:,.2f} epochs"
            for number, (name, use) in enumerate(zip(self._names, uses))
        ]
        if log.isEnabledFor(logging.INFO):
            log.info("A mixture of %d steps:\n  %s", self._steps, "\n  ".join(lines))
            return
        with Reporter("mixture", style=self._progress) as reporter, reporter.meter.count("planning", "steps"):
            for line in lines:
                reporter.meter.note(line)

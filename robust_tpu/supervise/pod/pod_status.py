"""The content of `pod.json`, which the pod's leader writes and every host reads.

A *round* is one attempt that all hosts make together, and ends in a `Verdict`. A *run* is the rounds from the start of
a command until the pod finishes or gives up. A *rerun* is a run of a command that has run in the folder before.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, Sequence

from ...base import arguments
from ...base.failures import printable
from ...errors import EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus

GATHERING = "gathering"  # The leader waits until the hosts are ready to start.
RUNNING = "running"
ENDING = "ending"  # The hosts stop their commands, and report how those ended.
RECOVERING = "recovering"  # The verdict is to restart, so the next round follows.
DONE = "done"  # The verdict is final.
STAGES = (GATHERING, RUNNING, ENDING, RECOVERING, DONE)  # In the order in which a round goes through them.

MAX_REMEMBERED = 8  # How many of a folder's earlier commands and runs a status keeps.


class Position(NamedTuple):
    """How far a pod has come. Positions compare in order of time, and a pod's position only grows."""

    round: int
    stage_index: int

    @classmethod
    def at(cls, round: int, stage: str) -> Position:
        return cls(round, STAGES.index(stage))


@dataclass(frozen=True)
class Verdict:
    """How a round ended. The leader adds the fields from `restart` on."""

    outcome: str = Outcome.FINISHED
    exit_code: int = 0
    host: int | None = None  # The culprit.
    what: str = ""  # What the culprit did, as in "is waiting for input at step 24".
    step: int | None = None
    first_step: int | None = None
    error_kind: str | None = None
    error_place: str | None = None
    restart: bool = False
    delay: float = 0.0
    reason: str = ""  # Why no restart follows.
    error_source: str | None = None
    is_early: bool = False  # The round ended at a learned deadline.
    suspicion: dict[str, Any] | None = None
    rollback: dict[str, Any] | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Verdict:
        """Fields that a later release has added are ignored."""
        return arguments.collect(cls, stored)

    def cause(self, on_host: int | None = None) -> str:
        """The cause in words, as the host `on_host` should report it."""
        what = printable(self.what)
        if self.host is None:
            return what
        if on_host in (None, self.host):
            return f"host {self.host} {what}"
        return f"waiting for host {self.host}, which {what}"


_MISSED = Verdict(Outcome.PREEMPTED, EXIT_STALLED, what="the pod went on without this host", restart=True)
_ABANDONED = Verdict(Outcome.PREEMPTED, EXIT_STALLED, what="the pod fell silent, and another has taken its place")


@dataclass(frozen=True)
class PodStatus:
    """A stored format: later releases may add fields, and change none."""

    host_count: int
    run: str = field(default_factory=status.new_id)
    leader: int = 0
    serial: int = 0  # Grows with each write.
    round: int = 1  # Counted on from one run in a folder to the next.
    stage: str = GATHERING
    verdict: dict[str, Any] | None = None  # The latest verdict.
    busy: int | None = None  # A host that the others may have to wait for.
    finished: int | None = None  # A host whose script has ended.
    all_finished: bool = False
    slow: tuple[int, str] | None = None  # A slow host, and the evidence.
    missing: int | None = None  # A host that has not shown up.
    saves: dict[str, Any] | None = None  # The round's agreement on extra saves.
    restarts: int = 0
    restarted_jobs: Sequence[str] = ()  # Some of the commands that `restarts` counts the restarts of.
    is_rerun: bool = False  # The host that began this run has run its command in the folder before.
    endings: Sequence[tuple[int, dict[str, Any]]] = ()  # The last round and the verdict of each earlier run.

    @property
    def position(self) -> Position:
        return Position.at(self.round, self.stage)

    @property
    def is_pending_rerun(self) -> bool:
        """Whether this is a rerun that has yet to start.

        It may never start: a launcher may have retried a single host. So until it starts, a rerun keeps the id and the
        verdict of the run before.
        """
        has_final_verdict = self.verdict is not None and not self.verdict["restart"]
        return self.stage == GATHERING and has_final_verdict

    def is_led_between_attempts(self, host: HostStatus) -> bool:
        """Whether `host` leads the pod in the host's own round, and no command should be running."""
        return self.leader == host.host and self.round == host.round and self.stage in (GATHERING, ENDING)

    def final_verdict(self, round: int) -> Verdict | None:
        """The last verdict of the run to which `round` belongs, or None while that run goes on."""
        for last_round, verdict in self._all_endings():
            if last_round >= round:
                return Verdict.of(verdict)
        return None

    def is_run_over(self, round: int) -> bool:
        """Whether the run to which `round` belongs has ended."""
        return self.final_verdict(round) is not None

    def verdict_on(self, round: int) -> Verdict | None:
        """The verdict that a host in `round` must follow, or None until that round has been judged."""
        final = self.final_verdict(round)
        if final is not None:
            return final
        if self.position < Position.at(round, RECOVERING):
            return None
        last_judged_round = self.round if self.stage == RECOVERING else self.round - 1
        if self.verdict and last_judged_round == round:
            return Verdict.of(self.verdict)
        return _MISSED

    def with_verdict(self, verdict: Verdict) -> PodStatus:
        """The status that ends the current round."""
        stage = RECOVERING if verdict.restart else DONE
        return dataclasses.replace(self, stage=stage, verdict=dataclasses.asdict(verdict))

    def next_run(self, host_count: int, is_rerun: bool) -> PodStatus:
        """The status with which the next run in the folder begins."""
        last = self
        if self.stage != DONE and not self.is_pending_rerun:
            last = self.with_verdict(_ABANDONED)
        endings = last._all_endings()[-MAX_REMEMBERED:]
        pod = PodStatus(host_count, serial=self.serial + 1, round=self.round + 1, endings=endings)
        if is_rerun:
            return dataclasses.replace(pod, is_rerun=True, run=last.run, verdict=last.verdict)
        return pod

    def _all_endings(self) -> Sequence[tuple[int, dict[str, Any]]]:
        if self.stage == DONE and self.verdict is not None:
            return [*self.endings, (self.round, self.verdict)]
        return self.endings

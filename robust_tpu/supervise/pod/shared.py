"""The pod's one shared object, which its leader writes and every host reads."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Sequence

from ...errors import EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from .culprit import Verdict

# A round goes through these in order. After RECOVERING comes the next round.
STAGES = GATHERING, RUNNING, ENDING, RECOVERING, DONE = "gathering", "running", "ending", "recovering", "done"
MOST_REMEMBERED = 8  # Of the commands that have run in a folder.
_MISSED = Verdict(Outcome.PREEMPTED, EXIT_STALLED, what="the pod went on without this host", restart=True)
_ABANDONED = Verdict(Outcome.PREEMPTED, EXIT_STALLED, what="the pod fell silent, and another has taken its place")


@dataclass(frozen=True)
class PodStatus:
    """Later releases may add fields, and change none. Rounds are counted on from one run in a folder to the next."""

    host_count: int
    run: str = field(default_factory=status.new_id)
    leader: int = 0
    serial: int = 0
    round: int = 1
    stage: str = GATHERING
    verdict: dict[str, Any] | None = None  # The latest one.
    busy: int | None = None  # A host that the others may have to wait for.
    finished: int | None = None  # A host whose script has ended.
    all_finished: bool = False
    slow: tuple[int, str] | None = None
    missing: int | None = None  # A host that has not shown up.
    saves: dict[str, Any] | None = None  # The round's agreement on extra saves.
    restarts: int = 0
    restarted_jobs: Sequence[str] = ()  # Some of the commands that those were restarts of.
    is_rerun: bool = False  # The host that began this run has run its command in the folder before.
    endings: Sequence[tuple[int, dict[str, Any]]] = ()  # Of each earlier run, its last round and its verdict.

    @property
    def position(self) -> tuple[int, int]:
        return position(self.round, self.stage)

    @property
    def is_tentative(self) -> bool:
        """Whether a rerun has yet to start. Until then it keeps the id and the verdict of the run before.

        One host may be all that comes, as when a launcher retries it.
        """
        is_after_the_end = self.verdict is not None and not self.verdict["restart"]
        return self.stage == GATHERING and is_after_the_end

    def is_led_between_attempts(self, host: HostStatus) -> bool:
        """Whether that host leads the pod in its own round, and no command should be running."""
        return (self.leader, self.round) == (host.host, host.round) and self.stage in (GATHERING, ENDING)

    def ending_of(self, round: int) -> Verdict | None:
        """The last verdict of the run to which a round belongs, once that run is over."""
        for last_round, verdict in self._all_endings():
            if last_round >= round:
                return Verdict.of(verdict)
        return None

    def verdict_on(self, round: int) -> Verdict | None:
        """None until that round has been judged."""
        ending = self.ending_of(round)
        if ending is not None or self.position < position(round, RECOVERING):
            return ending
        judged = self.round if self.stage == RECOVERING else self.round - 1
        return Verdict.of(self.verdict) if self.verdict and judged == round else _MISSED

    def ended(self, verdict: Verdict) -> PodStatus:
        """This status, once the round has that verdict."""
        stage = RECOVERING if verdict.restart else DONE
        return dataclasses.replace(self, stage=stage, verdict=dataclasses.asdict(verdict))

    def successor(self, host_count: int, is_rerun: bool) -> PodStatus:
        """The status with which the next run in the folder begins."""
        last = self if self.stage == DONE or self.is_tentative else self.ended(_ABANDONED)
        endings = last._all_endings()[-MOST_REMEMBERED:]
        pod = PodStatus(host_count, serial=self.serial + 1, round=self.round + 1, endings=endings)
        return dataclasses.replace(pod, is_rerun=True, run=last.run, verdict=last.verdict) if is_rerun else pod

    def _all_endings(self) -> Sequence[tuple[int, dict[str, Any]]]:
        if self.stage == DONE and self.verdict is not None:
            return [*self.endings, (self.round, self.verdict)]
        return self.endings


def position(round: int, stage: str) -> tuple[int, int]:
    """A pod's position only grows."""
    return round, STAGES.index(stage)

"""How processes that train together come to save at the same steps. No I/O.

A coordinator proposes a plan that begins at a later step. The plan is agreed once every process has accepted it, and
withdrawn if a process is already past that step. On a pod the leader coordinates, and each host's status holds that
host's ballot.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

from ..base.messages import from_fields
from ..model_dir.status import Timing
from ..watch.save_plan import Plan

# A plan is kept while its interval is within these multiples of the interval that is wanted.
_SHORTEST_TOLERATED = 0.8
LONGEST_TOLERATED = 1.1

_KEPT_PLANS = 4
_POLLS_TO_ARRIVE = 4  # For a proposal to reach every process.
_POLLS_TO_SETTLE = 8  # For every process to learn whether a proposal was agreed.


class Ballot(NamedTuple):
    """What a host says for all of its processes."""

    voters: int = 0  # The processes that follow the orders.
    processes: int = 1  # So many train together, by their framework's count.
    step: int | None = None
    rate: float | None = None
    every: int | None = None  # The interval that the host wants, in steps.
    wants_last: bool = False  # The host has had a notice, and wants a last save.
    accepted: int = 0  # The number of a plan that all of its voters have accepted.
    rejected: int = 0  # The number of a plan that one of its voters has rejected.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Ballot:
        return from_fields(cls, stored or {})


class Agreement(NamedTuple):
    """The latest plans that were agreed, and the plan that is being voted on."""

    agreed: tuple[Plan, ...] = ()
    proposed: Plan | None = None
    proposals: int = 0  # How many there have been, which numbers the plans.

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Agreement:
        if not stored:
            return cls()
        agreed = tuple(Plan(*plan) for plan in stored["agreed"])
        proposed = Plan(*stored["proposed"]) if stored["proposed"] else None
        return cls(agreed, proposed, stored["proposals"])

    @property
    def has_last(self) -> bool:
        """Whether a last save, after a notice, has been agreed."""
        return any(plan.is_last for plan in self.agreed)


def why_no_agreement(ballots: Sequence[Ballot]) -> str | None:
    """Why no plan can be agreed, given a ballot for each host."""
    for host, ballot in enumerate(ballots):
        if not ballot.voters:
            return f"host {host} does not take part. Give every host the same flags and the same robust_tpu"
    voters = sum(ballot.voters for ballot in ballots)
    processes = max(ballot.processes for ballot in ballots)
    if voters < processes:
        return f"{processes} processes train together, and only {voters} can be reached. Supervise them as one pod"
    return None


class Coordinator:
    """Proposes plans, and counts the votes on them."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._proposal_number = 0
        self._proposed_at = 0.0
        self._withdrawals = 0  # In a row. Each doubles the number of steps by which the next plan lies ahead.

    def revise(self, agreement: Agreement, ballots: Sequence[Ballot], now: float) -> Agreement:
        """The agreement that follows, given a ballot for each host."""
        if agreement.proposed is not None:
            return self._count_votes(agreement, agreement.proposed, ballots, now)
        if agreement.has_last or why_no_agreement(ballots):
            return agreement
        plan = self._next_plan(agreement, ballots)
        if plan is None:
            return agreement
        return agreement._replace(proposed=plan, proposals=plan.number)

    def _count_votes(self, agreement: Agreement, plan: Plan, ballots: Sequence[Ballot], now: float) -> Agreement:
        if plan.number != self._proposal_number:
            self._proposal_number = plan.number
            self._proposed_at = now
        if all(ballot.accepted == plan.number for ballot in ballots):
            self._withdrawals = 0
            agreed = (*agreement.agreed, plan)
            return agreement._replace(agreed=agreed[-_KEPT_PLANS:], proposed=None)
        is_rejected = any(ballot.rejected == plan.number for ballot in ballots)
        if is_rejected or now - self._proposed_at > self._timing.silence:
            self._withdrawals += 1
            return agreement._replace(proposed=None)
        return agreement

    def _next_plan(self, agreement: Agreement, ballots: Sequence[Ballot]) -> Plan | None:
        furthest = max(ballots, key=_step_or_minus_one)
        if furthest.step is None:
            return None
        is_last = any(ballot.wants_last for ballot in ballots)
        if not is_last and not _is_outdated(agreement, furthest.every):
            return None
        steps_meanwhile = self._lead_seconds(is_last) * (furthest.rate or 0.0)
        steps_ahead = math.ceil(max(steps_meanwhile, 1) * 2**self._withdrawals)
        return Plan(agreement.proposals + 1, furthest.step + steps_ahead, furthest.every or 0, is_last)

    def _lead_seconds(self, is_last: bool) -> float:
        """A last save is worth waiting for at its step. Any other plan should be settled before it begins."""
        if is_last:
            return _POLLS_TO_ARRIVE * self._timing.poll
        return _POLLS_TO_SETTLE * self._timing.poll + self._timing.keepalive


def _step_or_minus_one(ballot: Ballot) -> int:
    return -1 if ballot.step is None else ballot.step


def _is_outdated(agreement: Agreement, wanted_interval: int | None) -> bool:
    if wanted_interval is None:
        return False
    if not agreement.agreed:
        return True
    interval = agreement.agreed[-1].every
    is_too_short = interval <= _SHORTEST_TOLERATED * wanted_interval - 1
    is_too_long = interval > LONGEST_TOLERATED * wanted_interval
    return is_too_short or is_too_long

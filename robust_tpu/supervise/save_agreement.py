"""How processes that train together come to save at the same steps. No I/O.

A coordinator proposes a plan that begins at a later step. It is agreed once every process has accepted it, and
withdrawn if one is already past that step. On a pod the leader coordinates, and each host's status holds its ballot.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

from ..model_dir.status import Timing
from ..watch.save_plan import Plan

_KEPT_PLANS = 4
_TOLERATED = (0.8, 1.1)  # A plan is kept while its interval is within these shares of the one that is wanted.
_POLLS_TO_ARRIVE, _POLLS_TO_SETTLE = 4, 8


class Ballot(NamedTuple):
    """What a host says for all of its processes."""

    voters: int = 0  # Those that follow the orders.
    processes: int = 1  # So many train together, by their framework's count.
    step: int | None = None
    rate: float | None = None
    every: int | None = None  # The interval that it wants, in steps.
    wants_last: bool = False
    accepted: int = 0  # The number of a plan.
    rejected: int = 0

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Ballot:
        return cls(**{name: value for name, value in (stored or {}).items() if name in cls._fields})


class Agreement(NamedTuple):
    agreed: tuple[Plan, ...] = ()
    proposed: Plan | None = None
    proposals: int = 0

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Agreement:
        if not stored:
            return cls()
        proposed = Plan(*stored["proposed"]) if stored["proposed"] else None
        return cls(tuple(Plan(*plan) for plan in stored["agreed"]), proposed, stored["proposals"])

    @property
    def has_last(self) -> bool:
        return any(plan.is_last for plan in self.agreed)


def obstacle(ballots: Sequence[Ballot]) -> str | None:
    """Why no plan can be agreed, given a ballot for each host."""
    for host, ballot in enumerate(ballots):
        if not ballot.voters:
            return f"host {host} does not take part. Give every host the same flags and the same robust_tpu"
    voters, processes = sum(ballot.voters for ballot in ballots), max(ballot.processes for ballot in ballots)
    if voters < processes:
        return f"{processes} processes train together, and only {voters} can be reached. Supervise them as one pod"
    return None


class Coordinator:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._proposal, self._proposed_at = 0, 0.0
        self._withdrawals = 0  # In a row. Each doubles the notice that the next plan gives.

    def revise(self, agreement: Agreement, ballots: Sequence[Ballot], now: float) -> Agreement:
        """`ballots` has one for each host."""
        if agreement.proposed is not None:
            return self._settle(agreement, agreement.proposed, ballots, now)
        plan = None if agreement.has_last or obstacle(ballots) else self._next_plan(agreement, ballots)
        return agreement if plan is None else Agreement(agreement.agreed, plan, plan.number)

    def _settle(self, agreement: Agreement, plan: Plan, ballots: Sequence[Ballot], now: float) -> Agreement:
        if plan.number != self._proposal:
            self._proposal, self._proposed_at = plan.number, now
        if all(ballot.accepted == plan.number for ballot in ballots):
            self._withdrawals = 0
            return agreement._replace(agreed=(*agreement.agreed, plan)[-_KEPT_PLANS:], proposed=None)
        if any(ballot.rejected == plan.number for ballot in ballots) or now - self._proposed_at > self._timing.silence:
            self._withdrawals += 1
            return agreement._replace(proposed=None)
        return agreement

    def _next_plan(self, agreement: Agreement, ballots: Sequence[Ballot]) -> Plan | None:
        """A last save is worth waiting for at its step. Any other plan should be settled before it begins."""
        latest = max(ballots, key=lambda ballot: -1 if ballot.step is None else ballot.step)
        if latest.step is None:
            return None
        is_last = any(ballot.wants_last for ballot in ballots)
        if not is_last and not _is_outdated(agreement, latest.every):
            return None
        timing = self._timing
        seconds = _POLLS_TO_ARRIVE * timing.poll if is_last else _POLLS_TO_SETTLE * timing.poll + timing.keepalive
        ahead = math.ceil(max(seconds * (latest.rate or 0.0), 1) * 2**self._withdrawals)
        return Plan(agreement.proposals + 1, latest.step + ahead, latest.every or 0, is_last)


def _is_outdated(agreement: Agreement, wanted: int | None) -> bool:
    if wanted is None or not agreement.agreed:
        return wanted is not None
    shortest, longest = _TOLERATED
    return not shortest * wanted - 1 < agreement.agreed[-1].every <= longest * wanted

"""One host's life in a pod: it starts, ends and restarts its attempts with the others."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from ...base import failures
from ...errors import EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ..events import PodView
from ..policy import out_of_restarts
from ..save_agreement import Agreement
from . import shared
from .actions import BackOff, BeforeRestart, BringBack, Conclude, Decide, Prepare, Run, Steps, Wait
from .arrival import FINISHED_BEFORE
from .context import Context
from .culprit import ABSENT, Verdict
from .leader import Leader
from .shared import PodStatus
from .sync import Sync

REPLACED = Verdict(Outcome.INTERRUPTED, EXIT_STALLED, what="another supervisor has taken this host's place")
_LEFT_OUT = Verdict(Outcome.FAILED, EXIT_STALLED, what="the pod has ended without this host")
_UNSTARTED: dict[str, object] = {
    "outcome": None,
    "cause": "",
    "has_finished": False,
    "phase": None,
    "idle": 0.0,
    "between_steps": 0.0,
    "script_ended": False,
    "exit_code": None,
    "ballot": None,
}
Duty = Callable[[Leader, PodStatus], Steps[None]]


class _CutOff(Exception):
    """This supervisor can take no further part."""


class Member:
    """`sync` must be polled while `life` runs."""

    def __init__(self, sync: Sync, context: Context, max_restarts: int) -> None:
        self._sync, self._context, self._max_restarts = sync, context, max_restarts

    @property
    def view(self) -> PodView:
        pod, own = self._sync.pod, self._sync.own
        has_ended = self._is_past(shared.RUNNING) or self._sync.is_replaced
        return PodView(
            has_ended=has_ended,
            is_busy=pod.busy not in (None, own.host),
            one_has_finished=pod.finished not in (None, own.host),
            is_running=not has_ended and not pod.all_finished,
            is_replaced=self._sync.is_replaced,
            saves=Agreement.of(pod.saves if pod.round == own.round else None),
        )

    def life(self) -> Steps[Verdict]:
        """Gives the verdict with which to exit."""
        try:
            return (yield from self._rounds())
        except _CutOff:
            if self._sync.is_replaced:
                return REPLACED
        verdict = self._out_of_reach()
        yield Conclude(verdict)
        return verdict

    def give_up(self, verdict: Verdict) -> None:
        """End the run for the entire pod, if this host leads it."""
        self._sync.propose(self._sync.pod, lambda pod: pod.ended(verdict))

    def _rounds(self) -> Steps[Verdict]:
        while True:
            if self._sync.own.state == status.WAITING:
                if not (yield from self._gather()):
                    self._context.warn_once(FINISHED_BEFORE)
                    return Verdict()
                yield from self._take_part()
            verdict = yield from self._settle()
            yield Conclude(verdict)
            self._sync.update(open_attempt=None, final=not verdict.restart and verdict is not _LEFT_OUT)
            if not verdict.restart:
                return verdict
            yield from self._recover(verdict)

    def _gather(self) -> Steps[bool]:
        """Wait for a round to start. False if the others go on to a new command, and this one is finished."""
        sync = self._sync
        yield from self._pass(shared.GATHERING, self._start)
        while sync.own.round < sync.pod.round and sync.pod.ending_of(sync.own.round) is None:
            if sync.own.job in sync.own.finished_jobs and not sync.pod.is_rerun:
                return False
            sync.update(round=sync.pod.round)
            yield from self._pass(shared.GATHERING, self._start)
        return True

    def _take_part(self) -> Steps[None]:
        """Run the command, unless the round has ended without this host."""
        sync = self._sync
        if not self._is_past(shared.RUNNING):
            yield from self._announce_start()
        if self._is_past(shared.RUNNING):
            sync.update(state=status.ENDED, outcome=ABSENT)
            return
        sync.update(is_newcomer=False)
        yield Run()
        sync.update(state=status.ENDED)

    def _announce_start(self) -> Steps[None]:
        sync, began = self._sync, self._context.clock()
        others = [job for job in sync.own.finished_jobs if job != sync.own.job]
        sync.update(state=status.RUNNING, finished_jobs=others)
        while not sync.holds_its_place and not self._is_past(shared.RUNNING):
            self._check_reach(began)
            yield Wait()
        self._check_reach(began)

    def _check_reach(self, waiting_since: float) -> None:
        if self._sync.is_replaced or self._context.has_failed_too_long(waiting_since):
            raise _CutOff

    def _settle(self) -> Steps[Verdict]:
        yield from self._pass(shared.ENDING, self._judge)
        own = self._sync.own
        verdict = self._sync.pod.verdict_on(own.round) or _LEFT_OUT
        if verdict.outcome == Outcome.FINISHED and not own.has_finished and own.job not in own.finished_jobs:
            return _LEFT_OUT
        return verdict

    def _recover(self, verdict: Verdict) -> Steps[None]:
        sync = self._sync
        if not sync.own.is_newcomer:
            yield BackOff(verdict.delay)
        yield from self._pass(shared.RECOVERING, self._bring_back)
        if sync.pod.ending_of(sync.own.round) is not None:
            return
        if not sync.own.is_newcomer:
            yield BeforeRestart()
        sync.update(state=status.WAITING, round=sync.own.round + 1, **_UNSTARTED)

    def _is_past(self, stage: str) -> bool:
        return self._sync.pod.position > shared.position(self._sync.own.round, stage)

    def _pass(self, stage: str, duty: Duty) -> Steps[None]:
        """Wait until the pod is past a stage of this round. Whichever host leads does the `duty` of that stage."""
        sync, began = self._sync, self._context.clock()
        while not self._is_past(stage):
            self._check_reach(began)
            is_there = sync.pod.position == shared.position(sync.own.round, stage)
            if sync.leader is not None and is_there and not sync.has_proposed:
                yield from duty(sync.leader, sync.pod)
            yield Wait()
        if sync.is_replaced:
            raise _CutOff

    def _start(self, leader: Leader, pod: PodStatus) -> Steps[None]:
        if leader.may_start(pod):
            yield Prepare()
            self._sync.propose(pod, _started)

    def _judge(self, leader: Leader, pod: PodStatus) -> Steps[None]:
        found = leader.verdict(pod)
        if found is None:
            return
        if found.restart or found.reason:
            self._sync.propose(pod, lambda latest: latest.ended(found))
            return
        jobs = sorted({host.job for host in leader.members.values()})
        spent = pod.restarts if set(jobs) & set(pod.restarted_jobs) else 0  # A changed command has a new budget.
        verdict = yield Decide(found)
        is_counted = verdict.restart and not verdict.is_early
        if is_counted and spent >= self._max_restarts:
            verdict = dataclasses.replace(verdict, **out_of_restarts(self._max_restarts)._asdict())
        budget: dict[str, Any] = {
            "restarts": spent + (is_counted and verdict.restart),
            "restarted_jobs": jobs[: shared.MOST_REMEMBERED],
        }
        self._sync.propose(pod, lambda latest: dataclasses.replace(latest.ended(verdict), **budget))

    def _bring_back(self, _leader: Leader, pod: PodStatus) -> Steps[None]:
        yield BringBack()
        self._sync.propose(
            pod, lambda latest: dataclasses.replace(latest, round=pod.round + 1, stage=shared.GATHERING, saves=None)
        )

    def _out_of_reach(self) -> Verdict:
        """Without the pod's verdict, this host's own failure stands. Its own success is not enough."""
        own, error = self._sync.own, self._context.error
        reason = f"--model-dir cannot be used ({failures.why_it_failed(error) if error else 'no answer'})"
        if own.exit_code and own.outcome and Outcome.known(own.outcome):
            return Verdict(own.outcome, own.exit_code, what=own.cause, reason=reason)
        what = "this host has finished, but how the others ended is unknown"
        if not own.has_finished:
            what = "the other hosts are out of reach"
        return Verdict(Outcome.STALLED, EXIT_STALLED, what=what, reason=reason)


def _started(pod: PodStatus) -> PodStatus:
    if pod.is_tentative:
        pod = dataclasses.replace(pod, run=status.new_id(), verdict=None)
    return dataclasses.replace(pod, stage=shared.RUNNING, busy=None, finished=None, all_finished=False)

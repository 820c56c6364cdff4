"""One host's part in a pod's run: it starts, ends and restarts its attempts together with the other hosts."""

from __future__ import annotations

import dataclasses
from typing import Callable

from ...base import failures
from ...errors import EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ..events import PodView
from ..policy import out_of_restarts
from ..save_agreement import Agreement
from .arrival import ALREADY_FINISHED
from .context import Context
from .culprit import ABSENT
from .leader import Leader
from .operations import BackOff, Decide, LogAttempt, PrepareRound, RecreateTpu, Run, RunBeforeRestart, Steps, Wait
from .pod_status import ENDING, GATHERING, MAX_REMEMBERED, RECOVERING, RUNNING, PodStatus, Position, Verdict
from .sync import Sync

_REPLACED = Verdict(Outcome.INTERRUPTED, EXIT_STALLED, what="another supervisor has taken this host's place")
_LEFT_OUT = Verdict(Outcome.FAILED, EXIT_STALLED, what="the pod has ended without this host")
# The fields of a host's status that are reset for each new round.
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
LeaderTask = Callable[[Leader, PodStatus], Steps[None]]


class _Disconnected(Exception):
    """This supervisor can take no further part: it has been replaced, or the storage has failed for too long."""


class Member:
    """Follows the pod through its rounds. The caller must keep polling `sync` while `run` is under way."""

    def __init__(self, sync: Sync, context: Context, max_restarts: int) -> None:
        self._sync = sync
        self._context = context
        self._max_restarts = max_restarts

    @property
    def view(self) -> PodView:
        """What the current attempt needs to know about the other hosts."""
        pod = self._sync.pod
        own = self._sync.own
        has_ended = self._is_pod_past(RUNNING) or self._sync.is_replaced
        saves = pod.saves if pod.round == own.round else None
        return PodView(
            has_ended=has_ended,
            is_busy=pod.busy not in (None, own.host),
            one_has_finished=pod.finished not in (None, own.host),
            is_running=not has_ended and not pod.all_finished,
            is_replaced=self._sync.is_replaced,
            saves=Agreement.of(saves),
        )

    def run(self) -> Steps[Verdict]:
        """Take part until the pod's run is over. Returns the verdict with which to exit."""
        try:
            return (yield from self._run_rounds())
        except _Disconnected:
            if self._sync.is_replaced:
                return _REPLACED
        verdict = self._verdict_without_storage()
        yield LogAttempt(verdict)
        return verdict

    def give_up(self, verdict: Verdict) -> None:
        """End the run for the entire pod, if this host leads it."""
        self._propose_verdict(self._sync.pod, verdict)

    # What every host does.

    def _run_rounds(self) -> Steps[Verdict]:
        while True:
            if self._sync.own.state == status.WAITING:  # Otherwise it has inherited a lost supervisor's attempt.
                is_needed = yield from self._wait_for_round()
                if not is_needed:
                    self._context.warn_once(ALREADY_FINISHED)
                    return Verdict()
                yield from self._run_attempt()
            verdict = yield from self._wait_for_verdict()
            yield from self._confirm_place()
            yield LogAttempt(verdict)
            is_final = not verdict.restart and verdict is not _LEFT_OUT
            self._sync.update(open_attempt=None, final=is_final)
            if not verdict.restart:
                return verdict
            yield from self._recover(verdict)

    def _wait_for_round(self) -> Steps[bool]:
        """Wait for a round to start. Returns False if this command is finished, and the others have begun a new one."""
        sync = self._sync
        yield from self._wait_until_past(GATHERING, self._start_round)
        while sync.own.round < sync.pod.round and not sync.pod.is_run_over(sync.own.round):
            if sync.own.job in sync.own.finished_jobs and not sync.pod.is_rerun:
                return False
            sync.update(round=sync.pod.round)
            yield from self._wait_until_past(GATHERING, self._start_round)
        return True

    def _run_attempt(self) -> Steps[None]:
        """Run the command, unless the round has ended without this host."""
        if not self._is_pod_past(RUNNING):
            yield from self._announce_start()
        if self._is_pod_past(RUNNING):  # The round may also have ended during the announcement.
            self._sync.update(state=status.ENDED, outcome=ABSENT)
            return
        self._sync.update(is_newcomer=False)
        yield Run()
        self._sync.update(state=status.ENDED)

    def _announce_start(self) -> Steps[None]:
        """Wait until the folder shows this host as running, so that no second supervisor starts the command too."""
        sync = self._sync
        began = self._context.clock()
        other_jobs = [job for job in sync.own.finished_jobs if job != sync.own.job]
        sync.update(state=status.RUNNING, finished_jobs=other_jobs)
        while not sync.holds_its_place and not self._is_pod_past(RUNNING):
            self._raise_if_disconnected(began)
            yield Wait()
        self._raise_if_disconnected(began)

    def _wait_for_verdict(self) -> Steps[Verdict]:
        yield from self._wait_until_past(ENDING, self._judge_round)
        own = self._sync.own
        verdict = self._sync.pod.verdict_on(own.round)
        if verdict is None:
            return _LEFT_OUT
        has_finished_job = own.has_finished or own.job in own.finished_jobs
        if verdict.outcome == Outcome.FINISHED and not has_finished_job:
            return _LEFT_OUT
        return verdict

    def _confirm_place(self) -> Steps[None]:
        """A supervisor that was frozen learns of its replacement only from a write. Both would log the attempt."""
        sync = self._sync
        while not (sync.holds_its_place or sync.is_replaced or self._context.error):
            yield Wait()
        if sync.is_replaced:
            raise _Disconnected

    def _recover(self, verdict: Verdict) -> Steps[None]:
        """Get ready for the next round. A supervisor that has not run the command yet has nothing to recover from."""
        sync = self._sync
        if not sync.own.is_newcomer:
            yield BackOff(verdict.delay)
        yield from self._wait_until_past(RECOVERING, self._open_next_round)
        if sync.pod.is_run_over(sync.own.round):
            return
        if not sync.own.is_newcomer:
            yield RunBeforeRestart()
        sync.update(state=status.WAITING, round=sync.own.round + 1, **_UNSTARTED)

    def _is_pod_past(self, stage: str) -> bool:
        return self._sync.pod.position > Position.at(self._sync.own.round, stage)

    def _wait_until_past(self, stage: str, leader_task: LeaderTask) -> Steps[None]:
        """Wait until the pod is past a stage of this host's round. Whichever host leads runs `leader_task` for that."""
        sync = self._sync
        began = self._context.clock()
        while not self._is_pod_past(stage):
            self._raise_if_disconnected(began)
            is_at_stage = sync.pod.position == Position.at(sync.own.round, stage)
            if sync.leader is not None and is_at_stage and not sync.has_proposed:
                yield from leader_task(sync.leader, sync.pod)
            yield Wait()
        if sync.is_replaced:
            raise _Disconnected

    def _raise_if_disconnected(self, waiting_since: float) -> None:
        if self._sync.is_replaced or self._context.has_failed_too_long(waiting_since):
            raise _Disconnected

    def _verdict_without_storage(self) -> Verdict:
        """Without the pod's verdict, this host's own failure stands. Its own success is not enough."""
        own = self._sync.own
        error = self._context.error
        why = failures.why_it_failed(error) if error else "no answer"
        reason = f"--model-dir cannot be used ({why})"
        if own.exit_code and own.outcome and Outcome.known(own.outcome):
            return Verdict(own.outcome, own.exit_code, what=own.cause, reason=reason)
        if own.has_finished:
            what = "this host has finished, but how the others ended is unknown"
        else:
            what = "the other hosts are out of reach"
        return Verdict(Outcome.STALLED, EXIT_STALLED, what=what, reason=reason)

    # What only the leader does.

    def _start_round(self, leader: Leader, pod: PodStatus) -> Steps[None]:
        if leader.may_start(pod):
            yield PrepareRound()
            self._sync.propose(pod, _as_running)

    def _judge_round(self, leader: Leader, pod: PodStatus) -> Steps[None]:
        verdict = leader.verdict(pod)
        if verdict is None:
            return
        if verdict.restart or verdict.reason:  # Whether to restart is decided already.
            self._propose_verdict(pod, verdict)
            return
        jobs = sorted({host.job for host in leader.members.values()})
        yield from self._decide_on_restart(pod, verdict, jobs)

    def _decide_on_restart(self, pod: PodStatus, verdict: Verdict, jobs: list[str]) -> Steps[None]:
        """The restart budget is kept in the pod's status, since the leader may change."""
        restarts = pod.restarts
        if set(jobs).isdisjoint(pod.restarted_jobs):  # A changed command has a new budget.
            restarts = 0
        decided = yield Decide(verdict)
        if decided.restart and not decided.is_early:
            if restarts >= self._max_restarts:
                decided = dataclasses.replace(decided, **out_of_restarts(self._max_restarts)._asdict())
            else:
                restarts += 1

        def end_round(latest: PodStatus) -> PodStatus:
            ended = latest.with_verdict(decided)
            return dataclasses.replace(ended, restarts=restarts, restarted_jobs=jobs[:MAX_REMEMBERED])

        self._sync.propose(pod, end_round)

    def _open_next_round(self, _leader: Leader, pod: PodStatus) -> Steps[None]:
        yield RecreateTpu()
        self._sync.propose(pod, _as_next_round)

    def _propose_verdict(self, pod: PodStatus, verdict: Verdict) -> None:
        self._sync.propose(pod, lambda latest: latest.with_verdict(verdict))


def _as_running(pod: PodStatus) -> PodStatus:
    if pod.is_pending_rerun:
        pod = dataclasses.replace(pod, run=status.new_id(), verdict=None)
    return dataclasses.replace(pod, stage=RUNNING, busy=None, finished=None, all_finished=False)


def _as_next_round(pod: PodStatus) -> PodStatus:
    return dataclasses.replace(pod, round=pod.round + 1, stage=GATHERING, saves=None)

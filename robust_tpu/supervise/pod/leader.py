"""The leader's rules: when a round may start, when it must end, and who is at fault."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...errors import EXIT_BAD_CONFIG, EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from ...units import format_seconds
from ...watch.timers import GROWTH
from ..save_agreement import Agreement, Ballot, Coordinator, obstacle
from ..signals import FROM_A_KEYBOARD
from . import culprit, shared
from .actions import Steps
from .context import Context
from .culprit import ABSENT, GONE, Verdict
from .roster import Roster
from .shared import PodStatus

_STUCK_SILENCES = 3  # The steps of the others must have stopped for this many times the usual silence.
_SLOW_PERIODS = 3  # A host is called slow once it has been for this many times the longest interval between writes.
_OVER = (status.ENDED, status.EXITED)
_RELAUNCHED = Verdict(Outcome.INTERRUPTED, EXIT_STALLED, what="the pod lost all its supervisors", restart=True)


class Leader:
    """One term of a host as the leader. It knows only what it has read since that began."""

    def __init__(self, own: HostStatus, context: Context) -> None:
        self._number, self._context, self._timing = own.host, context, context.timing
        self._roster = Roster(own.host_count, context)
        self._position, self._reached_at = (0, 0), 0.0
        self._slow_since: tuple[int | None, float] = (None, 0.0)
        self._coordinator = Coordinator(context.timing)
        self.members: dict[int, HostStatus] = {}  # The hosts that have taken part in this run.

    def poll(self, pod: PodStatus, own: HostStatus) -> Steps[PodStatus]:
        """Read the hosts, and give the pod's next status. `own` is what this host has published."""
        yield from self._roster.poll(pod.run, also=self._awaited(pod))
        hosts = {**self._roster.hosts, own.host: own}
        self.members = {number: _in_round(host, pod) for number, host in hosts.items() if host.run == pod.run}
        if pod.position != self._position:
            self._position, self._reached_at = pod.position, self._roster.age
        verdict = self._objection(pod)
        if verdict is not None:
            return pod.ended(verdict)
        pod = dataclasses.replace(pod, missing=self._missing(pod))
        if pod.stage == shared.GATHERING:
            return self._while_gathering(pod)
        return self._while_running(pod) if pod.stage == shared.RUNNING else pod

    def may_start(self, pod: PodStatus) -> bool:
        """A first round waits for no host, a rerun for most, and a restart for all that have taken part."""
        if pod.position != self._position:
            return False
        late = self._late()
        if pod.is_tentative:
            return len(self.members) - len(late) > pod.host_count / 2
        return not late

    def verdict(self, pod: PodStatus) -> Verdict | None:
        """How the round has ended, or None until that is known. It has a `reason` or `restart` if that is settled."""
        finals = [self._final(number) for number in range(pod.host_count)]
        hosts = {host.host: host for host in finals if host is not None}
        if pod.position != self._position or len(hosts) < pod.host_count:
            return None
        verdict, endings = culprit.judge(hosts), {host.outcome for host in hosts.values()}
        if endings == {Outcome.FINISHED}:
            return verdict
        if endings == {Outcome.FINISHED, ABSENT}:
            reason = "the other hosts have finished. If it did run, then it does not share their --model-dir"
            return dataclasses.replace(verdict, reason=reason)
        if verdict.host is not None:
            verdict = dataclasses.replace(verdict, error_source=hosts[verdict.host].error_source)
        if verdict.outcome == Outcome.STALLED and any(host.ended_early for host in hosts.values()):
            verdict = dataclasses.replace(verdict, is_early=True)
        if verdict.outcome in (Outcome.FAILED, Outcome.BAD_DATA):
            suspicions = [host.suspicion for host in hosts.values() if host.suspicion]
            verdict = dataclasses.replace(verdict, suspicion=next(iter(suspicions), None))
        witnesses = [host.host for host in hosts.values() if _is_witness(host) and not self._is_silent(host.host)]
        if not witnesses:
            return _RELAUNCHED
        return verdict if self._number in witnesses or any(map(self._roster.has_heard, witnesses)) else None

    def _awaited(self, pod: PodStatus) -> set[int]:
        """The hosts whose every write is worth reading."""
        if pod.stage == shared.RUNNING and not any(map(self._is_silent, self.members)):
            return set()
        has_reported = {number for number, host in self.members.items() if host.state in _OVER}
        return set(range(pod.host_count)) - (has_reported if pod.stage == shared.ENDING else set())

    def _is_silent(self, number: int, seconds: float | None = None) -> bool:
        return number != self._number and self._roster.silence(number) > (seconds or self._timing.silence)

    def _objection(self, pod: PodStatus) -> Verdict | None:
        """One from a stray supervisor ends nothing."""
        for number, what in self._roster.objections.items():
            if number < pod.host_count and number not in self.members:
                return Verdict(Outcome.BAD_CONFIG, EXIT_BAD_CONFIG, number, what)
            self._context.warn_once(f"A supervisor of host {number} {what}.")
        return None

    def _missing(self, pod: PodStatus) -> int | None:
        if self._roster.age <= self._timing.silence or len(self.members) == pod.host_count:
            return None
        if self._roster.age - self._reached_at <= self._timing.silence and pod.is_rerun:
            return pod.missing  # Its hosts are taking the new id.
        return min(set(range(pod.host_count)) - set(self.members))

    def _late(self) -> list[HostStatus]:
        def is_ready(host: HostStatus) -> bool:
            is_waiting = (host.round, host.state) == (self._position[0], status.WAITING)
            return is_waiting and not self._is_silent(host.host)

        return [host for host in self.members.values() if not is_ready(host)]

    def _while_gathering(self, pod: PodStatus) -> PodStatus:
        late, waited = self._late(), self._roster.age - self._reached_at
        if pod.is_tentative:
            return self._while_tentative(pod, waited)
        if not late:
            return pod
        if any(host.round == pod.round and host.state == status.RUNNING for host in late):
            return dataclasses.replace(pod, stage=shared.RUNNING)  # Earlier releases start during an outage.
        stopped = [host for host in late if host.state == status.EXITED and host.cause in FROM_A_KEYBOARD]
        if stopped and not self.members[self._number].is_newcomer:
            return pod.ended(culprit.judge({stopped[0].host: stopped[0]}))
        if waited > self._context.patience:
            what = f"did not come back within {format_seconds(self._context.patience)}"
            return pod.ended(Verdict(Outcome.PREEMPTED, EXIT_STALLED, late[0].host, what))
        if waited > self._timing.silence:
            self._context.warn_once(f"Waiting for host {late[0].host} to come back, after round {pod.round - 1}.")
        return pod

    def _while_tentative(self, pod: PodStatus, waited: float) -> PodStatus:
        if self.may_start(pod):
            return pod
        if waited > max(self._context.patience, self._timing.silence):
            self._context.warn_once("Too few hosts have started this command again, so its last verdict stands.")
            return dataclasses.replace(pod, stage=shared.DONE, is_rerun=False)
        if waited > self._timing.silence:
            self._context.warn_once("This command has ended here before. Waiting for most hosts to start it again.")
        return pod

    def _while_running(self, pod: PodStatus) -> PodStatus:
        hosts = list(self.members.values())
        if self._must_end(hosts, pod):
            return dataclasses.replace(pod, stage=shared.ENDING)
        live = [host for host in hosts if not self._is_silent(host.host)]
        done = [host.host for host in hosts if host.script_ended or host.outcome == Outcome.FINISHED]
        return dataclasses.replace(
            pod,
            busy=min((host.host for host in live if host.is_busy), default=None),
            finished=min(done, default=None),
            all_finished=len(done) == len(hosts),
            slow=self._slow(live, pod.slow),
            saves=self._agree_on_saves(live, pod),
        )

    def _agree_on_saves(self, live: list[HostStatus], pod: PodStatus) -> dict[str, Any] | None:
        stored = {host.host: host.ballot for host in live if (host.round, host.state) == (pod.round, status.RUNNING)}
        if pod.saves is None and not any(stored.values()):
            return None
        ballots = [Ballot.of(stored.get(number)) for number in range(pod.host_count)]
        before = Agreement.of(pod.saves)
        after = self._coordinator.revise(before, ballots, self._roster.age)
        why_not, waited = obstacle(ballots), self._roster.age - self._reached_at
        is_training = any(ballot.rate for ballot in ballots) and pod.finished is None
        if why_not is not None and is_training and waited > self._timing.silence:
            self._context.warn_once(f"The pod cannot agree on extra saves: {why_not}.", "saves")
        return pod.saves if after == before else after._asdict()

    def _must_end(self, hosts: list[HostStatus], pod: PodStatus) -> bool:
        unfinished = [host for host in hosts if host.outcome != Outcome.FINISHED]
        if any(host.round == pod.round and (host.outcome or host.state == status.EXITED) for host in unfinished):
            return True
        if unfinished:
            return self._has_lost_one(unfinished)
        if len(hosts) == pod.host_count:
            return True
        has_taken_the_id = self._roster.age - self._reached_at > self._timing.silence
        return has_taken_the_id and self._roster.age > self._context.patience  # The rest may be starting late.

    def _has_lost_one(self, hosts: list[HostStatus]) -> bool:
        """Silence alone ends nothing, as only that host's storage may be down: the others must have stopped too.

        Outside the steps, that says little, so the host gets as long as one that is being replaced.
        """
        silent = [host for host in hosts if self._is_silent(host.host)]
        live = [host for host in hosts if not self._is_silent(host.host)]
        for host in silent:
            self._context.warn_once(f"Host {host.host} has stopped writing its status.", (host.host, host.round))
        stuck = _STUCK_SILENCES * self._timing.silence
        has_stopped = all(host.idle > max(stuck, GROWTH / (host.rate or 1e9)) for host in live)
        allowed = stuck if any(host.is_stepping for host in live) else max(stuck, self._context.patience)
        return has_stopped and any(self._is_silent(host.host, allowed) for host in silent)

    def _final(self, number: int) -> HostStatus | None:
        """A host's final status in this round, or None until it is known."""
        host = self.members.get(number)
        if host is None:
            return HostStatus(number, outcome=ABSENT) if self._roster.age > self._timing.silence else None
        has_reported = host.round == self._position[0] and host.outcome is not None
        if has_reported and (host.state in _OVER or self._is_silent(number)):
            return host
        is_gone = host.state == status.EXITED or self._is_silent(number)
        return dataclasses.replace(host, outcome=GONE) if is_gone else None

    def _slow(self, hosts: list[HostStatus], known: tuple[int, str] | None) -> tuple[int, str] | None:
        """The text stays as it is while the same host is slow, which saves writes."""
        slow = culprit.slow_host(hosts)
        number = slow[0] if slow else None
        if number != self._slow_since[0]:
            self._slow_since = number, self._roster.age
        if self._roster.age - self._slow_since[1] < _SLOW_PERIODS * self._timing.keepalive:
            return known
        return known if known and known[0] == number else slow


def _in_round(host: HostStatus, pod: PodStatus) -> HostStatus:
    """What a status says of the current round. A host that has finished stays so when a scheduler takes it away."""
    is_stopped = host.cause in FROM_A_KEYBOARD
    if host.round != pod.round:
        return host if is_stopped else dataclasses.replace(host, outcome=None, script_ended=False)
    if host.has_finished and host.outcome != Outcome.FINISHED and not is_stopped:
        return dataclasses.replace(host, outcome=Outcome.FINISHED)
    return host


def _is_witness(host: HostStatus) -> bool:
    """Whether the supervisor that ran this host's attempt is still there."""
    has_run = host.outcome not in (GONE, ABSENT, Outcome.INTERRUPTED) and not host.is_newcomer
    return has_run and host.state != status.EXITED

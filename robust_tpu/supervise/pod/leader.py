"""The leader's rules: when a round may start, when it must end, and with which verdict."""

from __future__ import annotations

import dataclasses
from typing import Any

from ...errors import EXIT_BAD_CONFIG, EXIT_STALLED
from ...model_dir import status
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from ...units import format_seconds
from ...watch.inferred_deadline import GROWTH
from ..save_agreement import Agreement, Ballot, Coordinator, why_no_agreement
from ..signals import FROM_A_KEYBOARD
from . import culprit
from .context import Context
from .culprit import ABSENT, GONE
from .operations import Steps
from .pod_status import DONE, ENDING, GATHERING, RUNNING, PodStatus, Position, Verdict
from .roster import Roster

_STUCK_SILENCES = 3  # A host counts as stuck once it has made no step for this many times `Timing.silence`.
_SLOW_KEEPALIVES = 3  # A host is called slow once it has been slow for this many times `Timing.keepalive`.
_ATTEMPT_OVER = (status.ENDED, status.EXITED)
_RELAUNCHED = Verdict(Outcome.INTERRUPTED, EXIT_STALLED, what="the pod lost all its supervisors", restart=True)


class Leader:
    """One term of a host as the leader. It knows only what it has read during that term.

    All its times are values of `Roster.age`.
    """

    def __init__(self, own: HostStatus, context: Context) -> None:
        self.members: dict[int, HostStatus] = {}  # The hosts that have taken part in this run.
        self._own_number = own.host
        self._context = context
        self._timing = context.timing
        self._roster = Roster(own.host_count, context)
        self._save_coordinator = Coordinator(context.timing)
        self._position = Position(0, 0)  # The pod's position at the last poll.
        self._position_reached_at = 0.0
        self._slow_candidate: int | None = None
        self._slow_candidate_since = 0.0

    def poll(self, pod: PodStatus, own: HostStatus) -> Steps[PodStatus]:
        """Read the hosts, and return the pod's next status. `own` is what this host has published."""
        yield from self._roster.poll(pod.run, self._awaited_hosts(pod))
        hosts = {**self._roster.hosts, own.host: own}
        self.members = {number: _for_current_round(host, pod) for number, host in hosts.items() if host.run == pod.run}
        if pod.position != self._position:
            self._position = pod.position
            self._position_reached_at = self._roster.age

        verdict = self._check_objections(pod)
        if verdict is not None:
            return pod.with_verdict(verdict)
        pod = dataclasses.replace(pod, missing=self._missing_host(pod))
        if pod.is_pending_rerun:
            return self._while_rerun_is_pending(pod)
        if pod.stage == GATHERING:
            return self._while_gathering(pod)
        if pod.stage == RUNNING:
            return self._while_running(pod)
        return pod

    def may_start(self, pod: PodStatus) -> bool:
        """A first round waits for no host, a rerun for most hosts, and a restart for all that have taken part."""
        if pod.position != self._position:
            return False
        late = self._late_hosts()
        if pod.is_pending_rerun:
            return len(self.members) - len(late) > pod.host_count / 2
        return not late

    def verdict(self, pod: PodStatus) -> Verdict | None:
        """How the round has ended, or None until that is known.

        The verdict has `restart` or a `reason` only if there is nothing left for the restart policy to decide.
        """
        if pod.position != self._position:
            return None
        hosts = self._final_statuses(pod.host_count)
        if len(hosts) < pod.host_count:
            return None
        verdict = culprit.judge(hosts)
        outcomes = {host.outcome for host in hosts.values()}
        if outcomes == {Outcome.FINISHED}:
            return verdict
        if outcomes == {Outcome.FINISHED, ABSENT}:
            reason = "the other hosts have finished. If it did run, then it does not share their --model-dir"
            return dataclasses.replace(verdict, reason=reason)

        survivors = [host.host for host in hosts.values() if _kept_its_supervisor(host) and self._is_live(host)]
        if not survivors:
            return _RELAUNCHED
        if self._own_number in survivors or any(self._roster.has_heard_from(number) for number in survivors):
            return _with_details(verdict, hosts)
        return None  # The survivors' statuses may have been left by supervisors that are gone.

    # At every stage.

    @property
    def _seconds_in_stage(self) -> float:
        return self._roster.age - self._position_reached_at

    def _is_silent(self, number: int, seconds: float | None = None) -> bool:
        """Whether another host has written nothing for `seconds`, which defaults to `Timing.silence`."""
        if number == self._own_number:
            return False
        return self._roster.silent_for(number) > (seconds or self._timing.silence)

    def _is_live(self, host: HostStatus) -> bool:
        return not self._is_silent(host.host)

    def _awaited_hosts(self, pod: PodStatus) -> set[int]:
        """The hosts whose every write is worth reading."""
        if pod.stage == RUNNING and not any(self._is_silent(number) for number in self.members):
            return set()
        awaited = set(range(pod.host_count))
        if pod.stage == ENDING:
            awaited -= {number for number, host in self.members.items() if host.state in _ATTEMPT_OVER}
        return awaited

    def _check_objections(self, pod: PodStatus) -> Verdict | None:
        """An objection ends the run if the pod needs that host. A stray supervisor's objection is only a warning."""
        for number, what in self._roster.objections.items():
            if number < pod.host_count and number not in self.members:
                return Verdict(Outcome.BAD_CONFIG, EXIT_BAD_CONFIG, number, what)
            self._context.warn_once(f"A supervisor of host {number} {what}.")
        return None

    def _missing_host(self, pod: PodStatus) -> int | None:
        if self._roster.age <= self._timing.silence or len(self.members) == pod.host_count:
            return None
        if pod.is_rerun and self._seconds_in_stage <= self._timing.silence:
            return pod.missing  # The hosts are still switching to the rerun's new id.
        return min(set(range(pod.host_count)) - set(self.members))

    # While the hosts gather.

    def _late_hosts(self) -> list[HostStatus]:
        return [host for host in self.members.values() if not self._is_ready(host)]

    def _is_ready(self, host: HostStatus) -> bool:
        return host.round == self._position.round and host.state == status.WAITING and self._is_live(host)

    def _while_gathering(self, pod: PodStatus) -> PodStatus:
        late = self._late_hosts()
        if not late:
            return pod
        if any(host.round == pod.round and host.state == status.RUNNING for host in late):
            # A host of an earlier release starts without the leader during an outage of the storage.
            return dataclasses.replace(pod, stage=RUNNING)
        for host in late:
            was_stopped_by_user = host.state == status.EXITED and host.cause in FROM_A_KEYBOARD
            if was_stopped_by_user and not self.members[self._own_number].is_newcomer:
                return pod.with_verdict(culprit.judge({host.host: host}))
        if self._seconds_in_stage > self._context.patience:
            what = f"did not come back within {format_seconds(self._context.patience)}"
            return pod.with_verdict(Verdict(Outcome.PREEMPTED, EXIT_STALLED, late[0].host, what))
        if self._seconds_in_stage > self._timing.silence:
            self._context.warn_once(f"Waiting for host {late[0].host} to come back, after round {pod.round - 1}.")
        return pod

    def _while_rerun_is_pending(self, pod: PodStatus) -> PodStatus:
        if self.may_start(pod):
            return pod
        if self._seconds_in_stage > max(self._context.patience, self._timing.silence):
            self._context.warn_once("Too few hosts have started this command again, so its last verdict stands.")
            return dataclasses.replace(pod, stage=DONE, is_rerun=False)
        if self._seconds_in_stage > self._timing.silence:
            self._context.warn_once("This command has ended here before. Waiting for most hosts to start it again.")
        return pod

    # While the commands run.

    def _while_running(self, pod: PodStatus) -> PodStatus:
        hosts = list(self.members.values())
        if self._must_end(hosts, pod):
            return dataclasses.replace(pod, stage=ENDING)
        live = [host for host in hosts if self._is_live(host)]
        busy = [host.host for host in live if host.is_busy]
        finished = [host.host for host in hosts if host.script_ended or host.outcome == Outcome.FINISHED]
        return dataclasses.replace(
            pod,
            busy=min(busy, default=None),
            finished=min(finished, default=None),
            all_finished=len(finished) == len(hosts),
            slow=self._track_slow_host(live, pod.slow),
            saves=self._agree_on_saves(live, pod),
        )

    def _must_end(self, hosts: list[HostStatus], pod: PodStatus) -> bool:
        unfinished = [host for host in hosts if host.outcome != Outcome.FINISHED]
        for host in unfinished:
            if host.round == pod.round and (host.outcome or host.state == status.EXITED):
                return True
        if unfinished:
            return self._has_lost_a_host(unfinished)
        if len(hosts) == pod.host_count:
            return True
        # All members have finished. The other hosts may be starting late, or still switching to the run's id.
        return self._seconds_in_stage > self._timing.silence and self._roster.age > self._context.patience

    def _has_lost_a_host(self, hosts: list[HostStatus]) -> bool:
        """A host's silence alone ends nothing, as only its storage may be down: the others must have stopped too."""
        silent = [host for host in hosts if not self._is_live(host)]
        live = [host for host in hosts if self._is_live(host)]
        for host in silent:
            self._context.warn_once(f"Host {host.host} has stopped writing its status.", (host.host, host.round))
        stuck_seconds = _STUCK_SILENCES * self._timing.silence
        if not all(_has_stopped(host, stuck_seconds) for host in live):
            return False
        allowed_silence = stuck_seconds
        if not any(host.is_stepping for host in live):
            # A pause outside the steps says little, so the host gets as long as a host that is being replaced.
            allowed_silence = max(stuck_seconds, self._context.patience)
        return any(self._is_silent(host.host, allowed_silence) for host in silent)

    def _track_slow_host(self, hosts: list[HostStatus], reported: tuple[int, str] | None) -> tuple[int, str] | None:
        """Returns the next value of `PodStatus.slow`, whose present value is `reported`."""
        slow = culprit.slow_host(hosts)
        candidate = slow.host if slow else None
        if candidate != self._slow_candidate:
            self._slow_candidate = candidate
            self._slow_candidate_since = self._roster.age
        if self._roster.age - self._slow_candidate_since < _SLOW_KEEPALIVES * self._timing.keepalive:
            return reported
        if reported and reported[0] == candidate:
            return reported  # The text stays as it is while the same host is slow, which saves writes.
        return slow

    def _agree_on_saves(self, live: list[HostStatus], pod: PodStatus) -> dict[str, Any] | None:
        """Returns the next value of `PodStatus.saves`."""
        running = [host for host in live if host.round == pod.round and host.state == status.RUNNING]
        stored_ballots = {host.host: host.ballot for host in running}
        if pod.saves is None and not any(stored_ballots.values()):
            return None
        ballots = [Ballot.of(stored_ballots.get(number)) for number in range(pod.host_count)]
        agreement = Agreement.of(pod.saves)
        revised = self._save_coordinator.revise(agreement, ballots, self._roster.age)

        why_not = why_no_agreement(ballots)
        is_training = any(ballot.rate for ballot in ballots) and pod.finished is None
        if why_not is not None and is_training and self._seconds_in_stage > self._timing.silence:
            self._context.warn_once(f"The pod cannot agree on extra saves: {why_not}.", "saves")
        if revised == agreement:
            return pod.saves
        return revised._asdict()

    # While the round ends.

    def _final_statuses(self, host_count: int) -> dict[int, HostStatus]:
        """The statuses of the hosts whose outcome in this round is known."""
        hosts = {}
        for number in range(host_count):
            host = self._final_status(number)
            if host is not None:
                hosts[host.host] = host
        return hosts

    def _final_status(self, number: int) -> HostStatus | None:
        host = self.members.get(number)
        if host is None:
            if self._roster.age > self._timing.silence:
                return HostStatus(number, outcome=ABSENT)
            return None
        has_reported = host.round == self._position.round and host.outcome is not None
        if has_reported and (host.state in _ATTEMPT_OVER or self._is_silent(number)):
            return host
        if host.state == status.EXITED or self._is_silent(number):
            return dataclasses.replace(host, outcome=GONE)
        return None


def _for_current_round(host: HostStatus, pod: PodStatus) -> HostStatus:
    """The host's status, with its outcome corrected to describe the pod's current round."""
    if host.cause in FROM_A_KEYBOARD:  # A stop by the user counts in any round.
        return host
    if host.round != pod.round:
        return dataclasses.replace(host, outcome=None, script_ended=False)
    if host.has_finished and host.outcome != Outcome.FINISHED:  # A scheduler took the host away after it finished.
        return dataclasses.replace(host, outcome=Outcome.FINISHED)
    return host


def _has_stopped(host: HostStatus, stuck_seconds: float) -> bool:
    """Whether the host has been idle for `stuck_seconds`, and for much longer than its steps take."""
    if host.rate:
        return host.idle > max(stuck_seconds, GROWTH / host.rate)
    return host.idle > stuck_seconds


def _kept_its_supervisor(host: HostStatus) -> bool:
    """Whether the supervisor that ran this host's attempt is still there."""
    has_run = host.outcome not in (GONE, ABSENT, Outcome.INTERRUPTED) and not host.is_newcomer
    return has_run and host.state != status.EXITED


def _with_details(verdict: Verdict, hosts: dict[int, HostStatus]) -> Verdict:
    """Add what the restart policy needs to know from the hosts' statuses."""
    if verdict.host is not None:
        verdict = dataclasses.replace(verdict, error_source=hosts[verdict.host].error_source)
    if verdict.outcome == Outcome.STALLED and any(host.ended_early for host in hosts.values()):
        verdict = dataclasses.replace(verdict, is_early=True)
    suspicions = [host.suspicion for host in hosts.values() if host.suspicion]
    if verdict.outcome in (Outcome.FAILED, Outcome.BAD_DATA) and suspicions:
        verdict = dataclasses.replace(verdict, suspicion=suspicions[0])
    return verdict

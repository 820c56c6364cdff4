"""One host's part in a pod: it starts, ends and restarts its attempts with the others."""

from __future__ import annotations

import dataclasses
import time
from typing import Callable

from ...base.deadline import Deadline
from ...base.output import WarnOnce, log
from ...errors import EXIT_STALLED
from ...model_dir import status
from ...model_dir.status import HostStatus, StatusWriter, Timing
from ...units import format_seconds
from ...watch.timers import GROWTH
from .. import policy
from ..hosts import Host
from ..peers import Peers
from . import culprit, shared
from .culprit import ABSENT, GONE, Verdict
from .roster import Roster
from .shared import PodStatus, SharedStatus

_LONG_SILENCES = 6  # Outside the steps, a host is considered gone only after this many times the usual silence.
_SLOW_PERIODS = 3  # A host is called slow once it has been for this many times the longest interval between writes.
_OVER = (status.ENDED, status.EXITED)
OUT_OF_REACH = Verdict(policy.STALLED, EXIT_STALLED, what="--model-dir is unreachable")


class Member(Peers):
    """`patience` is how long the pod waits for a host to come back, and this host for the storage."""

    def __init__(self, model_dir: str, host: Host, patience: float) -> None:
        super().__init__(StatusWriter(model_dir, HostStatus(host.number, host.total)))
        self._model_dir, self._host, self._patience = model_dir, host, patience
        self._timing = Timing.of(model_dir)
        self._shared = SharedStatus(model_dir, host, self._lead)
        self._roster = Roster(model_dir, host.total)
        self._round = 0
        self._slow_since: tuple[int | None, float] = (None, 0.0)
        self._warn_once = WarnOnce()
        self._has_run = False
        self.is_new = False  # It has come in at the end of an attempt.

    @property
    def leads(self) -> bool:
        return self._shared.leads

    @property
    def have_ended(self) -> bool:
        return self._shared.pod.position > (self._round, shared.STAGES.index(shared.RUNNING))

    @property
    def are_busy(self) -> bool:
        return self._shared.pod.busy not in (None, self._host.number)

    @property
    def one_has_finished(self) -> bool:
        return self._shared.pod.finished not in (None, self._host.number)

    @property
    def are_running(self) -> bool:
        return not self.have_ended and not self._shared.pod.all_finished

    def join(self) -> None:
        """A supervisor whose predecessor had begun the pod's current attempt tells the others that it is lost."""
        self._shared.open()
        pod, before = self._shared.pod, status.read(HostStatus, self._model_dir, f"host-{self._host.number}.json")
        before = before if before and (before.run, before.round) == (pod.run, pod.round) else None
        took_part = before is not None and before.state != status.WAITING and pod.stage != shared.GATHERING
        self._round, self.is_new = pod.round, took_part or pod.stage in (shared.ENDING, shared.RECOVERING)
        self._writer.update(run=pod.run, round=pod.round)
        if self.is_new:
            step = before.step if before and took_part else None
            self._writer.update(state=status.ENDED, outcome=GONE if took_part else ABSENT, step=step)
        self._writer.start()
        self._shared.start()

    def gather(self, prepare: Callable[[], None]) -> Verdict | None:
        """Wait until every host that has taken part is ready, and the leader has called `prepare`.

        Returns None when the attempt may start, and else why the pod has given up.
        """
        self._round = max(self._round, self._shared.pod.round)
        self._writer.update(state=status.WAITING, round=self._round, outcome=None)
        waited, is_first = Deadline(self._patience, time.monotonic), not self._has_run
        longest_outage = 2 * self._timing.silence if is_first else self._patience
        if not self._pass(shared.GATHERING, lambda pod: self._start_if_ready(pod, prepare, waited), longest_outage):
            if not is_first:
                return OUT_OF_REACH
            log.warning("Starting without a status from the other hosts.")
        pod = self._shared.pod
        if pod.stage == shared.DONE:
            return self._verdict()
        self._round, self._has_run = max(self._round, pod.round), True
        self._writer.update(run=pod.run, round=self._round)
        return None

    def start_anew(self) -> None:
        """The others have finished without this host, whose command has yet to run."""
        self._shared.renew()

    def settle(self, decide: Callable[[Verdict], Verdict]) -> Verdict | None:
        """Wait for every host's attempt to end. The leader names the culprit, and `decide` adds what to do.

        Returns None if the storage stays unreachable.
        """
        self._writer.update(state=status.ENDED)

        def duty(pod: PodStatus) -> None:
            hosts = {number: self._final(number, pod) for number in range(self._host.total)}
            if all(hosts.values()):
                verdict = decide(culprit.judge({number: host for number, host in hosts.items() if host}))
                stage = shared.RECOVERING if verdict.restart else shared.DONE
                self._shared.change(pod, stage=stage, verdict=dataclasses.asdict(verdict))

        return self._verdict() if self._pass(shared.ENDING, duty, self._patience) else None

    def recover(self, bring_back: Callable[[], None]) -> bool:
        """Wait for the leader to call `bring_back`. False if the storage stays unreachable."""

        def duty(pod: PodStatus) -> None:
            bring_back()
            self._shared.change(pod, round=pod.round + 1, stage=shared.GATHERING)

        return self._pass(shared.RECOVERING, duty, self._patience)

    def give_up(self, verdict: Verdict) -> None:
        """End the run for the entire pod, if this host leads it."""
        self._shared.change(self._shared.pod, stage=shared.DONE, verdict=dataclasses.asdict(verdict))

    def update_status(self, **fields: object) -> None:
        super().update_status(**fields)
        slow = self._shared.pod.slow
        if slow is not None:
            self._warn_once(f"host {slow[0]} is slow: {slow[1]}.", key=("slow", slow[0]))

    def close(self, **fields: object) -> None:
        super().close(**fields)
        self._shared.close()

    def _start_if_ready(self, pod: PodStatus, prepare: Callable[[], None], waited: Deadline) -> None:
        late = [host for host in self._members().values() if (host.round, host.state) != (pod.round, status.WAITING)]
        stopped = [host for host in late if host.state == status.EXITED and host.cause in culprit.FROM_A_KEYBOARD]
        if not late:
            prepare()
            self._shared.change(pod, stage=shared.RUNNING, busy=None, finished=None, all_finished=False)
        elif stopped and self._has_run:
            self.give_up(culprit.judge({stopped[0].host: stopped[0]}))
        elif waited.expired:
            what = f"did not come back within {format_seconds(self._patience)}"
            self.give_up(Verdict(policy.PREEMPTED, EXIT_STALLED, late[0].host, what))
        elif waited.idle > self._timing.silence:
            self._warn_once(f"Waiting for host {late[0].host} to come back, after round {pod.round - 1}.")

    def _pass(self, stage: str, duty: Callable[[PodStatus], None], longest_outage: float) -> bool:
        """Wait until the pod is past a stage of this round. Whichever host leads calls `duty` until then."""
        position, began = (self._round, shared.STAGES.index(stage)), time.monotonic()
        while self._shared.pod.position <= position:
            pod = self._shared.pod
            self._writer.update(run=pod.run)
            if self.leads and pod.position == position:
                duty(pod)
            if min(self._shared.outage, time.monotonic() - began) > longest_outage:
                return False
            time.sleep(self._timing.poll / 5)
        return True

    def _verdict(self) -> Verdict:
        """A host that was cut off for an entire round finds none, and joins the next."""
        fields = self._shared.pod.verdict or {"outcome": policy.PREEMPTED, "exit_code": EXIT_STALLED, "restart": True}
        return Verdict.of(fields)

    def _members(self) -> dict[int, HostStatus]:
        """The hosts that have taken part in this run."""
        hosts = {number: host for number, host in self._roster.hosts.items() if host.run == self._shared.pod.run}
        return {**hosts, self._host.number: self._writer.status}

    def _is_silent(self, number: int, times: int = 1) -> bool:
        return number != self._host.number and self._roster.silence(number) > times * self._timing.silence

    def _final(self, number: int, pod: PodStatus) -> HostStatus | None:
        """A host's final status in this round, or None until it is known."""
        host = self._members().get(number)
        if host is None:
            has_had_time = self._roster.age > self._timing.silence
            return HostStatus(number, outcome=ABSENT) if has_had_time else None
        if host.round == pod.round and host.outcome is not None and (host.state in _OVER or self._is_silent(number)):
            return host
        is_gone = host.state == status.EXITED or self._is_silent(number)
        return dataclasses.replace(host, outcome=GONE) if is_gone else None

    def _lead(self) -> None:
        """The leader's poll of the hosts, on the shared status's thread."""
        pod, members = self._shared.pod, self._members()
        has_reason = pod.stage != shared.RUNNING or any(map(self._is_silent, members))
        awaited = {n for n, host in members.items() if host.state not in _OVER or pod.stage != shared.ENDING}
        self._roster.poll(also=awaited if has_reason else set())
        hosts = [host for host in self._members().values() if host.round == pod.round]
        if pod.stage == shared.GATHERING and any(host.state not in (status.WAITING, status.EXITED) for host in hosts):
            self._shared.change(pod, stage=shared.RUNNING)  # One has started during an outage.
        if pod.stage != shared.RUNNING:
            return
        live = [host for host in hosts if not self._is_silent(host.host)]
        if self._must_end(hosts, live):
            self._shared.change(pod, stage=shared.ENDING)
            return
        done = [host.host for host in hosts if host.script_ended or host.outcome == policy.FINISHED]
        busy = min((host.host for host in live if host.is_busy), default=None)
        news = {"busy": busy, "finished": min(done, default=None), "all_finished": len(done) == len(hosts)}
        self._shared.change(pod, **news, slow=self._slow(live, pod.slow))

    def _must_end(self, hosts: list[HostStatus], live: list[HostStatus]) -> bool:
        """Silence alone ends nothing, as only that host's storage may be down: the others must have stopped too."""
        if any(host.outcome not in (None, policy.FINISHED, ABSENT) for host in hosts):
            return True
        if any(host.state == status.EXITED and host.outcome is None for host in hosts):
            return True
        if all(host.outcome is not None for host in hosts):  # The rest may only be starting late.
            return len(hosts) == self._host.total or self._roster.age > self._timing.silence
        running = [host for host in live if host.outcome is None]
        times = 1 if any(host.is_stepping for host in running) else _LONG_SILENCES
        has_stopped = all(host.idle > max(self._timing.silence, GROWTH / (host.rate or 1e9)) for host in running)
        return has_stopped and any(host.outcome is None and self._is_silent(host.host, times) for host in hosts)

    def _slow(self, hosts: list[HostStatus], known: tuple[int, str] | None) -> tuple[int, str] | None:
        """The text stays as it is while the same host is slow, which saves writes."""
        slow = culprit.slow_host(hosts)
        number = slow[0] if slow else None
        if number != self._slow_since[0]:
            self._slow_since = number, self._roster.age
        if self._roster.age - self._slow_since[1] < _SLOW_PERIODS * self._timing.keepalive:
            return known
        return known if known and known[0] == number else slow

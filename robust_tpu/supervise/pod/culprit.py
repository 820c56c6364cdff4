"""Which host is at fault, and which is slow: the one that differs from the rest. No I/O."""

from __future__ import annotations

import collections
import re
import statistics
from dataclasses import dataclass
from typing import Any, Collection, Mapping

from ...base import arguments, causes
from ...base.failures import printable
from ...base.heartbeat import TRANSIENT, UNCLASSIFIED
from ...errors import EXIT_STALLED
from ...model_dir.status import HostStatus
from .. import policy

# The outcomes of a host that has not reported an attempt.
GONE, ABSENT = "gone", "absent"
SLOWER = 1.5
FROM_A_KEYBOARD = ("SIGINT", "SIGQUIT")  # These stop the entire pod. A scheduler's signals take one host away.

# How strongly a host's ending suggests that it is the culprit, the strongest first.
_LOST, _OWN_FAULT, _NEVER_STARTED, _TRANSIENT, _LEFT_EARLY, _STUCK, _SUSPECT, _WAITING, _HEALTHY = range(9)
# What JAX and TensorFlow raise on a host whose peer has gone.
_LOST_PEER = re.compile(
    r"(?i)gloo|nccl|collective|coordination|barrier|heartbeat|/job:|(closed|reset) by peer|socket closed|another task"
)
_ABORTS = ("exit code 1", "killed by SIGABRT")  # And how their native code ends it.
_WAITS = (causes.PEER.code, causes.NOT_JOINED.code, causes.WORKER.code)
_BLOCKED = {
    causes.INPUT.code: "is waiting for input",
    causes.CHECKPOINT.code: "is blocked in a checkpoint",
    causes.COMPILE.code: "is still compiling",
    causes.FROZEN.code: "is frozen or holding the GIL",
    causes.ENDLESS.code: "is in an evaluation that has no end",
    causes.STEP_STUCK.code: "is not advancing its step count",
}


@dataclass(frozen=True)
class Verdict:
    """How a pod's attempt ended. The leader adds the last three."""

    outcome: str = policy.FINISHED
    exit_code: int = 0
    host: int | None = None  # The culprit.
    what: str = ""  # What it did, as in "is waiting for input at step 24".
    step: int | None = None
    first_step: int | None = None
    error_kind: str | None = None
    error_place: str | None = None
    restart: bool = False
    delay: float = 0.0
    reason: str = ""

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Verdict:
        """Fields that a later release has added are ignored."""
        return arguments.collect(cls, stored)

    def cause(self, on_host: int | None = None) -> str:
        what = printable(self.what)
        if self.host is None:
            return what
        is_witness = on_host not in (None, self.host)
        return f"waiting for host {self.host}, which {what}" if is_witness else f"host {self.host} {what}"


def judge(hosts: Mapping[int, HostStatus]) -> Verdict:
    """`hosts` has every host of the pod, each with an outcome."""
    present = [host for host in hosts.values() if host.outcome != ABSENT]
    if present and all(host.outcome == policy.FINISHED for host in present):
        return Verdict()
    ranks = {number: _rank(host, present) for number, host in hosts.items()}
    places = collections.Counter(host.stall_place for host in hosts.values())
    functions = collections.Counter(map(_function, hosts.values()))

    def oddness(host: HostStatus) -> tuple[int, ...]:
        step = -1 if host.step is None else host.step
        return ranks[host.host], step, functions[_function(host)], places[host.stall_place]

    culprit = min(hosts.values(), key=lambda host: (oddness(host), host.host))
    rank, alike = ranks[culprit.host], sum(oddness(host) == oddness(culprit) for host in hosts.values())
    if rank >= _SUSPECT and alike == len(present) > 1:
        return _no_culprit(next((host for host in present if not host.bystander), culprit), len(places) == 1)
    others = sum(ranks[host.host] == rank and _describe(host) == _describe(culprit) for host in hosts.values()) - 1
    what = _describe(culprit) + (f" (and {others} more like it)" if others else "")
    outcome, code, kind, place = _ending(culprit)
    return Verdict(outcome, code, culprit.host, what, culprit.step, culprit.first_step, kind, place)


def slow_host(hosts: Collection[HostStatus]) -> tuple[int, str] | None:
    """A host that steps less often than the rest or, where all keep in step, the one that does not wait for them."""
    stepping = [host for host in hosts if host.rate and host.is_stepping]
    if len(stepping) < 2:
        return None
    slowest = min(stepping, key=lambda host: host.rate or 0)
    usual = statistics.median(host.rate or 0 for host in stepping if host is not slowest)
    if (slowest.rate or 0) * SLOWER < usual:
        return slowest.host, f"it makes {slowest.rate:.3g} steps a second, and the others {usual:.3g}"
    shares = sorted((host.wait_share, host.host) for host in stepping if host.wait_share is not None)
    usual = statistics.median(share for share, _ in shares[1:]) if shares[1:] else 0.0
    if usual > 0.5 and (1 - shares[0][0]) > 1 - usual + 1 / 3:
        return shares[0][1], f"the others wait for {usual:.0%} of each step, and it for {shares[0][0]:.0%}"
    return None


def _function(host: HostStatus) -> str:
    """Where it stalled, without the line: hosts that poll in one loop are caught on different lines of it."""
    return (host.stall_place or "").partition(", line ")[0]


def _rank(host: HostStatus, present: list[HostStatus]) -> int:
    if host.outcome in (GONE, policy.INTERRUPTED):
        return _LOST
    if host.outcome == ABSENT:  # Where the others have made steps without it, it was not needed.
        return _HEALTHY + 1 if any(other.step not in (None, other.first_step) for other in present) else _NEVER_STARTED
    if host.outcome == policy.FINISHED:
        return _LEFT_EARLY if any(_was_left_behind(other) for other in present) else _HEALTHY
    if host.stall_code in _WAITS:
        return _WAITING
    if host.bystander:
        return _HEALTHY if host.stall_code is None else _SUSPECT if host.stall_code == causes.UNKNOWN.code else _STUCK
    if host.outcome == policy.STALLED:
        return _OWN_FAULT if host.stall_code in _BLOCKED else _SUSPECT
    if _LOST_PEER.search(host.cause) or (host.cause in _ABORTS and host.error_kind is None):
        return _SUSPECT
    return _TRANSIENT if host.error_kind == TRANSIENT else _OWN_FAULT


def _was_left_behind(host: HostStatus) -> bool:
    """Whether it was still training, or waiting for a peer, and had no fault of its own."""
    if host.outcome == policy.FINISHED or host.stall_code in _BLOCKED:
        return False
    return host.stall_code in _WAITS or host.is_stepping or _LOST_PEER.search(host.cause) is not None


def _describe(host: HostStatus) -> str:
    at = "" if host.step is None else f" at step {host.step}"
    if host.outcome == ABSENT:
        return "never started"
    if host.outcome == GONE:
        return "is gone with its supervisor" + (at and f", last seen{at}")
    if host.outcome == policy.FINISHED:
        return f"finished early{at}, before the other hosts"
    if host.outcome == policy.STALLED or host.bystander:
        where = " ".join(filter(None, ["is blocked", host.stall_place]))
        return _BLOCKED.get(host.stall_code or "", where) + at + ("" if host.stall_code else f" ({host.cause})")
    verbs = {policy.INTERRUPTED: "was stopped", policy.PREEMPTED: "was preempted"}
    return f"{verbs.get(str(host.outcome), 'crashed')}{at}: {host.cause}"


def _ending(host: HostStatus) -> tuple[str, int, str | None, str | None]:
    """The pod's outcome and exit code, and the kind and place of its error."""
    if host.outcome == policy.FINISHED:
        return policy.FAILED, 1, UNCLASSIFIED, f"host {host.host} finished early"
    if host.outcome == policy.INTERRUPTED and host.cause in FROM_A_KEYBOARD:
        return policy.INTERRUPTED, host.exit_code or 1, None, None
    if host.outcome in (GONE, policy.INTERRUPTED):
        return policy.PREEMPTED, EXIT_STALLED, None, None
    if host.outcome == ABSENT or host.bystander:
        return policy.STALLED, EXIT_STALLED, None, None
    return str(host.outcome), host.exit_code or 1, host.error_kind, host.error_place


def _no_culprit(host: HostStatus, same_place: bool) -> Verdict:
    outcome, code, kind, place = _ending(host)
    finding = "every host is in the same place" if same_place else "no host stands out"
    what = f"{host.cause}; {finding}" + ("" if host.step is None else f", at step {host.step}")
    return Verdict(outcome, code, None, what, host.step, host.first_step, kind, place)

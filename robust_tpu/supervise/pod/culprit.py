"""Which host is at fault, and which is slow: the one that differs from the rest. No I/O."""

from __future__ import annotations

import collections
import signal
import statistics
from dataclasses import dataclass
from typing import Any, Collection, Mapping, NamedTuple

from ...base import arguments, causes
from ...base.failures import printable
from ...base.messages import ErrorKind, Meeting, PhaseKind
from ...errors import EXIT_STALLED
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from ..signals import FROM_A_KEYBOARD

# The outcomes of a host that has not reported an attempt.
GONE, ABSENT = "gone", "absent"
SLOWER = 1.5

# How strongly a host's ending suggests that it is the culprit, the strongest first.
(
    _LOST,
    _OWN_FAULT,
    _NEVER_STARTED,
    _ALONE,
    _TRANSIENT,
    _DEVICE_ERROR,
    _LEFT_EARLY,
    _STUCK,
    _SUSPECT,
    _WAITING,
    _HEALTHY,
    _NOT_NEEDED,
) = range(12)
_ABORTS = (1, 128 + signal.SIGABRT)  # The exit codes with which JAX and TensorFlow end a host whose peer has gone.
_WAITS = (causes.PEER.code, causes.NOT_JOINED.code, causes.WORKER.code, causes.BACKEND.code)
_BLOCKED = {
    causes.INPUT.code: "is waiting for input",
    causes.CHECKPOINT.code: "is blocked in a checkpoint",
    causes.COMPILE.code: "is still compiling",
    causes.FROZEN.code: "is frozen or holding the GIL",
    causes.ENDLESS.code: "is in an evaluation that has no end",
    causes.STEP_STUCK.code: "is not advancing its step count",
}
_ALONE_IN: dict[str | None, str] = {
    Meeting.SAVE: "saves a checkpoint alone",
    Meeting.BARRIER: "enters a barrier alone",
}


@dataclass(frozen=True)
class Verdict:
    """How a pod's attempt ended. The leader adds the fields from `restart` on."""

    outcome: str = Outcome.FINISHED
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
    error_source: str | None = None
    is_early: bool = False
    suspicion: dict[str, Any] | None = None
    rollback: dict[str, Any] | None = None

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
    if all(host.outcome == Outcome.FINISHED for host in hosts.values()):
        return Verdict()
    scene = _Scene.of(present)
    ranks = {number: _rank(host, scene) for number, host in hosts.items()}
    places = collections.Counter(host.stall_place for host in hosts.values())
    functions = collections.Counter(map(_function, hosts.values()))

    def oddness(host: HostStatus) -> tuple[int, ...]:
        step = -1 if host.step is None else host.step
        return ranks[host.host], step, functions[_function(host)], places[host.stall_place]

    culprit = min(hosts.values(), key=lambda host: (oddness(host), host.host))
    rank, alike = ranks[culprit.host], sum(oddness(host) == oddness(culprit) for host in hosts.values())
    if rank >= _SUSPECT and alike == len(present) > 1:
        return _no_culprit(next((host for host in present if not host.bystander), culprit), len(places) == 1)
    what = _describe(culprit, rank)
    others = sum(ranks[host.host] == rank and _describe(host, rank) == what for host in hosts.values()) - 1
    if others:
        what += f" (and {others} more like it)"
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


class _Scene(NamedTuple):
    """What the hosts that were present show as a whole."""

    alone: set[int]
    needs_all: bool  # They have made no step without an absent host, or have nothing else to complain of.
    has_device_error: bool
    is_one_left_behind: bool

    @classmethod
    def of(cls, present: list[HostStatus]) -> _Scene:
        has_stepped = any(host.step not in (None, host.first_step) for host in present)
        return cls(
            alone=_alone(present),
            needs_all=not has_stepped or all(host.outcome == Outcome.FINISHED for host in present),
            has_device_error=any(host.from_runtime for host in present),
            is_one_left_behind=any(map(_was_left_behind, present)),
        )


def _alone(present: list[HostStatus]) -> set[int]:
    """The few hosts in a save, a barrier or other long work, while the rest are in a later step or have finished."""
    apart = [host for host in present if _is_apart(host)]
    rest = [host for host in present if not _is_apart(host)]
    # A save tells its own host the step, so that host's may only seem to be ahead.
    reached = min((host.step or 0 for host in apart if host.meeting != Meeting.SAVE), default=0)
    if len(apart) <= len(rest) and all(_has_gone_on(host, reached) for host in rest):
        return {host.host for host in apart}
    return set()


def _is_apart(host: HostStatus) -> bool:
    if host.outcome == Outcome.FINISHED:
        return False
    is_at_other_work = host.phase is not None and PhaseKind.of(host.phase) is PhaseKind.OTHER_WORK
    return host.meeting is not None or (is_at_other_work and host.bystander and host.stall_code is None)


def _has_gone_on(host: HostStatus, step: int) -> bool:
    if host.outcome == Outcome.FINISHED:
        return host.step is None or host.step >= step
    return host.stall_code == causes.PEER.code or host.lost_peer or _was_aborted(host)


def _was_aborted(host: HostStatus) -> bool:
    """Whether native code ended its process, in the middle of its script."""
    return host.exit_code in _ABORTS and host.error_kind is None and not host.script_ended


def _rank(host: HostStatus, scene: _Scene) -> int:
    if host.outcome in (GONE, Outcome.INTERRUPTED):
        return _LOST
    if host.outcome == ABSENT:
        return _NEVER_STARTED if scene.needs_all else _NOT_NEEDED
    if host.outcome == Outcome.FINISHED:
        return _LEFT_EARLY if scene.is_one_left_behind else _HEALTHY
    if host.host in scene.alone:
        return _ALONE
    if host.stall_code in _WAITS:
        return _WAITING
    if host.bystander:
        return {None: _HEALTHY, causes.UNKNOWN.code: _SUSPECT}.get(host.stall_code, _STUCK)
    if host.outcome == Outcome.STALLED:
        return _OWN_FAULT if host.stall_code in _BLOCKED else _SUSPECT
    return _rank_of_error(host, scene)


def _rank_of_error(host: HostStatus, scene: _Scene) -> int:
    """A runtime's error may follow from any other host's end, whatever it says. The script's own error cannot."""
    if host.from_runtime and host.outcome == Outcome.FAILED:
        return _SUSPECT if host.lost_peer else _DEVICE_ERROR
    is_transient = host.error_kind == ErrorKind.TRANSIENT
    if is_transient and scene.has_device_error:
        return _TRANSIENT
    if host.lost_peer or _was_aborted(host):
        return _SUSPECT
    return _TRANSIENT if is_transient else _OWN_FAULT


def _was_left_behind(host: HostStatus) -> bool:
    """Whether it was still training, or waiting for a peer, and had no fault of its own."""
    if host.outcome == Outcome.FINISHED or host.stall_code in _BLOCKED:
        return False
    return host.stall_code in _WAITS or host.is_stepping or host.lost_peer


def _describe(host: HostStatus, rank: int) -> str:
    at = "" if host.step is None else f" at step {host.step}"
    if rank == _ALONE:
        return _ALONE_IN.get(host.meeting, f"is still in the phase '{host.phase}'") + at
    if host.outcome == ABSENT:
        return "never started"
    if host.outcome == GONE:
        return "is gone with its supervisor" + (at and f", last seen{at}")
    if host.outcome == Outcome.FINISHED:
        return f"finished early{at}, before the other hosts"
    if host.outcome == Outcome.STALLED or host.bystander:
        where = " ".join(filter(None, ["is blocked", host.stall_place]))
        return _BLOCKED.get(host.stall_code or "", where) + at + ("" if host.stall_code else f" ({host.cause})")
    verbs: dict[str, str] = {Outcome.INTERRUPTED: "was stopped", Outcome.PREEMPTED: "was preempted"}
    return f"{verbs.get(str(host.outcome), 'crashed')}{at}: {host.cause}"


def _ending(host: HostStatus) -> tuple[str, int, str | None, str | None]:
    """The pod's outcome and exit code, and the kind and place of its error."""
    if host.outcome == Outcome.FINISHED:
        return Outcome.FAILED, 1, ErrorKind.UNCLASSIFIED, f"host {host.host} finished early"
    if host.outcome == Outcome.INTERRUPTED and host.cause in FROM_A_KEYBOARD:
        return Outcome.INTERRUPTED, host.exit_code or 1, None, None
    if host.outcome in (GONE, Outcome.INTERRUPTED):
        return Outcome.PREEMPTED, EXIT_STALLED, None, None
    if host.outcome == ABSENT or host.bystander:
        return Outcome.STALLED, EXIT_STALLED, None, None
    return str(host.outcome), host.exit_code or 1, host.error_kind, host.error_place


def _no_culprit(host: HostStatus, same_place: bool) -> Verdict:
    outcome, code, kind, place = _ending(host)
    finding = "every host is in the same place" if same_place else "no host stands out"
    what = f"{host.cause}; {finding}" + ("" if host.step is None else f", at step {host.step}")
    return Verdict(outcome, code, None, what, host.step, host.first_step, kind, place)

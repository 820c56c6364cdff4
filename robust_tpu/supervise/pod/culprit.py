"""Which host is at fault, and which is slow: the one that differs from the rest. No I/O."""

from __future__ import annotations

import collections
import dataclasses
import enum
import signal
import statistics
from typing import Collection, Mapping, NamedTuple

from ...base import causes
from ...base.messages import ErrorKind, Meeting, PhaseKind
from ...errors import EXIT_STALLED
from ...model_dir.attempts import Outcome
from ...model_dir.status import HostStatus
from ..signals import FROM_A_KEYBOARD
from .pod_status import Verdict

# The outcomes of a host that has not reported an attempt.
GONE = "gone"  # It was lost, together with its supervisor.
ABSENT = "absent"  # It never started.

_ABORT_EXIT_CODES = (1, 128 + signal.SIGABRT)  # With these, JAX and TensorFlow end a host whose peer has gone.
# The stall codes of a host that waits for other hosts.
_WAITING_STALLS = (causes.PEER.code, causes.NOT_JOINED.code, causes.WORKER.code, causes.BACKEND.code)
# The stall codes of a host that is blocked by its own work, each with its description.
_OWN_STALLS: dict[str | None, str] = {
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


class _Rank(enum.IntEnum):
    """How strongly a host's ending suggests that it is the culprit. The lowest rank is the strongest."""

    LOST = enum.auto()
    OWN_FAULT = enum.auto()
    NEVER_STARTED = enum.auto()
    ALONE = enum.auto()
    TRANSIENT_ERROR = enum.auto()
    DEVICE_ERROR = enum.auto()
    FINISHED_EARLY = enum.auto()
    STUCK = enum.auto()
    SUSPECT = enum.auto()  # From here on, a rank that all hosts share blames none of them.
    WAITING = enum.auto()
    HEALTHY = enum.auto()
    NOT_NEEDED = enum.auto()


class _Score(NamedTuple):
    """The host with the lowest score is the culprit. Each field breaks ties of the fields before it."""

    rank: _Rank
    step: int
    hosts_in_same_function: int
    hosts_on_same_line: int


class _Overview(NamedTuple):
    """What the hosts that took part show as a whole."""

    alone: set[int]  # See `_hosts_working_alone`.
    blames_absent_hosts: bool  # The others have made no step, or have nothing else to complain of.
    has_device_error: bool
    is_any_left_behind: bool

    @classmethod
    def of(cls, present: list[HostStatus]) -> _Overview:
        has_stepped = any(host.step not in (None, host.first_step) for host in present)
        have_all_finished = all(host.outcome == Outcome.FINISHED for host in present)
        return cls(
            alone=_hosts_working_alone(present),
            blames_absent_hosts=not has_stepped or have_all_finished,
            has_device_error=any(host.from_runtime for host in present),
            is_any_left_behind=any(_was_left_behind(host) for host in present),
        )


def judge(hosts: Mapping[int, HostStatus]) -> Verdict:
    """How a round has ended, and who is at fault. `hosts` has every host of the pod, each with an outcome."""
    if all(host.outcome == Outcome.FINISHED for host in hosts.values()):
        return Verdict()
    present = [host for host in hosts.values() if host.outcome != ABSENT]
    scores = _scores(hosts, _Overview.of(present))
    culprit = min(hosts.values(), key=lambda host: (scores[host.host], host.host))
    score = scores[culprit.host]

    tied_count = list(scores.values()).count(score)
    are_all_tied = len(present) > 1 and tied_count == len(present)
    if are_all_tied and score.rank >= _Rank.SUSPECT:
        return _verdict_without_culprit(hosts.values(), present, culprit)

    what = _describe(culprit, score.rank)
    same_rank = [host for host in hosts.values() if scores[host.host].rank == score.rank]
    other_count = sum(_describe(host, score.rank) == what for host in same_rank) - 1
    if other_count:
        what += f" (and {other_count} more like it)"
    return dataclasses.replace(_verdict_from(culprit), host=culprit.host, what=what)


def _scores(hosts: Mapping[int, HostStatus], overview: _Overview) -> dict[int, _Score]:
    hosts_by_function = collections.Counter(_stall_function(host) for host in hosts.values())
    hosts_by_line = collections.Counter(host.stall_place for host in hosts.values())
    scores = {}
    for number, host in hosts.items():
        step = -1 if host.step is None else host.step
        scores[number] = _Score(
            rank=_rank(host, overview),
            step=step,
            hosts_in_same_function=hosts_by_function[_stall_function(host)],
            hosts_on_same_line=hosts_by_line[host.stall_place],
        )
    return scores


def _stall_function(host: HostStatus) -> str:
    """Where the host stalled, without the line: hosts that poll in one loop are caught on different lines of it."""
    return (host.stall_place or "").partition(", line ")[0]


def _hosts_working_alone(present: list[HostStatus]) -> set[int]:
    """The few hosts in a save, a barrier or other long work, while the rest are in a later step or have finished."""
    outside = [host for host in present if _is_outside_steps(host)]
    rest = [host for host in present if not _is_outside_steps(host)]
    if len(outside) > len(rest):
        return set()
    # A save tells its own host the step, so a host that is saving may only seem to be ahead.
    steps = [host.step or 0 for host in outside if host.meeting != Meeting.SAVE]
    lowest_step = min(steps, default=0)
    if all(_has_gone_on(host, lowest_step) for host in rest):
        return {host.host for host in outside}
    return set()


def _is_outside_steps(host: HostStatus) -> bool:
    if host.outcome == Outcome.FINISHED:
        return False
    if host.meeting is not None:
        return True
    is_at_other_work = host.phase is not None and PhaseKind.from_name(host.phase) is PhaseKind.OTHER_WORK
    return is_at_other_work and host.bystander and host.stall_code is None


def _has_gone_on(host: HostStatus, step: int) -> bool:
    """Whether the host has finished at `step` or later, or has failed for lack of a peer."""
    if host.outcome == Outcome.FINISHED:
        return host.step is None or host.step >= step
    return host.stall_code == causes.PEER.code or host.lost_peer or _was_aborted(host)


def _was_aborted(host: HostStatus) -> bool:
    """Whether native code ended the host's process in the middle of its script."""
    return host.exit_code in _ABORT_EXIT_CODES and host.error_kind is None and not host.script_ended


def _was_left_behind(host: HostStatus) -> bool:
    """Whether the host was still training, or waiting for a peer, and had no fault of its own."""
    if host.outcome == Outcome.FINISHED or host.stall_code in _OWN_STALLS:
        return False
    return host.stall_code in _WAITING_STALLS or host.is_stepping or host.lost_peer


def _rank(host: HostStatus, overview: _Overview) -> _Rank:
    if host.outcome in (GONE, Outcome.INTERRUPTED):
        return _Rank.LOST
    if host.outcome == ABSENT:
        return _Rank.NEVER_STARTED if overview.blames_absent_hosts else _Rank.NOT_NEEDED
    if host.outcome == Outcome.FINISHED:
        return _Rank.FINISHED_EARLY if overview.is_any_left_behind else _Rank.HEALTHY
    if host.host in overview.alone:
        return _Rank.ALONE
    if host.stall_code in _WAITING_STALLS:
        return _Rank.WAITING
    if host.bystander:
        return _rank_of_bystander(host)
    if host.outcome == Outcome.STALLED:
        return _Rank.OWN_FAULT if host.stall_code in _OWN_STALLS else _Rank.SUSPECT
    return _rank_of_error(host, overview)


def _rank_of_bystander(host: HostStatus) -> _Rank:
    if host.stall_code is None:
        return _Rank.HEALTHY
    if host.stall_code == causes.UNKNOWN.code:
        return _Rank.SUSPECT
    return _Rank.STUCK


def _rank_of_error(host: HostStatus, overview: _Overview) -> _Rank:
    """A runtime's error may follow from any other host's end, whatever it says. The script's own error cannot."""
    if host.from_runtime and host.outcome == Outcome.FAILED:
        return _Rank.SUSPECT if host.lost_peer else _Rank.DEVICE_ERROR
    is_transient = host.error_kind == ErrorKind.TRANSIENT
    if is_transient and overview.has_device_error:
        return _Rank.TRANSIENT_ERROR
    if host.lost_peer or _was_aborted(host):
        return _Rank.SUSPECT
    if is_transient:
        return _Rank.TRANSIENT_ERROR
    return _Rank.OWN_FAULT


def _describe(host: HostStatus, rank: _Rank) -> str:
    """What the host did, as in "is waiting for input at step 24"."""
    at_step = _at_step(host)
    if rank == _Rank.ALONE:
        return _ALONE_IN.get(host.meeting, f"is still in the phase '{host.phase}'") + at_step
    if host.outcome == ABSENT:
        return "never started"
    if host.outcome == GONE:
        if at_step:
            return f"is gone with its supervisor, last seen{at_step}"
        return "is gone with its supervisor"
    if host.outcome == Outcome.FINISHED:
        return f"finished early{at_step}, before the other hosts"
    if host.outcome == Outcome.STALLED or host.bystander:
        return _describe_stall(host)
    if host.outcome == Outcome.INTERRUPTED:
        return f"was stopped{at_step}: {host.cause}"
    if host.outcome == Outcome.PREEMPTED:
        return f"was preempted{at_step}: {host.cause}"
    return f"crashed{at_step}: {host.cause}"


def _describe_stall(host: HostStatus) -> str:
    if host.stall_code in _OWN_STALLS:
        text = _OWN_STALLS[host.stall_code]
    elif host.stall_place:
        text = f"is blocked {host.stall_place}"
    else:
        text = "is blocked"
    text += _at_step(host)
    if not host.stall_code:
        text += f" ({host.cause})"
    return text


def _at_step(host: HostStatus) -> str:
    if host.step is None:
        return ""
    return f" at step {host.step}"


def _verdict_from(host: HostStatus) -> Verdict:
    """The pod's outcome, exit code, error and steps, if this host's ending decides them. It names no culprit yet."""
    if host.outcome == Outcome.FINISHED:
        place = f"host {host.host} finished early"
        verdict = Verdict(Outcome.FAILED, 1, error_kind=ErrorKind.UNCLASSIFIED, error_place=place)
    elif host.outcome == Outcome.INTERRUPTED and host.cause in FROM_A_KEYBOARD:
        verdict = Verdict(Outcome.INTERRUPTED, host.exit_code or 1)
    elif host.outcome in (GONE, Outcome.INTERRUPTED):
        verdict = Verdict(Outcome.PREEMPTED, EXIT_STALLED)
    elif host.outcome == ABSENT or host.bystander:
        verdict = Verdict(Outcome.STALLED, EXIT_STALLED)
    else:
        exit_code = host.exit_code or 1
        verdict = Verdict(str(host.outcome), exit_code, error_kind=host.error_kind, error_place=host.error_place)
    return dataclasses.replace(verdict, step=host.step, first_step=host.first_step)


def _verdict_without_culprit(hosts: Collection[HostStatus], present: list[HostStatus], fallback: HostStatus) -> Verdict:
    """The pod reports the ending of the first host that ended by itself, or else that of `fallback`."""
    ended_by_itself = [host for host in present if not host.bystander]
    example = ended_by_itself[0] if ended_by_itself else fallback
    if len({host.stall_place for host in hosts}) == 1:
        what = f"{example.cause}; every host is in the same place"
    else:
        what = f"{example.cause}; no host stands out"
    if example.step is not None:
        what += f", at step {example.step}"
    return dataclasses.replace(_verdict_from(example), what=what)


# Slow hosts.

_SLOW_RATE_FACTOR = 1.5  # A host is slow if the others make this many times its steps.
_MIN_USUAL_WAIT_SHARE = 0.5  # A host holds the others up if they wait for more than this share of each step,
_MIN_EXTRA_WORK_SHARE = 1 / 3  # and it works for this much more of a step than they do.


class SlowHost(NamedTuple):
    host: int
    evidence: str


def slow_host(hosts: Collection[HostStatus]) -> SlowHost | None:
    """A host that steps less often than the rest or, where all keep in step, the host that the rest wait for."""
    stepping = [host for host in hosts if host.rate and host.is_stepping]
    return _slow_by_rate(stepping) or _slow_by_waiting(stepping)


def _slow_by_rate(hosts: list[HostStatus]) -> SlowHost | None:
    rates = {host.host: host.rate for host in hosts if host.rate}
    if len(rates) < 2:
        return None
    slowest = min(rates, key=lambda number: rates[number])
    rate = rates.pop(slowest)
    usual_rate = statistics.median(rates.values())
    if rate * _SLOW_RATE_FACTOR < usual_rate:
        return SlowHost(slowest, f"it makes {rate:.3g} steps a second, and the others {usual_rate:.3g}")
    return None


def _slow_by_waiting(hosts: list[HostStatus]) -> SlowHost | None:
    wait_shares = {host.host: host.wait_share for host in hosts if host.wait_share is not None}
    if len(wait_shares) < 2:
        return None
    slowest = min(wait_shares, key=lambda number: (wait_shares[number], number))
    wait_share = wait_shares.pop(slowest)
    usual_wait_share = statistics.median(wait_shares.values())
    work_share = 1 - wait_share
    usual_work_share = 1 - usual_wait_share
    if usual_wait_share > _MIN_USUAL_WAIT_SHARE and work_share > usual_work_share + _MIN_EXTRA_WORK_SHARE:
        evidence = f"the others wait for {usual_wait_share:.0%} of each step, and it for {wait_share:.0%}"
        return SlowHost(slowest, evidence)
    return None

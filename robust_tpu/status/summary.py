"""How a job is doing, from its model folder alone.

This is the JSON of `robust-tpu status`, but for "history". That is for the tables and the page, and also has the
current attempt and those of scripts with no supervisor.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import time
from typing import Any, Iterator

from ..base import arguments, storage
from ..base.deadline import wait_until
from ..model_dir import attempts, status
from ..model_dir.attempts import Attempt, Outcome
from ..model_dir.folder import ModelFolder
from ..model_dir.listing import list_folder
from ..model_dir.status import HostStatus, Timing
from ..supervise import advice, channel
from ..supervise.account import Account, Entry
from ..supervise.pod.pod_status import DONE, PodStatus, Verdict
from ..watch import time_split
from . import failure, history
from .history import Joint

FORMAT_VERSION = 1
RUNNING, FINISHED, FAILED = "running", "finished", "failed"
_MOST_RUNS = 200  # The statuses of a single host's older runs are not read.
_LOST = "its supervisor or script stopped without writing a final status"


def summarize(model_dir: str) -> dict[str, Any]:
    folder = ModelFolder(model_dir)
    folder.refresh()
    statuses = _read_statuses(folder)
    joints = history.assemble(_read_logs(folder), statuses)
    hosts, relay = _current_hosts(statuses)
    if not hosts and not joints:
        hosts = [_starting_host(model_dir)]
    pod = status.read(PodStatus, model_dir, status.POD_FILE) if hosts and hosts[0].host_count > 1 else None
    lost = _lost(model_dir, [*hosts, *relay])
    state, cause = _state([*relay, *hosts], lost, joints, pod)
    live = _live_attempt(joints, hosts, relay) if state == RUNNING else None
    joints = [joint for joint in joints if joint is not live] + ([live] if live else [])
    checkpoint = _last_checkpoint(folder)
    account = Account([_with_checkpoint(joint, checkpoint) for joint in joints], is_live=live is not None)
    ended = [(joint, entry) for joint, entry in zip(joints, account.entries) if joint is not live]
    culprit = _culprit(pod, state)
    return {
        "version": FORMAT_VERSION,
        "model_dir": model_dir,
        "written_at": time.time(),
        "state": state,
        "cause": cause,
        **_progress(hosts, joints, state),
        "heartbeat_age_seconds": _heartbeat_age(model_dir, hosts, lost),
        "last_checkpoint": checkpoint,
        "culprit": culprit,
        "slow": dict(zip(("host", "evidence"), pod.slow)) if pod and pod.slow and state == RUNNING else None,
        "failure": _last_failure(ended, folder, hosts, culprit) if state != FINISHED else None,
        "advice": [{**one._asdict(), "text": one.text} for one in advice.advise(account)],
        "hosts": _host_rows(hosts, lost, joints, account),
        "attempts": [_as_logged(joint, entry) for joint, entry in ended if joint.is_logged or joint.attempt.job],
        "history": [_attempt_row(joint, entry, joint is live) for joint, entry in zip(joints, account.entries)],
        "time": _time(account),
        "total_seconds": round(account.total, 3),
    }


def _read_logs(folder: ModelFolder) -> Iterator[list[dict[str, Any]]]:
    """The one with the most attempts comes first. They are parsed one at a time to save memory."""
    names = sorted(filter(attempts.LOG_FILES.fullmatch, folder.listing), key=lambda name: (len(name), name))
    with concurrent.futures.ThreadPoolExecutor(16) as readers:
        contents = list(readers.map(lambda name: storage.read_bytes(storage.join(folder.path, name)), names))
    return map(attempts.parse, sorted(contents, key=lambda content: -content.count(b"\n")))


def _read_statuses(folder: ModelFolder) -> list[HostStatus]:
    """The one that was written last comes first."""
    names = sorted(folder.host_statuses, key=lambda name: folder.statuses[name].written, reverse=True)
    old_runs = set([name for name in names if name.startswith("run-")][_MOST_RUNS:])
    return status.read_hosts(folder.path, [name for name in names if name not in old_runs])


def _current_hosts(statuses: list[HostStatus]) -> tuple[list[HostStatus], list[HostStatus]]:
    """The hosts of the run that wrote last, and any supervisor that follows them from another machine."""
    trainers = [host for host in statuses if not host.evaluator] or statuses
    direct = [host for host in trainers if not host.relays] or trainers
    hosts = sorted((host for host in direct if host.run == direct[0].run), key=lambda host: host.host)
    relays = [host for host in trainers if host.relays and host.run != direct[0].run]
    return hosts, [host for host in relays[:1] if host.state != status.EXITED or host is trainers[0]]


def _starting_host(model_dir: str) -> HostStatus:
    """A supervisor writes nothing until the script has had its chance to make the folder."""
    started_at = channel.started_for(model_dir)
    if started_at is None:
        rule = "holds no status and no log of attempts"
        arguments.refuse("DIR", model_dir, rule, "Name the --model-dir of a `robust-tpu run` that has begun to train.")
    now = time.time()
    return HostStatus(state=status.RUNNING, phase="startup", updated_at=now, idle=round(now - started_at, 1))


def _lost(model_dir: str, hosts: list[HostStatus]) -> set[str]:
    """The statuses that are no longer rewritten. Clocks may differ, so one that looks old is watched for a while."""
    timing = Timing.of(model_dir)
    old = {
        h.file_name for h in hosts if h.state != status.EXITED and abs(time.time() - h.updated_at) > timing.silence / 2
    }
    before = list_folder(status.path(model_dir)) if old else {}

    def have_written() -> bool:
        time.sleep(timing.poll)
        now = list_folder(status.path(model_dir))
        old.difference_update([name for name in old if now.get(name) != before.get(name)])
        return not old

    if old:
        wait_until(have_written, 3 * min(timing.keepalive, timing.keepalive / timing.poll))
    return old


def _state(hosts: list[HostStatus], lost: set[str], joints: list[Joint], pod: PodStatus | None) -> tuple[str, str]:
    if any(host.state != status.EXITED and host.file_name not in lost for host in hosts):
        return RUNNING, ""
    outcome: str | None
    if not hosts:  # The first release wrote only the log.
        outcome, cause = joints[-1].attempt.outcome, joints[-1].attempt.cause
    elif pod is not None and pod.stage == DONE and pod.verdict:
        outcome, cause = pod.verdict["outcome"], Verdict.of(pod.verdict).cause()
    else:
        last = next((host for host in hosts if host.state == status.EXITED), None)
        is_pod = pod is not None and last is not None and last.outcome == Outcome.FINISHED
        outcome, cause = (last.outcome, last.cause) if last and not is_pod else ("lost", _LOST)
    return (FINISHED, "") if outcome == Outcome.FINISHED else (FAILED, f"{outcome}: {cause}".rstrip(": "))


def _culprit(pod: PodStatus | None, state: str) -> dict[str, Any] | None:
    """The culprit of the latest ended attempt, unless the job has finished since."""
    if pod is None or not pod.verdict or pod.verdict["host"] is None or state == FINISHED:
        return None
    return {"host": pod.verdict["host"], "cause": Verdict.of(pod.verdict).cause()}


def _live_attempt(joints: list[Joint], hosts: list[HostStatus], relay: list[HostStatus]) -> Joint | None:
    runs = {host.run for host in [*hosts, *relay] if host.state != status.EXITED}
    return next((joint for joint in reversed(joints) if not joint.is_logged and joint.attempt.run in runs), None)


def _with_checkpoint(joint: Joint, checkpoint: dict[str, Any] | None) -> Attempt:
    """Nobody has followed the files of a script with no supervisor, so the folder's newest is taken for its own."""
    attempt = joint.attempt
    if attempt.job or joint.is_logged or checkpoint is None:
        return attempt
    return dataclasses.replace(
        attempt, advanced=True, to_step=checkpoint["step"], course={**attempt.course, "unsaved_seconds": 0.0}
    )


def _progress(hosts: list[HostStatus], joints: list[Joint], state: str) -> dict[str, Any]:
    lead = next((host for host in hosts if host.step is not None), hosts[0] if hosts else HostStatus())
    last_steps = [joint.attempt.last_step for joint in joints if joint.attempt.last_step]
    losses = [joint.attempt.loss for joint in joints if joint.attempt.loss is not None]
    is_running = state == RUNNING
    has_own_loss = lead.loss is not None or lead.loss_is_nan
    return {
        "step": lead.step if lead.step is not None or not last_steps else last_steps[-1],
        "rate": lead.rate if state != FAILED or lead.state == status.EXITED else None,
        "call_rate": next((host.call_rate for host in hosts if host.call_rate), None),
        "loss": lead.loss if has_own_loss or not losses else losses[-1],
        "loss_is_nan": lead.loss_is_nan,
        "idle_seconds": lead.idle if is_running else None,
        "until_step": lead.until_step,
        "eta_seconds": _seconds_left(lead) if is_running else None,
    }


def _seconds_left(host: HostStatus) -> float | None:
    """At the attempt's pace so far, with its saves and evaluations."""
    points = host.course.get("points", [])
    if host.until_step is None or host.step is None or len(points) < 2:
        return None
    (began, first), (ended, last) = points[0], points[-1]
    if last <= first or ended <= began:
        return None
    return round(max(host.until_step - host.step, 0) * (ended - began) / (last - first), 1)


def _heartbeat_age(model_dir: str, hosts: list[HostStatus], lost: set[str]) -> float | None:
    """A status that is being rewritten is fresh, whatever its writer's clock says."""
    ages = []
    for host in hosts:
        age = time.time() - host.updated_at
        is_rewritten = host.state != status.EXITED and host.file_name not in lost
        is_skewed = is_rewritten and abs(age) > Timing.of(model_dir).silence / 2
        ages.append((0.0 if is_skewed else max(age, 0.0)) + (host.silent or 0.0))
    return round(min(ages), 1) if ages else None


def _last_failure(
    ended: list[tuple[Joint, Entry]], folder: ModelFolder, hosts: list[HostStatus], culprit: dict[str, Any] | None
) -> dict[str, Any] | None:
    if not ended or ended[-1][0].attempt.outcome == Outcome.FINISHED:
        return None
    joint = ended[-1][0]
    at_fault = [host for host in hosts if culprit and host.host == culprit["host"]]
    described = failure.describe_failure(joint.attempt, folder, at_fault[0].stall_code if at_fault else None)
    return {**described, "cause": culprit["cause"]} if culprit else described


def _host_rows(hosts: list[HostStatus], lost: set[str], joints: list[Joint], account: Account) -> list[dict[str, Any]]:
    timelines: dict[int, list[dict[str, Any]]] = {}
    for number, (joint, entry) in enumerate(zip(joints, account.entries), start=1):
        for host, record in joint.by_host.items():
            spans = time_split.with_last_steps_redone(record["spans"], entry.seconds[time_split.REDONE])
            timelines.setdefault(host, []).append(
                {"attempt": number, "started_at": record["started_at"], "spans": spans}
            )
    every = sorted([*hosts, *_hosts_with_no_status(hosts, joints)], key=lambda host: host.host)
    return [_host_row(host, timelines.get(host.host, []), host.file_name in lost) for host in every]


def _host_row(host: HostStatus, timeline: list[dict[str, Any]], is_lost: bool) -> dict[str, Any]:
    state = host.outcome if host.state == status.EXITED and host.outcome is not None else host.state
    return {
        **{name: getattr(host, name) for name in ("host", "hostname", "step", "cause", "updated_at")},
        "state": "lost" if is_lost else state,
        "phase": None if host.outcome == Outcome.FINISHED else host.phase,
        "rate": None if is_lost else host.rate,
        "idle_seconds": host.idle,
        "timeline": timeline,
    }


def _hosts_with_no_status(hosts: list[HostStatus], joints: list[Joint]) -> list[HostStatus]:
    if not hosts:
        last = joints[-1].record
        return [HostStatus(hostname=last.get("hostname", ""), state=last["outcome"], step=last.get("last_step"))]
    missing = set(range(hosts[0].host_count)) - {host.host for host in hosts}
    return [HostStatus(number, hostname="", state="never started") for number in missing]


def _as_logged(joint: Joint, entry: Entry) -> dict[str, Any]:
    """Later attempts may have shown that fewer of its steps were kept. An earlier release's line stays as it is."""
    record = {key: value for key, value in joint.record.items() if key != "spans"}
    return {**record, **_accounted(entry)} if "course" in record else record


def _attempt_row(joint: Joint, entry: Entry, is_live: bool) -> dict[str, Any]:
    row = {**joint.record, **_accounted(entry)}
    return {**row, "outcome": RUNNING, "cause": ""} if is_live else row


def _accounted(entry: Entry) -> dict[str, float]:
    seconds = {"kept_seconds": entry.kept, "lost_seconds": entry.lost, "gap_seconds": entry.gap}
    return {key: round(value, 3) for key, value in seconds.items()}


def _time(account: Account) -> dict[str, float | None]:
    unmeasured = [kind for kind in account.unmeasured if account.seconds[kind] < account.total / 100]
    return {kind: None if kind in unmeasured else round(seconds, 3) for kind, seconds in account.seconds.items()}


def _last_checkpoint(folder: ModelFolder) -> dict[str, Any] | None:
    newest = max(folder.newest.values(), key=lambda saved: (saved.step or -1, saved.written), default=None)
    return {"path": storage.join(folder.path, newest.name), "step": newest.step} if newest else None

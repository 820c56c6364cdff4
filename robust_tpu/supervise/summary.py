"""How a job is doing, from its model folder alone. This is the JSON of `robust-tpu status`."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import time
from typing import Any, Callable, Iterable, TypeVar

from ..base import arguments, storage
from ..base.deadline import wait_until
from ..model_dir import attempts, status
from ..model_dir.attempts import Outcome
from ..model_dir.folder import ModelFolder
from ..model_dir.listing import list_folder
from ..model_dir.status import HostStatus, Timing
from ..watch import time_split
from .pod.culprit import Verdict
from .pod.shared import DONE, PodStatus

T = TypeVar("T")
FORMAT_VERSION = 1
RUNNING, FINISHED, FAILED = "running", "finished", "failed"
_MOST_RUNS = 20  # The statuses of a single host's older runs are not read.
_LOST = "its supervisor or script stopped without writing a final status"


def summarize(model_dir: str) -> dict[str, Any]:
    folder = ModelFolder(model_dir)
    folder.refresh()
    logs = _read_all(lambda name: attempts.read(storage.join(model_dir, name)), _matching(folder.listing))
    history = sorted((record for log in logs for record in log), key=lambda record: record.get("started_at", 0))
    runs = {one.get("run") for one in history}
    history = [one for one in history if one.get("relays", "") not in runs]  # That machine's own log tells more.
    hosts, relay = _current_hosts(folder)
    if not hosts and not history:
        rule = "holds no status and no log of attempts"
        arguments.refuse("DIR", model_dir, rule, "Name the --model-dir of a `robust-tpu run` that has begun to train.")
    pod = status.read(PodStatus, model_dir, status.POD_FILE) if hosts and hosts[0].host_count > 1 else None
    lost = _lost(model_dir, [*hosts, *relay])
    rows = [_host_row(host, history, host.file_name in lost) for host in hosts]
    rows += _missing_rows(hosts, history)
    rows.sort(key=lambda row: row["host"])
    joint = _joint_attempts(history)
    state, cause = _state([*relay, *hosts], lost, joint, pod)
    lead = next((host for host in hosts if host.step is not None), None)
    return {
        "version": FORMAT_VERSION,
        "model_dir": model_dir,
        "state": state,
        "cause": cause,
        "step": lead.step if lead else next((one["last_step"] for one in joint[::-1] if one.get("last_step")), None),
        "rate": lead.rate if lead else None,
        "call_rate": next((host.call_rate for host in hosts if host.call_rate), None),
        "last_checkpoint": _last_checkpoint(folder),
        "culprit": _culprit(pod, state),
        "slow": dict(zip(("host", "evidence"), pod.slow)) if pod and pod.slow and state == RUNNING else None,
        "hosts": rows,
        "attempts": [{key: value for key, value in one.items() if key != "spans"} for one in joint],
        "time": _time(joint, [host for host in hosts if _is_unlogged(host, history)][:1], state),
    }


def _matching(names: Iterable[str]) -> list[str]:
    return sorted(filter(attempts.LOG_FILES.fullmatch, names))


def _read_all(read: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with concurrent.futures.ThreadPoolExecutor(16) as readers:
        return list(readers.map(read, names))


def _current_hosts(folder: ModelFolder) -> tuple[list[HostStatus], list[HostStatus]]:
    """The hosts of the run that wrote last, and any supervisor that follows them from another machine."""
    names = sorted(folder.statuses, key=lambda name: folder.statuses[name].written, reverse=True)
    runs = [name for name in names if name.startswith("run-")][:_MOST_RUNS]
    wanted = [name for name in names if name.endswith(".json") and (name.startswith("host-") or name in runs)]
    found = status.read_hosts(folder.path, wanted)
    trainers = [host for host in found if not host.evaluator] or found
    direct = [host for host in trainers if not host.relays] or trainers
    hosts = sorted((host for host in direct if host.run == direct[0].run), key=lambda host: host.host)
    relays = [host for host in trainers if host.relays and host not in hosts]
    return hosts, [host for host in relays[:1] if host.state != status.EXITED or host is trainers[0]]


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


def _state(hosts: list[HostStatus], lost: set[str], joint: list[Any], pod: PodStatus | None) -> tuple[str, str]:
    if any(host.state != status.EXITED and host.file_name not in lost for host in hosts):
        return RUNNING, ""
    if not hosts:  # The first release wrote only the log.
        outcome, cause = joint[-1]["outcome"], joint[-1].get("cause", "")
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


def _is_unlogged(host: HostStatus, history: list[dict[str, Any]]) -> bool:
    """Whether the host's status describes an attempt that the log does not have yet."""
    logged = [one for one in history if (one.get("run"), one.get("host", 0)) == (host.run, host.host)]
    if any(one.get("relays") == host.run for one in history):
        return False
    return host.started_at is not None and all(one["started_at"] + one["seconds"] < host.started_at for one in logged)


def _host_row(host: HostStatus, history: list[dict[str, Any]], is_lost: bool) -> dict[str, Any]:
    own = [one for one in history if one.get("host", 0) == host.host]
    own += [dataclasses.asdict(host)] if _is_unlogged(host, history) else []
    is_over = host.state == status.EXITED and host.outcome is not None
    return {
        **{name: getattr(host, name) for name in ("host", "hostname", "step", "rate", "cause", "updated_at")},
        "state": "lost" if is_lost else host.outcome if is_over else host.state,
        "phase": None if host.outcome == Outcome.FINISHED else host.phase,
        "idle_seconds": host.idle,
        "timeline": [{"started_at": one["started_at"], "spans": _spans(one)} for one in own],
    }


def _missing_rows(hosts: list[HostStatus], history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows for the hosts that have written no status."""
    if not hosts:
        last = history[-1]
        host = HostStatus(hostname=last.get("hostname", ""), state=last["outcome"], step=last.get("last_step"))
        return [_host_row(host, history, is_lost=False)]
    missing = set(range(hosts[0].host_count)) - {host.host for host in hosts}
    return [_host_row(HostStatus(number, hostname="", state="never started"), history, False) for number in missing]


def _joint_attempts(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each of a pod's attempts once, as the host that logged most of its run's has it."""
    by_host: dict[Any, dict[int, list[dict[str, Any]]]] = {}
    for one in history:
        by_host.setdefault(one.get("run"), {}).setdefault(one.get("host", 0), []).append(one)
    chosen = [max(sorted(run.items()), key=lambda item: len(item[1]))[1] for run in by_host.values()]
    return sorted((one for run in chosen for one in run), key=lambda one: one.get("started_at", 0))


def _split(attempt: dict[str, Any]) -> dict[str, float]:
    """The first release kept only the time of the kept steps."""
    kept = attempt.get("kept_seconds", 0.0)
    return attempt.get("split") or {time_split.STEPS: kept, time_split.OTHER: attempt.get("seconds", 0.0) - kept}


def _spans(attempt: dict[str, Any]) -> list[Any]:
    return attempt.get("spans") or list(_split(attempt).items())


def _time(joint: list[dict[str, Any]], current: list[HostStatus], state: str) -> dict[str, float]:
    """The wait before an attempt is start-up. Steps that a failed job never saved are still to be redone."""
    total = dict.fromkeys(time_split.KINDS, 0.0)
    last_saved = max((at for at, one in enumerate(joint) if one.get("advanced")), default=-1)
    for at, attempt in enumerate([*joint, *map(dataclasses.asdict, current)]):
        total[time_split.STARTUP] += attempt.get("waited_seconds", 0.0)
        is_unsaved = state == FAILED and last_saved < at < len(joint)
        for kind, seconds in _split(attempt).items():
            kind = time_split.REDONE if is_unsaved and kind == time_split.STEPS else kind
            total[kind if kind in total else time_split.OTHER] += seconds
    return {kind: round(seconds, 3) for kind, seconds in total.items()}


def _last_checkpoint(folder: ModelFolder) -> dict[str, Any] | None:
    newest = max(folder.newest.values(), key=lambda saved: (saved.step or -1, saved.written), default=None)
    return {"path": storage.join(folder.path, newest.name), "step": newest.step} if newest else None

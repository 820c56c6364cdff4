"""Reads what a model folder holds about its job: the logs of attempts, and the statuses of the hosts and the pod."""

from __future__ import annotations

import concurrent.futures
import time
from typing import Iterator, NamedTuple

from ..base import arguments, storage
from ..base.deadline import wait_until
from ..model_dir import attempts, status
from ..model_dir.attempts import Record
from ..model_dir.folder import ModelFolder
from ..model_dir.listing import list_folder
from ..model_dir.status import HostStatus, Timing
from ..supervise import channel
from ..supervise.pod.pod_status import PodStatus
from . import history
from .history import JobAttempt

_MAX_RUNS = 200  # The statuses of a single host's older runs are not read.
_READER_THREADS = 16


class Snapshot(NamedTuple):
    folder: ModelFolder
    attempts: list[JobAttempt]
    hosts: list[HostStatus]  # Of the run that wrote last, by number. The first release wrote no statuses.
    relays: list[HostStatus]  # The supervisor that follows those hosts from another machine, if there is one.
    pod: PodStatus | None
    lost_files: set[str]  # The statuses that are not final, and yet are no longer rewritten.

    def is_lost(self, host: HostStatus) -> bool:
        return host.file_name in self.lost_files

    def is_alive(self, host: HostStatus) -> bool:
        return host.state != status.EXITED and not self.is_lost(host)


def read(model_dir: str) -> Snapshot:
    """This takes a few seconds if a status looks old. Raises a ConfigError if the folder holds no job."""
    folder = ModelFolder(model_dir)
    folder.refresh()
    statuses = _read_statuses(folder)
    job_attempts = history.assemble(_read_logs(folder), statuses)
    trainers = [host for host in statuses if not host.evaluator] or statuses
    hosts = _hosts_of_latest_run(trainers)
    relays = _current_relays(trainers, hosts)
    if not hosts and not job_attempts:
        hosts = [_status_of_starting_job(model_dir)]
    pod = None
    if hosts and hosts[0].host_count > 1:
        pod = status.read(PodStatus, model_dir, status.POD_FILE)
    lost_files = _watch_for_lost_statuses(model_dir, [*hosts, *relays])
    return Snapshot(folder, job_attempts, hosts, relays, pod, lost_files)


def looks_old(host: HostStatus, timing: Timing) -> bool:
    """Whether a status's time is far from this machine's. Either its writer is gone, or their clocks differ."""
    return abs(time.time() - host.updated_at) > timing.silence / 2


def _read_logs(folder: ModelFolder) -> Iterator[list[Record]]:
    """The log with the most attempts comes first. The logs are parsed one at a time, to save memory."""
    names = [name for name in folder.listing if attempts.LOG_FILES.fullmatch(name)]
    names.sort(key=lambda name: (len(name), name))  # By host number.
    paths = [storage.join(folder.path, name) for name in names]
    with concurrent.futures.ThreadPoolExecutor(_READER_THREADS) as readers:
        contents = list(readers.map(storage.read_bytes, paths))
    contents.sort(key=lambda content: content.count(b"\n"), reverse=True)
    return (attempts.parse(content) for content in contents)


def _read_statuses(folder: ModelFolder) -> list[HostStatus]:
    """The status that was written last comes first."""
    names = sorted(folder.host_statuses, key=lambda name: folder.statuses[name].written, reverse=True)
    single_host_runs = [name for name in names if name.startswith("run-")]
    too_old = set(single_host_runs[_MAX_RUNS:])
    return status.read_hosts(folder.path, [name for name in names if name not in too_old])


def _hosts_of_latest_run(trainers: list[HostStatus]) -> list[HostStatus]:
    """A supervisor that only relays another machine's run counts if there is nothing else."""
    candidates = [host for host in trainers if not host.relays] or trainers
    hosts = [host for host in candidates if host.run == candidates[0].run]
    return sorted(hosts, key=lambda host: host.host)


def _current_relays(trainers: list[HostStatus], hosts: list[HostStatus]) -> list[HostStatus]:
    """The latest supervisor that relays, unless it has exited and another status has been written since."""
    relays = [host for host in trainers if host.relays and host.run != hosts[0].run]
    if not relays:
        return []
    latest = relays[0]
    if latest.state == status.EXITED and latest is not trainers[0]:
        return []
    return [latest]


def _status_of_starting_job(model_dir: str) -> HostStatus:
    """A supervisor writes nothing until the script has had its chance to make the folder, so look for it locally."""
    started_at = channel.attempt_started_at(model_dir)
    if started_at is None:
        rule = "holds no status and no log of attempts"
        arguments.refuse("DIR", model_dir, rule, "Name the --model-dir of a `robust-tpu run` that has begun to train.")
    now = time.time()
    return HostStatus(state=status.RUNNING, phase="startup", updated_at=now, idle=round(now - started_at, 1))


def _watch_for_lost_statuses(model_dir: str, hosts: list[HostStatus]) -> set[str]:
    """Clocks may differ, so a status that looks old is lost only if it is not rewritten while it is watched."""
    timing = Timing.of(model_dir)
    unchanged = {host.file_name for host in hosts if host.state != status.EXITED and looks_old(host, timing)}
    if not unchanged:
        return unchanged
    first_listing = list_folder(status.path(model_dir))

    def discard_rewritten() -> bool:
        """Returns whether every status has been rewritten."""
        time.sleep(timing.poll)
        listing = list_folder(status.path(model_dir))
        rewritten = [name for name in unchanged if listing.get(name) != first_listing.get(name)]
        unchanged.difference_update(rewritten)
        return not unchanged

    wait_until(discard_rewritten, 3 * min(timing.keepalive, timing.keepalive / timing.poll))
    return unchanged

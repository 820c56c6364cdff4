"""Whether anything may still be writing a checkpoint that looks truncated."""

from __future__ import annotations

import os
import time

import psutil

from ..base import storage
from ..base.deadline import Deadline
from . import status
from .folder import ModelFolder
from .listing import Listing, list_folder
from .status import HostStatus, Timing


def find_writer(folder: ModelFolder, prefixes: tuple[str, ...], own: HostStatus) -> str | None:
    """The evidence, if files that begin with `prefixes` are in use. This watches the folder for some seconds."""
    pid = _process_writing(folder.path, prefixes)
    if pid is not None:
        return f"process {pid} is writing it"
    return _watch_for_writes(folder, prefixes, own)


def open_for_writing(process: psutil.Process) -> list[str]:
    """The paths of the files that a process writes, apart from its standard streams. Only Linux tells a file's mode."""
    try:
        files = process.open_files()
    except psutil.Error:
        return []
    return [file.path for file in files if file.fd > 2 and getattr(file, "mode", "r") != "r"]


def _process_writing(model_dir: str, prefixes: tuple[str, ...]) -> int | None:
    if storage.is_remote(model_dir):
        return None
    real_prefixes = tuple(os.path.realpath(storage.join(model_dir, prefix)) for prefix in prefixes)
    for process in psutil.process_iter():
        if any(path.startswith(real_prefixes) for path in open_for_writing(process)):
            return int(process.pid)
    return None


def _watch_for_writes(folder: ModelFolder, prefixes: tuple[str, ...], own: HostStatus) -> str | None:
    timing = Timing.of(folder.path)
    hosts = status.read_hosts(folder.path, folder.host_statuses)
    other_statuses = [host.file_name for host in hosts if _may_be_other_trainer(host, own)]
    files = _with_prefixes(folder.listing, prefixes)
    seconds = timing.silence if other_statuses else 2 * timing.keepalive
    deadline = Deadline(seconds, time.monotonic)
    while True:
        time.sleep(timing.poll)
        listing = list_folder(folder.path)
        if _with_prefixes(listing, prefixes) != files:
            return "it is still changing"
        if any(listing.get(f"{status.FOLDER}/{name}") != folder.statuses[name] for name in other_statuses):
            return "another job is running in the folder"
        if deadline.expired:
            return None


def _with_prefixes(listing: Listing, prefixes: tuple[str, ...]) -> Listing:
    return {path: info for path, info in listing.items() if path.startswith(prefixes)}


def _may_be_other_trainer(host: HostStatus, own: HostStatus) -> bool:
    """Whether a status shows another job's command as running. It may have been left by a job that is gone."""
    if host.state not in (status.RUNNING, status.ENDING) or host.run == own.run:
        return False
    if own.host_count > 1 and host.host_count == own.host_count:
        return False  # Until a host has joined, its file is that of an earlier run of this pod.
    # An evaluator saves nothing, and a supervisor that relays has its command on another machine: perhaps this one.
    return not host.evaluator and not host.relays

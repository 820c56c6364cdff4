"""Whether anything may still be writing a checkpoint that looks truncated."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from ..base import storage
from ..base.deadline import wait_until
from . import status
from .folder import ModelFolder
from .listing import Listing, list_folder
from .status import HostStatus, Timing


def find_writer(folder: ModelFolder, prefixes: tuple[str, ...], own: HostStatus) -> str | None:
    """The evidence, if files that begin with `prefixes` are in use. This watches the folder for some seconds."""
    pid = _process_writing(folder.path, prefixes)
    if pid is not None:
        return f"process {pid} is writing it"
    timing = Timing.of(folder.path)
    trainers = [host.file_name for host in _other_trainers(folder, own)]
    files = _select(folder.listing, prefixes)
    evidence = None

    def look_again() -> str | None:
        nonlocal evidence
        time.sleep(timing.poll)
        listing = list_folder(folder.path)
        if _select(listing, prefixes) != files:
            evidence = "it is still changing"
        elif any(listing.get(f"{status.FOLDER}/{name}") != folder.statuses[name] for name in trainers):
            evidence = "another job is running in the folder"
        return evidence

    patience = timing.silence if trainers else 2 * timing.keepalive
    wait_until(look_again, patience, time.monotonic)
    return evidence


def open_for_writing(process: psutil.Process) -> list[str]:
    """The paths of its files, apart from its standard streams. Only Linux tells how a file was opened."""
    with contextlib.suppress(psutil.Error):
        return [file.path for file in process.open_files() if file.fd > 2 and getattr(file, "mode", "r") != "r"]
    return []


def _select(listing: Listing, prefixes: tuple[str, ...]) -> Listing:
    return {path: info for path, info in listing.items() if path.startswith(prefixes)}


def _other_trainers(folder: ModelFolder, own: HostStatus) -> list[HostStatus]:
    """The statuses that show another job's command as running, whether or not they are still being rewritten."""
    hosts = status.read_hosts(folder.path, folder.host_statuses)
    running = [host for host in hosts if host.state in (status.RUNNING, status.ENDING) and host.run != own.run]
    if own.host_count > 1:  # Until a host has joined, its file is that of an earlier run of this pod.
        running = [host for host in running if host.host_count != own.host_count]
    # An evaluator saves nothing, and a supervisor that relays has its command on another machine: perhaps this one.
    return [host for host in running if not host.evaluator and not host.relays]


def _process_writing(model_dir: str, prefixes: tuple[str, ...]) -> int | None:
    if storage.is_remote(model_dir):
        return None
    wanted = tuple(os.path.realpath(storage.join(model_dir, prefix)) for prefix in prefixes)
    for process in psutil.process_iter():
        if any(path.startswith(wanted) for path in open_for_writing(process)):
            return int(process.pid)
    return None

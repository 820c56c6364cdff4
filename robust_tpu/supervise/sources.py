"""Where an attempt's events come from: the command with its channel, and the model folder."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
from typing import Iterator

from ..base import memory, storage
from ..base.deadline import Deadline
from ..base.failures import printable
from ..base.messages import Heartbeat
from ..base.process_tree import ProcessTree, is_alive
from ..model_dir import layouts, status, writers
from ..model_dir.attempts import Outcome
from ..model_dir.folder import Change, ModelFolder
from ..model_dir.listing import FileInfo, Listing
from ..model_dir.status import HostStatus
from . import events
from .channel import Channel, is_connected
from .events import Event
from .peers import Peers
from .poller import Poller, call_with_storage_deadline
from .settings import RunSettings
from .signals import Signals

_LOCAL_POLL_SECONDS = 0.25
_BUCKET_POLL_SECONDS = 10.0
_USAGE_SECONDS = 1.0
_LEFTOVER_SECONDS = 1.0  # For helpers that end by themselves with the command, such as `tee`.
_MOST_REMOTE_STATUSES = 2  # So many statuses are read after each listing to find a remote run,
_MOST_TRAINER_STATUSES = 20  # and so many to find an evaluator's trainer.


class CommandSource:
    """The events of the command's processes, and the supervisor's own signals."""

    def __init__(self, tree: ProcessTree, channel: Channel, signals: Signals) -> None:
        self._tree = tree
        self._channel = channel
        self._signals = signals
        self._connected: dict[int, Heartbeat] = {}  # The latest heartbeat of each Python that is running.
        self._has_reported_exit = False
        self._next_usage = Deadline(_USAGE_SECONDS)
        # The kernel's count at the last two readings. The latest may already include the kill that ends the command.
        self._latest_oom_kills = memory.oom_kills()
        self._earlier_oom_kills = self._latest_oom_kills

    def poll(self, wait_seconds: float) -> Iterator[Event]:
        """Wait that long, or until the command exits. Then yield what has happened."""
        code = self._tree.wait(wait_seconds)
        new_exit_code = None if self._has_reported_exit else code
        if new_exit_code is not None and not self._signals.received:
            self._tree.wait_for_all(_LEFTOVER_SECONDS)
        yield from self._read_channel()
        if self._next_usage.expired:
            yield from self._read_usage()
        reason = self._channel.why_unguarded(self._tree.pid)
        if reason is not None:
            yield events.Unguarded(f"{reason}: install robust_tpu in that environment")
        if new_exit_code is not None:
            self._has_reported_exit = True
            yield events.Exited(new_exit_code, has_oom_kill=memory.oom_kills() > self._earlier_oom_kills)
        if self._signals.received:
            yield events.Signalled(self._signals.received[0])

    def read_stacks(self) -> events.StacksRead:
        return events.StacksRead({pid: self._channel.read_stacks(pid) for pid in self._connected})

    def latest_heartbeats(self) -> dict[int, Heartbeat]:
        """Read the channel, and return each process's latest heartbeat. For use once the attempt takes no events."""
        self._read_channel()
        return dict(self._connected)

    def _read_channel(self) -> list[Event]:
        found: list[Event] = []
        for beat in self._channel.read():
            self._connected[beat.pid] = beat
            found.append(beat)
        for pid, beat in list(self._connected.items()):
            if not is_connected(beat):
                del self._connected[pid]
                found.append(events.Disconnected(pid))
        return found

    def _read_usage(self) -> Iterator[Event]:
        self._next_usage.restart()
        cpu_seconds, stopped, memory_bytes = self._tree.usage()
        yield events.Usage(cpu_seconds, stopped, memory_bytes, memory.free_bytes())
        self._earlier_oom_kills = self._latest_oom_kills
        self._latest_oom_kills = memory.oom_kills()


class FolderSource:
    """The events of the model folder. Inside `with source.poller`, a thread keeps listing the folder."""

    def __init__(self, folder: ModelFolder, settings: RunSettings, tree: ProcessTree, peers: Peers) -> None:
        self._folder = folder
        self._tree = tree
        self._old_files = folder.listing
        self._is_own_event_file: dict[str, bool] = {}
        self._disk_space: events.DiskSpace | None = None  # From the latest listing, until it is polled.
        self._checkpoint_bytes = 0
        self._measured_listing: Listing | None = None  # The listing from which `_checkpoint_bytes` was computed.
        self.follows_remote = not settings.is_on_pod  # Until the command is known to run on this machine.
        self._remote = _RemoteRunReader(folder, peers.status.file_name)
        self.follows_trainer = False
        self._trainer = _TrainerReader(folder)
        self.poller: Poller[HostStatus | None] = Poller(
            f"the files in {folder.path}", self._refresh, None, _poll_interval(folder, settings)
        )

    def poll(self) -> Iterator[Event]:
        """Yield what the listings have found since the last call."""
        remote_status = self.poller.value
        self.poller.value = None
        if remote_status is not None:
            yield remote_status
        disk_space = self._disk_space
        self._disk_space = None
        if disk_space is not None:
            yield disk_space
        if self.follows_trainer:
            yield self._trainer.status
        while self._folder.changes:
            yield self._without_other_runs(self._folder.changes.popleft())

    def list_now(self) -> Iterator[Event]:
        """List the folder on this thread, and yield what was found."""
        with contextlib.suppress(Exception):  # The poller reports such errors.
            remote_status = call_with_storage_deadline(self._refresh)
            if remote_status is not None:
                self.poller.value = remote_status
        yield from self.poll()
        error = self.poller.error
        error_text = None if error is None else str(error)
        cpu_seconds, _, _ = self._tree.usage()
        yield events.FolderListed(cpu_seconds, self.is_writing(), error_text)

    def is_writing(self) -> bool:
        """Whether the command has a file open in the folder that may be a checkpoint."""
        root = storage.join(os.path.realpath(self._folder.path), "")
        for process in self._tree.members():
            for path in writers.open_for_writing(process):
                if path.startswith(root) and not layouts.is_document(path):
                    return True
        return False

    def _refresh(self) -> HostStatus | None:
        """List the folder, and read what follows from the listing. Returns a remote run's new status, if any."""
        self._folder.refresh()
        if not storage.is_remote(self._folder.path):
            with contextlib.suppress(OSError):  # The script has yet to make the folder.
                self._disk_space = self._read_disk_space()
        if self.follows_trainer:
            self._trainer.refresh()
        if self.follows_remote:
            return self._remote.read_new_status()
        return None

    def _read_disk_space(self) -> events.DiskSpace:
        free = shutil.disk_usage(self._folder.path).free
        listing = self._folder.listing
        if listing is not self._measured_listing:  # The folder replaces its listing only when a file has changed.
            self._checkpoint_bytes = self._folder.checkpoint_bytes
            self._measured_listing = listing
        return events.DiskSpace(free, self._checkpoint_bytes)

    def _without_other_runs(self, change: Change) -> Change:
        """The change without the TensorBoard scalars that other runs in the folder have logged."""
        for curve in change.curves:
            if curve.file not in self._is_own_event_file:
                is_new = curve.file not in self._old_files
                self._is_own_event_file[curve.file] = is_new and not self._names_another_process(curve.file)
        own_curves = [curve for curve in change.curves if self._is_own_event_file[curve.file]]
        return change._replace(curves=own_curves)

    def _names_another_process(self, event_file: str) -> bool:
        """TensorFlow and PyTorch put the writer's host and process id in an event file's name."""
        writer = re.search(rf"\.{re.escape(socket.gethostname())}\.(\d+)\.", event_file)
        if writer is None:
            return False
        pid = int(writer[1])
        own_pids = {process.pid for process in self._tree.members()}
        return pid not in own_pids and is_alive(pid)


def _poll_interval(folder: ModelFolder, settings: RunSettings) -> float:
    usual = _BUCKET_POLL_SECONDS if storage.is_remote(folder.path) else _LOCAL_POLL_SECONDS
    return min(usual, settings.checkpoint_timeout / 10, settings.options.startup_timeout / 10)


class _RemoteRunReader:
    """For a command that trains on another machine, such as `ssh`: the statuses that are written over there."""

    def __init__(self, folder: ModelFolder, own_status_name: str) -> None:
        self._folder = folder
        self._own_status_name = own_status_name
        self._at_start = folder.statuses
        self._last_seen = folder.statuses

    def read_new_status(self) -> HostStatus | None:
        """A new status of a run that began during the attempt and has heartbeats. For a pod, the first host's."""
        before = self._last_seen
        statuses = self._folder.statuses
        self._last_seen = statuses
        changed = [name for name, info in statuses.items() if info != before.get(name)]
        names = [name for name in changed if name.startswith("host-") or self._is_new_run(name)]
        names.sort(key=lambda name: (len(name), name))  # By the host's number.
        for name in names[:_MOST_REMOTE_STATUSES]:
            remote = status.read(HostStatus, self._folder.path, name)
            if remote is not None and _is_training_itself(remote):
                return remote
        return None

    def _is_new_run(self, name: str) -> bool:
        return name.startswith("run-") and name not in self._at_start and name != self._own_status_name


def _is_training_itself(host: HostStatus) -> bool:
    if host.evaluator or host.relays:
        return False
    return bool(host.phase) or host.step is not None


class _TrainerReader:
    """For an evaluator's supervisor: whether the supervised job that saves the checkpoints has given up.

    The trainer is the job that wrote its status last, apart from evaluators.
    """

    def __init__(self, folder: ModelFolder) -> None:
        self.status = events.TrainerStatus()
        self._folder = folder
        self._at_start = folder.statuses
        self._evaluators: set[str] = set()  # The names of their statuses.
        self._last_read: dict[str, FileInfo] = {}  # The one file from which `status` comes.

    def refresh(self) -> None:
        """Update `status` from the folder's latest listing."""
        statuses = self._folder.host_statuses
        names = sorted(set(statuses) - self._evaluators, key=lambda name: statuses[name].written, reverse=True)
        for name in names[:_MOST_TRAINER_STATUSES]:
            info = statuses[name]
            if self._last_read.get(name) == info:
                return
            host = status.read(HostStatus, self._folder.path, name)
            if host is None:
                continue
            if host.evaluator:
                self._evaluators.add(name)
                continue
            self._last_read = {name: info}
            self.status = events.TrainerStatus(_why_given_up(host), is_recent=info != self._at_start.get(name))
            return
        self.status = events.TrainerStatus()


def _why_given_up(host: HostStatus) -> str | None:
    if not host.supervised or host.state != status.EXITED:
        return None
    if host.host_count != 1 and not host.final:  # A pod may go on without a host that has left before its verdict.
        return None
    if host.outcome in (Outcome.FINISHED, Outcome.INTERRUPTED):
        return None
    return printable(host.cause)

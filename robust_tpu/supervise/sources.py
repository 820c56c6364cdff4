"""Where an attempt's events come from: the command, its channel, the model folder, the pod and the TPU."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
from typing import Iterator

from ..base import memory, storage
from ..base.deadline import Deadline
from ..base.messages import Heartbeat
from ..base.process_tree import ProcessTree, is_alive
from ..model_dir import layouts, status, writers
from ..model_dir.folder import Change, ModelFolder
from ..model_dir.status import HostStatus
from . import events
from .channel import Channel, is_connected
from .events import Event
from .peers import Peers
from .poller import Poller, bounded
from .settings import RunSettings
from .signals import Signals
from .trainer_watch import TrainerWatch

_LOCAL_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.25, 10.0
_USAGE_SECONDS = 1.0
_LEFTOVER_SECONDS = 1.0  # For helpers that end by themselves with the command, such as `tee`.


class CommandSource:
    """The command's processes, and the signals for them."""

    def __init__(self, tree: ProcessTree, channel: Channel, signals: Signals) -> None:
        self._tree, self._channel, self._signals = tree, channel, signals
        self._connected: dict[int, Heartbeat] = {}
        self._has_exited = False
        self._oom_kills = [memory.oom_kills()]  # As of the last two readings.
        self._next_usage = Deadline(_USAGE_SECONDS)

    def poll(self, seconds: float) -> Iterator[Event]:
        """Waits that long, unless the command exits."""
        code = self._tree.wait(seconds)
        if code is not None and not self._has_exited and not self._signals.received:
            self._tree.wait_for_all(_LEFTOVER_SECONDS)
        yield from self._read_channel()
        if self._next_usage.expired:
            self._next_usage.restart()
            yield events.Usage(*self._tree.usage(), memory.free_bytes())
            self._oom_kills = [self._oom_kills[-1], memory.oom_kills()]
        reason = self._channel.why_unguarded(self._tree.pid)
        if reason is not None:
            yield events.Unguarded(f"{reason}: install robust_tpu in that environment")
        if code is not None and not self._has_exited:
            self._has_exited = True
            yield events.Exited(code, has_oom_kill=memory.oom_kills() > self._oom_kills[0])
        if self._signals.received:
            yield events.Signalled(self._signals.received[0])

    def latest_heartbeats(self) -> dict[int, Heartbeat]:
        """By process, once the attempt has ended and takes no more events."""
        self._read_channel()
        return dict(self._connected)

    def _read_channel(self) -> list[Event]:
        beats = self._channel.read()
        self._connected.update((beat.pid, beat) for beat in beats)
        gone = [pid for pid, beat in self._connected.items() if not is_connected(beat)]
        for pid in gone:
            del self._connected[pid]
        return [*beats, *map(events.Disconnected, gone)]

    def read_stacks(self) -> events.StacksRead:
        return events.StacksRead({pid: self._channel.read_stacks(pid) for pid in self._connected})


class FolderSource:
    """The model folder, which a thread lists inside `with`."""

    def __init__(self, folder: ModelFolder, settings: RunSettings, tree: ProcessTree, peers: Peers) -> None:
        self._folder, self._tree = folder, tree
        self._old_files = folder.listing
        self._is_own_file: dict[str, bool] = {}
        self._old_statuses = self._statuses = folder.statuses
        self._own_status = peers.status.file_name
        self.follows_remote = settings.host.total == 1  # Until the command is known to run on this machine.
        self.follows_trainer = False
        self._space: events.DiskSpace | None = None
        self._trainer = TrainerWatch(folder)
        interval = _BUCKET_POLL_SECONDS if storage.is_remote(folder.path) else _LOCAL_POLL_SECONDS
        interval = min(interval, settings.checkpoint_timeout / 10, settings.options.startup_timeout / 10)
        self._poller: Poller[HostStatus | None] = Poller(f"the files in {folder.path}", self._list, None, interval)

    def __enter__(self) -> FolderSource:
        self._poller.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._poller.__exit__()

    def poll(self) -> Iterator[Event]:
        remote, self._poller.value = self._poller.value, None
        if remote is not None:
            yield remote
        space, self._space = self._space, None
        if space is not None:
            yield space
        if self.follows_trainer:
            yield self._trainer.status
        while self._folder.changes:
            yield self._without_other_runs(self._folder.changes.popleft())

    def look(self) -> Iterator[Event]:
        """List the folder now."""
        with contextlib.suppress(Exception):  # The poller reports such errors.
            self._poller.value = bounded(self._list) or self._poller.value
        yield from self.poll()
        error = self._poller.error
        cpu_seconds, *_ = self._tree.usage()
        yield events.Looked(cpu_seconds, self.is_writing(), str(error) if error else None)

    def is_writing(self) -> bool:
        paths = [path for process in self._tree.members() for path in writers.open_for_writing(process)]
        root = storage.join(os.path.realpath(self._folder.path), "")
        return any(path.startswith(root) and not layouts.is_document(path) for path in paths)

    def _list(self) -> HostStatus | None:
        self._folder.refresh()
        if not storage.is_remote(self._folder.path):
            with contextlib.suppress(OSError):  # The script has yet to make it.
                self._space = events.DiskSpace(shutil.disk_usage(self._folder.path).free, self._folder.checkpoint_bytes)
        if self.follows_trainer:
            self._trainer.refresh()
        return self._read_remote_status() if self.follows_remote else None

    def _read_remote_status(self) -> HostStatus | None:
        """A new status of a run that began during the attempt, and has heartbeats. On a pod, its first host's."""
        before, self._statuses = self._statuses, self._folder.statuses
        changed = [name for name, info in self._statuses.items() if info != before.get(name)]
        names = [name for name in changed if name.startswith("host-") or self._is_new_run(name)]
        for name in sorted(names, key=lambda name: (len(name), name))[:2]:
            found = status.read(HostStatus, self._folder.path, name)
            if found and (found.phase or found.step is not None) and not found.evaluator and not found.relays:
                return found
        return None

    def _is_new_run(self, name: str) -> bool:
        return name.startswith("run-") and name not in self._old_statuses and name != self._own_status

    def _without_other_runs(self, change: Change) -> Change:
        for file in {curve.file for curve in change.curves} - set(self._is_own_file):
            self._is_own_file[file] = file not in self._old_files and not self._names_another_process(file)
        return change._replace(curves=[curve for curve in change.curves if self._is_own_file[curve.file]])

    def _names_another_process(self, event_file: str) -> bool:
        """TensorFlow and PyTorch put the writer's host and process id in the name."""
        writer = re.search(rf"\.{re.escape(socket.gethostname())}\.(\d+)\.", event_file)
        if writer is None:
            return False
        pid = int(writer[1])
        return pid not in {process.pid for process in self._tree.members()} and is_alive(pid)

"""Following a model folder: its checkpoints, and what has changed since the last refresh."""

from __future__ import annotations

import collections
import json
import posixpath
import re
import threading
from typing import NamedTuple, Sequence

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints, layouts, status
from .event_files import Curve, EventFile, NewEvents, is_event_file
from .layouts import OWN_FILES, Saved, Series
from .listing import MAX_ENTRIES, FileInfo, Listing, list_folder

# A *pointer file* says where training would resume: TensorFlow's state file, or BackupAndRestore's count of epochs.
_KERAS_BACKUP = "training_metadata.json"
_POINTER_FILES = (checkpoints.STATE_FILE, _KERAS_BACKUP)
MAX_STATE_FILE_BYTES = 16 << 20  # A larger file of that name is not TensorFlow's.

_LOG_NAME = re.compile(r"(?i)(^|[/_.-])(logs?|std(out|err)|out|err)[\d_.-]*(\.txt)?$|\.(INFO|WARNING|ERROR)\b[^/]*$")
_LOG_SAMPLE_BYTES = 4096


class Change(NamedTuple):
    """The difference between two listings."""

    saved: dict[str, Saved]  # By series, the last of its checkpoints that are new or rewritten.
    active: str | None  # A file that shows that the job is alive.
    curves: Sequence[Curve] = ()  # What TensorBoard's event files have gained.


class ModelFolder:
    """Each `refresh` after the first adds any difference to `changes`. Any thread may call it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.listing: Listing = {}
        self.statuses: Listing = {}  # The status folder changes all the time, so it is kept apart from `listing`.
        self.series: Series = {}
        self.changes: collections.deque[Change] = collections.deque()
        self._pointer_cache: dict[tuple[str, FileInfo], Saved | None] = {}
        self._event_files: dict[str, EventFile] = {}
        self._lock = threading.Lock()
        self._has_listed = False

    @property
    def newest(self) -> dict[str, Saved]:
        """The newest checkpoint of each series."""
        return {key: members[-1] for key, members in self.series.items()}

    @property
    def checkpoint_bytes(self) -> int:
        """The size of the checkpoint that was written last."""
        last = max(self.newest.values(), key=lambda saved: saved.written, default=None)
        if last is None:
            return 0
        prefixes = (f"{last.name}/", f"{last.name}.")
        return sum(info.size for path, info in self.listing.items() if path == last.name or path.startswith(prefixes))

    @property
    def host_statuses(self) -> Listing:
        """The files of the status folder that hold a HostStatus."""
        return {
            name: info
            for name, info in self.statuses.items()
            if name.startswith(("run-", "host-")) and name.endswith(".json")
        }

    def refresh(self) -> None:
        with self._lock:
            listing = list_folder(self.path)
            was_below_limit = len(self.listing) + len(self.statuses) < MAX_ENTRIES
            if len(listing) == MAX_ENTRIES and was_below_limit:
                log.warning("%s holds over %s files, and only that many are watched.", self.path, f"{MAX_ENTRIES:,}")
            self.statuses = _pop_statuses(listing)
            if listing != self.listing:
                series = self._find_series(listing)
                if self._has_listed:
                    self.changes.append(self._change_to(series, listing))
                self.listing = listing
                self.series = series
            self._has_listed = True

    # Finding the checkpoints.

    def _find_series(self, listing: Listing) -> Series:
        """Where a pointer file names a checkpoint, that one alone makes up its series."""
        targets = self._pointer_targets(listing)
        tensorflow_folders = {posixpath.dirname(path) for path in targets if path.endswith(checkpoints.STATE_FILE)}

        def is_covered_by_pointer(path: str) -> bool:
            return path in targets or (path.endswith(".index") and posixpath.dirname(path) in tensorflow_folders)

        other_paths = [path for path in listing if not is_covered_by_pointer(path)]
        series = layouts.find(listing, other_paths, storage.is_remote(self.path))
        for path in sorted(targets, key=lambda path: targets[path].written):
            series[layouts.series_of(path)] = [targets[path]]
        return series

    def _pointer_targets(self, listing: Listing) -> dict[str, Saved]:
        """By pointer file, the checkpoint that it names. A file is read again only once it has changed."""
        cache = {}
        for path, info in listing.items():
            if not _is_pointer_file(path):
                continue
            if (path, info) in self._pointer_cache:
                cache[path, info] = self._pointer_cache[path, info]
            else:
                cache[path, info] = self._read_pointer(path, info)
        self._pointer_cache = cache
        return {path: saved for (path, _), saved in cache.items() if saved is not None}

    def _read_pointer(self, path: str, info: FileInfo) -> Saved | None:
        """The checkpoint that a pointer file names, if that has a number."""
        try:
            if path.endswith(_KERAS_BACKUP):
                return self._read_keras_backup(path, info)
            return self._read_state_file(path, info)
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None

    def _read_keras_backup(self, path: str, info: FileInfo) -> Saved:
        metadata = json.loads(storage.read_bytes(storage.join(self.path, path)))
        return Saved(path, int(metadata["epoch"]), layouts.OTHER, info.written)

    def _read_state_file(self, path: str, info: FileInfo) -> Saved | None:
        if info.size > MAX_STATE_FILE_BYTES:
            return None
        latest = checkpoints.latest_checkpoint(posixpath.dirname(storage.join(self.path, path)))
        if latest is None or latest.step is None:
            return None
        meaning = layouts.STEP if checkpoint_index.is_step(latest.path, latest.step) else layouts.COUNT
        name = posixpath.join(posixpath.dirname(path), posixpath.basename(latest.path))
        return Saved(name, latest.step, meaning, info.written)

    # Comparing a new listing with the last one.

    def _change_to(self, series: Series, listing: Listing) -> Change:
        changed = [path for path, _ in listing.items() - self.listing.items()]
        events = {path: self._read_events(path, listing[path].size) for path in changed if is_event_file(path)}
        curves: list[Curve] = []
        for new_events in events.values():
            curves += new_events.curves
        active = self._find_active_file(changed, events, listing)
        return Change(self._newly_saved(series, listing), active, curves)

    def _read_events(self, path: str, size: int) -> NewEvents:
        if path not in self._event_files:
            self._event_files[path] = EventFile(self.path, path)
        try:
            return self._event_files[path].read(size)
        except OSError:  # The file may be gone already.
            return NewEvents(step_rose=False, curves=[])

    def _find_active_file(self, changed: list[str], events: dict[str, NewEvents], listing: Listing) -> str | None:
        """A changed file that shows that the job is alive. An event file does so only if its step has risen."""
        others = [path for path in changed if path not in events]
        others.sort(key=layouts.is_document)  # Recognizing a log takes a read, so documents go last.
        for path in others:
            if _shows_life(self.path, path, self.listing.get(path), listing[path]):
                return path
        for path, new_events in events.items():
            if new_events.step_rose:
                return path
        return None

    def _newly_saved(self, series: Series, listing: Listing) -> dict[str, Saved]:
        newly_saved = {}
        for key, members in series.items():
            written_before = {saved.name: saved.written for saved in self.series.get(key, [])}
            for saved in members:
                is_unchanged_file = saved.name in listing and self.listing.get(saved.name) == listing[saved.name]
                if written_before.get(saved.name) != saved.written and not is_unchanged_file:
                    newly_saved[key] = saved
        return newly_saved


def _pop_statuses(listing: Listing) -> Listing:
    """Remove the status folder's files from `listing`, and return them by their names within that folder."""
    paths = [path for path in listing if path.startswith(f"{status.FOLDER}/")]
    statuses = {}
    for path in paths:
        name = path.partition("/")[2]
        statuses[name] = listing.pop(path)
    return statuses


def _is_pointer_file(path: str) -> bool:
    if not path.endswith(_POINTER_FILES):  # The cheap test comes first, as there may be a million paths.
        return False
    return posixpath.basename(path) in _POINTER_FILES and not OWN_FILES.search(path)


def _shows_life(folder: str, path: str, before: FileInfo | None, now: FileInfo) -> bool:
    """Whether a change of this file shows that the job is alive. Our own files and text logs do not count."""
    if OWN_FILES.search(path):
        return False
    if path.endswith(".wandb"):  # This log grows with the machine's load figures.
        return False
    try:
        return not _is_text_log(folder, path, before, now)
    except OSError:  # The file may be gone already.
        return not _LOG_NAME.search(path)


def _is_text_log(folder: str, path: str, before: FileInfo | None, now: FileInfo) -> bool:
    """Whether a file is text that is named like a log, or that has gained lines at its end."""
    url = storage.join(folder, path)
    if _LOG_NAME.search(path):
        tail = storage.read_range(url, max(now.size - _LOG_SAMPLE_BYTES, 0), now.size)
        return b"\0" not in tail
    if before is None or not 0 < before.size < now.size:
        return False
    # The sample begins with the last of the old bytes.
    sample = storage.read_range(url, before.size - 1, min(before.size + _LOG_SAMPLE_BYTES, now.size))
    has_new_line = sample.startswith(b"\n") or b"\r" in sample
    return has_new_line and _is_text(sample)


def _is_text(sample: bytes) -> bool:
    undecodable = sample.decode(errors="replace").count("\ufffd")
    return b"\0" not in sample and undecodable <= 2  # A sample may cut a character at each end.

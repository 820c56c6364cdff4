"""Following a model folder: its checkpoints, and what has changed since the last refresh."""

from __future__ import annotations

import collections
import contextlib
import json
import posixpath
import threading
from typing import NamedTuple, Sequence

from ..base import storage
from ..base.output import log
from . import checkpoint_index, checkpoints, layouts, status
from .activity import OURS, shows_life
from .layouts import Saved
from .listing import MAX_ENTRIES, FileInfo, Listing, list_folder
from .summaries import Curve, EventFile, News, is_event_file

KERAS_BACKUP = "training_metadata.json"  # BackupAndRestore's count of epochs.
LARGEST_POINTER = 16 << 20


class Change(NamedTuple):
    saved: dict[str, Saved]  # By series, the last of its checkpoints that are new or rewritten.
    active: str | None  # A file that shows that the job is alive.
    curves: Sequence[Curve] = ()  # What TensorBoard's event files have gained.


class ModelFolder:
    """Each `refresh` after the first adds any difference to `changes`. Any thread may call it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.listing: Listing = {}
        self.statuses: Listing = {}  # The status objects, which change all the time, are kept apart.
        self.series: dict[str, list[Saved]] = {}
        self.changes: collections.deque[Change] = collections.deque()
        self._pointers: dict[tuple[str, FileInfo], Saved | None] = {}
        self._event_files: dict[str, EventFile] = {}
        self._lock = threading.Lock()
        self._looked = False

    @property
    def newest(self) -> dict[str, Saved]:
        return {key: members[-1] for key, members in self.series.items()}

    @property
    def checkpoint_bytes(self) -> int:
        """The size of the checkpoint that was written last."""
        newest = max(self.newest.values(), key=lambda saved: saved.written, default=None)
        if newest is None:
            return 0
        parts = (f"{newest.name}/", f"{newest.name}.")
        return sum(info.size for path, info in self.listing.items() if path == newest.name or path.startswith(parts))

    @property
    def host_statuses(self) -> Listing:
        """Of the status objects, those that hold a HostStatus."""
        return {
            name: info
            for name, info in self.statuses.items()
            if name.startswith(("run-", "host-")) and name.endswith(".json")
        }

    def refresh(self) -> None:
        with self._lock:
            listing = list_folder(self.path)
            if len(listing) == MAX_ENTRIES > len(self.listing) + len(self.statuses):
                log.warning("%s holds over %s files, and only that many are watched.", self.path, f"{MAX_ENTRIES:,}")
            ours = [path for path in listing if path.startswith(f"{status.FOLDER}/")]
            self.statuses = {path.partition("/")[2]: listing.pop(path) for path in ours}
            if listing != self.listing:
                series = self._find(listing)
                if self._looked:
                    self.changes.append(self._change(series, listing))
                self.listing, self.series = listing, series
            self._looked = True

    def _find(self, listing: Listing) -> dict[str, list[Saved]]:
        names = (checkpoints.STATE_FILE, KERAS_BACKUP)
        keys = [(path, listing[path]) for path in listing if path.endswith(names)]
        keys = [key for key in keys if posixpath.basename(key[0]) in names and not OURS.search(key[0])]
        self._pointers = {key: self._pointers[key] if key in self._pointers else self._read(*key) for key in keys}
        pointed = {path: saved for (path, _), saved in self._pointers.items() if saved is not None}
        folders = {posixpath.dirname(path) for path in pointed if path.endswith(checkpoints.STATE_FILE)}

        def is_tensorflows(path: str) -> bool:
            return path.endswith(".index") and posixpath.dirname(path) in folders

        others = (path for path in listing if path not in pointed and not is_tensorflows(path))
        series = layouts.find(listing, others, storage.is_remote(self.path))
        for path, saved in sorted(pointed.items(), key=lambda item: item[1].written):
            series[layouts.series_of(path)] = [saved]
        return series

    def _read(self, path: str, entry: FileInfo) -> Saved | None:
        """The checkpoint that a file points to, if that has a number."""
        folder = posixpath.dirname(storage.join(self.path, path))
        with contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            if path.endswith(KERAS_BACKUP):
                epoch = json.loads(storage.read_bytes(storage.join(self.path, path)))["epoch"]
                return Saved(path, int(epoch), layouts.OTHER, entry.written)
            latest = checkpoints.latest_checkpoint(folder) if entry.size <= LARGEST_POINTER else None
            if latest is not None and latest.step is not None:
                meaning = layouts.STEP if checkpoint_index.is_step(latest.path, latest.step) else layouts.COUNT
                name = posixpath.join(posixpath.dirname(path), posixpath.basename(latest.path))
                return Saved(name, latest.step, meaning, entry.written)
        return None

    def _saved_since(self, series: dict[str, list[Saved]], listing: Listing) -> dict[str, Saved]:
        saved: dict[str, Saved] = {}
        for key, members in series.items():
            before = {old.name: old.written for old in self.series.get(key, [])}
            for new in members:
                is_unchanged = new.name in listing and self.listing.get(new.name) == listing[new.name]
                if before.get(new.name) != new.written and not is_unchanged:
                    saved[key] = new
        return saved

    def _change(self, series: dict[str, list[Saved]], listing: Listing) -> Change:
        changed = [path for path, _ in listing.items() - self.listing.items()]
        news = {path: self._read_events(path, listing[path].size) for path in changed if is_event_file(path)}
        others = [path for path in changed if path not in news]
        others.sort(key=layouts.is_document)  # Recognizing a log takes a read, so documents go last.
        alive = (path for path in others if shows_life(self.path, path, self.listing.get(path), listing[path]))
        stepping = (path for path in news if news[path].step_rose)
        active = next(alive, None) or next(stepping, None)
        curves = [curve for found in news.values() for curve in found.curves]
        return Change(self._saved_since(series, listing), active, curves)

    def _read_events(self, path: str, size: int) -> News:
        with contextlib.suppress(OSError):  # It may be gone already.
            return self._event_files.setdefault(path, EventFile(self.path, path)).read(size)
        return News(False, [])

"""Listing a model folder with all its subfolders, on a disk or in a bucket."""

from __future__ import annotations

import collections
import itertools
import os
from typing import Any, Dict, Iterator, NamedTuple

from ..base import storage

MAX_ENTRIES = 1_000_000


class FileInfo(NamedTuple):
    size: int
    written: Any  # Grows when the file is written. Never compared with a clock, which may be another machine's.


Listing = Dict[str, FileInfo]  # By relative path. An empty folder is listed too, with a path that ends in "/".


def list_folder(folder: str) -> Listing:
    """Empty if the folder is missing. Past MAX_ENTRIES, the deepest entries on a disk are left out."""
    entries = _list_bucket(folder) if storage.is_remote(folder) else _list_disk(folder)
    return dict(itertools.islice(entries, MAX_ENTRIES))


def _list_disk(root: str) -> Iterator[tuple[str, FileInfo]]:
    """Breadth first. Links are followed, and may form a loop, so each folder is listed only once."""
    pending = collections.deque([""])
    visited = set()
    while pending:
        prefix = pending.popleft()
        try:
            folder_stat = os.stat(f"{root}/{prefix}")
            entries = list(os.scandir(f"{root}/{prefix}"))
        except OSError as error:  # A subfolder may be removed at any time, or be unreadable like lost+found.
            if prefix or isinstance(error, FileNotFoundError):
                continue
            raise
        identity = (folder_stat.st_dev, folder_stat.st_ino)
        if identity in visited:
            continue
        visited.add(identity)
        if prefix and not entries:
            yield prefix, FileInfo(0, 0)
        for entry in sorted(entries, key=os.DirEntry.is_symlink):  # A folder's own name wins over a link to it.
            if entry.name.endswith(storage.STAGING):
                continue
            try:
                if entry.is_dir():
                    pending.append(f"{prefix}{entry.name}/")
                else:
                    file_stat = entry.stat()
                    yield prefix + entry.name, FileInfo(file_stat.st_size, file_stat.st_mtime_ns)
            except OSError:
                continue


def _list_bucket(folder: str) -> Iterator[tuple[str, FileInfo]]:
    """This takes one request for each thousand objects, however many folders they are in."""
    fs, path = storage.filesystem(folder)
    root = storage.join(path, "")
    for name, info in fs.find(path, detail=True).items():
        if name.startswith(root) and name != root:
            size = int(info.get("size") or 0)
            written = info.get("generation") or info.get("LastModified") or info.get("mtime") or info.get("created")
            yield name[len(root) :], FileInfo(size, str(written).zfill(24))  # Padded, so that numbers sort as text.

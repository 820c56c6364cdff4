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
    return dict(itertools.islice(_remote(folder) if storage.is_remote(folder) else _local(folder), MAX_ENTRIES))


def _local(root: str) -> Iterator[tuple[str, FileInfo]]:
    waiting, seen = collections.deque([""]), set()
    while waiting:
        prefix = waiting.popleft()
        try:
            info, entries = os.stat(f"{root}/{prefix}"), list(os.scandir(f"{root}/{prefix}"))
        except OSError as error:  # A subfolder may be removed at any time, or be unreadable like lost+found.
            if prefix or isinstance(error, FileNotFoundError):
                continue
            raise
        if (info.st_dev, info.st_ino) in seen:  # Links are followed, and may form a loop.
            continue
        seen.add((info.st_dev, info.st_ino))
        if prefix and not entries:
            yield prefix, FileInfo(0, 0)
        for entry in sorted(entries, key=os.DirEntry.is_symlink):
            if entry.name.endswith(storage.STAGING):
                continue
            try:
                if entry.is_dir():
                    waiting.append(f"{prefix}{entry.name}/")
                else:
                    info = entry.stat()
                    yield prefix + entry.name, FileInfo(info.st_size, info.st_mtime_ns)
            except OSError:
                continue


def _remote(folder: str) -> Iterator[tuple[str, FileInfo]]:
    """One request for each thousand objects, however many folders they are in."""
    fs, path = storage.filesystem(folder)
    root = storage.join(path, "")
    for name, info in fs.find(path, detail=True).items():
        if name.startswith(root) and name != root:
            written = info.get("generation") or info.get("LastModified") or info.get("mtime") or info.get("created")
            yield name[len(root) :], FileInfo(int(info.get("size") or 0), str(written).zfill(24))

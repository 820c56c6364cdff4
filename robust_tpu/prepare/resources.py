"""Whether the disks and the open-file limit allow a build."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
from typing import Iterable, NamedTuple

import psutil

from ..base.storage import PathLike, is_remote
from ..units import format_amount

OPEN_FILES = 1100  # TFDS shuffles a large split through 1,000 files, all open at once.
_SHUFFLED_IN_MEMORY = 1000 * 2**20


class Use(NamedTuple):
    """The bytes that one part of a build will write below a folder. A size of None is unknown."""

    what: str
    folder: PathLike
    size: int | None
    cached: int = 0

    @property
    def needed(self) -> int:
        return max((self.size or 0) - self.cached, 0)

    def __str__(self) -> str:
        cached = f" - cached {format_size(self.cached)}" if self.size and self.cached else ""
        return f"{self.what} {format_size(self.size)}{cached}"


class Volume(NamedTuple):
    folder: str
    free: int
    uses: list[Use]

    @property
    def needed(self) -> int:
        return sum(use.needed for use in self.uses)

    @property
    def fits(self) -> bool:
        return self.needed <= self.free

    def __str__(self) -> str:
        at_least = "at least " if any(use.size is None for use in self.uses) else ""
        needed = f"{at_least}{format_size(self.needed)} needed" if self.needed or not at_least else "need unknown"
        return f"{self.folder}: {needed} ({' + '.join(map(str, self.uses))}), {format_size(self.free)} free"


def format_size(size: int | None) -> str:
    return "unknown" if size is None else format_amount(size, "bytes")


def volumes(uses: Iterable[Use]) -> list[Volume]:
    """The uses of each local volume."""
    found: dict[int, Volume] = {}
    for use in uses:
        if not is_remote(use.folder):
            folder = _nearest_existing(use.folder)
            found.setdefault(os.stat(folder).st_dev, Volume(folder, free_space(folder), [])).uses.append(use)
    return list(found.values())


def free_space(folder: PathLike) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def local_bytes(paths: Iterable[PathLike]) -> int:
    """The size of the local data files at or below `paths`."""
    local = [os.fspath(path) for path in paths if not is_remote(path)]
    found = [os.path.join(folder, name) for path in local for folder, _, names in os.walk(path) for name in names]
    size = 0
    for file in {*found, *filter(os.path.isfile, local)}:
        with contextlib.suppress(FileNotFoundError):
            size += 0 if file.endswith((".INFO", ".state")) else os.path.getsize(file)
    return size


def is_writable(folder: PathLike) -> bool:
    existing = _nearest_existing(folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)


def _nearest_existing(folder: PathLike) -> str:
    path = os.path.abspath(folder)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def bytes_read(process: psutil.Process) -> int:
    """All that a process has read. Available on Linux only."""
    with contextlib.suppress(psutil.Error, AttributeError):
        return process.io_counters().read_chars
    return 0


def open_files_warning(dataset_size: int | None) -> str | None:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if limit == resource.RLIM_INFINITY or limit >= OPEN_FILES or (dataset_size or float("inf")) <= _SHUFFLED_IN_MEMORY:
        return None
    return (
        f"an open-file limit of {OPEN_FILES} for any split over 1,000 MiB, but the hard limit (ulimit -Hn) is {limit}"
    )


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * OPEN_FILES if hard == resource.RLIM_INFINITY else min(8 * OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

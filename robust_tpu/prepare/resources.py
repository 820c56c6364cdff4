"""Whether the disks and the open-file limit allow a build, and how much a process has read."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
from typing import Iterable, Iterator, NamedTuple

import psutil

from ..base.storage import PathLike, is_remote
from ..errors import PrepareError
from ..units import format_amount

OPEN_FILES = 1100  # TFDS shuffles a large split through 1,000 files, all open at once.
_SHUFFLED_IN_MEMORY_BYTES = 1000 * 2**20
_BOOKKEEPING_SUFFIXES = (".INFO", ".state")  # TFDS's record of a download, and ours of a partial download.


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
        text = f"{self.what} {format_size(self.size)}"
        if self.size and self.cached:
            text += f" - cached {format_size(self.cached)}"
        return text


class Volume(NamedTuple):
    """A local disk, named by one of its folders, and what a build will write to it."""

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
        if all(use.size is not None for use in self.uses):
            need = f"{format_size(self.needed)} needed"
        elif self.needed:
            need = f"at least {format_size(self.needed)} needed"
        else:
            need = "need unknown"
        uses = " + ".join(str(use) for use in self.uses)
        return f"{self.folder}: {need} ({uses}), {format_size(self.free)} free"


def format_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    return format_amount(size, "bytes")


def volumes(uses: Iterable[Use]) -> list[Volume]:
    """The uses, grouped by local disk. Uses of buckets are left out."""
    by_device: dict[int, Volume] = {}
    for use in uses:
        if is_remote(use.folder):
            continue
        folder = _nearest_existing(use.folder)
        device = os.stat(folder).st_dev
        if device not in by_device:
            by_device[device] = Volume(folder, free_space(folder), uses=[])
        by_device[device].uses.append(use)
    return list(by_device.values())


def free_space(folder: PathLike) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def no_space_error(folder: PathLike, need: str, free: int) -> PrepareError:
    """The error for a download or an extraction that will not fit on scratch."""
    return PrepareError(
        f"Not enough disk space in {folder}: {need}, and {format_size(free)} is free. "
        "Free some, or pass another scratch_dir. Finished downloads are kept."
    )


def local_bytes(paths: Iterable[PathLike]) -> int:
    """The size of the local data files at or below `paths`."""
    size = 0
    for file in set(_local_files(paths)):
        if not file.endswith(_BOOKKEEPING_SUFFIXES):
            with contextlib.suppress(FileNotFoundError):
                size += os.path.getsize(file)
    return size


def _local_files(paths: Iterable[PathLike]) -> Iterator[str]:
    for path in paths:
        if is_remote(path):
            continue
        if os.path.isfile(path):
            yield os.fspath(path)
        for folder, _, names in os.walk(path):
            for name in names:
                yield os.path.join(folder, name)


def is_writable(folder: PathLike) -> bool:
    existing = _nearest_existing(folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)


def _nearest_existing(folder: PathLike) -> str:
    path = os.path.abspath(folder)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def bytes_read(process: psutil.Process) -> int:
    """All that a process has read, or 0 if that is unknown, as it is outside Linux."""
    try:
        return process.io_counters().read_chars
    except (psutil.Error, AttributeError):
        return 0


def open_files_warning(dataset_size: int | None) -> str | None:
    """What a build may lack if the hard open-file limit is too low, or else None."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY or hard >= OPEN_FILES:
        return None
    if dataset_size and dataset_size <= _SHUFFLED_IN_MEMORY_BYTES:
        return None
    return f"an open-file limit of {OPEN_FILES} for any split over 1,000 MiB, but the hard limit (ulimit -Hn) is {hard}"


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * OPEN_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:  # A negative limit is no limit.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

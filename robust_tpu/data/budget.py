"""Refusing early a corpus whose index will not fit in memory, or whose copy will not fit on the disk."""

from __future__ import annotations

import collections
import math
import os
import re
import shutil
import threading
from typing import NamedTuple, Sequence

import psutil

from ..base import storage
from ..datafiles.access import File
from ..errors import CorpusError

MEMORY_PER_INDEX_BYTE = 4  # With the arrays that order an epoch.
_EVIDENCE_BYTES = 32 << 20  # This much of one file type is read before the rest is extrapolated from it.
_STREAM = "or scan into a bucket with `robust-tpu corpus --index-dir URL --host 0/1` and stream it with cache_limit"


class ScanProgress(NamedTuple):
    """Of one file's scan, in bytes so far."""

    read: int = 0
    indexed: int = 0  # The size of its index.
    copied: int = 0  # The size of its copy.


class Budget:
    """Projects the needs of all files from what has been read of those with the same kind of name."""

    def __init__(self, found: Sequence[File], holds_indexes: bool = True) -> None:
        self._sizes: collections.Counter[str] = collections.Counter()
        for file in found:
            self._sizes[_kind(file)] += file.size
        self._files: dict[File, ScanProgress] = {}
        self._kinds: dict[str, ScanProgress] = {}
        self._lock = threading.Lock()
        self._memory = psutil.virtual_memory().total // 2 if holds_indexes else math.inf
        self._folder = ""
        self._disk = math.inf

    def write_to(self, folder: str) -> None:
        if storage.is_remote(folder):
            return
        self._folder = folder
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        self._disk = shutil.disk_usage(folder).free

    def progress(self, file: File) -> ScanProgress:
        return self._files.get(file, ScanProgress())

    def record(self, file: File, progress: ScanProgress) -> None:
        """Raises CorpusError if the corpus will not fit."""
        with self._lock:
            before = self.progress(file)
            total = self._kinds.get(_kind(file), ScanProgress())
            self._files[file] = progress
            self._kinds[_kind(file)] = ScanProgress(
                read=total.read + progress.read - before.read,
                indexed=total.indexed + progress.indexed - before.indexed,
                copied=total.copied + progress.copied - before.copied,
            )
            scaled = [(self._scale(kind, seen.read), seen) for kind, seen in self._kinds.items()]
        memory = MEMORY_PER_INDEX_BYTE * sum(scale * seen.indexed for scale, seen in scaled)
        disk = sum(scale * seen.copied for scale, seen in scaled)
        if memory > self._memory:
            raise CorpusError(
                f"The corpus's index needs about {_gib(memory)} of memory, and the limit is half of this host's, "
                f"{_gib(self._memory)}. Use a larger host, {_STREAM}."
            )
        if disk > self._disk:
            raise CorpusError(
                f"The corpus's unpacked or tokenized copy needs about {_gib(disk)}, and {self._folder} has "
                f"{_gib(self._disk)} free. Set ROBUST_TPU_CACHE or index_dir to a larger disk, {_STREAM}."
            )

    def _scale(self, kind: str, read: int) -> float:
        return self._sizes[kind] / read if read >= _EVIDENCE_BYTES else 1.0


def _kind(file: File) -> str:
    """Files of one kind are alike in being remote, and in their suffix, unless that is a number."""
    suffix = re.sub(r".*\d.*", "", os.path.splitext(file.path)[1])
    return f"{storage.is_remote(file.path)} {suffix}"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"

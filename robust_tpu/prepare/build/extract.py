"""Unpacks archives on local scratch, with progress in bytes and files."""

from __future__ import annotations

import contextlib
import gzip
import lzma
import os
import tarfile
import threading
import time
import uuid
import zipfile
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Iterator

from ...base.meter import Count, Meter
from ...base.storage import is_remote
from ...errors import PrepareError
from .. import files, resources, stamps, tfds_internals
from ..files import Path
from .download import is_web_page

_SUMMARY_SECONDS = 10.0
_REMOVAL_TIMEOUT = 3600.0  # Removing a tree from a bucket is one long call with no progress.
_BAD_ARCHIVE = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


class BadArchive(PrepareError):
    def __init__(self, archive: Path, reason: object) -> None:
        kind = "a web page, not an archive" if is_web_page(archive) else f"truncated or corrupt ({reason})"
        super().__init__(f"{archive} is {kind}.")
        self.archive = archive


class Extractions:
    """The extractions of one build. A tree is reused only if its stamp, written last, names the very same archive."""

    def __init__(self, work_folder: Path, meter: Meter, check_space: bool = True) -> None:
        self._work_folder, self._meter, self._check_space = work_folder, meter, check_space
        self._bytes = meter.count("extract", "bytes", total=0)
        self._files = meter.count("extract", "files")
        self._written = meter.count("extract", "bytes")
        self._next_summary = 0.0
        self._pool, self._lock = ThreadPoolExecutor(os.cpu_count()), threading.Lock()
        self._jobs: dict[Path, tuple[Path, Future[Path]]] = {}  # Each tree's archive, and its extraction.

    def submit(self, archive: Path, method: Any, target: Path, is_forced: bool) -> Future[Path]:
        """Start to unpack an archive, unless this build has already. Archives of one name get a tree each."""
        with self._lock:
            if target in self._jobs and self._jobs[target][0] != archive:
                target = target.parent / f"{stamps.digest(archive, 8)}.{target.name}"
            if target not in self._jobs:
                self._jobs[target] = archive, self._pool.submit(self._refresh, archive, method, target, is_forced)
            return self._jobs[target][1]

    def _refresh(self, archive: Path, method: Any, target: Path, is_forced: bool) -> Path:
        stamp_file = target.parent / f".{stamps.digest(target.name)}.stamp"
        source = {"archive": str(archive), "signature": stamps.signature(archive)}
        if is_forced or stamps.read(stamp_file) != source or not target.exists():
            files.remove_file(stamp_file)
            self._extract(archive, method, target)
            stamps.write(stamp_file, **source)
        return target

    def _extract(self, archive: Path, method: Any, target: Path) -> None:
        size, free = archive.stat().length, resources.free_space(self._work_folder)
        if self._check_space and size > free:
            raise PrepareError(
                f"Not enough disk space in {self._work_folder.parent}: unpacking {archive.name} takes at least "
                f"{resources.format_size(size)}, and {resources.format_size(free)} is free. "
                "Free some, or pass another scratch_dir. Finished downloads are kept."
            )
        unpacked = self._work_folder / f"extract.{uuid.uuid4().hex}"
        with self._meter.lock:
            self._bytes.total = (self._bytes.total or 0) + size
        with self._bytes:
            self._unpack(archive, method, os.fspath(unpacked), size)
            self._place(unpacked, target)
            self._summarize()

    def _summarize(self) -> None:
        """Say what has been unpacked so far, but not for each of many archives."""
        if time.monotonic() >= self._next_summary:
            self._next_summary = time.monotonic() + _SUMMARY_SECONDS
            self._meter.note(f"unpacked {self._files.done:,} files, {resources.format_size(self._written.done)}")

    def _unpack(self, archive: Path, method: Any, root: str, size: int) -> None:
        folders: set[str] = set()
        with archive.open("rb") as file, _naming_damage(archive):
            reader = _Tracked(file, self._bytes)
            for name, member in tfds_internals.members(reader, method):
                path = os.path.join(root, name) if name else root
                if os.path.dirname(path) not in folders:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    folders.add(os.path.dirname(path))
                with open(path, "wb") as writer:
                    files.pump(member, writer.write, self._written)
                self._files.add()
            self._bytes.add(size - reader.counted)
        if not folders:
            raise BadArchive(archive, "it holds no files")

    def _place(self, unpacked: Path, target: Path) -> None:
        if target.exists():
            with self._meter.count("extract", "leftovers", extra_seconds=_REMOVAL_TIMEOUT):
                _remove(target)
        if not is_remote(target):
            with contextlib.suppress(OSError):
                os.rename(unpacked, target)
                return
        content = files.tree(unpacked) if unpacked.is_dir() else [""]
        sent = self._meter.count("extract", "bytes")
        files.in_parallel(lambda name: files.copy(unpacked / name, target / name, sent), content)
        _remove(unpacked)


def _remove(path: Path) -> None:
    if path.is_dir():
        files.remove_folder(path)
    else:
        files.remove_file(path)


@contextlib.contextmanager
def _naming_damage(archive: Path) -> Iterator[None]:
    try:
        yield
    except _BAD_ARCHIVE as error:
        raise BadArchive(archive, str(error).splitlines()[0].rstrip(":")) from error
    except OSError as error:  # gzip and bz2 raise these with no errno; the disk's have one.
        if type(error) not in (OSError, getattr(gzip, "BadGzipFile", OSError)) or error.errno is not None:
            raise
        raise BadArchive(archive, error) from error


class _Tracked:
    """An archive that counts how far it has been read. Looking ahead at a zip's index counts only what is read."""

    def __init__(self, file: Any, count: Count) -> None:
        self._file, self._count = file, count
        self._read = 0
        self.counted = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self._read += len(chunk)
        reached = min(self._read, self._file.tell())
        if reached > self.counted:
            self._count.add(reached - self.counted)
            self.counted = reached
        return chunk

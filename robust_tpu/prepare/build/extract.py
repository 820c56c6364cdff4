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
from typing import Any, Iterator, NamedTuple

from ...base.meter import Count, Meter
from ...base.storage import is_remote
from ...errors import PrepareError
from .. import resources, tfds_internals, tfds_paths
from ..tfds_paths import Path
from .download import is_web_page

_SUMMARY_SECONDS = 10.0
_REMOVAL_TIMEOUT = 3600.0  # Removing a folder from a bucket is one long call with no progress.
_ARCHIVE_ERRORS = (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_DECOMPRESSOR_OS_ERRORS = (OSError, getattr(gzip, "BadGzipFile", OSError))


class BadArchive(PrepareError):
    """An archive that cannot be unpacked."""

    def __init__(self, archive: Path, reason: object) -> None:
        fault = "a web page, not an archive" if is_web_page(archive) else f"truncated or corrupt ({reason})"
        super().__init__(f"{archive} is {fault}.")
        self.archive = archive


class _Extraction(NamedTuple):
    archive: Path
    future: Future[Path]


class Extractions:
    """The extractions of one build. A result is reused only if its stamp, written last, names the very same archive."""

    def __init__(self, work_folder: Path, meter: Meter, check_space: bool = True) -> None:
        self._work_folder = work_folder
        self._meter = meter
        self._check_space = check_space
        self._bytes_read = meter.count("extract", "bytes", total=0)  # The only count that is shown.
        self._bytes_written = meter.count("extract", "bytes")
        self._files_written = meter.count("extract", "files")
        self._next_summary_at = 0.0
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._lock = threading.Lock()
        self._by_target: dict[Path, _Extraction] = {}

    def submit(self, archive: Path, method: Any, target: Path, is_forced: bool) -> Future[Path]:
        """Start to unpack an archive, unless this build has already. Archives of one name get a target each."""
        with self._lock:
            earlier = self._by_target.get(target)
            if earlier is not None and earlier.archive != archive:
                target = target.parent / f"{tfds_paths.hashed_name(archive, 8)}.{target.name}"
            if target not in self._by_target:
                future = self._pool.submit(self._extract_unless_fresh, archive, method, target, is_forced)
                self._by_target[target] = _Extraction(archive, future)
            return self._by_target[target].future

    def _extract_unless_fresh(self, archive: Path, method: Any, target: Path, is_forced: bool) -> Path:
        stamp = target.parent / f".{tfds_paths.hashed_name(target.name)}.stamp"
        source = {"archive": str(archive), "signature": tfds_paths.signature(archive)}
        if is_forced or tfds_paths.read_stamp(stamp) != source or not target.exists():
            tfds_paths.remove_file(stamp)
            self._extract(archive, method, target)
            tfds_paths.write_stamp(stamp, **source)
        return target

    def _extract(self, archive: Path, method: Any, target: Path) -> None:
        size = archive.stat().length
        free = resources.free_space(self._work_folder)
        if self._check_space and size > free:
            need = f"unpacking {archive.name} takes at least {resources.format_size(size)}"
            raise resources.no_space_error(self._work_folder.parent, need, free)

        unpacked = self._work_folder / f"extract.{uuid.uuid4().hex}"
        with self._meter.lock:
            self._bytes_read.total = (self._bytes_read.total or 0) + size
        with self._bytes_read:
            self._unpack(archive, size, method, os.fspath(unpacked))
            self._move_into_place(unpacked, target)
            self._summarize_if_due()

    def _unpack(self, archive: Path, size: int, method: Any, root: str) -> None:
        folders_made: set[str] = set()
        with archive.open("rb") as file, _raising_bad_archive(archive):
            reader = _CountingReader(file, self._bytes_read)
            for name, member in tfds_internals.archive_members(reader, method):
                path = os.path.join(root, name) if name else root  # A lone compressed file has no name.
                folder = os.path.dirname(path)
                if folder not in folders_made:
                    os.makedirs(folder, exist_ok=True)
                    folders_made.add(folder)
                with open(path, "wb") as writer:
                    tfds_paths.copy_stream(member, writer.write, self._bytes_written)
                self._files_written.add()
            self._bytes_read.add(size - reader.counted)
        if not folders_made:
            raise BadArchive(archive, "it holds no files")

    def _move_into_place(self, unpacked: Path, target: Path) -> None:
        if target.exists():
            with self._meter.count("extract", "leftovers", extra_seconds=_REMOVAL_TIMEOUT):
                _remove_file_or_folder(target)
        if not is_remote(target):
            with contextlib.suppress(OSError):  # The target may be on another disk.
                os.rename(unpacked, target)
                return
        bytes_copied = self._meter.count("extract", "bytes")
        if unpacked.is_dir():
            names = tfds_paths.list_files_below(unpacked)
            tfds_paths.in_parallel(lambda name: tfds_paths.copy(unpacked / name, target / name, bytes_copied), names)
        else:
            tfds_paths.copy(unpacked, target, bytes_copied)
        _remove_file_or_folder(unpacked)

    def _summarize_if_due(self) -> None:
        """Say what has been unpacked so far, but not for each of many archives."""
        if time.monotonic() >= self._next_summary_at:
            self._next_summary_at = time.monotonic() + _SUMMARY_SECONDS
            size = resources.format_size(self._bytes_written.done)
            self._meter.note(f"unpacked {self._files_written.done:,} files, {size}")


def _remove_file_or_folder(path: Path) -> None:
    if path.is_dir():
        tfds_paths.remove_folder(path)
    else:
        tfds_paths.remove_file(path)


@contextlib.contextmanager
def _raising_bad_archive(archive: Path) -> Iterator[None]:
    """Turn the errors of a damaged archive into BadArchive. The disk's errors are left as they are."""
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise BadArchive(archive, reason) from error
    except OSError as error:
        # gzip and bz2 raise an OSError with no errno. The disk's errors have an errno.
        if type(error) in _DECOMPRESSOR_OS_ERRORS and error.errno is None:
            raise BadArchive(archive, error) from error
        raise


class _CountingReader:
    """An open archive that counts how far it has been read. A look ahead at a zip's index counts only what it reads."""

    def __init__(self, file: Any, count: Count) -> None:
        self._file = file
        self._count = count
        self._total_read = 0
        self.counted = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read(size)
        self._total_read += len(chunk)
        reached = min(self._total_read, self._file.tell())
        if reached > self.counted:
            self._count.add(reached - self.counted)
            self.counted = reached
        return chunk

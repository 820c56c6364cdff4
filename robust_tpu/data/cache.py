"""Where a file's index is kept and, if the file can't be read in place, its converted copy.

A file appears by one atomic rename, so neither concurrent writers nor `kill -9` can leave half of one. There is no
lock for a frozen process to hold.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Callable, ContextManager, Dict, NamedTuple, Sequence

from ..base import storage
from . import files
from .files import File

FORMAT_VERSION = 1
PRIVATE = 0o600
_ABANDONED_SECONDS = 3600
_TRANSFER_BYTES = 8 << 20

Header = Dict[str, Any]  # If "copied" is true, there is a copy of "size" bytes.


class Index(NamedTuple):
    header: Header
    body: bytes
    entry: CacheEntry

    @property
    def copy_bytes(self) -> int:
        return self.header["size"] if self.header.get("copied") else 0


class CacheEntry(NamedTuple):
    """The place for one state of one file, read in one way."""

    path: str  # Of the index. The copy is beside it.
    copy: str
    stamp: str
    mode: int = PRIVATE  # The permissions of the copy.

    def load(self) -> Index | None:
        """What was saved, unless it is missing, corrupt or about another state of the file."""
        checksum, _, content = self._read().partition(b"\n")
        if checksum != b"%d" % zlib.crc32(content):
            return None
        line, _, body = content.partition(b"\n")
        index = Index(json.loads(line), body, self)
        return index if index.header["stamp"] == self.stamp and self._has_copy(index) else None

    def save(self, header: Header, body: bytes) -> None:
        content = json.dumps({**header, "stamp": self.stamp}).encode() + b"\n" + body
        content = b"%d\n" % zlib.crc32(content) + content
        if storage.is_remote(self.path):
            files.guarded(self.path, lambda: storage.write_bytes(self.path, content), "written")
        else:
            with _writing(self.path, 0o666) as file:
                file.write(content)

    def writing_copy(self) -> ContextManager[BinaryIO]:
        return _writing(self.copy, self.mode)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _read(self) -> bytes:
        if storage.is_remote(self.path):
            return files.guarded(self.path, lambda: storage.read_if_there(self.path)) or b""
        try:
            return Path(self.path).read_bytes()
        except OSError:
            return b""

    def _has_copy(self, index: Index) -> bool:
        if not index.header.get("copied") or storage.is_remote(self.copy):
            return True
        return os.access(self.copy, os.R_OK) and os.path.getsize(self.copy) == index.copy_bytes


class Cache:
    """This host's cache, and the folder `index_dir` that hosts share, if there is one.

    `cache_key` lists what else an index depends on, such as the encoding. A shared folder on a disk is used in
    place. One in a bucket is copied to and from this host's cache.
    """

    def __init__(
        self, kind: str, cache_key: Callable[[str], Sequence[Any]], copy_suffix: str, index_dir: storage.PathLike | None
    ) -> None:
        self._cache_key, self._suffix = cache_key, copy_suffix
        self._own = str(storage.cache_dir().absolute() / f"{kind}-v{FORMAT_VERSION}")
        self._index_dir = None if index_dir is None else storage.absolute(index_dir)
        self._shared = self._index_dir and storage.join(self._index_dir, f"{kind}-v{FORMAT_VERSION}")
        self._in_bucket = self._shared is not None and storage.is_remote(self._shared)
        self._listing: set[str] | None = None
        self.unsaved: list[str] = []  # Why indexes could not be kept where they belong.

    def load(self, file: File) -> Index | None:
        """The index, if it can be used without any transfer."""
        if self._shared is None:
            return self._own_entry(file).load()
        if self._in_bucket:
            return self._own_entry(file).load() if self._shared_entry(file).path in self._uploaded() else None
        return self._shared_entry(file).load()

    def open_for_writing(self) -> str:
        """The local folder that new indexes go to, cleared of what killed writers left behind."""
        if self._shared is not None and not self._in_bucket:
            with contextlib.suppress(OSError):
                os.makedirs(self._shared, exist_ok=True)
            if not os.access(self._shared, os.W_OK):
                self.unsaved.append(f"index_dir {self._index_dir} is not writable")
        with contextlib.suppress(OSError):
            for partial in Path(self._target, "partial").iterdir():
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()
        return self._target

    def entry(self, file: File) -> CacheEntry:
        """Where a new index of the file belongs."""
        return self._own_entry(file) if self._target == self._own else self._shared_entry(file)

    def in_bucket(self, file: File) -> Index | None:
        return self._shared_entry(file).load() if self._in_bucket else None

    def download(self, file: File, remote: Index, advance: Callable[[], None]) -> Index | None:
        """Bring an index's copy from the bucket. None if it is missing or corrupt there."""
        entry = self._own_entry(file)
        if remote.header.get("copied"):
            if remote.entry.copy not in self._uploaded():
                return None
            with files.Source(remote.entry.copy) as source, entry.writing_copy() as target:
                checksum = _transfer(source.read, target.write, advance)
            if checksum != remote.header["copy_checksum"]:
                return None
        return remote._replace(entry=entry)

    def upload(self, file: File, index: Index, advance: Callable[[], None]) -> None:
        """The index goes last, so that it never stands without its copy."""
        if not self._in_bucket:
            return
        entry, header = self._shared_entry(file), dict(index.header)
        if header.get("copied"):
            fs, name = storage.filesystem(entry.copy)
            call = functools.partial(files.guarded, entry.copy, verb="written")
            with open(index.entry.copy, "rb") as source:
                target = call(lambda: fs.open(name, "wb", block_size=_TRANSFER_BYTES))
                header["copy_checksum"] = _transfer(source.read, lambda data: call(lambda: target.write(data)), advance)
                call(target.close)
        entry.save(header, index.body)

    @property
    def _target(self) -> str:
        is_usable = self._shared is not None and not self._in_bucket and os.access(self._shared, os.W_OK)
        return str(self._shared) if is_usable else self._own

    def _uploaded(self) -> set[str]:
        if self._listing is None:
            self._listing = {file.path for file in files.remote_matches(f"{self._shared}/*")}
        return self._listing

    def _own_entry(self, file: File) -> CacheEntry:
        return self._entry(self._own, file.path, file, file.stamp, PRIVATE)

    def _shared_entry(self, file: File) -> CacheEntry:
        """Named and stamped alike on hosts that mount or copy the data and the folder elsewhere."""
        folder = str(self._shared)
        if storage.is_remote(file.path):
            return self._entry(folder, file.path, file, file.stamp, 0o666)
        name = file.path if self._in_bucket else os.path.relpath(file.path, folder)
        size_and_time = " ".join(file.stamp.split()[:2])
        return self._entry(folder, name, file, size_and_time, PRIVATE | file.mode & 0o044)

    def _entry(self, folder: str, name: str, file: File, stamp: str, mode: int) -> CacheEntry:
        key = hashlib.sha256(json.dumps([name, *self._cache_key(file.path)]).encode()).hexdigest()[:32]
        return CacheEntry(f"{folder}/{key}.index", f"{folder}/{key}{self._suffix}", stamp, mode)


def _writing(path: str, mode: int) -> ContextManager[BinaryIO]:
    return storage.writing(Path(path), Path(path).parent / "partial", mode)


def _transfer(read: Callable[[int], Any], write: Callable[[bytes], object], advance: Callable[[], None]) -> int:
    """Returns the CRC-32 of the bytes."""
    checksum = 0
    for data in iter(lambda: read(_TRANSFER_BYTES), b""):
        write(data)
        checksum = zlib.crc32(data, checksum)
        advance()
    return checksum

"""Where a file's index is kept and, if the file can't be read in place, its converted copy.

A file appears by one atomic rename, so neither concurrent writers nor `kill -9` can leave half of one. There is no
lock for a frozen process to hold.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import threading
import time
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Callable, ContextManager, Dict, NamedTuple, Sequence

from ..base import storage
from ..datafiles import access
from ..datafiles.access import File

FORMAT_VERSION = 1
PRIVATE = 0o600
_ABANDONED_SECONDS = 3600
_TRANSFER_BYTES = 8 << 20

Header = Dict[str, Any]  # If "copied" is true, there is a copy of "size" bytes.


class Index(NamedTuple):
    header: Header
    body: bytes
    entry: CacheEntry
    body_offset: int = 0  # In the stored file, if it was loaded from one.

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
        stored = self._read()
        checksum, _, content = stored.partition(b"\n")
        if checksum != b"%d" % zlib.crc32(content):
            return None
        line, _, body = content.partition(b"\n")
        index = Index(json.loads(line), body, self, len(stored) - len(body))
        if index.header["stamp"] != self.stamp or not self._has_copy(index):
            return None
        return index

    def save(self, header: Header, body: bytes) -> None:
        content = json.dumps({**header, "stamp": self.stamp}).encode() + b"\n" + body
        content = b"%d\n" % zlib.crc32(content) + content
        if storage.is_remote(self.path):
            access.guarded(self.path, lambda: storage.write_bytes(self.path, content), "written")
        else:
            with _writing(self.path, 0o666) as file:
                file.write(content)

    def writing_copy(self) -> ContextManager[Any]:
        """The copy appears only if the block ends without an error."""
        if storage.is_remote(self.copy):
            return access.Upload(self.copy)
        return _writing(self.copy, self.mode)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path)

    def _read(self) -> bytes:
        if storage.is_remote(self.path):
            return access.guarded(self.path, lambda: storage.read_if_there(self.path)) or b""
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

    `cache_keys` lists what else a file's index depends on, such as the encoding. A shared folder on a disk is used in
    place. One in a bucket is copied to and from this host's cache, unless `only_shared`.
    """

    def __init__(
        self,
        kind: str,
        cache_keys: Callable[[str], Sequence[Sequence[Any]]],
        copy_suffix: str,
        index_dir: storage.PathLike | None,
        only_shared: bool = False,
    ) -> None:
        self._cache_keys = cache_keys
        self._suffix = copy_suffix
        self._own = str(storage.cache_dir().absolute() / f"{kind}-v{FORMAT_VERSION}")
        self.index_dir = None if index_dir is None else storage.absolute(index_dir)
        self._shared = self.index_dir and storage.join(self.index_dir, f"{kind}-v{FORMAT_VERSION}")
        self._in_bucket = self._shared is not None and storage.is_remote(self._shared)
        self.only_shared = only_shared
        self._is_mirrored = self._in_bucket and not only_shared
        self._listing: set[str] | None = None
        self._listing_lock = threading.Lock()
        self.unsaved: list[str] = []  # Why indexes could not be kept where they belong.

    def load(self, file: File) -> Index | None:
        """The index, if it can be used without any transfer."""
        if self._shared is None:
            return self._own_entry(file).load()
        if not self._in_bucket:
            return self._shared_entry(file).load()
        if self._is_mirrored and self.is_shared(file):
            return self._own_entry(file).load()
        return None

    def load_shared(self, file: File) -> Index | None:
        """The index in `index_dir`, if its copy is there too."""
        if not self.is_shared(file):
            return None
        index = self._shared_entry(file).load()
        if index and index.header.get("copied") and index.entry.copy not in self.shared_paths():
            return None
        return index

    def is_shared(self, file: File) -> bool:
        """Whether `index_dir` has an index of the file, which may be stale."""
        return self._shared_entry(file).path in self.shared_paths()

    def shared_paths(self) -> set[str]:
        """What `index_dir` held when it was first listed."""
        with self._listing_lock:
            if self._listing is None:
                self._listing = set(self._list_shared())
            return self._listing

    def entry_for_all(self, found: Sequence[File], suffix: str) -> CacheEntry:
        """A place in `index_dir` for something about all of these files."""
        names = [[self._shared_name(file), *self._cache_keys(file.path)[0]] for file in found]
        path = f"{self._shared}/{_digest(names)}{suffix}"
        return CacheEntry(path, "", _digest([_shared_stamp(file) for file in found]))

    def open_for_writing(self) -> str:
        """The folder that new indexes go to, cleared of what killed writers left behind."""
        if self._shared is not None and not self._in_bucket:
            with contextlib.suppress(OSError):
                os.makedirs(self._shared, exist_ok=True)
            if not os.access(self._shared, os.W_OK):
                self.unsaved.append(f"index_dir {self.index_dir} is not writable")
        with contextlib.suppress(OSError):
            for partial in Path(self._target, "partial").iterdir():
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()
        return self._target

    def entry(self, file: File) -> CacheEntry:
        """Where a new index of the file belongs."""
        return self._own_entry(file) if self._target == self._own else self._shared_entry(file)

    def to_download(self, file: File) -> Index | None:
        """The file's index in a bucket that this host's cache mirrors."""
        return self._shared_entry(file).load() if self._is_mirrored else None

    def download(self, file: File, remote: Index, advance: Callable[[], None]) -> Index | None:
        """Bring an index's copy from the bucket. None if it is missing or corrupt there."""
        entry = self._own_entry(file)
        if remote.header.get("copied"):
            if remote.entry.copy not in self.shared_paths():
                return None
            with access.Source(remote.entry.copy) as source, entry.writing_copy() as target:
                checksum = _transfer(source.read, target.write, advance)
            if checksum != remote.header["copy_checksum"]:
                return None
        return remote._replace(entry=entry)

    def upload(self, file: File, index: Index, advance: Callable[[], None]) -> None:
        """The index goes last, so that it never stands without its copy."""
        if not self._is_mirrored:
            return
        entry = self._shared_entry(file)
        header = dict(index.header)
        if header.get("copied"):
            with open(index.entry.copy, "rb") as source, entry.writing_copy() as target:
                header["copy_checksum"] = _transfer(source.read, target.write, advance)
        entry.save(header, index.body)

    @property
    def _target(self) -> str:
        """The folder that new indexes go to."""
        if self._shared is None or self._is_mirrored:
            return self._own
        if self.only_shared or os.access(self._shared, os.W_OK):
            return self._shared
        return self._own

    def _list_shared(self) -> list[str]:
        if not self._shared:
            return []
        if self._in_bucket:
            return [file.path for file in access.remote_matches(f"{self._shared}/*")]
        return glob.glob(f"{glob.escape(self._shared)}/*.*")

    def _own_entry(self, file: File) -> CacheEntry:
        entries = self._entries(self._own, file.path, file, file.stamp, PRIVATE)
        return _first_existing(entries, os.path.exists)

    def _shared_entry(self, file: File) -> CacheEntry:
        """Named and stamped alike on hosts that mount or copy the data and the folder elsewhere."""
        name = self._shared_name(file)
        entries = self._entries(str(self._shared), name, file, _shared_stamp(file), _shared_mode(file))
        return _first_existing(entries, lambda path: path in self.shared_paths())

    def _shared_name(self, file: File) -> str:
        if storage.is_remote(file.path) or self._in_bucket:
            return file.path
        return os.path.relpath(file.path, self._shared)

    def _entries(self, folder: str, name: str, file: File, stamp: str, mode: int) -> list[CacheEntry]:
        """The file's place under each of its keys."""
        stems = [f"{folder}/{_digest([name, *key])}" for key in self._cache_keys(file.path)]
        return [CacheEntry(f"{stem}.index", f"{stem}{self._suffix}", stamp, mode) for stem in stems]


def _first_existing(entries: Sequence[CacheEntry], exists: Callable[[str], bool]) -> CacheEntry:
    """The first entry is today's. It is used unless an earlier release filled another."""
    for entry in entries:
        if exists(entry.path):
            return entry
    return entries[0]


def _shared_mode(file: File) -> int:
    """A shared copy of a local file is readable by no more people than the file itself."""
    if storage.is_remote(file.path):
        return 0o666
    return PRIVATE | (file.mode & 0o044)


def _shared_stamp(file: File) -> str:
    """The stamp without a local file's inode, which differs between hosts."""
    if storage.is_remote(file.path):
        return file.stamp
    size_and_time = file.stamp.split()[:2]
    return " ".join(size_and_time)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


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

"""Finding and opening a corpus's files, on disk or in a bucket."""

from __future__ import annotations

import glob
import io
import os
import stat
from typing import Any, Callable, Iterable, NamedTuple, TypeVar, Union

from ..base import arguments, causes, storage
from ..base.blocking import call_with_deadline
from ..base.failures import transient
from ..errors import CorpusError, RobustTPUError

T = TypeVar("T")
Patterns = Union[storage.PathLike, Iterable[storage.PathLike]]
REMOTE_TIMEOUT = 600.0
_REMOTE_READ_BYTES = 8 << 20
_REMOTE_VERSION_KEYS = ("generation", "etag", "ETag", "md5Hash", "crc32c", "updated", "mtime", "created")


class File(NamedTuple):
    path: str  # Absolute, or a URL.
    size: int
    stamp: str  # Changes whenever the content does.


def find(patterns: Patterns, field: str = "filepattern") -> list[File]:
    """The files that match, each once, sorted by path alike in every locale. Every pattern must match something."""
    given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, (str, bytes)) else [patterns]
    if not given or not all(isinstance(pattern, (str, os.PathLike)) and os.fspath(pattern) for pattern in given):
        arguments.refuse(field, patterns, "must be a path, a glob or a list of them", 'Pass, say, "data/train-*".')
    found: dict[str, File] = {}
    for pattern in given:
        found.update((file.path, file) for file in _matches(storage.expand(pattern)))
    return [found[path] for path in sorted(found, key=lambda path: path.encode("utf-8", "surrogateescape"))]


def describe(path: storage.PathLike) -> File:
    """The one file at `path`."""
    name = storage.expand(path)
    if storage.is_remote(name):
        fs, inner = _guarded(name, lambda: storage.filesystem(name))
        return _remote_file(name, _guarded(name, lambda: fs.info(inner)))
    info = _guarded(name, lambda: os.stat(name))
    if not stat.S_ISREG(info.st_mode):
        raise CorpusError(f"{name}: not a regular file. Save the text in a file, and pass that.")
    stamp = f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino}"
    return File(os.path.abspath(name), info.st_size, stamp)


class Source(io.RawIOBase):
    """A file's bytes. A failure to get them is a CorpusError, so that no decompressor takes it for bad content."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file: Any = None
        self._file = _guarded(path, self._open)

    def _open(self) -> Any:
        if not storage.is_remote(self.path):
            return open(self.path, "rb")
        fs, inner = storage.filesystem(self.path)
        return fs.open(inner, "rb", block_size=_REMOTE_READ_BYTES, cache_type="readahead")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return _guarded(self.path, lambda: self._file.readinto(buffer))

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()


def _matches(pattern: str) -> list[File]:
    found = (
        _guarded(pattern, lambda: _remote_matches(pattern)) if storage.is_remote(pattern) else _local_matches(pattern)
    )
    if not found:
        raise CorpusError(f"No files match {pattern}. {_hint(pattern)}")
    return found


def _local_matches(pattern: str) -> list[File]:
    names = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
    return [describe(name) for name in names if not os.path.isdir(name)]


def _remote_matches(pattern: str) -> list[File]:
    fs, inner = storage.filesystem(pattern)
    scheme = pattern.partition("://")[0]
    try:
        listed = fs.glob(inner, detail=True)
    except FileNotFoundError:
        return []
    wants_hidden = inner.rpartition("/")[2].startswith(".")
    return [
        _remote_file(f"{scheme}://{name}", info)
        for name, info in listed.items()
        if info["type"] == "file" and not name.endswith("/")
        if wants_hidden or not name.rpartition("/")[2].startswith(".")  # As a local glob does.
    ]


def _remote_file(url: str, info: dict[str, Any]) -> File:
    size = int(info["size"])
    return File(url, size, " ".join([str(size), *(str(info[key]) for key in _REMOTE_VERSION_KEYS if key in info)]))


def _hint(pattern: str) -> str:
    if storage.is_remote(pattern):
        return "Check the bucket's name and the path, and end a folder's name with /*."
    if os.path.isdir(pattern):
        return f"It is a folder: pass {os.path.join(pattern, '*')}."
    folder = os.path.abspath(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    names = sorted(_guarded(folder, lambda: os.listdir(folder)))
    listing = ", ".join(names[:5] + ["..."] * (len(names) > 5)) or "nothing"
    return f"Check the pattern: {folder} holds {listing}."


def _guarded(path: str, call: Callable[[], T]) -> T:
    """Make a call to storage, under a deadline if that is remote."""
    try:
        if not storage.is_remote(path):
            return call()
        return call_with_deadline(call, REMOTE_TIMEOUT, phase=f"reading {path}", cause=causes.STORAGE)
    except RobustTPUError:
        raise
    except FileNotFoundError as error:
        raise CorpusError(f"{path}: no such file. Check the path.") from error
    except Exception as error:  # Each remote file system has error types of its own.
        unread = CorpusError(f"{path}: cannot be read ({error}). Check the path and your access to it.")
        raise transient(unread, because=error) from error

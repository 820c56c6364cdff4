"""Finding and opening a dataset's files, on disk or in a bucket."""

from __future__ import annotations

import contextlib
import glob
import gzip
import io
import os
import re
import stat
from typing import Any, Callable, Iterable, Iterator, NamedTuple, TypeVar, Union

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
    stamp: str  # Changes whenever the content does. For a local file, it begins with the size and the time.
    mode: int = 0  # A local file's permissions.

    def require_unchanged(self) -> None:
        if describe(self.path).size != self.size:
            raise transient(CorpusError(f"{self.path} changed while it was scanned. Wait until it is complete."))


def find(
    patterns: Patterns, field: str = "filepattern", in_bucket: Callable[[str], list[File]] | None = None
) -> list[File]:
    """The files that match, each once, sorted by path alike in every locale. Every pattern must match something."""
    given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, (str, bytes)) else [patterns]
    if not given or not all(isinstance(pattern, (str, os.PathLike)) and os.fspath(pattern) for pattern in given):
        arguments.refuse(
            field, patterns, "must be a path, a glob or a list of them", 'For example, pass "data/train-*".'
        )
    found: dict[str, File] = {}
    for pattern in given:
        found.update((file.path, file) for file in _matches(storage.expand(pattern), in_bucket or remote_matches))
    return [found[path] for path in sorted(found, key=lambda path: path.encode("utf-8", "surrogateescape"))]


def outside(found: Iterable[File], folder: storage.PathLike | None) -> list[File]:
    """The files that are not in `folder`."""
    return [
        file for file in found if folder is None or not file.path.startswith(storage.join(storage.absolute(folder), ""))
    ]


def describe(path: storage.PathLike) -> File:
    """The one file at `path`."""
    name = storage.expand(path)
    if storage.is_remote(name):
        fs, inner = guarded(name, lambda: storage.filesystem(name))
        return _remote_file(name, guarded(name, lambda: fs.info(inner)))
    info = guarded(name, lambda: os.stat(name))
    if not stat.S_ISREG(info.st_mode):
        raise CorpusError(f"{name}: not a regular file. Save the text in a file, and pass that.")
    stamp = f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino}"
    return File(os.path.abspath(name), info.st_size, stamp, info.st_mode)


class Source(io.RawIOBase):
    """A file's bytes. A failure to get them is a CorpusError, so that no decompressor mistakes it for bad content."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stored: Any = None
        self._stored = guarded(path, self._open)
        self._size = self._stored.size if storage.is_remote(path) else os.fstat(self._stored.fileno()).st_size
        self._file = (
            gzip.GzipFile(fileobj=self._stored) if _is_encoded(getattr(self._stored, "details", {})) else self._stored
        )

    def _open(self) -> Any:
        if not storage.is_remote(self.path):
            return open(self.path, "rb")
        fs, inner = storage.filesystem(self.path)
        info = fs.info(inner)
        if _is_encoded(info):  # The HTTP client would unpack each range, and the stored size would cut the text short.
            fs, inner = storage.filesystem(self.path, session_kwargs={"auto_decompress": False})
        return fs.open(inner, "rb", block_size=_REMOTE_READ_BYTES, cache_type="readahead")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return guarded(self.path, lambda: self._file.readinto(buffer))

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return guarded(self.path, lambda: self._file.seek(offset, whence))

    def tell(self) -> int:
        return self._file.tell()

    @property
    def share_read(self) -> float:
        return self._stored.tell() / max(self._size, 1)

    def close(self) -> None:
        if self._stored is not None:
            self._stored.close()
        super().close()


class Upload:
    """An object in a bucket that is written in pieces. It appears only if `with` ends without an error."""

    def __init__(self, path: str) -> None:
        self._path = path
        fs, inner = storage.filesystem(path)
        self._file = self._call(lambda: fs.open(inner, "wb", block_size=_REMOTE_READ_BYTES))

    def __enter__(self) -> Upload:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._call(self._file.close)
        else:
            self._file.closed = True  # Otherwise collecting it would complete the upload.

    def write(self, data: bytes) -> None:
        self._call(lambda: self._file.write(data))

    def _call(self, call: Callable[[], T]) -> T:
        return guarded(self._path, call, "written")


def read_range(path: str, start: int, end: int) -> bytes | None:
    """None if the file is missing, and fewer bytes if it ends before `end`."""

    def read() -> bytes | None:
        try:
            return storage.read_range(path, start, end)
        except FileNotFoundError:
            return None

    return guarded(path, read)


def _is_encoded(info: dict[str, Any]) -> bool:
    """Whether an object is stored with `Content-Encoding: gzip`, as `gcloud storage cp --gzip-local-all` leaves it."""
    return "gzip" in str(info.get("contentEncoding")).lower()


def _matches(pattern: str, in_bucket: Callable[[str], list[File]]) -> list[File]:
    found = in_bucket(pattern) if storage.is_remote(pattern) else _local_matches(pattern)
    if not found:
        raise CorpusError(f"No files match {pattern}. {_hint(pattern)}")
    return found


def _local_matches(pattern: str) -> list[File]:
    names = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
    return [describe(name) for name in names if not os.path.isdir(name)]


def remote_matches(pattern: str) -> list[File]:
    return guarded(pattern, lambda: _glob(pattern))


def _glob(pattern: str) -> list[File]:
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
    marks = [str(size), *(str(info[key]) for key in _REMOTE_VERSION_KEYS if key in info)]
    # The first release cached only a part of an encoded object, so its stamp must not match.
    return File(url, size, " ".join([*marks, "encoded"] if _is_encoded(info) else marks))


def _hint(pattern: str) -> str:
    if re.search(r"^\s*['\"\u2018\u201c]|['\"\u2019\u201d]\s*$", pattern):
        return "The quotes are part of the pattern: remove them."
    if pattern != pattern.strip():
        return "It begins or ends with white space: remove that."
    if re.search(r",\s*(/|\w+://)", pattern):
        return "To name several patterns, pass a list: a comma is part of a name."
    if storage.is_remote(pattern):
        return "Check the bucket's name and the path, and end a folder's name with /*."
    if os.path.isdir(pattern):
        return f"It is a folder: pass {os.path.join(pattern, '*')}."
    folder = os.path.abspath(pattern)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    names = sorted(guarded(folder, lambda: os.listdir(folder)))
    listing = ", ".join(names[:5] + ["..."] * (len(names) > 5)) or "nothing"
    return f"Check the pattern: {folder} holds {listing}."


def guarded(path: str, call: Callable[[], T], verb: str = "read") -> T:
    """Make a call to storage, under a deadline if that is remote."""
    with naming_errors(path, verb):
        if not storage.is_remote(path):
            return call()
        phase = f"{'reading' if verb == 'read' else 'writing'} {path}"
        return call_with_deadline(call, REMOTE_TIMEOUT, phase=phase, cause=causes.STORAGE)


@contextlib.contextmanager
def naming_errors(path: str, verb: str = "read") -> Iterator[None]:
    """Turn a failure of the storage into a CorpusError."""
    try:
        yield
    except RobustTPUError:
        raise
    except FileNotFoundError as error:
        raise CorpusError(f"{path}: no such file. Check the path.") from error
    except Exception as error:  # Each remote file system has error types of its own.
        unread = CorpusError(f"{path}: cannot be {verb} ({error}). Check the path and your access to it.")
        raise transient(unread, because=error) from error

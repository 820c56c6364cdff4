"""Finding, reading and uploading a dataset's files, on disk or in a bucket.

This is a layer over `base.storage`. It adds a deadline to each remote call, and makes each failure a CorpusError.
"""

from __future__ import annotations

import contextlib
import glob
import gzip
import io
import os
import posixpath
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
_NAMES_IN_HINT = 5


class File(NamedTuple):
    """A file as it was when it was found."""

    path: str  # Absolute, or a URL.
    size: int
    stamp: str  # Changes whenever the content does. For a local file, it begins with the size and the time.
    mode: int = 0  # A local file's permissions.

    def require_unchanged(self) -> None:
        if describe(self.path).size != self.size:
            raise transient(CorpusError(f"{self.path} changed while it was scanned. Wait until it is complete."))


# Deadlines and errors


def guarded(path: str, call: Callable[[], T], verb: str = "read") -> T:
    """Return `call()`, which uses `path`: under a deadline if the path is remote, and with failures as CorpusErrors."""
    activity = "reading" if verb == "read" else "writing"
    with naming_errors(path, verb):
        if not storage.is_remote(path):
            return call()
        return call_with_deadline(call, REMOTE_TIMEOUT, phase=f"{activity} {path}", cause=causes.STORAGE)


@contextlib.contextmanager
def naming_errors(path: str, verb: str = "read") -> Iterator[None]:
    """Turn a failure of the storage into a CorpusError. `verb` is "read" or "written"."""
    try:
        yield
    except RobustTPUError:
        raise
    except FileNotFoundError as error:
        raise CorpusError(f"{path}: no such file. Check the path.") from error
    except Exception as error:  # Each remote file system has error types of its own.
        failure = CorpusError(f"{path}: cannot be {verb} ({error}). Check the path and your access to it.")
        raise transient(failure, because=error) from error


# Finding files


def find(
    patterns: Patterns, field: str = "filepattern", in_bucket: Callable[[str], list[File]] | None = None
) -> list[File]:
    """The files that match, each once, sorted by path alike in every locale. Every pattern must match something.

    `in_bucket` lists the matches of a remote pattern. By default it is `remote_matches`.
    """
    match_in_bucket = in_bucket or remote_matches
    by_path: dict[str, File] = {}
    for given in _checked_patterns(patterns, field):
        pattern = storage.expand(given)
        matches = match_in_bucket(pattern) if storage.is_remote(pattern) else _local_matches(pattern)
        if not matches:
            raise CorpusError(f"No files match {pattern}. {_no_match_hint(pattern)}")
        for file in matches:
            by_path[file.path] = file
    return sorted(by_path.values(), key=lambda file: file.path.encode("utf-8", "surrogateescape"))


def outside(found: Iterable[File], folder: storage.PathLike | None) -> list[File]:
    """The files that are not in `folder`."""
    if folder is None:
        return list(found)
    prefix = storage.join(storage.absolute(folder), "")
    return [file for file in found if not file.path.startswith(prefix)]


def describe(path: storage.PathLike) -> File:
    """The one file at `path`."""
    name = storage.expand(path)
    if storage.is_remote(name):
        fs, inner_path = guarded(name, lambda: storage.filesystem(name))
        return _remote_file(name, guarded(name, lambda: fs.info(inner_path)))
    info = guarded(name, lambda: os.stat(name))
    if not stat.S_ISREG(info.st_mode):
        raise CorpusError(f"{name}: not a regular file. Save the text in a file, and pass that.")
    return File(os.path.abspath(name), info.st_size, storage.local_signature(info), info.st_mode)


def remote_matches(pattern: str) -> list[File]:
    return guarded(pattern, lambda: _glob_bucket(pattern))


def _checked_patterns(patterns: Any, field: str) -> list[storage.PathLike]:
    is_collection = isinstance(patterns, Iterable) and not isinstance(patterns, (str, bytes))
    given = list(patterns) if is_collection else [patterns]
    if not given or not all(_is_pattern(pattern) for pattern in given):
        fix = 'For example, pass "data/train-*".'
        arguments.refuse(field, patterns, "must be a path, a glob or a list of them", fix)
    return given


def _is_pattern(value: object) -> bool:
    return isinstance(value, (str, os.PathLike)) and bool(os.fspath(value))


def _local_matches(pattern: str) -> list[File]:
    names = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)
    return [describe(name) for name in names if not os.path.isdir(name)]


def _glob_bucket(pattern: str) -> list[File]:
    fs, inner_pattern = storage.filesystem(pattern)
    scheme = pattern.partition("://")[0]
    try:
        listed = fs.glob(inner_pattern, detail=True)
    except FileNotFoundError:
        return []
    matches = []
    for name, info in listed.items():
        if info["type"] != "file" or name.endswith("/"):
            continue
        if _is_hidden(name) and not _is_hidden(inner_pattern):  # A local glob leaves these out too.
            continue
        matches.append(_remote_file(f"{scheme}://{name}", info))
    return matches


def _is_hidden(path: str) -> bool:
    return posixpath.basename(path).startswith(".")


def _remote_file(url: str, info: dict[str, Any]) -> File:
    size = int(info["size"])
    stamp_parts = [str(size)]
    stamp_parts += [str(info[key]) for key in _REMOTE_VERSION_KEYS if key in info]
    if _is_gzip_encoded(info):
        # The first release cached only a part of an encoded object, so the stamp of that copy must not match.
        stamp_parts.append("encoded")
    return File(url, size, " ".join(stamp_parts))


def _is_gzip_encoded(info: dict[str, Any]) -> bool:
    """Whether an object is stored with `Content-Encoding: gzip`, as `gcloud storage cp --gzip-local-all` leaves it."""
    return "gzip" in str(info.get("contentEncoding")).lower()


def _no_match_hint(pattern: str) -> str:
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
    if len(names) > _NAMES_IN_HINT:
        names = [*names[:_NAMES_IN_HINT], "..."]
    listing = ", ".join(names) or "nothing"
    return f"Check the pattern: {folder} holds {listing}."


# Reading and writing


class Source(io.RawIOBase):
    """A file's bytes. A failure to get them is a CorpusError, so that no decompressor mistakes it for bad content."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._stored: Any = None  # `close` is called even if opening fails.
        self._stored = guarded(path, self._open)
        if storage.is_remote(path):
            self._stored_size = self._stored.size
        else:
            self._stored_size = os.fstat(self._stored.fileno()).st_size
        self._decoded = self._stored
        if _is_gzip_encoded(getattr(self._stored, "details", {})):
            self._decoded = gzip.GzipFile(fileobj=self._stored)

    def _open(self) -> Any:
        if not storage.is_remote(self.path):
            return open(self.path, "rb")
        fs, inner_path = storage.filesystem(self.path)
        if _is_gzip_encoded(fs.info(inner_path)):
            # The HTTP client would unpack each range, and the stored size would cut the text short.
            fs, inner_path = storage.filesystem(self.path, session_kwargs={"auto_decompress": False})
        return fs.open(inner_path, "rb", block_size=_REMOTE_READ_BYTES, cache_type="readahead")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return guarded(self.path, lambda: self._decoded.readinto(buffer))

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return guarded(self.path, lambda: self._decoded.seek(offset, whence))

    def tell(self) -> int:
        return self._decoded.tell()

    @property
    def fraction_read(self) -> float:
        """The fraction of the stored bytes that has been read."""
        return self._stored.tell() / max(self._stored_size, 1)

    def close(self) -> None:
        if self._stored is not None:
            self._stored.close()
        super().close()


class Upload:
    """An object in a bucket that is written in pieces. It appears only if `with` ends without an error."""

    def __init__(self, path: str) -> None:
        self._path = path
        fs, inner_path = storage.filesystem(path)
        self._file = self._guarded(lambda: fs.open(inner_path, "wb", block_size=_REMOTE_READ_BYTES))

    def __enter__(self) -> Upload:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            self._guarded(self._file.close)
        else:
            self._file.closed = True  # Otherwise garbage collection would complete the upload.

    def write(self, data: bytes) -> None:
        self._guarded(lambda: self._file.write(data))

    def _guarded(self, call: Callable[[], T]) -> T:
        return guarded(self._path, call, verb="written")

"""Paths that may be local or in a bucket, and small files at such paths.

This is the usual way to reach storage. It uses fsspec, so it needs no framework, and Cloud Storage needs the "gcs"
extra. Two jobs have a way of their own: see `base.tf_storage` and `prepare.tfds_paths`.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple, Union

from ..errors import MissingExtraError
from . import tf_storage
from .extras import require

PathLike = Union[str, "os.PathLike[str]"]
STAGING = ".robust_tpu_staging"  # The suffix of the folder in which a file's next content waits to replace it.
_CLOUD_STORAGE_SCHEMES = ("gs://", "gcs://")
_NO_GENERATION = "0"  # To Cloud Storage, this generation means that the object must not exist.
_PRECONDITION_FAILED = 412
_APPEND_TRIES = 30


class _ObjectVersion(NamedTuple):
    content: bytes
    generation: str


_last_written: dict[str, _ObjectVersion] = {}  # By URL. Knowing the generation saves the next write two requests.


# Paths


def is_remote(path: PathLike) -> bool:
    return re.match(r"(?!file:)[a-z][a-z0-9+.-]+://", os.fspath(path)) is not None


def meant_bucket(path: str) -> str | None:
    """The gs:// URL that `path` is a near miss of, such as "gs:/bucket" or "GS://bucket"."""
    match = re.fullmatch(r"\s*gc?s(?::/*|//+)(.*)", path, re.IGNORECASE | re.DOTALL)
    if not match:
        return None
    url = f"gs://{match[1]}"
    if url == path:
        return None
    return url


def join(folder: PathLike, name: str) -> str:
    return f"{os.fspath(folder).rstrip('/')}/{name}"


def expand(path: PathLike) -> str:
    """A bucket's URL as it is, or a local path without "file://" and "~"."""
    name = os.fspath(path)
    if is_remote(name):
        return name
    return os.path.expanduser(re.sub("^file://", "", name))


def absolute(path: PathLike) -> str:
    """Like `expand`, and a local path no longer depends on the working folder."""
    if is_remote(path):
        return os.fspath(path)
    return os.path.abspath(expand(path))


def cache_dir() -> Path:
    """Where rebuildable files go: $ROBUST_TPU_CACHE, or else robust_tpu in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "robust_tpu")
    return Path(os.environ.get("ROBUST_TPU_CACHE") or default).expanduser()


def local_signature(info: os.stat_result) -> str:
    """A text that changes when a local file is rewritten or replaced. Caches store it, so its format must stay."""
    return f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino}"


def filesystem(path: PathLike, **options: Any) -> tuple[Any, str]:
    """The fsspec file system of `path`, with no listing cache, and the path within it."""
    import fsspec

    url = os.fspath(path)
    if url.startswith(_CLOUD_STORAGE_SCHEMES):
        require("gcsfs", extra="gcs", feature=f"Reading {url}")
    if not is_remote(url):
        local = fsspec.filesystem("file")  # Directly, or "::" in a file name would be read as a chain of URLs.
        return local, absolute(url)
    return fsspec.core.url_to_fs(url, use_listings_cache=False, **options)


# Reading and writing


def read_bytes(path: PathLike) -> bytes:
    """A small file's content. Raises FileNotFoundError if it is missing."""
    try:
        fs, name = filesystem(path)
    except MissingExtraError:
        if not _can_fall_back_on_tensorflow():
            raise
        if not tf_storage.exists(path):
            raise FileNotFoundError(path) from None
        with tf_storage.open_file(path) as file:
            return file.read()
    return fs.cat_file(name)


def read_if_there(path: PathLike) -> bytes | None:
    """A small file's content, or None if it is missing."""
    try:
        return read_bytes(path)
    except FileNotFoundError:
        return None


def read_range(path: PathLike, start: int, end: int) -> bytes:
    fs, name = filesystem(path)
    if start >= end:
        return b""
    return fs.cat_file(name, start, end)


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a small file, and make its folder. A reader sees all of the content or none."""
    try:
        fs, name = filesystem(path)
    except MissingExtraError:
        if not _can_fall_back_on_tensorflow():
            raise
        with tf_storage.open_file(path, "wb") as file:
            file.write(content)
        return
    if is_remote(path):
        fs.pipe_file(name, content)
        return
    with writing(Path(name), staging=Path(name).parent) as file:
        _write_to_disk(file, content)


@contextlib.contextmanager
def writing(path: Path, staging: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write a local file in the folder `staging`, and rename it to `path` when it is complete."""
    staging.mkdir(parents=True, exist_ok=True)
    partial = staging / f"{path.name}.{uuid.uuid4().hex}.tmp"
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _write_to_disk(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def _can_fall_back_on_tensorflow() -> bool:
    """A process that has already imported TensorFlow can reach a bucket without gcsfs."""
    return "tensorflow" in sys.modules


# Files with several writers


def replace_if_unchanged(path: PathLike, old: bytes | None, new: bytes) -> bool:
    """Write a small file if it still holds `old`, where None means that it is missing. Returns whether it was written.

    Of several writers that have read the same content, at most one succeeds, however late the others come. That holds
    on a disk and in Cloud Storage. Elsewhere the file is only compared first.
    """
    if not is_remote(path):
        return _replace_on_disk(Path(expand(path)), old, new)
    url = os.fspath(path)
    if url.startswith(_CLOUD_STORAGE_SCHEMES):
        return _replace_in_cloud_storage(url, old, new)
    if read_if_there(path) != old:
        return False
    write_bytes(path, new)
    return True


def _replace_on_disk(path: Path, old: bytes | None, new: bytes) -> bool:
    """A frozen writer could hold a lock forever. So instead, each writer removes the staged files of the others."""
    staging = path.with_name(f".{path.name}{STAGING}")
    try:
        with writing(path, staging) as file:
            _write_to_disk(file, new)
            staged_by_others = set(staging.iterdir()) - {Path(file.name)}
            for staged in staged_by_others:
                with contextlib.suppress(FileNotFoundError):
                    staged.unlink()
            if read_if_there(path) != old:
                raise FileExistsError(path)  # Keeps `writing` from renaming the file.
    except (FileExistsError, FileNotFoundError):  # The file has changed, or another writer removed our staged file.
        return False
    finally:
        with contextlib.suppress(OSError):
            staging.rmdir()
    return True


def _replace_in_cloud_storage(url: str, old: bytes | None, new: bytes) -> bool:
    fs, name = filesystem(url)
    generation = _generation_holding(url, old)
    if generation is None:
        return False
    bucket, _, key = name.partition("/")
    upload_url = fs.base.replace("/storage/", "/upload/storage/") + f"b/{bucket}/o"
    try:
        reply = fs.call(
            "POST", upload_url, uploadType="media", name=key, ifGenerationMatch=generation, data=new, json_out=True
        )
    except Exception as error:
        if isinstance(error, FileExistsError) or getattr(error, "code", None) == _PRECONDITION_FAILED:
            return False
        raise
    _last_written[url] = _ObjectVersion(new, reply["generation"])
    return True


def _generation_holding(url: str, content: bytes | None) -> str | None:
    """The generation in which an object has `content`, or None if the object has other content."""
    if content is None:
        return _NO_GENERATION
    written = _last_written.pop(url, None)
    if written is not None and written.content == content:
        return written.generation
    fs, name = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        generation = fs.info(name).get("generation")
        if read_bytes(url) == content:
            return generation
    return None


def append_line(path: PathLike, line: bytes) -> None:
    """Add a line to a small file, losing no line that another process adds at the same time."""
    if is_remote(path):
        _append_in_bucket(path, line)
    else:
        _append_on_disk(expand(path), line)


def _append_on_disk(path: str, line: bytes) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.lockf(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        last_byte = file.read(1)
        if last_byte not in (b"", b"\n"):  # An earlier writer left its line unfinished.
            line = b"\n" + line
        file.write(line + b"\n")


def _append_in_bucket(path: PathLike, line: bytes) -> None:
    """A bucket cannot append, so the object is replaced."""
    for _ in range(_APPEND_TRIES):
        old = read_if_there(path)
        lines = (old or b"").splitlines()
        if line in lines:  # A write may have succeeded although its reply was lost.
            return
        new = b"\n".join([*lines, line]) + b"\n"
        if replace_if_unchanged(path, old, new):
            return
        time.sleep(random.random())
    raise FileExistsError(f"{os.fspath(path)} kept changing")

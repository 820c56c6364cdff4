"""Paths that may be local or in a bucket."""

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
from typing import Any, BinaryIO, Iterator, Union

from ..errors import MissingExtraError
from .extras import require

PathLike = Union[str, "os.PathLike[str]"]
_APPEND_TRIES = 30


def is_remote(path: PathLike) -> bool:
    return re.match(r"(?!file:)[a-z][a-z0-9+.-]+://", os.fspath(path)) is not None


def meant_bucket(path: str) -> str | None:
    """The gs:// URL that `path` is a near miss of, such as "gs:/bucket" or "GS://bucket"."""
    match = re.fullmatch(r"\s*gc?s(?::/*|//+)(.*)", path, re.IGNORECASE | re.DOTALL)
    return f"gs://{match[1]}" if match and path != f"gs://{match[1]}" else None


def join(folder: PathLike, name: str) -> str:
    return f"{os.fspath(folder).rstrip('/')}/{name}"


def expand(path: PathLike) -> str:
    """A bucket's URL as it is, or a local path without "file://" and "~"."""
    name = os.fspath(path)
    return name if is_remote(name) else os.path.expanduser(re.sub("^file://", "", name))


def absolute(path: PathLike) -> str:
    """Like `expand`, and a local path no longer depends on the working folder."""
    return os.fspath(path) if is_remote(path) else os.path.abspath(expand(path))


def cache_dir() -> Path:
    """Where rebuildable files go: $ROBUST_TPU_CACHE, or else robust_tpu in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "robust_tpu")
    return Path(os.environ.get("ROBUST_TPU_CACHE") or default).expanduser()


def filesystem(path: PathLike, **options: Any) -> tuple[Any, str]:
    """The fsspec file system of `path`, with no listing cache, and the path within it."""
    import fsspec

    url = os.fspath(path)
    if url.startswith(("gs://", "gcs://")):
        require("gcsfs", extra="gcs", feature=f"Reading {url}")
    if not is_remote(url):
        local = fsspec.filesystem("file")  # Directly, or "::" in a file name would be read as a chain of URLs.
        return local, absolute(url)
    return fsspec.core.url_to_fs(url, use_listings_cache=False, **options)


def read_bytes(path: PathLike) -> bytes:
    """A small file's content. Raises FileNotFoundError if it is missing."""
    try:
        fs, name = filesystem(path)
    except MissingExtraError as missing:
        tf = _loaded_tensorflow(missing)
        if not tf.io.gfile.exists(path):
            raise FileNotFoundError(path) from None
        with tf.io.gfile.GFile(path, "rb") as file:
            return file.read()
    return fs.cat_file(name)


def read_range(path: PathLike, start: int, end: int) -> bytes:
    fs, name = filesystem(path)
    return fs.cat_file(name, start, end) if start < end else b""


def read_if_there(path: PathLike) -> bytes | None:
    """A small file's content, or None if it is missing."""
    try:
        return read_bytes(path)
    except FileNotFoundError:
        return None


def write_bytes(path: PathLike, content: bytes) -> None:
    """Write a small file, and its folder, so that a reader sees all of it or none."""
    try:
        fs, name = filesystem(path)
    except MissingExtraError as missing:
        with _loaded_tensorflow(missing).io.gfile.GFile(path, "wb") as file:
            file.write(content)
        return
    if is_remote(path):
        fs.pipe_file(name, content)
        return
    with writing(Path(name), Path(name).parent) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def append_line(path: PathLike, line: bytes) -> None:
    """Add a line to a small file, losing none that other processes add at the same time."""
    if not is_remote(path):
        Path(expand(path)).parent.mkdir(parents=True, exist_ok=True)
        with open(expand(path), "a+b") as file:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                fcntl.lockf(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            file.write((b"" if file.read(1) in b"\n" else b"\n") + line + b"\n")
    elif not os.fspath(path).startswith(("gs://", "gcs://")):
        write_bytes(path, b"\n".join([*(read_if_there(path) or b"").splitlines(), line, b""]))
    else:
        _append_in_bucket(path, line)


def _append_in_bucket(path: PathLike, line: bytes) -> None:
    """Cloud Storage cannot append, so the object is replaced, on condition that it is still the one that was read."""
    fs, name = filesystem(path)
    bucket, _, key = name.partition("/")
    url = fs.base.replace("/storage/", "/upload/storage/") + f"b/{bucket}/o"
    for tries_left in reversed(range(_APPEND_TRIES)):
        try:
            generation = fs.info(name).get("generation", 0) if fs.exists(name) else 0
            lines = (read_if_there(path) or b"").splitlines()
            if line not in lines:  # A write may have succeeded although its reply was lost.
                content = b"\n".join([*lines, line, b""])
                fs.call("POST", url, uploadType="media", name=key, ifGenerationMatch=generation, data=content)
            return
        except Exception as error:
            if not tries_left or not (isinstance(error, FileExistsError) or getattr(error, "code", None) == 412):
                raise
            time.sleep(random.random())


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


def _loaded_tensorflow(otherwise: Exception) -> Any:
    """A process that already has TensorFlow can reach a bucket without gcsfs."""
    if "tensorflow" not in sys.modules:
        raise otherwise
    return sys.modules["tensorflow"]

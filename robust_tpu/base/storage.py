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
STAGING = ".robust_tpu_staging"  # The suffix of the folder in which a file's next content waits to replace it.
_APPEND_TRIES = 30
_last_written: dict[str, tuple[bytes, str]] = {}  # By URL, the content and its generation, which saves two requests.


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


def replace_if_unchanged(path: PathLike, old: bytes | None, new: bytes) -> bool:
    """Write a small file, if it still holds `old`, or is missing for None. Returns whether it did.

    Of several writers that have read the same content, at most one succeeds, however late the others come. That holds
    on a disk and in Cloud Storage. Elsewhere the file is only compared first.
    """
    if not is_remote(path):
        return _replace_on_disk(Path(expand(path)), old, new)
    if os.fspath(path).startswith(("gs://", "gcs://")):
        return _replace_in_bucket(os.fspath(path), old, new)
    if read_if_there(path) != old:
        return False
    write_bytes(path, new)
    return True


def _replace_on_disk(path: Path, old: bytes | None, new: bytes) -> bool:
    """There is no lock for a frozen writer to hold. Instead, a writer removes the staged files of its rivals."""
    staging = path.with_name(f".{path.name}{STAGING}")
    try:
        with writing(path, staging) as file:
            file.write(new)
            file.flush()
            os.fsync(file.fileno())
            for rival in set(staging.iterdir()) - {Path(file.name)}:
                with contextlib.suppress(FileNotFoundError):
                    rival.unlink()
            if read_if_there(path) != old:
                raise FileExistsError(path)
    except (FileExistsError, FileNotFoundError):
        return False
    finally:
        with contextlib.suppress(OSError):
            staging.rmdir()
    return True


def _replace_in_bucket(url: str, old: bytes | None, new: bytes) -> bool:
    fs, name = filesystem(url)
    generation = _generation_holding(url, old)
    if generation is None:
        return False
    bucket, _, key = name.partition("/")
    upload = fs.base.replace("/storage/", "/upload/storage/") + f"b/{bucket}/o"
    try:
        reply = fs.call(
            "POST", upload, uploadType="media", name=key, ifGenerationMatch=generation, data=new, json_out=True
        )
    except Exception as error:
        if isinstance(error, FileExistsError) or getattr(error, "code", None) == 412:
            return False
        raise
    _last_written[url] = new, reply["generation"]
    return True


def _generation_holding(url: str, content: bytes | None) -> str | None:
    """The generation in which an object has that content, or None if it has another."""
    if content is None:
        return "0"
    written, generation = _last_written.pop(url, (None, None))
    if written == content:
        return generation
    fs, name = filesystem(url)
    with contextlib.suppress(FileNotFoundError):
        generation = fs.info(name).get("generation")
        if read_bytes(url) == content:
            return generation
    return None


def append_line(path: PathLike, line: bytes) -> None:
    """Add a line to a small file, losing none that other processes add at the same time."""
    if is_remote(path):
        _append_in_bucket(path, line)
        return
    Path(expand(path)).parent.mkdir(parents=True, exist_ok=True)
    with open(expand(path), "a+b") as file:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.lockf(file, fcntl.LOCK_EX)
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        file.write((b"" if file.read(1) in b"\n" else b"\n") + line + b"\n")


def _append_in_bucket(path: PathLike, line: bytes) -> None:
    """A bucket cannot append, so the object is replaced."""
    for _ in range(_APPEND_TRIES):
        old = read_if_there(path)
        lines = (old or b"").splitlines()
        if line in lines:  # A write may have succeeded although its reply was lost.
            return
        if replace_if_unchanged(path, old, b"\n".join([*lines, line, b""])):
            return
        time.sleep(random.random())
    raise FileExistsError(f"{os.fspath(path)} kept changing")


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

"""Storage as TFDS sees it, through its own path type, `etils.epath.Path`.

TFDS hands out such paths and takes them back. Behind them is TensorFlow or fsspec, whichever TFDS has chosen. So a
prepare sees the files that the builder sees, with the same credentials, and needs no "gcs" extra.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import time
from multiprocessing.pool import ThreadPool
from typing import Any, Callable, Iterator, Sequence, TypeVar

from ..base.meter import Count
from ..base.storage import is_remote, local_signature

T = TypeVar("T")
R = TypeVar("R")
Path = Any  # An etils.epath.Path
CHUNK_BYTES = 2**20
STAMP_VERSION = 1
_THREADS = 16
_STAT_CACHE_SECONDS = 6.0  # TensorFlow keeps an entry for 5 full seconds.


def path(*parts: Any) -> Path:
    from etils import epath

    return epath.Path(*parts)


def hashed_name(key: object, length: int = 32) -> str:
    """A file name that stands for a URL, a path or another key."""
    return hashlib.sha256(os.fsencode(str(key))).hexdigest()[:length]


@contextlib.contextmanager
def ignore_missing() -> Iterator[None]:
    """Skip the rest of the block if a file is missing, whether Python or TensorFlow says so."""
    try:
        yield
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError) or type(error).__name__ == "NotFoundError"
        if not is_missing:
            raise


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on daemon threads, so that a call that hangs cannot keep the process from ending."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPool(min(_THREADS, len(items))) as pool:
        return list(pool.imap(function, items))


# Looking at files


def list_names(folder: Path) -> list[str]:
    """The sorted names in a folder. A missing folder has none."""
    with ignore_missing():
        return sorted(entry.name for entry in folder.iterdir() if entry != folder)
    return []


def list_files_below(folder: Path) -> list[str]:
    """The relative paths of all files in a folder and its subfolders."""
    found = []
    for name in list_names(folder):
        is_shard = "-of-" in name  # Asking a bucket whether each shard is a folder would take long.
        if not is_shard and (folder / name).is_dir():
            found += [f"{name}/{inner}" for inner in list_files_below(folder / name)]
        else:
            found.append(name)
    return found


def total_size(folder: Path, names: Sequence[str]) -> int:
    return sum(in_parallel(lambda name: (folder / name).stat().length, names))


def signature(file: Path) -> str | None:
    """A text that changes when the file is rewritten or replaced. None if the file is missing."""
    with ignore_missing():
        if not is_remote(file):
            return local_signature(os.stat(file))
        info = file.stat()
        return f"{info.length} {info.mtime}"
    return None


def wait_for_stat_cache(since: float) -> None:
    """Wait until TensorFlow has forgotten what it saw in a bucket at `since`, a time.monotonic()."""
    time.sleep(max(since + _STAT_CACHE_SECONDS - time.monotonic(), 0))


# Changing files


def make_folder(folder: Path) -> None:
    """Make a folder on a disk. A bucket needs none."""
    if not is_remote(folder):
        os.makedirs(folder, exist_ok=True)


def chunks_of(reader: Any) -> Iterator[bytes]:
    return iter(lambda: reader.read(CHUNK_BYTES), b"")


def copy_stream(reader: Any, write: Callable[[bytes], object], count: Count) -> None:
    for chunk in chunks_of(reader):
        write(chunk)
        count.add(len(chunk))


def copy(source: Path, target: Path, count: Count) -> None:
    make_folder(target.parent)
    with source.open("rb") as reader, target.open("wb") as writer:
        writer.write(b"")  # TensorFlow makes a file only on the first write.
        copy_stream(reader, writer.write, count)


def move_or_copy(source: Path, target: Path, count: Count) -> None:
    """Replace the file `target`. `source` is moved within disks or within buckets, and copied between the two."""
    if is_remote(source) != is_remote(target):
        copy(source, target, count)
        return
    size = source.stat().length
    make_folder(target.parent)
    if is_remote(source):
        source.replace(target)
    else:
        shutil.move(os.fspath(source), os.fspath(target))
    count.add(size)


def remove_file(file: Path) -> None:
    with ignore_missing():
        file.unlink()


def remove_folder(folder: Path) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with ignore_missing():
        folder.rmtree()


# Stamps: small JSON files that record where cached data came from, so that stale data is not reused


def read_stamp(stamp: Path) -> dict[str, Any]:
    """A stamp's fields. A stamp that is missing, truncated or of another version has none."""
    with ignore_missing(), contextlib.suppress(ValueError):
        fields = json.loads(stamp.read_bytes())
        if isinstance(fields, dict) and fields.pop("version", None) == STAMP_VERSION:
            return fields
    return {}


def write_stamp(stamp: Path, **fields: Any) -> None:
    make_folder(stamp.parent)
    stamp.write_text(json.dumps({"version": STAMP_VERSION, **fields}))

"""File operations on TFDS's own path type, which reaches both disks and buckets."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from multiprocessing.pool import ThreadPool
from typing import Any, Callable, Iterator, Sequence, TypeVar

from ..base.meter import Count
from ..base.storage import is_remote

T = TypeVar("T")
R = TypeVar("R")
Path = Any  # An etils.epath.Path
CHUNK = 2**20
_THREADS = 16
_STAT_CACHE_SECONDS = 6.0  # TensorFlow keeps an entry for 5 full seconds.


def path(*parts: Any) -> Path:
    from etils import epath

    return epath.Path(*parts)


@contextlib.contextmanager
def if_present() -> Iterator[None]:
    """Skip the rest of the block if a file is missing, whichever library says so."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, FileNotFoundError) and type(error).__name__ != "NotFoundError":
            raise


def names(folder: Path) -> list[str]:
    """What a folder holds: nothing, if it is missing."""
    with if_present():
        return sorted(entry.name for entry in folder.iterdir() if entry != folder)
    return []


def tree(folder: Path) -> list[str]:
    """The relative paths of all files below a folder."""
    found = []
    for name in names(folder):
        is_shard = "-of-" in name  # Asking a bucket about each of these would take long.
        if not is_shard and (folder / name).is_dir():
            found += [f"{name}/{inner}" for inner in tree(folder / name)]
        else:
            found.append(name)
    return found


def sizes(paths: Sequence[Path]) -> list[int]:
    return in_parallel(lambda file: file.stat().length, paths)


def make_folder(folder: Path) -> None:
    """Make a folder on a disk. A bucket needs none."""
    if not is_remote(folder):
        os.makedirs(folder, exist_ok=True)


def pump(source: Any, write: Callable[[bytes], object], count: Count) -> None:
    for chunk in iter(lambda: source.read(CHUNK), b""):
        write(chunk)
        count.add(len(chunk))


def copy(source: Path, target: Path, count: Count) -> None:
    make_folder(target.parent)
    with source.open("rb") as reader, target.open("wb") as writer:
        writer.write(b"")  # TensorFlow makes a file only on the first write.
        pump(reader, writer.write, count)


def send(source: Path, target: Path, count: Count) -> None:
    """Replace `target` by a file: moved within disks or within buckets, and copied from one to the other."""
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
    with if_present():
        file.unlink()


def remove_folder(folder: Path) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with if_present():
        folder.rmtree()


def outlast_stat_cache(since: float) -> None:
    """Wait until TensorFlow has forgotten what it saw in a bucket at `since`, a time.monotonic()."""
    time.sleep(max(since + _STAT_CACHE_SECONDS - time.monotonic(), 0))


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on daemon threads, so that a call that hangs cannot keep the process from ending."""
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPool(min(_THREADS, len(items))) as pool:
        return list(pool.imap(function, items))

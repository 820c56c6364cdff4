"""The local cache: each shard's index and, where a shard can't be read in place, a plain UTF-8 copy.

A file appears by one atomic rename, so neither concurrent writers nor `kill -9` can leave half of one. There is no
lock for a frozen process to hold.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import zlib
from pathlib import Path
from typing import Any, BinaryIO, ContextManager

from ..base import storage

FORMAT_VERSION = 1
_ABANDONED_SECONDS = 3600


class Entry:
    """The cache's place for one file read in one encoding."""

    def __init__(self, path: str, encoding: str | None) -> None:
        name = hashlib.sha256(json.dumps([path, encoding]).encode()).hexdigest()[:32]
        self._index = _folder() / f"{name}.index"
        self.copy = _folder() / f"{name}.txt"

    def load(self, stamp: str) -> tuple[dict[str, Any], bytes] | None:
        """What was saved, unless it is missing, damaged or about another state of the file."""
        try:
            content = self._index.read_bytes()
        except OSError:
            return None
        checksum, _, content = content.partition(b"\n")
        if checksum != b"%d" % zlib.crc32(content):
            return None
        line, _, body = content.partition(b"\n")
        header = json.loads(line)
        return (header, body) if header["stamp"] == stamp else None

    def save(self, stamp: str, header: dict[str, Any], body: bytes) -> None:
        content = json.dumps({"stamp": stamp, **header}).encode() + b"\n" + body
        with writing(self._index) as file:
            file.write(b"%d\n" % zlib.crc32(content) + content)

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._index.unlink()


def writing(path: Path) -> ContextManager[BinaryIO]:
    return storage.writing(path, path.parent / "partial")


def sweep() -> None:
    """Delete what killed writers left behind."""
    with contextlib.suppress(OSError):
        for partial in (_folder() / "partial").iterdir():
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                os.unlink(partial)


def _folder() -> Path:
    return storage.cache_dir().absolute() / f"corpus-v{FORMAT_VERSION}"

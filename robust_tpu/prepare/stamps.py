"""Small JSON files that record where cached data came from, so that stale data is not reused."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from typing import Any

from ..base.storage import is_remote
from . import files
from .files import Path

FORMAT_VERSION = 1


def read(file: Path) -> dict[str, Any]:
    """The stamp's fields: none, if it is missing, truncated or of another version."""
    with files.if_present(), contextlib.suppress(ValueError):
        fields = json.loads(file.read_bytes())
        if isinstance(fields, dict) and fields.pop("version", None) == FORMAT_VERSION:
            return fields
    return {}


def write(stamp: Path, **fields: Any) -> None:
    files.make_folder(stamp.parent)
    stamp.write_text(json.dumps({"version": FORMAT_VERSION, **fields}))


def digest(key: object, length: int = 32) -> str:
    """A file name for a URL or a path."""
    return hashlib.sha256(os.fsencode(str(key))).hexdigest()[:length]


def signature(path: Path) -> str | None:
    """A value that changes when the file is rewritten or replaced. None if it is missing."""
    with files.if_present():
        if is_remote(path):
            remote = path.stat()
            return f"{remote.length} {remote.mtime}"
        local = os.stat(path)
        return f"{local.st_size} {local.st_mtime_ns} {local.st_ctime_ns} {local.st_ino}"
    return None

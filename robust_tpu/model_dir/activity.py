"""Which new or rewritten files show that a job is alive: all but our own, and text logs."""

from __future__ import annotations

import contextlib
import re

from ..base import storage
from .listing import FileInfo

OURS = re.compile(r"(^|/)(robust_tpu_|stall-\d{8}-|checkpoint\.before-)")
_LOG_NAME = re.compile(r"(?i)(^|[/_.-])(logs?|std(out|err)|out|err)[\d_.-]*(\.txt)?$|\.(INFO|WARNING|ERROR)\b[^/]*$")
_SAMPLE_BYTES = 4096


def shows_life(folder: str, path: str, before: FileInfo | None, now: FileInfo) -> bool:
    """Whether this change of a file counts."""
    if OURS.search(path) or path.endswith(".wandb"):  # That log grows with the machine's load figures.
        return False
    with contextlib.suppress(OSError):  # It may be gone already.
        return not _is_text_log(folder, path, before, now)
    return not _LOG_NAME.search(path)


def _is_text_log(folder: str, path: str, before: FileInfo | None, now: FileInfo) -> bool:
    """Text that is named like a log, or that has gained lines at its end."""
    url = storage.join(folder, path)
    if _LOG_NAME.search(path):
        return b"\0" not in storage.read_range(url, max(now.size - _SAMPLE_BYTES, 0), now.size)
    if before is None or not 0 < before.size < now.size:
        return False
    added = storage.read_range(url, before.size - 1, min(before.size + _SAMPLE_BYTES, now.size))
    return b"\0" not in added and (added.startswith(b"\n") or b"\r" in added) and _is_text(added)


def _is_text(content: bytes) -> bool:
    return content.decode(errors="replace").count("\ufffd") <= 2  # A sample may cut a character at each end.

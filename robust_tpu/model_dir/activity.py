"""Which new or rewritten files show that a job is alive: all but our own, text logs, and events with no later step."""

from __future__ import annotations

import contextlib
import re

from ..base import storage
from . import protobuf
from .listing import FileInfo

OURS = re.compile(r"(^|/)(robust_tpu_|stall-\d{8}-|checkpoint\.before-)")
_LOG_NAME = re.compile(r"(?i)(^|[/_.-])(logs?|std(out|err)|out|err)[\d_.-]*(\.txt)?$|\.(INFO|WARNING|ERROR)\b[^/]*$")
_SAMPLE_BYTES, _EVENT_BYTES = 4096, 8 << 20
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # Around a TFRecord's data.
_STEP_FIELD = 2


class Activity:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._events: dict[str, tuple[int, int]] = {}  # By file: where its next record begins, and its highest step.

    def shown_by(self, path: str, before: FileInfo | None, now: FileInfo) -> bool:
        """Whether this change of a file counts."""
        if OURS.search(path) or path.endswith(".wandb"):  # That log grows with the machine's load figures.
            return False
        with contextlib.suppress(OSError, IndexError):  # It may be gone already.
            if "tfevents" in path.rpartition("/")[2]:
                return self._step_rose(path, now)
            return not self._is_text_log(path, before, now)
        return "tfevents" not in path and not _LOG_NAME.search(path)

    def _is_text_log(self, path: str, before: FileInfo | None, now: FileInfo) -> bool:
        """Text that is named like a log, or that has gained lines at its end."""
        if _LOG_NAME.search(path):
            return not now.size or b"\0" not in self._read(path, max(now.size - _SAMPLE_BYTES, 0), now.size)
        if before is None or not 0 < before.size < now.size:
            return False
        added = self._read(path, before.size - 1, min(before.size + _SAMPLE_BYTES, now.size))
        return b"\0" not in added and (added.startswith(b"\n") or b"\r" in added) and _is_text(added)

    def _step_rose(self, path: str, now: FileInfo) -> bool:
        start, highest = self._events.get(path, (0, 0))
        start = start if start <= now.size else 0
        content, at, step = self._read(path, start, min(start + _EVENT_BYTES, now.size)), 0, highest
        while at + _HEADER_BYTES <= len(content):
            length = int.from_bytes(content[at : at + 8], "little")
            end = at + _HEADER_BYTES + length + _FOOTER_BYTES
            if start + end > now.size or at + _HEADER_BYTES + min(length, 32) > len(content):
                break  # The rest is read on the next refresh.
            with contextlib.suppress(IndexError):  # The time and the step are an event's first fields.
                head = content[at + _HEADER_BYTES : at + _HEADER_BYTES + min(length, 32)]
                step = max(step, next((value for field, value in protobuf.integers(head) if field == _STEP_FIELD), 0))
            at = end
        self._events[path] = start + at, step
        return step > highest

    def _read(self, path: str, start: int, end: int) -> bytes:
        return storage.read_range(storage.join(self._folder, path), start, end)


def _is_text(content: bytes) -> bool:
    return content.decode(errors="replace").count("\ufffd") <= 2  # A sample may cut a character at each end.

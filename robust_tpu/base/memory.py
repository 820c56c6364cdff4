"""How much memory the host has left for this process and its children."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """Within the limit of any container, too. Cached files count as free."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def oom_kills() -> int:
    """How many processes Linux has killed for lack of memory since it booted."""
    return _figure(Path("/proc/vmstat"), r"^oom_kill (\d+)") or 0


def _room_in_cgroups() -> list[int]:
    room = []
    for folder in _own_cgroups():
        limit = _figure(folder / "memory.max", r"(\d+)") or _figure(folder / "memory.limit_in_bytes", r"(\d+)")
        if limit is not None:
            room.append(limit - (_figure(folder / "memory.stat", r"^(?:anon|total_rss) (\d+)") or 0))
    return room


def _own_cgroups() -> list[Path]:
    """This process's group and those above it, in either version of the hierarchy."""
    groups = re.findall(r"^\d+:(memory|):/(.*)", _text(Path("/proc/self/cgroup")), re.MULTILINE)
    return [_CGROUPS / root / part for root, path in groups for part in (Path(path), *Path(path).parents)]


def _figure(file: Path, pattern: str) -> int | None:
    match = re.search(pattern, _text(file), re.MULTILINE)
    return int(match[1]) if match else None


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text()
    return ""

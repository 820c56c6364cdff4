"""How much memory the host has left for this process and its children."""

from __future__ import annotations

import re
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def free_bytes() -> int:
    """The memory that is available on the host, and within any container's limit. Cached files count as free."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def oom_kills() -> int:
    """How many processes Linux has killed for lack of memory since it booted."""
    return _read_number(Path("/proc/vmstat"), r"^oom_kill (\d+)") or 0


def _room_in_cgroups() -> list[int]:
    """The bytes left under each cgroup's limit. Each figure has one name in version 2, and another in version 1."""
    room = []
    for folder in _own_cgroups():
        limit = _read_number(folder / "memory.max") or _read_number(folder / "memory.limit_in_bytes")
        if limit is not None:
            used = _read_number(folder / "memory.stat", r"^(?:anon|total_rss) (\d+)") or 0
            room.append(limit - used)
    return room


def _own_cgroups() -> list[Path]:
    """The folders of this process's cgroup and those above it, in either version of the hierarchy."""
    memberships = _read_text(Path("/proc/self/cgroup"))
    folders = []
    for controller, path in re.findall(r"^\d+:(memory|):/(.*)", memberships, re.MULTILINE):
        for group in (Path(path), *Path(path).parents):
            folders.append(_CGROUPS / controller / group)
    return folders


def _read_number(file: Path, pattern: str = r"(\d+)") -> int | None:
    match = re.search(pattern, _read_text(file), re.MULTILINE)
    if match is None:
        return None
    return int(match[1])


def _read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""

"""Finds the user's own copy of a file that cannot be downloaded.

All datasets share the manual folder, and many have a `train.csv`. So a file that lies directly in it stands for a URL
only if its checksum says so, if we asked for it there, or if the user named the folder and no other URL has the name.
"""

from __future__ import annotations

import threading

from ...base.storage import is_remote
from ...errors import PrepareError
from .. import stamps
from ..files import Path
from ..places import Places


class ManualFiles:
    """`find` is called from many threads."""

    def __init__(self, places: Places, is_named: bool) -> None:
        self._places, self._is_named = places, is_named
        self._lock = threading.Lock()

    def find(self, url: str, name: str, has_checksum: bool) -> Path:
        """The copy of `url`, or a PrepareError that says where to put one."""
        own = self._places.manual / f"{self._places.scratch.name}.{stamps.digest(url, 8)}" / name
        flat = self._places.manual / name
        if own.exists():
            return own
        with self._lock:
            owner_file = self._places.manual_owners / stamps.digest(flat)
            owner, exists = stamps.read(owner_file).get("url"), flat.exists()
            if exists and has_checksum:
                return flat
            if owner == url or (owner is None and (self._is_named or not exists)):
                stamps.write(owner_file, url=url)
                if exists:
                    return flat
                if not is_remote(flat):  # Other machines that share a bucket cannot see the stamp.
                    raise PrepareError(_advice(flat))
        if not exists:
            raise PrepareError(_advice(own))
        doubt = f"cannot stand for both it and {owner}" if owner else "has its name, but may belong to another dataset"
        raise PrepareError(f"{flat} {doubt}. {_advice(own)}")


def _advice(place: Path) -> str:
    return f"If you have the right file, put it at {place} and run again."

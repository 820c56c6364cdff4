"""Lists and clears what prepares have left in the scratch folder."""

from __future__ import annotations

import contextlib
import os
from typing import Collection, NamedTuple

from ..base.meter import Meter
from . import files, resources
from .claims import Claim, Site
from .files import Path
from .options import PrepareOptions
from .places import CACHE, scratch_root


class DatasetScratch(NamedTuple):
    """The scratch of one dataset, with all its configs and versions."""

    dataset: str
    folder: Path
    size: int
    in_use: bool


def entries(options: PrepareOptions, datasets: Collection[str] = ()) -> list[DatasetScratch]:
    """The scratch of `datasets`, or of every dataset."""
    root = scratch_root(options)
    names = [name for name in files.names(root) if not name.startswith(".") and (name in datasets or not datasets)]
    return [_entry(root / name) for name in names if (root / name).is_dir()]


def clear(entry: DatasetScratch) -> None:
    """Delete an entry, holding its claim so that no prepare starts to use it meanwhile."""
    with Claim(Site(entry.folder, CACHE), Meter()):
        for name in files.names(entry.folder):
            if (entry.folder / name).is_dir():
                files.remove_folder(entry.folder / name)
    with contextlib.suppress(OSError):  # Another prepare may have claimed it by now.
        os.rmdir(entry.folder)


def _entry(folder: Path) -> DatasetScratch:
    site = Site(folder, CACHE)
    return DatasetScratch(
        folder.name, folder, resources.local_bytes([folder]), any(map(site.live_claim, site.owners()))
    )

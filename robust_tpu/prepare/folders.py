"""The folders that a build uses, and the listing and clearing of what builds have left on scratch."""

from __future__ import annotations

import contextlib
import os
from typing import Collection, NamedTuple

from ..base.meter import Meter
from ..base.storage import cache_dir
from . import resources, tfds_paths
from .claims import Claim, Site
from .options import PrepareOptions
from .target import Target
from .tfds_paths import Path

CACHE = "cache"  # The subject of the claim on a dataset's downloads and extractions.


def scratch_root(options: PrepareOptions) -> Path:
    return tfds_paths.path(options.scratch_dir or cache_dir().absolute(), "tfds-scratch")


class BuildFolders:
    """Where a build keeps what. All configs and versions of a dataset share its `scratch` and `cache`.

    The cache is on scratch, unless `share_cache` puts it in the data_dir for Beam workers on other machines.
    """

    def __init__(self, target: Target, options: PrepareOptions, share_cache: bool = False) -> None:
        dataset = target.name.partition("/")[0]

        self.data_dir = target.root
        self.destination = target.folder
        self.stock_downloads = self.data_dir / "downloads"  # Stock TFDS's cache, whose downloads are only read.
        self.manual = tfds_paths.path(options.manual_dir or self.stock_downloads / "manual")

        self.scratch = scratch_root(options) / dataset  # Always local.
        self.partial = self.scratch / "partial"
        self.stamps = self.scratch / "stamps"
        self.manual_owners = self.scratch.parent / ".manual"  # Records which URL each manual file stands for.

        self.cache = self.scratch
        if share_cache:
            self.cache = self.stock_downloads / "robust_tpu" / dataset
        self.is_cache_shared = share_cache
        self.downloads = self.cache / "downloads"
        self.extracted = self.cache / "extracted"

    def claim_sites(self) -> list[Site]:
        """What a build must claim, in the order that all builds follow: the destination first and scratch last."""
        sites = [Site(self.destination.parent, self.destination.name)]
        if self.is_cache_shared:
            sites.append(Site(self.cache, CACHE))
        sites.append(Site(self.scratch, CACHE))
        return sites


class DatasetScratch(NamedTuple):
    """The scratch of one dataset, with all its configs and versions."""

    dataset: str
    folder: Path
    size: int
    in_use: bool


def list_scratch(options: PrepareOptions, datasets: Collection[str] = ()) -> list[DatasetScratch]:
    """The scratch of `datasets`, or of every dataset if none is named."""
    root = scratch_root(options)
    entries = []
    for name in tfds_paths.list_names(root):
        is_wanted = not datasets or name in datasets
        if is_wanted and not name.startswith(".") and (root / name).is_dir():
            entries.append(_inspect_scratch(root / name))
    return entries


def _inspect_scratch(folder: Path) -> DatasetScratch:
    site = Site(folder, CACHE)
    size = resources.local_bytes([folder])
    in_use = any(site.live_claim(owner) for owner in site.owners())
    return DatasetScratch(folder.name, folder, size, in_use)


def clear_scratch(entry: DatasetScratch) -> None:
    """Delete a dataset's scratch, holding its claim so that no prepare starts to use it meanwhile."""
    with Claim(Site(entry.folder, CACHE), Meter()):
        for name in tfds_paths.list_names(entry.folder):
            if (entry.folder / name).is_dir():
                tfds_paths.remove_folder(entry.folder / name)
    with contextlib.suppress(OSError):  # Another prepare may have claimed the folder by now.
        os.rmdir(entry.folder)

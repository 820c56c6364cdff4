"""Where a build keeps what."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.storage import cache_dir
from . import files
from .claims import Site
from .files import Path
from .options import PrepareOptions
from .target import Target

CACHE = "cache"  # The subject of the claim on a dataset's downloads and extractions.


def scratch_root(options: PrepareOptions) -> Path:
    return files.path(options.scratch_dir or cache_dir().absolute(), "tfds-scratch")


@dataclass
class Places:
    """All configs and versions of a dataset share its `scratch` and `cache`."""

    root: Path  # The data_dir.
    destination: Path
    scratch: Path  # Always local.
    cache: Path  # `scratch`, unless Beam workers on other machines must read the downloads.
    manual: Path

    @classmethod
    def of(cls, target: Target, options: PrepareOptions, shared: bool = False) -> Places:
        dataset, stock = target.name.partition("/")[0], target.root / "downloads"
        scratch = scratch_root(options) / dataset
        cache = stock / "robust_tpu" / dataset if shared else scratch
        return cls(target.root, target.folder, scratch, cache, files.path(options.manual_dir or stock / "manual"))

    def __post_init__(self) -> None:
        self.downloads, self.extracted = self.cache / "downloads", self.cache / "extracted"
        self.partial, self.stamps = self.scratch / "partial", self.scratch / "stamps"
        self.manual_owners = self.scratch.parent / ".manual"  # Which URL each manual file stands for.
        self.stock_downloads = self.root / "downloads"  # It is only read.
        self.is_shared = self.cache != self.scratch

    def sites(self) -> list[Site]:
        """What a build must claim, in the order in which all take them: the destination first and scratch last."""
        caches = dict.fromkeys([self.cache, self.scratch])
        return [Site(self.destination.parent, self.destination.name), *(Site(cache, CACHE) for cache in caches)]

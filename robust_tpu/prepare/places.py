"""Where a build keeps what."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.storage import cache_dir
from . import files
from .claims import Site
from .files import Path
from .options import Options
from .target import Target


@dataclass
class Places:
    """All configs and versions of a dataset share its `scratch` and `cache`."""

    destination: Path
    scratch: Path  # Always local.
    cache: Path  # `scratch`, unless Beam workers on other machines must read the downloads.
    manual: Path
    stock_downloads: Path  # Where stock TFDS would have downloaded to. It is only read.

    @classmethod
    def of(cls, target: Target, options: Options, shared: bool = False) -> Places:
        dataset, stock = target.name.partition("/")[0], target.root / "downloads"
        scratch = files.path(options.scratch_dir or cache_dir().absolute(), "tfds-scratch", dataset)
        cache = stock / "robust_tpu" / dataset if shared else scratch
        return cls(target.folder, scratch, cache, files.path(options.manual_dir or stock / "manual"), stock)

    def __post_init__(self) -> None:
        self.downloads, self.extracted = self.cache / "downloads", self.cache / "extracted"
        self.partial = self.scratch / "partial"

    def sites(self) -> list[Site]:
        """What a build must claim, in the order in which all take them: the destination first and scratch last."""
        caches = dict.fromkeys([self.cache, self.scratch])
        return [Site(self.destination.parent, self.destination.name), *(Site(cache, "cache") for cache in caches)]

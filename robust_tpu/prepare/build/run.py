"""One build, from claiming the destination to verifying what was published. It runs in the build process."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from typing import Any

from ...base.failures import transient
from ...base.meter import Meter
from ...base.patches import Patches
from ...base.storage import is_remote
from ...errors import PrepareError
from .. import beam, claims, files, resources, samples, tfds_internals, verify
from ..claims import Claim
from ..files import Path
from ..options import PrepareOptions
from ..plan import Plan
from .download import Downloads
from .explain import explain
from .extract import Extractions
from .publish import publish, transfer
from .splits import Splits, import_tensorflow


def build(plan: Plan, options: PrepareOptions, meter: Meter) -> None:
    """Make the dataset ready. A build that was paused for so long that another took over starts again, once."""
    resources.raise_open_files_limit()
    may_hold_iterators = plan.target.is_copy or options.builder_kwargs  # A second build would find them used up.
    for is_last in (True,) if may_hold_iterators else (False, True):
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(Claim(site, meter)) for site in plan.places.sites()]
            try:
                _Build(plan, options, meter, held).run()
                return
            except Exception:
                if is_last or not any(claim.is_lost() for claim in held):
                    raise
                meter.note("another prepare took over after this one's lease expired; starting again")


class _Build:
    def __init__(self, plan: Plan, options: PrepareOptions, meter: Meter, held: list[Claim]) -> None:
        self._plan, self._options, self._meter, self._held = plan, options, meter, held
        self._name, self._destination = plan.target.name, plan.target.folder
        self._nearby, self._scratch = held[0].work_folder, held[-1].work_folder
        self._work_folder = self._nearby if plan.direct else self._scratch
        self._downloads = Downloads(plan.places, options, meter)

    def run(self) -> None:
        if self._options.rebuild or not (self._inspect(self._destination).ready or self._finish_earlier_run()):
            for claim in self._held:
                claim.site.sweep(done_with=self._destination)
            try:
                self._generate()
                self._require_ready(self._work_folder / self._name, "What the builder wrote")
            except BaseException:
                files.remove_folder(self._work_folder)
                raise
            claims.mark_complete(self._work_folder, self._destination)
            self._publish(self._work_folder)
            self._require_ready(self._destination, f"After publishing, {self._destination}")
            self._downloads.freshness.published()
        for claim in self._held:
            files.remove_folder(claim.work_folder)
            claim.site.sweep(done_with=self._destination)
            if not is_remote(claim.site.folder):
                files.remove_folder(claim.site.kept_splits(self._destination))

    def _inspect(self, folder: Path) -> verify.Condition:
        return verify.inspect(folder, self._meter, self._options.verify, self._options.max_examples)

    def _require_ready(self, folder: Path, subject: str) -> None:
        condition = self._inspect(folder)
        if not condition.ready:
            raise PrepareError(f"{subject} is not a complete dataset: {condition.reason or 'it is empty'}.")

    def _finish_earlier_run(self) -> bool:
        """Publish a dataset that an earlier run had built but not finished publishing."""
        for claim in self._held:
            for folder in map(claim.site.work_folder, claim.site.owners()):
                if folder != claim.work_folder and claims.complete_for(folder) == str(self._destination):
                    self._meter.note(f"publishing what an earlier run built in {folder}")
                    self._publish(folder)
                    if self._inspect(self._destination).ready:
                        return True
        return False

    def _publish(self, work_folder: Path) -> None:
        if self._held[0].is_lost():
            raise transient(PrepareError(f"Another prepare has taken over {self._destination}."))
        publish(work_folder, self._name, self._destination, self._nearby, self._meter)

    def _generate(self) -> None:
        plan, options, meter = self._plan, self._options, self._meter
        config, builder = self._download_config(), self._builder()
        files.make_folder(self._scratch)
        self._remove_unfinished_downloads()
        extractions = Extractions(self._scratch, meter, options.check_space)
        site = self._held[0 if plan.direct else -1].site
        splits = Splits(
            builder, (options.download_config, options.file_format), site.kept_splits(self._destination), meter
        )
        try:
            with Patches() as patches, meter.default_phase("generate", "examples"):
                watch_beam = functools.lru_cache(maxsize=None)(lambda: beam.watch(patches, options, meter))
                tfds_internals.fetch_through(patches, self._downloads, extractions, meanwhile=import_tensorflow)
                tfds_internals.build_in_place(patches, builder, plan.published.copy, self._copy)
                tfds_internals.follow_splits(patches, splits, prepare_for_beam=watch_beam)
                if self._has_beam():
                    watch_beam()
                builder.download_and_prepare(download_dir=plan.places.downloads, download_config=config)
            samples.mark(self._work_folder / self._name, builder.info.splits, options.max_examples)
        except Exception as error:
            failure = explain(error, builder, plan, self._downloads.unverified, options.offline, splits.last_yield)
            raise transient(failure, because=error) from error
        finally:
            self._remove_unfinished_downloads()

    def _builder(self) -> Any:
        """A builder that writes into the work folder, and knows what the public bucket knows."""
        (self._work_folder / self._name).parent.mkdir(parents=True, exist_ok=True)
        assert self._plan.target.make is not None
        with tfds_internals.without_public_bucket():
            builder = self._plan.target.make(data_dir=str(self._work_folder))
        tfds_internals.set_root(builder, self._plan.target.root)
        if self._plan.published.metadata:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self._plan.published.metadata.items():
                    files.path(folder, name).write_bytes(content)
                builder.info.read_from_directory(folder)
        return builder

    def _has_beam(self) -> bool:
        return bool(self._plan.uses_beam or self._options.beam_options) and beam.is_installed()

    def _download_config(self) -> Any:
        import tensorflow_datasets as tfds

        places, options = self._plan.places, self._options
        config = options.download_config or tfds.download.DownloadConfig()
        config = config.replace(manual_dir=places.manual, extract_dir=config.extract_dir or places.extracted)
        if self._has_beam():
            return config.replace(beam_runner=beam.runner(options), beam_options=beam.pipeline_options(options))
        return config

    def _copy(self, source: Path, target: Path) -> None:
        content = [name for name in files.names(source) if name != "diffs"]
        with self._meter.count("download", "bytes", sum(files.sizes([source / name for name in content]))) as count:
            self._meter.note(f"copying the ready-made dataset from {source}")
            transfer(source, target, content, count, files.copy)

    def _download_folders(self) -> list[Path]:
        """Older releases of TFDS download into the first, and newer ones into the second."""
        places = self._plan.places
        return [places.downloads, places.downloads / places.scratch.name]

    def _remove_unfinished_downloads(self) -> None:
        """TFDS makes a folder for each download, and removes it only on success."""
        for folder in self._download_folders():
            for name in files.names(folder):
                if re.search(r"\.tmp\.[0-9a-f]{32}$", name):
                    files.remove_folder(folder / name)

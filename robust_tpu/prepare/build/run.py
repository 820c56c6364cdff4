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
from ...errors import PrepareError
from .. import beam, claims, resources, tfds_internals, tfds_paths, verify
from ..claims import Claim
from ..options import PrepareOptions
from ..plan import Plan
from ..tfds_paths import Path
from . import beam_progress, tfds_patches
from .download import Downloads
from .explain import explain_and_evict
from .extract import Extractions
from .publish import publish, send_dataset
from .splits import Splits, import_tensorflow

_UNFINISHED_DOWNLOAD = re.compile(r"\.tmp\.[0-9a-f]{32}$")


def build(plan: Plan, options: PrepareOptions, meter: Meter) -> None:
    """Make the dataset ready. A build that was paused for so long that another took over starts again, once."""
    resources.raise_open_files_limit()
    may_hold_iterators = plan.target.is_copy or options.builder_kwargs  # A second build would find them used up.
    may_start_again = not may_hold_iterators
    while True:
        with contextlib.ExitStack() as stack:
            held_claims = [stack.enter_context(Claim(site, meter)) for site in plan.folders.claim_sites()]
            try:
                _Build(plan, options, meter, held_claims).run()
                return
            except Exception:
                if not may_start_again or not any(claim.is_lost() for claim in held_claims):
                    raise
                meter.note("another prepare took over after this one's lease expired; starting again")
                may_start_again = False


class _Build:
    """One try at a build, while its claims are held."""

    def __init__(self, plan: Plan, options: PrepareOptions, meter: Meter, held_claims: list[Claim]) -> None:
        self._plan = plan
        self._options = options
        self._meter = meter
        self._destination = plan.target.folder
        self._claims = held_claims
        self._destination_claim = held_claims[0]
        self._scratch_claim = held_claims[-1]
        self._output_claim = self._destination_claim if plan.direct else self._scratch_claim
        self._work_folder = self._output_claim.work_folder  # The builder's data_dir.
        self._output_folder = self._work_folder / plan.target.name
        self._downloads = Downloads(plan.folders, options, meter)

    def run(self) -> None:
        is_ready = False
        if not self._options.rebuild:  # Another prepare may have finished while this one waited for its claims.
            is_ready = self._inspect(self._destination).ready or self._publish_earlier_build()
        if not is_ready:
            self._generate_and_publish()
        for claim in self._claims:
            tfds_paths.remove_folder(claim.work_folder)
            claim.site.sweep(done_with=self._destination)
            claim.site.remove_kept_splits(self._destination)

    def _publish_earlier_build(self) -> bool:
        """Publish a dataset that an earlier run built but did not finish publishing. Returns whether that worked."""
        for claim in self._claims:
            for owner in claim.site.owners():
                folder = claim.site.work_folder(owner)
                if folder == claim.work_folder or claims.complete_for(folder) != str(self._destination):
                    continue
                self._meter.note(f"publishing what an earlier run built in {folder}")
                self._publish(folder)
                if self._inspect(self._destination).ready:
                    return True
        return False

    def _generate_and_publish(self) -> None:
        for claim in self._claims:
            claim.site.sweep(done_with=self._destination)
        try:
            self._generate()
            self._require_ready(self._output_folder, "What the builder wrote")
        except BaseException:
            tfds_paths.remove_folder(self._work_folder)
            raise
        claims.mark_complete(self._work_folder, self._destination)
        self._publish(self._work_folder)
        self._require_ready(self._destination, f"After publishing, {self._destination}")
        self._downloads.freshness.record_publication()

    def _inspect(self, folder: Path) -> verify.Condition:
        return verify.inspect(folder, self._meter, self._options.verify, self._options.max_examples)

    def _require_ready(self, folder: Path, subject: str) -> None:
        condition = self._inspect(folder)
        if not condition.ready:
            reason = condition.reason or "it is empty"
            raise PrepareError(f"{subject} is not a complete dataset: {reason}.")

    def _publish(self, work_folder: Path) -> None:
        if self._destination_claim.is_lost():
            raise transient(PrepareError(f"Another prepare has taken over {self._destination}."))
        staging_folder = self._destination_claim.work_folder
        publish(work_folder, self._plan.target.name, self._destination, staging_folder, self._meter)

    # Running TFDS

    def _generate(self) -> None:
        options = self._options
        download_config = self._download_config()
        builder = self._make_builder()
        tfds_paths.make_folder(self._scratch_claim.work_folder)
        self._remove_unfinished_downloads()
        settings = (options.download_config, options.file_format)
        kept_folder = self._output_claim.site.kept_splits_folder(self._destination)
        splits = Splits(builder, settings, kept_folder, self._meter)
        try:
            with Patches() as patches, self._meter.default_phase("generate", "examples"):
                self._patch_tfds(patches, builder, splits)
                builder.download_and_prepare(download_dir=self._plan.folders.downloads, download_config=download_config)
            verify.mark_if_sample(self._output_folder, builder.info.splits, options.max_examples)
        except Exception as error:
            unverified = self._downloads.unverified
            failure = explain_and_evict(error, builder, self._plan, unverified, options.offline, splits.last_yield)
            raise transient(failure, because=error) from error
        finally:
            self._remove_unfinished_downloads()

    def _patch_tfds(self, patches: Patches, builder: Any, splits: Splits) -> None:
        @functools.lru_cache(maxsize=None)
        def set_up_beam_once() -> Any:
            return beam_progress.watch(patches, self._options, self._meter)

        extractions = Extractions(self._scratch_claim.work_folder, self._meter, self._options.check_space)
        tfds_patches.redirect_downloads(patches, self._downloads, extractions, before_waiting=import_tensorflow)
        tfds_patches.build_in_place(patches, builder)
        tfds_patches.offer_ready_made(patches, builder, self._plan.public_entry.ready_made, self._copy_ready_made)
        tfds_patches.redirect_splits(patches, splits, set_up_beam_once)
        if self._expects_beam():
            set_up_beam_once()

    def _make_builder(self) -> Any:
        """A builder that writes into the work folder, and has the public bucket's metadata."""
        target = self._plan.target
        assert target.make_builder is not None
        self._output_folder.parent.mkdir(parents=True, exist_ok=True)
        with tfds_internals.without_public_bucket():
            builder = target.make_builder(data_dir=str(self._work_folder))
        tfds_internals.set_root(builder, target.root)

        metadata = self._plan.public_entry.metadata
        if metadata:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in metadata.items():
                    tfds_paths.path(folder, name).write_bytes(content)
                builder.info.read_from_directory(folder)
        return builder

    def _download_config(self) -> Any:
        import tensorflow_datasets as tfds

        folders = self._plan.folders
        options = self._options
        config = options.download_config or tfds.download.DownloadConfig()
        config = config.replace(manual_dir=folders.manual, extract_dir=config.extract_dir or folders.extracted)
        if self._expects_beam():
            return config.replace(beam_runner=beam.runner(options), beam_options=beam.pipeline_options(options))
        return config

    def _expects_beam(self) -> bool:
        return bool(self._plan.uses_beam or self._options.beam_options) and beam.is_installed()

    def _copy_ready_made(self, source: Path, target: Path) -> None:
        names = [name for name in tfds_paths.list_names(source) if name != "diffs"]
        with self._meter.count("download", "bytes", tfds_paths.total_size(source, names)) as count:
            self._meter.note(f"copying the ready-made dataset from {source}")
            send_dataset(source, target, names, count, send_file=tfds_paths.copy)

    def _remove_unfinished_downloads(self) -> None:
        """TFDS makes a folder for each download, and removes it only on success."""
        downloads = self._plan.folders.downloads
        dataset = self._plan.folders.scratch.name
        for folder in (downloads, downloads / dataset):  # Newer releases of TFDS download into the second.
            for name in tfds_paths.list_names(folder):
                if _UNFINISHED_DOWNLOAD.search(name):
                    tfds_paths.remove_folder(folder / name)

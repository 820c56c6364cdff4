"""One build, from claiming the destination to verifying what was published. It runs in the build process."""

from __future__ import annotations

import contextlib
import errno
import re
import tempfile
import traceback
from typing import Any

from ...base.failures import transient
from ...base.meter import Meter
from ...base.patches import Patches
from ...errors import PrepareError, RobustTPUError
from .. import beam, claims, files, resources, tfds_internals, verify
from ..claims import Claim
from ..files import Path
from ..options import Options
from ..plan import Plan, manual_instructions
from . import extract
from .download import Downloads, is_web_page
from .publish import publish, transfer

_LARGEST_EVICTION = 2**30
_FRAMES_SHOWN = 6


def build(plan: Plan, options: Options, meter: Meter) -> None:
    """Make the dataset ready. A build that was paused for so long that another took over starts again, once."""
    resources.raise_open_files_limit()
    for is_last in (False, True):
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(Claim(site, meter)) for site in plan.places.sites()]
            try:
                _Build(plan, options, meter, held).run()
                return
            except Exception:
                if is_last or not any(claim.is_lost() for claim in held):
                    raise
                meter.note("another prepare took this one for dead; starting again")


class _Build:
    def __init__(self, plan: Plan, options: Options, meter: Meter, held: list[Claim]) -> None:
        self._plan, self._options, self._meter, self._held = plan, options, meter, held
        self._name, self._destination = plan.target.name, plan.target.folder
        self._nearby, self._scratch = held[0].work_folder, held[-1].work_folder
        self._work_folder = self._nearby if plan.direct else self._scratch
        self._unverified: dict[Path, str] = {}  # The cached files in use that have no checksum, and their URLs.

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
            claims.mark_whole(self._work_folder, self._destination)
            self._publish(self._work_folder)
            self._require_ready(self._destination, f"After publishing, {self._destination}")
        for claim in self._held:
            files.remove_folder(claim.work_folder)
            claim.site.sweep(done_with=self._destination)

    def _inspect(self, folder: Path) -> verify.Condition:
        return verify.inspect(folder, self._meter, self._options.verify)

    def _require_ready(self, folder: Path, subject: str) -> None:
        condition = self._inspect(folder)
        if not condition.ready:
            raise PrepareError(f"{subject} is not a whole dataset: {condition.reason or 'it is empty'}.")

    def _finish_earlier_run(self) -> bool:
        """Publish a dataset that an earlier run had built but not finished publishing."""
        for claim in self._held:
            for folder in map(claim.site.work_folder, claim.site.owners()):
                if folder != claim.work_folder and claims.whole_for(folder) == str(self._destination):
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
        extract.remove_unfinished(files.path(config.extract_dir), meter)
        self._remove_unfinished_downloads()
        downloads = Downloads(plan.places, options, meter)
        extractions = extract.Extractions(self._scratch, meter, options.check_space)
        try:
            with Patches() as patches, meter.otherwise("generate", "examples"):
                tfds_internals.fetch_through(patches, downloads, extractions, self._note_unverified)
                tfds_internals.build_in_place(patches, builder, plan.published.copy, self._copy)
                tfds_internals.count_examples(patches, meter)
                if self._has_beam():
                    beam.watch(patches, options, meter)
                builder.download_and_prepare(download_dir=plan.places.downloads, download_config=config)
        except Exception as error:
            raise transient(self._explain(error, builder), because=error) from error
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
        options = self._options
        return bool(self._plan.uses_beam or options.beam_runner or options.beam_options) and beam.is_installed()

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

    def _note_unverified(self, url: str, path: Path) -> None:
        """Remember the download that `path` is, or was unpacked from: TFDS names a tree METHOD.ARCHIVE."""
        places = self._plan.places
        if path.parent == places.extracted:
            self._unverified.update({folder / path.name.partition(".")[2]: url for folder in self._download_folders()})
        elif places.downloads in path.parents:
            self._unverified[path] = url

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

    def _explain(self, error: Exception, builder: Any) -> RobustTPUError:
        places, text = self._plan.places, str(error)
        if isinstance(error, extract.BadArchive):
            is_ours = places.downloads in error.archive.parents
            if is_ours:
                tfds_internals.evict(error.archive)
            return PrepareError(f"{text} It was removed from the cache: run again." if is_ours else text)
        if isinstance(error, RobustTPUError):
            return PrepareError(text)
        if tfds_internals.is_checksum_error(error):
            return PrepareError(f"A file in {places.manual} is not the one that the builder expects. {text}")
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and text.startswith("Manual directory"):
            return PrepareError(f"{self._name} needs {manual_instructions(builder, places)}")
        shortage = explain_shortage(error, self._plan)
        if shortage:
            return shortage
        lines = [f"The builder of {self._name} failed: {describe(error)}", *self._evict_unverified()]
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            lines.append(f"It may lack part of {manual_instructions(builder, places)}")
        return PrepareError("\n".join(lines))

    def _evict_unverified(self) -> list[str]:
        """A download without a checksum may be what broke the builder, so the next run must not trust it."""
        lines = []
        for file, url in self._unverified.items():
            with files.if_present():
                doubt = f"{url} {'is a web page' if is_web_page(file) else 'has no checksum, and may be cut short'}"
                if self._options.offline or file.stat().length > _LARGEST_EVICTION:
                    lines.append(f"{doubt}. To fetch it again, delete {self._plan.places.cache}.")
                else:
                    tfds_internals.evict(file)
                    extract.remove_unpacked(file, self._plan.places.extracted)
                    lines.append(f"{doubt}. It was removed from the cache.")
        return lines if len(lines) <= 5 else [*lines[:4], f"So it is with {len(lines) - 4:,} more downloads."]


def explain_shortage(error: BaseException, plan: Plan) -> PrepareError | None:
    """The error for a full disk or too many open files, which each library reports in its own way."""
    text = str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or re.search("No space left|quota exceeded", text):
        return PrepareError(
            f"A disk is full: {text}\nThe build writes to {plan.places.scratch} and {plan.target.root}. Free some, "
            "or pass another scratch_dir, or direct=True to write straight to a bucket. Finished downloads are kept."
        )
    if "Too many open files" in text:
        return PrepareError(f"{text}\nRaise the hard open-file limit (ulimit -Hn) to at least {resources.OPEN_FILES}.")
    return None


def describe(error: BaseException) -> str:
    """An error with the end of its traceback, which cannot itself leave the process."""
    frames = traceback.format_tb(error.__traceback__)[-_FRAMES_SHOWN:]
    return f"{type(error).__name__}: {error}\n{''.join(frames).rstrip()}"

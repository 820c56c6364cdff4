"""The private names of TFDS that a build replaces, so that `download_and_prepare` runs through our code.

Each wrapper takes the original function first. Its other parameters have TFDS's names, since TFDS may pass keywords.
"""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import importlib
import os
import types
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable

from ...base.meter import Count
from ...base.patches import Patches
from ...errors import PrepareError
from .. import tfds_paths
from ..tfds_internals import core, download_error_class
from ..tfds_paths import Path
from .download import Content, Downloads
from .extract import Extractions
from .splits import Shards, Splits

Original = Callable[..., Any]
_SIMULTANEOUS_DOWNLOADS = 50  # As in TFDS.


# Downloading and extracting


def redirect_downloads(
    patches: Patches, downloads: Downloads, extractions: Extractions, before_waiting: Callable[[], object]
) -> None:
    """Have download managers use `downloads` and `extractions`, and call `before_waiting()` once these are started."""
    manager_module = core("download.download_manager")
    flatten = importlib.import_module("tree").flatten

    @functools.lru_cache(maxsize=None)
    def fetcher_of(manager: Any) -> _Fetcher:
        return _Fetcher(downloads, extractions, manager)

    def download(original: Original, manager: Any, url_or_urls: Any) -> Any:
        urls = [getattr(resource, "url", resource) for resource in flatten(url_or_urls)]
        downloads.revalidate([url for url in urls if url not in manager._url_infos])
        return original(manager, url_or_urls)

    def download_directly(
        original: Original, downloader: Any, url: str, destination_path: Any, verify: bool = True
    ) -> Any:
        return original(
            downloader, url, tfds_paths.path(destination_path), verify
        )  # c4 passes a str, which 4.9.7 refuses.

    def compute_url_info(file: Any, **_: Any) -> Any:
        return _as_url_info(downloads.checksum(file))

    patches.wrap(core("download.downloader")._Downloader, "download", download_directly)
    patches.wrap(manager_module.DownloadManager, "download", download)
    patches.wrap(manager_module.DownloadManager, "download_and_extract", download)
    patches.replace(manager_module.DownloadManager, _downloader=property(fetcher_of), _extractor=property(fetcher_of))
    patches.replace(core("download.checksums"), compute_url_info=compute_url_info)
    _call_before_waiting(patches, before_waiting)
    _hide_stale_downloads(patches, downloads)
    _check_manual_files(patches, downloads)


def _call_before_waiting(patches: Patches, before_waiting: Callable[[], object]) -> None:
    """TFDS's `_map_promise` starts a promise for each input, and then calls `get` on each promise."""

    def wait_for(promise: Any) -> Any:
        before_waiting()
        return promise.get()

    def map_promise(original: Original, start: Callable[[Any], Any], inputs: Any) -> Any:
        def start_wrapped(item: Any) -> Any:
            promise = start(item)
            return types.SimpleNamespace(get=lambda: wait_for(promise))

        return original(start_wrapped, inputs)

    patches.wrap(core("download.download_manager"), "_map_promise", map_promise)


def _hide_stale_downloads(patches: Patches, downloads: Downloads) -> None:
    def is_cached(original: Original, path: Any) -> bool:
        return downloads.decide_reuse(tfds_paths.path(path), is_cached=original(path))

    resource = core("download.resource")
    if hasattr(resource, "is_locally_cached"):
        patches.wrap(resource, "is_locally_cached", is_cached)
    else:
        patches.wrap(resource.Resource, "exists_locally", is_cached)


def _check_manual_files(patches: Patches, downloads: Downloads) -> None:
    """Have releases before 4.9.7 check the checksums of manual files, as later releases do."""
    manager_module = core("download.download_manager")

    def find_manual_file(original: Original, manual_dir: Any, expected_url_info: Any) -> Any:
        file = original(manual_dir, expected_url_info)
        if file and downloads.checksum(tfds_paths.path(file)).checksum != expected_url_info.checksum:
            message = f"{file} has the wrong checksum. Expected: {expected_url_info}"
            raise manager_module.NonMatchingChecksumError(message)
        return file

    if hasattr(manager_module, "_get_manually_downloaded_path"):
        patches.wrap(manager_module, "_get_manually_downloaded_path", find_manual_file)


class _Fetcher:
    """Stands in for both the downloader and the extractor of a download manager."""

    def __init__(self, downloads: Downloads, extractions: Extractions, manager: Any) -> None:
        self._downloads = downloads
        self._extractions = extractions
        self._manager = manager
        self._download_threads = ThreadPoolExecutor(manager._max_simultaneous_downloads or _SIMULTANEOUS_DOWNLOADS)
        self._user_forces_extraction = manager._force_extraction
        manager._force_extraction = True  # TFDS would reuse any folder with the archive's name, so it must always ask.

    def tqdm(self) -> Any:
        return contextlib.nullcontext()

    def increase_tqdm(self, _: Any) -> None:
        pass

    def download(self, url: str, folder: Any, verify: bool = True) -> Any:
        expected = self._expected_content(url)
        self._downloads.add_to_total(url, expected)
        return _as_promise(
            self._download_threads.submit(self._download, url, tfds_paths.path(folder), expected, verify)
        )

    def extract(self, archive: Any, method: Any, target: Any) -> Any:
        future = self._extractions.submit(tfds_paths.path(archive), method, target, self._user_forces_extraction)
        return _as_promise(future)

    def _expected_content(self, url: str) -> Content | None:
        if self._manager.register_checksums:
            return None
        url_info = self._manager._url_infos.get(url)
        if url_info is None:
            return None
        return Content(int(url_info.size), url_info.checksum, url_info.filename)

    def _download(self, url: str, folder: Path, expected: Content | None, verify: bool) -> Any:
        try:
            fetched = self._downloads.fetch(url, folder, expected, verify)
        except PrepareError as error:
            raise _as_download_error(error) from None
        return core("download.downloader").DownloadResult(path=fetched.file, url_info=_as_url_info(fetched.content))


def _as_download_error(error: PrepareError) -> Exception:
    """A PrepareError that is also TFDS's DownloadError, which a builder may catch to skip a file."""
    error_class = type("DownloadError", (PrepareError, download_error_class()), {"exit_code": error.exit_code})
    return error_class(str(error))


def _as_promise(future: Future[Any]) -> Any:
    return importlib.import_module("promise").Promise.resolve(future)


def _as_url_info(content: Content) -> Any:
    size = core("utils").Size(content.size)
    return core("download.checksums").UrlInfo(size, content.checksum, content.filename)


# Generating


def build_in_place(patches: Patches, builder: Any) -> None:
    """Have `download_and_prepare` write straight into the builder's folder, and leave checks and messages to us."""
    folder = tfds_paths.path(builder.data_dir)

    def incomplete_dir(original: Original, dirname: Any, *args: Any, **kwargs: Any) -> Any:
        if tfds_paths.path(dirname) != folder:  # The builder prepares another dataset, which its own is made from.
            return original(dirname, *args, **kwargs)
        folder.mkdir(parents=True, exist_ok=True)
        return contextlib.nullcontext(str(folder))

    def log_nothing(_builder: Any) -> None:
        pass

    patches.wrap(core("utils"), "incomplete_dir", incomplete_dir)
    patches.replace(core("utils"), has_sufficient_disk_space=lambda *_, **__: True)
    builder_class = core("dataset_builder").DatasetBuilder
    patches.replace(builder_class, _log_download_bytes=log_nothing, _log_download_done=log_nothing)


def offer_ready_made(
    patches: Patches, builder: Any, ready_made: Path | None, copy: Callable[[Path, Path], None]
) -> None:
    """Answer for the public bucket: it has only the builder's dataset, and that only if `ready_made` is a folder."""
    name = builder.info.full_name
    folder = tfds_paths.path(builder.data_dir)

    def is_dataset_on_gcs(dataset_name: str) -> bool:
        return ready_made is not None and dataset_name == name

    def download_gcs_dataset(*_: Any, **__: Any) -> None:
        copy(ready_made, folder)

    gcs_utils = core("utils.gcs_utils")
    patches.replace(gcs_utils, is_dataset_on_gcs=is_dataset_on_gcs, download_gcs_dataset=download_gcs_dataset)


def redirect_splits(patches: Patches, splits: Splits, set_up_beam: Callable[[], Any]) -> None:
    """Have `splits` build and count each split. `set_up_beam()` precedes a Beam split, and returns its runner."""
    module = core("split_builder")

    def normalize(original: Original, *args: Any, **kwargs: Any) -> Any:
        generators = original(*args, **kwargs)
        splits.set_generators(generators)
        return generators

    def submit(original: Original, split_builder: Any, **split: Any) -> Any:
        is_beam_split = not isinstance(split["generator"], collections.abc.Iterable)
        if is_beam_split:
            runner = set_up_beam()
            split_builder._beam_runner = split_builder._beam_runner or runner
            return original(split_builder, **split)

        def generate() -> Shards:
            generated = original(split_builder, **split).result()
            return Shards(list(generated.shard_lengths), int(generated.num_bytes))

        name = split["split_name"]
        template = split["filename_template"]
        shards = splits.build(name, template.data_dir, generate)
        info = core("splits").SplitInfo(
            name, shard_lengths=shards.lengths, num_bytes=shards.num_bytes, filename_template=template
        )
        return module._SplitInfoFuture(lambda: info)

    patches.wrap(module.SplitBuilder, "normalize_legacy_split_generators", normalize)
    patches.wrap(module.SplitBuilder, "submit_split_generation", submit)
    _count_instead_of_bars(patches, splits)
    _count_shard_writers(patches, splits)


def _count_instead_of_bars(patches: Patches, splits: Splits) -> None:
    """Count the examples that TFDS's progress bars would have shown, and hide its other bars."""

    def tqdm(
        original: Original, items: Any = None, *args: Any, desc: str = "", total: int | None = None, **kwargs: Any
    ) -> Any:
        if items is None or kwargs.get("unit") != " examples":
            kwargs["disable"] = True
            return original(items, *args, desc=desc, total=total, **kwargs)
        phase = "write" if desc.startswith("Shuffling") else "generate"
        return splits.count(phase, total).each(items)

    patches.wrap(core("utils"), "tqdm", tqdm)


def _count_shard_writers(patches: Patches, splits: Splits) -> None:
    """Count the examples of a ShardBasedBuilder, which shows no bar."""

    @functools.lru_cache(maxsize=None)
    def count_of(split: str) -> Count:
        return splits.count("generate", total=None, split=split)

    def write(original: Original, writer: Any, examples: Any, path: Any) -> int:
        split = core("naming").FilenameInfo.from_str(os.path.basename(path)).split
        return original(writer, count_of(split).each(examples), path)

    writer_module = core("writer")
    if hasattr(writer_module, "ShardWriter"):
        patches.wrap(writer_module.ShardWriter, "write", write)


def follow_beam_counters(patches: Patches, on_count: Callable[[str, int, str], None]) -> None:
    """Report the name, amount and split of each count that TFDS's Beam writers make in this process."""

    def inc_counter(original: Original, writer: Any, name: str, value: int = 1) -> None:
        on_count(name, value, writer._filename_template.split or "")
        original(writer, name, value)

    writer_module = core("writer")
    patches.wrap(writer_module.BeamWriter, "inc_counter", inc_counter)
    if hasattr(writer_module, "NoShuffleBeamWriter"):
        patches.wrap(writer_module.NoShuffleBeamWriter, "inc_counter", inc_counter)

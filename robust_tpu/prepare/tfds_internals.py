"""Everything that depends on a private name of TFDS or etils. It suits TFDS 4.9.2 to 4.9.10."""

from __future__ import annotations

import collections.abc
import contextlib
import copyreg
import functools
import hashlib
import importlib
import os
import posixpath
import re
import threading
import types
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, NamedTuple

from ..base.extras import require
from ..base.meter import Count
from ..base.patches import Patches
from ..base.storage import is_remote
from ..datafiles.tfrecord import scan
from ..errors import MissingExtraError, PrepareError
from . import files
from .files import Path

_SIMULTANEOUS_DOWNLOADS = 50  # As in TFDS.


def require_tfds() -> None:
    version = require("tensorflow_datasets", extra="tfds", feature="prepare_tfds").__version__
    if [int(part) for part in re.findall(r"\d+", version)[:3]] < [4, 9, 2]:  # seqio pins a 4.9.2 nightly.
        raise MissingExtraError(
            f"prepare_tfds needs TFDS 4.9.3 or later, not {version}. Run it in another environment."
        )


def _core(name: str) -> Any:
    return importlib.import_module(f"tensorflow_datasets.core.{name}")


# The public bucket

_lock = threading.Lock()
_settings: list[bool] = []  # While we have the bucket turned off: the user's setting, once for each of our callers.


def public_bucket() -> str | None:
    """TFDS's public bucket, unless TFDS is set not to use it, as 4.9.10 is."""
    gcs = _core("utils.gcs_utils")
    with _lock:
        return None if (_settings[0] if _settings else gcs._is_gcs_disabled) else str(gcs.GCS_ROOT_DIR)


@contextlib.contextmanager
def without_public_bucket() -> Iterator[None]:
    """Keep a builder's constructor from asking the bucket, with no deadline."""
    gcs = _core("utils.gcs_utils")
    with _lock:
        _settings.append(_settings[0] if _settings else gcs._is_gcs_disabled)
        gcs._is_gcs_disabled = True
    try:
        yield
    finally:
        with _lock:
            setting = _settings.pop()
            gcs._is_gcs_disabled = setting or bool(_settings)


# Finding and copying builders


def parse_name(text: str, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, kwargs = _core("naming").parse_builder_name_kwargs(text, **kwargs)
    return str(name), kwargs


def builder_class(name: str) -> Any:
    """The class of that name, or None. Unlike `tfds.builder_cls`, this never lists community datasets."""
    registered = _core("registered")
    try:
        return registered.imported_builder_cls(name)
    except registered.DatasetNotFoundError:
        return None


def data_dirs() -> list[str]:
    """TFDS's default data_dir, and then those added with `tfds.core.add_data_dir`."""
    file_utils = _core("utils.file_utils")
    home = file_utils if hasattr(file_utils, "get_default_data_dir") else _core("constants")
    default = os.path.expanduser(home.get_default_data_dir())
    return [default, *(str(root) for root in file_utils.list_data_dirs() if str(root) != default)]


def is_read_only(builder: Any) -> bool:
    return isinstance(builder, _core("read_only_builder").ReadOnlyBuilder)


def obstacle(builder: Any) -> str:
    """Why TFDS would refuse to generate this version, or ""."""
    try:
        getattr(builder, "assert_is_not_blocked", lambda: None)()
    except ValueError as blocked:
        return str(blocked).rstrip(".")
    current = {str(builder.canonical_version), str(max(builder.versions))}
    if builder.version.tfds_version_to_prepare or str(builder.version) not in current:
        return too_old(str(builder.version), str(builder.canonical_version))
    return ""


def too_old(version: str, current: str) -> str:
    return (
        f"this TFDS generates version {current}, not {version}. Ask for {current} (in the task, if one pins it), "
        f"or pass --substitute-versions to `prepare` and `run`, or use the TFDS that made {version}"
    )


def copier(builder: Any, file_format: Any) -> Callable[..., Any]:
    """A function that makes the builder anew in another `data_dir`. TFDS's own pickling drops a subclass's state."""
    info_class = _core("dataset_info").DatasetInfo
    state = {name: value for name, value in vars(builder).items() if not isinstance(value, info_class)}
    config = next((at for at, known in enumerate(builder.BUILDER_CONFIGS) if known is builder.builder_config), None)
    file_format = file_format or builder.info.file_format
    return functools.partial(_copy, type(builder), state, config, builder.info.full_name, file_format)


def _copy(cls: Any, state: dict[str, Any], config: int | None, name: str, file_format: Any, data_dir: str) -> Any:
    builder = cls.__new__(cls)
    vars(builder).update(state, _data_dir_root=data_dir, _data_dir=f"{data_dir}/{name}")
    builder._original_state = {**state["_original_state"], "data_dir": data_dir}
    if config is not None:  # TFDS tells its own configs by identity.
        builder._builder_config = builder.BUILDER_CONFIGS[config]
        builder._original_state.update(config=builder._builder_config.name, version=str(builder.version))
    if file_format:
        builder.info.set_file_format(file_format, override=True)
    return builder


def set_root(builder: Any, root: Path) -> None:
    """Let a builder that writes elsewhere find the other datasets of the user's data_dir."""
    builder._data_dir_root = str(root)


def reload_info(builder: Any) -> None:
    builder.info.as_proto.ClearField("file_format")  # Or the constructor's default would hide the stored one.
    builder.info.read_from_directory(builder.data_dir)
    builder.info.set_file_format(None)


def checksums_of(cls: Any) -> tuple[Any, ...]:
    """What a class finds beside its source file, which the build process may not know."""
    return cls.url_infos, cls._checksums_path, list(_checksum_folders())


def set_checksums(cls: Any, checksums: tuple[Any, ...]) -> None:
    cls.url_infos, cls._checksums_path, _checksum_folders()[:] = checksums


def _checksum_folders() -> list[Any]:
    module = _core("download.checksums")
    return module._CHECKSUM_DIRS if hasattr(module, "_CHECKSUM_DIRS") else module._CUSTOM_CHECKSUM_DIRS


def make_lazy_modules_picklable() -> None:
    """Builders such as c4 and nsynth hand Beam functions that use TFDS's lazy `tf`, which cannot pickle itself."""
    lazy_class = type(_core("utils.lazy_imports_utils").tensorflow)
    copyreg.pickle(lazy_class, lambda lazy: (importlib.import_module("pkgutil").resolve_name, (lazy.module_name,)))


def stable_state(value: Any) -> Any:
    """What a TFDS object holds apart from the folders of this run, or None for any other value."""
    kinds = type(value).__mro__
    if _core("download.download_manager").DownloadManager in kinds:
        return "download manager"
    if _core("dataset_info").DatasetInfo in kinds:
        features = value.features and value.features.to_proto().SerializeToString(deterministic=True)
        return features, value.metadata, value.disable_shuffling, value.file_format
    if _core("dataset_builder").DatasetBuilder in kinds:
        varying = ("_data_dir", "_data_dir_root", "_original_state")
        return type(value), {name: field for name, field in vars(value).items() if name not in varying}
    if type(value) is type(_core("utils.lazy_imports_utils").tensorflow):
        return value.module_name
    return None


@contextlib.contextmanager
def as_in_caller() -> Iterator[None]:
    """Let unpickling define a builder's name again, as a notebook may, and keep all builders off the public bucket."""
    with Patches().replace(_core("utils.py_utils"), is_notebook=lambda: True), without_public_bucket():
        yield


# Reading a dataset's folder


class Damage(Exception):
    """What is wrong with a dataset's files."""


def forget_listings(path: Path) -> None:
    """Make the next look at a bucket see what others have written. Only fsspec keeps listings."""
    backend = path._backend if is_remote(path) else None
    if backend is not None and hasattr(backend, "fs"):
        backend.fs(path).invalidate_cache()


def parse_info(document: Any) -> Any:
    """A dataset_info.json as a proto, or None if it is none."""
    from google.protobuf import json_format

    try:
        proto = _core("proto").dataset_info_pb2.DatasetInfo()
        return json_format.ParseDict(dict(document), proto, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, ValueError):
        return None


def splits(info: Any, folder: Path) -> list[Any]:
    suffix = info.file_format or "tfrecord"
    template = _core("naming").ShardedFileTemplate(data_dir=folder, dataset_name=info.name, filetype_suffix=suffix)
    return list(_core("splits").SplitDict.from_proto(info.splits, template).values())


def count_records(shard: Path, file_format: str, advance: Callable[[], None]) -> int | None:
    """The number of records in a shard, or None for a format that we cannot read. Raises Damage."""
    if file_format == "tfrecord":
        found = scan(os.fspath(shard), "", lambda _: advance())
        if found.damage:
            raise Damage(f"{shard.name} is truncated or corrupt ({found.damage})")
        return found.records
    try:
        if file_format == "array_record" and not is_remote(shard):
            reader = importlib.import_module("array_record.python.array_record_module").ArrayRecordReader
            return reader(os.fspath(shard)).num_records()
        if file_format == "parquet":
            with shard.open("rb") as file:
                return importlib.import_module("pyarrow.parquet").read_metadata(file).num_rows
    except (RuntimeError, ValueError) as error:
        raise Damage(f"{shard.name} is truncated or corrupt ({error})") from None
    finally:
        advance()
    return None


# Downloads and archives


class Content(NamedTuple):
    size: int
    checksum: str  # SHA-256
    filename: str | None


def download_error() -> Any:
    return importlib.import_module("tensorflow_datasets").download.DownloadError


def is_checksum_error(error: Exception) -> bool:
    return isinstance(error, _core("download.download_manager").NonMatchingChecksumError)


def url_filename(url: str) -> str:
    return posixpath.basename(urllib.parse.urlparse(url).path).replace("%2F", "_") or "unknown_name"


def response_filename(response: Any) -> str:
    return _core("download.downloader")._get_filename(response)


def needs_own_opener(url: str) -> bool:
    """TFDS knows how to open FTP, and how to get past Google Drive's confirmation page."""
    return url.startswith("ftp") or _core("download.downloader")._DRIVE_URL.match(url) is not None


def open_url(url: str, verify: bool) -> Any:
    return _core("download.downloader")._open_url(url, verify=verify)


def cached_name(url: str, checksum: str | None = None) -> str:
    return _core("download.resource").get_dl_fname(url, checksum or hashlib.sha256(url.encode()).hexdigest())


def evict(download: Path) -> None:
    files.remove_file(download)
    files.remove_file(download.parent / f"{download.name}.INFO")


def members(archive: Any, method: Any) -> Iterator[tuple[str, Any]]:
    """The names and contents in an open archive, without those that would land outside its folder."""
    return _core("download.extractor").iter_archive(archive, method)


class _Fetcher:
    """Stands in for both TFDS's downloader and its extractor."""

    def __init__(self, downloads: Any, extractions: Any, manager: Any) -> None:
        self._downloads, self._extractions, self._manager = downloads, extractions, manager
        self._downloaders = ThreadPoolExecutor(manager._max_simultaneous_downloads or _SIMULTANEOUS_DOWNLOADS)
        # TFDS would reuse any tree that has the archive's name, so it must always ask us.
        self._is_forced, manager._force_extraction = manager._force_extraction, True

    def tqdm(self) -> Any:
        return contextlib.nullcontext()

    def increase_tqdm(self, _: Any) -> None:
        pass

    def download(self, url: str, folder: Any, verify: bool = True) -> Any:
        known = None if self._manager.register_checksums else self._manager._url_infos.get(url)
        expected = known and Content(int(known.size), known.checksum, known.filename)
        self._downloads.expect(url, expected)
        return _promise(self._downloaders.submit(self._download, url, files.path(folder), expected, verify))

    def _download(self, url: str, folder: Path, expected: Any, verify: bool) -> Any:
        try:
            file, content = self._downloads.fetch(url, folder, expected, verify)
        except PrepareError as error:  # A builder may catch TFDS's error, to skip a file.
            both = type("DownloadError", (PrepareError, download_error()), {"exit_code": error.exit_code})
            raise both(str(error)) from None
        return _core("download.downloader").DownloadResult(path=file, url_info=_url_info(content))

    def extract(self, archive: Any, method: Any, target: Any) -> Any:
        return _promise(self._extractions.submit(files.path(archive), method, target, self._is_forced))


def _promise(future: Any) -> Any:
    return importlib.import_module("promise").Promise.resolve(future)


def _url_info(content: Any) -> Any:
    return _core("download.checksums").UrlInfo(_core("utils").Size(content.size), content.checksum, content.filename)


def fetch_through(patches: Patches, downloads: Any, extractions: Any, meanwhile: Callable[[], object]) -> None:
    """Have download managers use our downloads and extractions, and call `meanwhile()` before they wait for one."""
    module, flatten = _core("download.download_manager"), importlib.import_module("tree").flatten
    fetcher = property(functools.lru_cache(maxsize=None)(lambda manager: _Fetcher(downloads, extractions, manager)))

    def download(stock: Callable[[Any, Any], Any], manager: Any, url_or_urls: Any) -> Any:
        urls = [getattr(resource, "url", resource) for resource in flatten(url_or_urls)]
        downloads.revalidate([url for url in urls if url not in manager._url_infos])
        return stock(manager, url_or_urls)

    def map_promise(stock: Callable[..., Any], start: Callable[[Any], Any], inputs: Any) -> Any:
        def result(promise: Any) -> Any:
            meanwhile()
            return promise.get()

        return stock(lambda item: types.SimpleNamespace(get=functools.partial(result, start(item))), inputs)

    def download_directly(stock: Any, downloader: Any, url: str, destination_path: Any, verify: bool = True) -> Any:
        return stock(downloader, url, files.path(destination_path), verify)  # c4 passes a str, which 4.9.7 refuses.

    patches.wrap(_core("download.downloader")._Downloader, "download", download_directly)
    patches.wrap(module.DownloadManager, "download", download)
    patches.wrap(module.DownloadManager, "download_and_extract", download)
    patches.wrap(module, "_map_promise", map_promise)
    patches.replace(module.DownloadManager, _downloader=fetcher, _extractor=fetcher)
    patches.replace(_core("download.checksums"), compute_url_info=lambda file, **_: _url_info(downloads.checksum(file)))
    _distrust_cache(patches, downloads)


def _distrust_cache(patches: Patches, downloads: Any) -> None:
    """Hide stale downloads from TFDS, and have releases before 4.9.7 check manual files as later ones do."""
    manager, resource = _core("download.download_manager"), _core("download.resource")

    def is_cached(stock: Callable[[Any], bool], path: Any) -> bool:
        return downloads.may_reuse(files.path(path), is_cached=stock(path))

    def find_manual(stock: Callable[..., Any], manual_dir: Any, expected_url_info: Any) -> Any:
        file = stock(manual_dir, expected_url_info)
        if file and downloads.checksum(files.path(file)).checksum != expected_url_info.checksum:
            raise manager.NonMatchingChecksumError(f"{file} has the wrong checksum. Expected: {expected_url_info}")
        return file

    if hasattr(resource, "is_locally_cached"):
        patches.wrap(resource, "is_locally_cached", is_cached)
    else:
        patches.wrap(resource.Resource, "exists_locally", is_cached)
    if hasattr(manager, "_get_manually_downloaded_path"):
        patches.wrap(manager, "_get_manually_downloaded_path", find_manual)


# Generating


def build_in_place(patches: Patches, builder: Any, ready_made: Path | None, copy: Callable[[Path, Path], None]) -> None:
    """Have `download_and_prepare` write straight into the builder's folder, and leave checks and messages to us."""
    folder, name, gcs = files.path(builder.data_dir), builder.info.full_name, _core("utils.gcs_utils")

    def incomplete_dir(stock: Callable[..., Any], dirname: Any, *args: Any, **kwargs: Any) -> Any:
        if files.path(dirname) != folder:  # Another dataset, which this one is made from.
            return stock(dirname, *args, **kwargs)
        folder.mkdir(parents=True, exist_ok=True)
        return contextlib.nullcontext(str(folder))

    patches.wrap(_core("utils"), "incomplete_dir", incomplete_dir)
    patches.replace(_core("utils"), has_sufficient_disk_space=lambda *_, **__: True)
    quiet = dict.fromkeys(["_log_download_bytes", "_log_download_done"], lambda _: None)
    patches.replace(_core("dataset_builder").DatasetBuilder, **quiet)
    patches.replace(gcs, is_dataset_on_gcs=lambda dataset_name: ready_made is not None and dataset_name == name)
    patches.replace(gcs, download_gcs_dataset=lambda *_, **__: copy(ready_made, folder))


class Shards(NamedTuple):
    lengths: list[int]
    num_bytes: int


def follow_splits(patches: Patches, splits: Any, prepare_for_beam: Callable[[], Any]) -> None:
    """Have `splits` build and count each split. `prepare_for_beam()` precedes a Beam split, and returns its runner."""
    module = _core("split_builder")

    def normalize(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        generators = stock(*args, **kwargs)
        splits.announce(generators)
        return generators

    def submit(stock: Callable[..., Any], split_builder: Any, **split: Any) -> Any:
        if not isinstance(split["generator"], collections.abc.Iterable):
            runner = prepare_for_beam()
            split_builder._beam_runner = split_builder._beam_runner or runner
            return stock(split_builder, **split)

        def generate() -> Shards:
            info = stock(split_builder, **split).result()
            return Shards(list(info.shard_lengths), int(info.num_bytes))

        name, template = split["split_name"], split["filename_template"]
        lengths, num_bytes = splits.build(name, template.data_dir, generate)
        info = _core("splits").SplitInfo(name, shard_lengths=lengths, num_bytes=num_bytes, filename_template=template)
        return module._SplitInfoFuture(lambda: info)

    patches.wrap(module.SplitBuilder, "normalize_legacy_split_generators", normalize)
    patches.wrap(module.SplitBuilder, "submit_split_generation", submit)
    _count_examples(patches, splits.count)


def _count_examples(patches: Patches, count: Callable[..., Count]) -> None:
    """Count what TFDS's progress bars would have shown."""

    def tqdm(stock: Any, items: Any = None, *args: Any, desc: str = "", total: int | None = None, **kwargs: Any) -> Any:
        if items is None or kwargs.get("unit") != " examples":
            return stock(items, *args, desc=desc, total=total, **{**kwargs, "disable": True})
        return count("write" if desc.startswith("Shuffling") else "generate", total).each(items)

    def write(stock: Callable[..., int], writer: Any, examples: Any, path: Any) -> int:
        split = _core("naming").FilenameInfo.from_str(os.path.basename(path)).split
        return stock(writer, count_of(split).each(examples), path)

    patches.wrap(_core("utils"), "tqdm", tqdm)
    count_of = functools.lru_cache(maxsize=None)(lambda split: count("generate", None, split))
    if hasattr(_core("writer"), "ShardWriter"):  # For ShardBasedBuilder, which shows no bar.
        patches.wrap(_core("writer").ShardWriter, "write", write)


def follow_beam_counters(patches: Patches, counted: Callable[[str, int, str], None]) -> None:
    """Report the name, amount and split of each count that TFDS's Beam writers make in this process."""

    def inc_counter(stock: Callable[..., None], writer: Any, name: str, value: int = 1) -> None:
        counted(name, value, writer._filename_template.split or "")
        stock(writer, name, value)

    for writer in filter(None, [_core("writer").BeamWriter, getattr(_core("writer"), "NoShuffleBeamWriter", None)]):
        patches.wrap(writer, "inc_counter", inc_counter)

"""The private names of TFDS and etils that a prepare reads or calls. They suit TFDS 4.9.2 to 4.9.10.

The private names that a build replaces are in `build.tfds_patches`. No other module uses any.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import importlib
import os
import posixpath
import re
import threading
import urllib.parse
from typing import Any, Callable, Iterator, NamedTuple

from ..base.extras import require
from ..base.patches import Patches
from ..base.storage import is_remote
from ..datafiles.tfrecord import TFRECORD
from ..errors import MissingExtraError
from . import tfds_paths
from .tfds_paths import Path

_OLDEST_VERSION = [4, 9, 2]  # The extra asks for 4.9.3, but seqio pins a 4.9.2 nightly.
_FOLDER_ATTRIBUTES = ("_data_dir", "_data_dir_root", "_original_state")  # Where a builder holds its data_dir.


def require_tfds() -> None:
    version = require("tensorflow_datasets", extra="tfds", feature="prepare_tfds").__version__
    numbers = [int(number) for number in re.findall(r"\d+", version)[:3]]
    if numbers < _OLDEST_VERSION:
        raise MissingExtraError(
            f"prepare_tfds needs TFDS 4.9.3 or later, not {version}. Run it in another environment."
        )


def core(name: str) -> Any:
    """Import a module of `tensorflow_datasets.core`."""
    return importlib.import_module(f"tensorflow_datasets.core.{name}")


# The public bucket

_bucket_lock = threading.Lock()
_saved_bucket_settings: list[bool] = []  # The user's setting, once for each `without_public_bucket` block in progress.


def public_bucket() -> str | None:
    """TFDS's public bucket, unless TFDS is set not to use it, as 4.9.10 is."""
    gcs_utils = core("utils.gcs_utils")
    with _bucket_lock:
        if _has_user_disabled_bucket(gcs_utils):
            return None
        return str(gcs_utils.GCS_ROOT_DIR)


@contextlib.contextmanager
def without_public_bucket() -> Iterator[None]:
    """Keep a builder's constructor from asking the bucket, which it would do with no deadline."""
    gcs_utils = core("utils.gcs_utils")
    with _bucket_lock:
        _saved_bucket_settings.append(_has_user_disabled_bucket(gcs_utils))
        gcs_utils._is_gcs_disabled = True
    try:
        yield
    finally:
        with _bucket_lock:
            users_setting = _saved_bucket_settings.pop()
            is_last_block = not _saved_bucket_settings
            gcs_utils._is_gcs_disabled = users_setting if is_last_block else True


def _has_user_disabled_bucket(gcs_utils: Any) -> bool:
    if _saved_bucket_settings:
        return _saved_bucket_settings[0]
    return gcs_utils._is_gcs_disabled


# Finding builders


def parse_name(text: str, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The dataset's bare name, and `kwargs` with the config and the version that `text` names."""
    name, kwargs = core("naming").parse_builder_name_kwargs(text, **kwargs)
    return str(name), kwargs


def builder_class(name: str) -> Any:
    """The class of that name, or None. Unlike `tfds.builder_cls`, this never lists community datasets."""
    registered = core("registered")
    try:
        return registered.imported_builder_cls(name)
    except registered.DatasetNotFoundError:
        return None


def data_dirs() -> list[str]:
    """TFDS's default data_dir, and then those added with `tfds.core.add_data_dir`."""
    file_utils = core("utils.file_utils")
    module = file_utils if hasattr(file_utils, "get_default_data_dir") else core("constants")
    default = os.path.expanduser(module.get_default_data_dir())
    added = [str(root) for root in file_utils.list_data_dirs() if str(root) != default]
    return [default, *added]


def is_read_only(builder: Any) -> bool:
    return isinstance(builder, core("read_only_builder").ReadOnlyBuilder)


def why_no_agreement(builder: Any) -> str:
    """Why TFDS would refuse to generate the builder's version, or ""."""
    if hasattr(builder, "assert_is_not_blocked"):
        try:
            builder.assert_is_not_blocked()
        except ValueError as blocked:
            return str(blocked).rstrip(".")
    buildable_versions = {str(builder.canonical_version), str(max(builder.versions))}
    if builder.version.tfds_version_to_prepare or str(builder.version) not in buildable_versions:
        return old_version_obstacle(str(builder.version), str(builder.canonical_version))
    return ""


def old_version_obstacle(version: str, current: str) -> str:
    return (
        f"this TFDS generates version {current}, not {version}. Ask for {current} (in the task, if one pins it), "
        f"or pass --substitute-versions to `prepare` and `run`, or use the TFDS that made {version}"
    )


# Copying builders, and sending them to the build process


def builder_copier(builder: Any, file_format: Any) -> Callable[..., Any]:
    """A function that makes the builder anew in another `data_dir`. TFDS's own pickling drops a subclass's state."""
    info_class = core("dataset_info").DatasetInfo
    state = {name: value for name, value in vars(builder).items() if not isinstance(value, info_class)}
    file_format = file_format or builder.info.file_format
    name = builder.info.full_name
    return functools.partial(_copy_builder, type(builder), state, _config_index(builder), name, file_format)


def _config_index(builder: Any) -> int | None:
    """The place of the builder's config among those of its class, or None if it is not one of them."""
    for index, config in enumerate(builder.BUILDER_CONFIGS):
        if config is builder.builder_config:
            return index
    return None


def _copy_builder(
    cls: Any, state: dict[str, Any], config_index: int | None, name: str, file_format: Any, data_dir: str
) -> Any:
    builder = cls.__new__(cls)
    vars(builder).update(state, _data_dir_root=data_dir, _data_dir=f"{data_dir}/{name}")
    builder._original_state = {**state["_original_state"], "data_dir": data_dir}
    if config_index is not None:  # TFDS recognizes its own configs by identity, which pickling loses.
        builder._builder_config = builder.BUILDER_CONFIGS[config_index]
        builder._original_state.update(config=builder._builder_config.name, version=str(builder.version))
    if file_format:
        builder.info.set_file_format(file_format, override=True)
    return builder


def set_root(builder: Any, root: Path) -> None:
    """Let a builder that writes elsewhere find the other datasets of the user's data_dir."""
    builder._data_dir_root = str(root)


class Checksums(NamedTuple):
    """The checksums that a builder class finds beside its source file, which the build process may not know."""

    url_infos: Any
    file: Any
    folders: list[Any]


def checksums_of(cls: Any) -> Checksums:
    return Checksums(cls.url_infos, cls._checksums_path, list(_checksum_folders()))


def set_checksums(cls: Any, checksums: Checksums) -> None:
    cls.url_infos = checksums.url_infos
    cls._checksums_path = checksums.file
    _checksum_folders()[:] = checksums.folders


def _checksum_folders() -> list[Any]:
    module = core("download.checksums")
    if hasattr(module, "_CHECKSUM_DIRS"):
        return module._CHECKSUM_DIRS
    return module._CUSTOM_CHECKSUM_DIRS


def make_lazy_modules_picklable() -> None:
    """Builders such as c4 and nsynth hand Beam functions that use TFDS's lazy `tf`, which cannot pickle itself."""

    def reduce(lazy_module: Any) -> Any:
        return importlib.import_module("pkgutil").resolve_name, (lazy_module.module_name,)

    copyreg.pickle(_lazy_module_class(), reduce)


def _lazy_module_class() -> Any:
    return type(core("utils.lazy_imports_utils").tensorflow)


@contextlib.contextmanager
def allowing_redefined_builders() -> Iterator[None]:
    """Let unpickling register a builder's name a second time, as TFDS lets a notebook."""
    with Patches().replace(core("utils.py_utils"), is_notebook=lambda: True):
        yield


def stable_state(value: Any) -> Any:
    """What a TFDS object holds apart from the folders of this run, or None for any other value.

    Stored fingerprints are made of these results, so their form must stay.
    """
    classes = type(value).__mro__
    if core("download.download_manager").DownloadManager in classes:
        return "download manager"
    if core("dataset_info").DatasetInfo in classes:
        features = value.features
        if features:
            features = features.to_proto().SerializeToString(deterministic=True)
        return features, value.metadata, value.disable_shuffling, value.file_format
    if core("dataset_builder").DatasetBuilder in classes:
        attributes = {name: field for name, field in vars(value).items() if name not in _FOLDER_ATTRIBUTES}
        return type(value), attributes
    if type(value) is _lazy_module_class():
        return value.module_name
    return None


# Reading a dataset's folder


def forget_listings(path: Path) -> None:
    """Make the next look at a bucket see what others have written. Only etils's fsspec backend caches listings."""
    if is_remote(path) and hasattr(path._backend, "fs"):
        path._backend.fs(path).invalidate_cache()


def reload_info(builder: Any) -> None:
    builder.info.as_proto.ClearField("file_format")  # Or the constructor's default would hide the stored format.
    builder.info.read_from_directory(builder.data_dir)
    builder.info.set_file_format(None)


def parse_info(document: Any) -> Any:
    """The parsed JSON of a dataset_info.json as a DatasetInfo proto, or None if it is not valid."""
    from google.protobuf import json_format

    try:
        proto = core("proto").dataset_info_pb2.DatasetInfo()
        return json_format.ParseDict(dict(document), proto, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, ValueError):
        return None


def stored_format(info: Any) -> str:
    """The file format in a DatasetInfo proto. Old releases of TFDS recorded none, and wrote only TFRecord."""
    return info.file_format or TFRECORD


def splits(info: Any, folder: Path) -> list[Any]:
    """The SplitInfo of each split in a DatasetInfo proto."""
    template = core("naming").ShardedFileTemplate(
        data_dir=folder, dataset_name=info.name, filetype_suffix=stored_format(info)
    )
    return list(core("splits").SplitDict.from_proto(info.splits, template).values())


# Downloads and archives


def download_error_class() -> Any:
    return importlib.import_module("tensorflow_datasets").download.DownloadError


def is_checksum_error(error: Exception) -> bool:
    return isinstance(error, core("download.download_manager").NonMatchingChecksumError)


def url_filename(url: str) -> str:
    name = posixpath.basename(urllib.parse.urlparse(url).path)
    return name.replace("%2F", "_") or "unknown_name"


def response_filename(response: Any) -> str:
    return core("download.downloader")._get_filename(response)


def needs_tfds_opener(url: str) -> bool:
    """TFDS knows how to open FTP, and how to get past Google Drive's confirmation page."""
    return url.startswith("ftp") or core("download.downloader")._DRIVE_URL.match(url) is not None


def open_url(url: str, verify: bool) -> Any:
    return core("download.downloader")._open_url(url, verify=verify)


def cached_name(url: str, checksum: str | None = None) -> str:
    """The name of a download in TFDS's cache. Without a checksum, TFDS hashes the URL."""
    checksum = checksum or hashlib.sha256(url.encode()).hexdigest()
    return core("download.resource").get_dl_fname(url, checksum)


def evict(download: Path) -> None:
    """Remove a file from TFDS's cache of downloads."""
    tfds_paths.remove_file(download)
    tfds_paths.remove_file(download.parent / f"{download.name}.INFO")


def archive_members(archive: Any, method: Any) -> Iterator[tuple[str, Any]]:
    """The name and the content of each file in an open archive, but for files that would land outside its folder."""
    return core("download.extractor").iter_archive(archive, method)

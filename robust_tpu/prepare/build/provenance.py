"""Decides whether a file that is already here, in the cache or in the manual folder, may stand for a URL."""

from __future__ import annotations

import threading
import uuid
from typing import Any

from ...base.meter import Meter
from ...base.storage import is_remote
from ...errors import PrepareError
from .. import tfds_paths
from ..folders import BuildFolders
from ..tfds_paths import Path
from .transfer import current_etag


class Freshness:
    """Decides, for one build, whether each cached download that has no checksum still matches its source.

    Stock TFDS caches downloads per data_dir, so a new data_dir gets new downloads. Scratch outlives a data_dir, so each
    download is stamped with its source and with a token of the data_dir that it was fetched for.
    """

    def __init__(self, folders: BuildFolders, offline: bool, meter: Meter) -> None:
        self._folders = folders
        self._offline = offline
        self._meter = meter
        self._verdicts: dict[str, bool] = {}
        self._data_dir_stamp = folders.stamps / f"data_dir.{tfds_paths.hashed_name(folders.data_dir)}"
        self._token = self._read_or_make_token()

    def is_fresh(self, url: str) -> bool:
        if url not in self._verdicts:
            self._verdicts[url] = self._check(url)
            self._meter.touch()
        return self._verdicts[url]

    def record_fetch(self, url: str, source_file: str | None, validator: str | None) -> None:
        """Record that `url` was just copied from a file with a signature, or else downloaded with an ETag."""
        self._verdicts[url] = True
        tfds_paths.write_stamp(self._stamp_of(url), token=self._token, file=source_file, validator=validator)

    def record_publication(self) -> None:
        tfds_paths.write_stamp(self._data_dir_stamp, token=self._token, dataset=str(self._folders.destination))

    def _read_or_make_token(self) -> str:
        """A data_dir that has lost the last dataset that we put there counts as new, and gets a new token."""
        stamp = tfds_paths.read_stamp(self._data_dir_stamp)
        if stamp:
            last_dataset = stamp["dataset"]
            if not last_dataset or tfds_paths.list_names(tfds_paths.path(last_dataset)):
                return stamp["token"]
        token = uuid.uuid4().hex
        tfds_paths.write_stamp(self._data_dir_stamp, token=token, dataset=None)
        return token

    def _stamp_of(self, url: str) -> Path:
        return self._folders.stamps / tfds_paths.hashed_name(url)

    def _check(self, url: str) -> bool:
        if self._folders.is_cache_shared:  # Such a cache is in its data_dir, as stock TFDS's is.
            return True
        stamp = tfds_paths.read_stamp(self._stamp_of(url))
        source = stamp.get("file") or url
        if self._offline and is_remote(source):
            return True
        if stamp.get("file"):
            return self._is_copy_fresh(url, stamp)
        if self._is_for_this_data_dir(stamp):
            return True
        etag = stamp.get("validator")
        return bool(etag) and etag == current_etag(url)

    def _is_copy_fresh(self, url: str, stamp: dict[str, Any]) -> bool:
        source_file = stamp["file"]
        signature = tfds_paths.signature(tfds_paths.path(source_file))
        if signature is None:  # The source is gone.
            return self._is_for_this_data_dir(stamp)
        if signature != stamp["validator"]:
            return False
        is_manual_copy = url not in (source_file, f"file://{source_file}")
        return not is_manual_copy or self._is_for_this_data_dir(stamp)  # A manual copy belongs to its data_dir.

    def _is_for_this_data_dir(self, stamp: dict[str, Any]) -> bool:
        return stamp.get("token") == self._token


class ManualFiles:
    """Finds the user's own copy of a file that cannot be downloaded. `find` is called from many threads.

    All datasets share the manual folder, and many have a `train.csv`. So each URL has a subfolder of its own. A file
    that lies directly in the manual folder stands for a URL only if its checksum says so, if we asked for it there, or
    if the user named the folder and no other URL has the file's name.
    """

    def __init__(self, folders: BuildFolders, user_named_folder: bool) -> None:
        self._folders = folders
        self._user_named_folder = user_named_folder
        self._lock = threading.Lock()

    def find(self, url: str, name: str, has_checksum: bool) -> Path:
        """The copy of `url`. If there is none, raises a PrepareError that says where to put one."""
        subfolder = f"{self._folders.scratch.name}.{tfds_paths.hashed_name(url, 8)}"
        own_path = self._folders.manual / subfolder / name
        if own_path.exists():
            return own_path

        common_path = self._folders.manual / name
        owner_stamp = self._folders.manual_owners / tfds_paths.hashed_name(common_path)
        with self._lock:
            owner = tfds_paths.read_stamp(owner_stamp).get("url")
            exists = common_path.exists()
            if exists and has_checksum:
                return common_path
            is_free = owner is None and (self._user_named_folder or not exists)
            if owner == url or is_free:
                tfds_paths.write_stamp(owner_stamp, url=url)
                if exists:
                    return common_path
                if not is_remote(common_path):  # Other machines that share a bucket cannot see the stamp.
                    raise PrepareError(_ask_for_file(common_path))

        if not exists:
            raise PrepareError(_ask_for_file(own_path))
        if owner:
            raise PrepareError(f"{common_path} cannot stand for both it and {owner}. {_ask_for_file(own_path)}")
        raise PrepareError(f"{common_path} has its name, but may belong to another dataset. {_ask_for_file(own_path)}")


def _ask_for_file(path: Path) -> str:
    return f"If you have the right file, put it at {path} and run again."

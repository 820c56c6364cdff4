"""Decides whether a cached download that has no checksum still matches its source.

Stock TFDS caches downloads per data_dir, so a new data_dir gets new downloads. Scratch outlives a data_dir, so each
download is stamped with its source and with the data_dir that it was fetched for.
"""

from __future__ import annotations

import uuid

from ...base.meter import Meter
from ...base.storage import is_remote
from .. import files, stamps
from ..places import Places
from .transfer import current_etag


class Freshness:
    """The stamps of one dataset's downloads, for one build."""

    def __init__(self, places: Places, offline: bool, meter: Meter) -> None:
        self._places, self._offline, self._meter = places, offline, meter
        self._verdicts: dict[str, bool] = {}
        self._data_dir_file = places.stamps / f"data_dir.{stamps.digest(places.root)}"
        self._token = self._data_dir_token()

    def is_fresh(self, url: str) -> bool:
        if url not in self._verdicts:
            self._verdicts[url] = self._places.is_shared or self._check(url)  # A shared cache is in its data_dir.
            self._meter.touch()
        return self._verdicts[url]

    def fetched(self, url: str, file: str | None, validator: str | None) -> None:
        """Record that `url` was just copied from `file`, or else downloaded. `validator` is a signature or an ETag."""
        self._verdicts[url] = True
        stamps.write(self._places.stamps / stamps.digest(url), token=self._token, file=file, validator=validator)

    def published(self) -> None:
        stamps.write(self._data_dir_file, token=self._token, dataset=str(self._places.destination))

    def _data_dir_token(self) -> str:
        """Identifies the data_dir. One that has lost the last dataset that we put there counts as new."""
        stamp = stamps.read(self._data_dir_file)
        if not stamp or (stamp["dataset"] and not files.names(files.path(stamp["dataset"]))):
            stamp = {"token": uuid.uuid4().hex, "dataset": None}
            stamps.write(self._data_dir_file, **stamp)
        return stamp["token"]

    def _check(self, url: str) -> bool:
        stamp = stamps.read(self._places.stamps / stamps.digest(url))
        file, same_data_dir = stamp.get("file"), stamp.get("token") == self._token
        if self._offline and is_remote(file or url) and not (file or url).startswith("file://"):
            return True
        if file:
            signature = stamps.signature(files.path(file))
            is_source = url in (file, f"file://{file}")  # Otherwise a manual copy, which belongs to its data_dir.
            return (
                same_data_dir if signature is None else signature == stamp["validator"] and (is_source or same_data_dir)
            )
        return same_data_dir or bool(stamp.get("validator") and stamp["validator"] == current_etag(url))

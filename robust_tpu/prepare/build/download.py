"""Gets each file that a builder asks for, and lets only a right file into the cache."""

from __future__ import annotations

import hashlib
import math
import re
import threading
import time
from typing import NamedTuple, NoReturn

from ...base.failures import transient
from ...base.meter import Meter
from ...base.storage import is_remote
from ...errors import PrepareError
from ...units import format_seconds
from .. import resources, tfds_internals, tfds_paths
from ..folders import BuildFolders
from ..options import PrepareOptions
from ..tfds_paths import Path
from .provenance import Freshness, ManualFiles
from .transfer import PermanentFault, RetriesExhausted, Transfer, TransientFault

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_MOST_DOUBLINGS = 16
_SHORTEST_TIMEOUT = 30.0
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype html|html|head)\b", re.I)
_TEXT_FILE = re.compile(r"\.([ct]sv|txt)$", re.I)  # These may rightly begin with markup.
_DATA_FILE = re.compile(r"\.(7z|bin|bz2|gz|h5|jpe?g|jsonl?|mat|np[yz]|parquet|png|rar|tar|tgz|xz|zip|zst)$", re.I)


class Content(NamedTuple):
    """What a file holds, or should hold."""

    size: int
    checksum: str  # SHA-256
    filename: str | None

    def has_same_bytes(self, other: Content) -> bool:
        return self.size == other.size and self.checksum == other.checksum


class Fetched(NamedTuple):
    file: Path
    content: Content


class _Request(NamedTuple):
    """One file that is being fetched."""

    transfer: Transfer
    expected: Content | None
    verify: bool  # Whether to check the server's certificate.


class Downloads:
    """The downloads of one build. `fetch` is called from many threads."""

    def __init__(self, folders: BuildFolders, options: PrepareOptions, meter: Meter) -> None:
        self._folders = folders
        self._options = options
        self._meter = meter
        self._progress = _DownloadProgress(meter)
        self._bytes_hashed = meter.count("checksum", "bytes", total=0)
        self._manual_files = ManualFiles(folders, user_named_folder=options.manual_dir is not None)
        self.freshness = Freshness(folders, options.offline, meter)
        self.unverified: dict[str, Path] = {}  # The cached file of each URL in use that has no checksum.
        self._unverified_urls: dict[str, str] = {}  # The URLs without a checksum, by their names in the cache.
        self._url_locks: dict[str, threading.Lock] = {}

    def revalidate(self, urls: list[str]) -> None:
        """Find out which of these URLs, which have no checksum, may be taken from the cache."""
        for url in urls:
            self._unverified_urls[tfds_internals.cached_name(url)] = url
        tfds_paths.in_parallel(self.freshness.is_fresh, list(set(urls)))

    def decide_reuse(self, file: Path, is_cached: bool) -> bool:
        """Whether TFDS may take `file` from its cache. A file that has no checksum is added to `unverified`."""
        url = self._unverified_urls.get(file.name)
        if url is None:
            return is_cached
        is_usable = is_cached and self.freshness.is_fresh(url)
        if is_usable or url not in self.unverified:  # TFDS looks first where it would download to.
            self.unverified[url] = file
        return is_usable

    def add_to_total(self, url: str, expected: Content | None) -> None:
        """Count a file towards the total before its turn comes."""
        size = expected.size if expected else None
        self._progress.update(url, received=0, size=size)

    def fetch(self, url: str, folder: Path, expected: Content | None, verify: bool = True) -> Fetched:
        """Put the file in `folder`, or raise PrepareError."""
        with self._url_locks.setdefault(url, threading.Lock()):  # A builder may ask for one URL twice at once.
            request = _Request(self._open_transfer(url, expected), expected, verify)
            try:
                content = self._from_stock_cache(request) or self._from_source(request)
            except PermanentFault as fault:
                content = self._from_manual_dir(request, fault)
            return Fetched(self._store(request, folder), content)

    def checksum(self, file: Path) -> Content:
        size = file.stat().length
        digest = hashlib.sha256()
        with self._meter.lock:
            self._bytes_hashed.total = (self._bytes_hashed.total or 0) + size
        with self._bytes_hashed, file.open("rb") as reader:
            tfds_paths.copy_stream(reader, digest.update, self._bytes_hashed)
        return Content(size, digest.hexdigest(), file.name)

    def _open_transfer(self, url: str, expected: Content | None) -> Transfer:
        def count_bytes(transfer: Transfer) -> None:
            size = expected.size if expected else transfer.total
            self._progress.update(url, received=transfer.size, size=size)

        def on_change(transfer: Transfer) -> None:
            count_bytes(transfer)
            if transfer.size == 0:
                self._require_space(transfer)

        transfer = Transfer(url, self._folders.partial, on_change)
        transfer.restore(has_checksum=expected is not None)
        count_bytes(transfer)
        return transfer

    def _require_space(self, transfer: Transfer) -> None:
        free = resources.free_space(self._folders.partial)
        if self._options.check_space and (transfer.total or 0) > free:
            need = f"{transfer.url} is {resources.format_size(transfer.total)}"
            raise resources.no_space_error(self._folders.scratch, need, free)

    def _store(self, request: _Request, folder: Path) -> Path:
        """Move a finished file into `folder`. A file that has no checksum is stamped with its source."""
        transfer = request.transfer
        target = folder / transfer.filename
        not_shown = self._meter.count("download", "bytes")  # These bytes are progress, but were counted already.
        with self._progress.count:
            tfds_paths.move_or_copy(tfds_paths.path(transfer.file), target, not_shown)
        transfer.discard()
        if request.expected is None:
            self._evict_if_stale(transfer.url)
            self.freshness.record_fetch(transfer.url, transfer.source_file, transfer.source_version)
        return target

    def _evict_if_stale(self, url: str) -> None:
        """If the build is killed before TFDS replaces the old file, the new stamp must not vouch for that file."""
        if url in self.unverified and not self.freshness.is_fresh(url):
            tfds_internals.evict(self.unverified[url])

    # The places that a file can come from

    def _from_stock_cache(self, request: _Request) -> Content | None:
        """Avoid downloading a file that stock TFDS has already fetched to a local data_dir."""
        transfer, expected, _ = request
        stock_cache = self._folders.stock_downloads
        if expected is None or is_remote(stock_cache):
            return None
        name = tfds_internals.cached_name(transfer.url, expected.checksum)
        dataset = self._folders.scratch.name
        for file in (stock_cache / dataset / name, stock_cache / name):
            if file.exists() and self.checksum(file).has_same_bytes(expected):
                transfer.filename = expected.filename or transfer.filename
                with self._progress.count:
                    transfer.copy(file)
                return expected._replace(filename=transfer.filename)
        return None

    def _from_source(self, request: _Request) -> Content:
        url = request.transfer.url
        if self._options.offline and is_remote(url):
            raise PermanentFault("is not in the cache, and offline=True forbids a download")
        if url.startswith(("http://", "https://", "ftp://")):
            return self._from_server(request)
        with tfds_paths.ignore_missing():
            return self._from_file(request, tfds_paths.path(re.sub("^file://", "", url)))
        raise PermanentFault("is gone (no such file)")

    def _from_file(self, request: _Request, file: Path) -> Content:
        with self._progress.count:
            request.transfer.copy(file)
        try:
            return self._checked_content(request)
        except TransientFault as fault:
            request.transfer.discard()
            raise PermanentFault(f"is {fault}") from None

    def _from_manual_dir(self, request: _Request, fault: PermanentFault) -> Content:
        """Fall back on the user's copy. TFDS itself does so only for a file whose checksum it knows."""
        transfer, expected, _ = request
        url = transfer.url
        name = tfds_internals.url_filename(url)
        if expected and expected.filename:
            name = expected.filename
        try:
            file = self._manual_files.find(url, name, has_checksum=expected is not None)
        except PrepareError as advice:
            error = PrepareError(f"{url} {fault}.\n{advice}")
            if isinstance(fault, RetriesExhausted):
                raise transient(error) from None
            raise error from None

        self._meter.note(f"{url} {fault}; using {file}")
        transfer.filename = name
        try:
            return self._from_file(request, file)
        except PermanentFault as fault_of_copy:
            raise PrepareError(f"{file}, your copy of {url}, {fault_of_copy}.") from None

    def _from_server(self, request: _Request) -> Content:
        """Download with retries. Give up after `retries` more attempts in a row that get no further than any before."""
        transfer = request.transfer
        attempts = 0
        failures_in_a_row = 0
        furthest = transfer.size
        while True:
            attempts += 1
            try:
                with self._progress.count:
                    transfer.attempt(self._socket_timeout(), request.verify)
                return self._checked_content(request)
            except TransientFault as fault:
                if transfer.resumed and transfer.size > furthest:
                    failures_in_a_row = 0
                failures_in_a_row += 1
                furthest = max(furthest, transfer.size)
                if failures_in_a_row > self._options.retries:
                    _give_up(transfer, fault, attempts)
                self._pause_before_retry(transfer.url, fault, failures_in_a_row)

    def _socket_timeout(self) -> float | None:
        if self._options.stall_timeout == math.inf:
            return None
        return max(self._options.stall_timeout / 4, _SHORTEST_TIMEOUT)

    def _pause_before_retry(self, url: str, fault: TransientFault, failures: int) -> None:
        doublings = min(failures - 1, _MOST_DOUBLINGS)
        backoff = min(_FIRST_PAUSE * 2**doublings, _LONGEST_PAUSE)
        pause = max(backoff, fault.pause)
        with self._progress.count:
            self._meter.extend_deadline(pause)
            self._meter.note(f"{url}: {fault}; retry {failures} of {self._options.retries} in {format_seconds(pause)}")
            time.sleep(pause)

    def _checked_content(self, request: _Request) -> Content:
        """The content of a finished transfer. If that is wrong, raises a fault, and discards what cannot be resumed."""
        transfer, expected, _ = request
        file = tfds_paths.path(transfer.file)
        content = self.checksum(file)._replace(filename=transfer.filename)
        if expected and content.has_same_bytes(expected):
            return content
        if is_web_page(file) and _must_not_be_web_page(transfer, expected):
            transfer.discard()
            raise PermanentFault("is a web page, not the file: perhaps a login, a quota notice or a proxy's error")
        if expected is None:
            return content
        if content.size < expected.size:
            raise TransientFault(
                f"truncated at {content.size:,} of {expected.size:,} bytes, or replaced by a smaller file"
            )
        was_resumed = transfer.resumed
        transfer.discard()
        if was_resumed:
            raise TransientFault("the resumed parts do not fit together")
        raise PermanentFault(
            f"has changed upstream: expected {expected.size:,} bytes with SHA-256 {expected.checksum}, "
            f"got {content.size:,} bytes with {content.checksum}. A newer TFDS may know the new file"
        )


class _FileProgress(NamedTuple):
    received: int
    size: int | None


class _DownloadProgress:
    """Adds up the bytes of all downloads in `count`. It has a total only while the size of every file is known."""

    def __init__(self, meter: Meter) -> None:
        self.count = meter.count("download", "bytes")
        self._lock = threading.Lock()
        self._by_url: dict[str, _FileProgress] = {}
        self._sum_of_known_sizes = 0
        self._urls_of_unknown_size: set[str] = set()

    def update(self, url: str, received: int, size: int | None) -> None:
        with self._lock:
            before = self._by_url.get(url, _FileProgress(received=0, size=0))
            self._by_url[url] = _FileProgress(received, size)
            self._sum_of_known_sizes += (size or 0) - (before.size or 0)
            if size is None:
                self._urls_of_unknown_size.add(url)
            else:
                self._urls_of_unknown_size.discard(url)
            self.count.total = None if self._urls_of_unknown_size else self._sum_of_known_sizes
            self.count.add(received - before.received)


def _give_up(transfer: Transfer, fault: TransientFault, attempts: int) -> NoReturn:
    can_resume_later = transfer.total is not None and transfer.size < transfer.total
    if not can_resume_later:
        transfer.discard()
    times = "1 time" if attempts == 1 else f"{attempts} times"
    raise RetriesExhausted(f"failed {times}: {fault}") from None


def is_web_page(file: Path) -> bool:
    with file.open("rb") as reader:
        return _WEB_PAGE.match(reader.read(1024)) is not None


def _must_not_be_web_page(transfer: Transfer, expected: Content | None) -> bool:
    """Whether the file's name says that a web page is not what the builder asked for."""
    if expected:
        return not re.search(r"\.html?$", expected.filename or "")
    names = [tfds_internals.url_filename(transfer.url), transfer.filename]
    if any(_DATA_FILE.search(name) for name in names):
        return True
    is_served_as_page = transfer.source_file is None and transfer.content_type.lower().startswith("text/html")
    return is_served_as_page and any(_TEXT_FILE.search(name) for name in names)

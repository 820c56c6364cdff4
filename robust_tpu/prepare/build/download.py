"""Gets each file that a builder asks for, and lets only a right one into the cache."""

from __future__ import annotations

import hashlib
import re
import threading
import time
from typing import NoReturn

from ...base.failures import transient
from ...base.meter import Meter
from ...base.storage import is_remote
from ...errors import PrepareError
from ...units import format_seconds
from .. import files, resources, tfds_internals
from ..files import Path
from ..options import PrepareOptions
from ..places import Places
from ..tfds_internals import Content
from .freshness import Freshness
from .manual import ManualFiles
from .transfer import PermanentFault, RetriesExhausted, Transfer, TransientFault

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_SHORTEST_TIMEOUT = 30.0
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype html|html|head)\b", re.I)
_TEXT_FILE = re.compile(r"\.([ct]sv|txt)$", re.I)  # These may begin with markup.
_DATA_FILE = re.compile(r"\.(7z|bin|bz2|gz|h5|jpe?g|jsonl?|mat|np[yz]|parquet|png|rar|tar|tgz|xz|zip|zst)$", re.I)


class Downloads:
    """The downloads of one build. `fetch` is called from many threads."""

    def __init__(self, places: Places, options: PrepareOptions, meter: Meter) -> None:
        self._places, self._options, self._meter = places, options, meter
        self._bytes = meter.count("download", "bytes")
        self._hashed = meter.count("checksum", "bytes", total=0)
        self._sizes: dict[str, tuple[int, int | None]] = {}  # What has come of each URL, and its size.
        self._known_total = self._unknown_sizes = 0
        self._manual = ManualFiles(places, is_named=options.manual_dir is not None)
        self.freshness = Freshness(places, options.offline, meter)
        self.unverified: dict[str, Path] = {}  # The cached file of each URL in use that has no checksum.
        self._urls: dict[str, str] = {}  # Those URLs, by the names of their files.
        self._lock = threading.Lock()
        self._url_locks: dict[str, threading.Lock] = {}

    def revalidate(self, urls: list[str]) -> None:
        """Find out which of these URLs, which have no checksum, may be taken from the cache."""
        self._urls.update({tfds_internals.cached_name(url): url for url in urls})
        files.in_parallel(self.freshness.is_fresh, list(set(urls)))

    def may_reuse(self, file: Path, is_cached: bool) -> bool:
        url = self._urls.get(file.name)
        if url is None:
            return is_cached
        is_usable = is_cached and self.freshness.is_fresh(url)
        if is_usable or url not in self.unverified:  # TFDS looks first where it would download to.
            self.unverified[url] = file
        return is_usable

    def expect(self, url: str, expected: Content | None) -> None:
        """Count a file towards the total before its turn comes."""
        self._account(url, 0, expected.size if expected else None)

    def fetch(self, url: str, folder: Path, expected: Content | None, verify: bool = True) -> tuple[Path, Content]:
        """Put the file in `folder`, or raise PrepareError."""
        with self._url_locks.setdefault(url, threading.Lock()):  # A builder may ask for one URL twice at once.
            return self._fetch(url, folder, expected, verify)

    def _fetch(self, url: str, folder: Path, expected: Content | None, verify: bool) -> tuple[Path, Content]:
        def on_change(transfer: Transfer) -> None:
            self._account(url, transfer.size, expected.size if expected else transfer.total)
            if transfer.size == 0:
                self._check_space(transfer)

        transfer = Transfer(url, self._places.partial, on_change)
        transfer.restore(has_checksum=expected is not None)
        self._account(url, transfer.size, expected.size if expected else transfer.total)
        try:
            content = self._from_stock_cache(transfer, expected) or self._from_source(transfer, expected, verify)
        except PermanentFault as fault:
            content = self._from_manual_dir(transfer, expected, fault)
        target = folder / transfer.filename
        with self._bytes:
            files.send(files.path(transfer.file), target, self._meter.count("download", "bytes"))
        transfer.discard()
        if expected is None:
            self._evict_stale(url)
            self.freshness.fetched(url, transfer.source_file, transfer.identity)
        return target, content

    def _evict_stale(self, url: str) -> None:
        """If the build is killed before TFDS replaces the old file, that must not be mistaken for the new one."""
        if url in self.unverified and not self.freshness.is_fresh(url):
            tfds_internals.evict(self.unverified[url])

    def checksum(self, file: Path) -> Content:
        size, digest = file.stat().length, hashlib.sha256()
        with self._lock:
            self._hashed.total = (self._hashed.total or 0) + size
        with self._hashed, file.open("rb") as reader:
            files.pump(reader, digest.update, self._hashed)
        return Content(size, digest.hexdigest(), file.name)

    def _from_stock_cache(self, transfer: Transfer, expected: Content | None) -> Content | None:
        """Avoid downloading a file that stock TFDS has already fetched to a local data_dir."""
        stock = self._places.stock_downloads
        if expected is None or is_remote(stock):
            return None
        name = tfds_internals.cached_name(transfer.url, expected.checksum)
        for file in (stock / self._places.scratch.name / name, stock / name):
            if file.exists() and self.checksum(file)[:2] == expected[:2]:
                transfer.filename = expected.filename or transfer.filename
                with self._bytes:
                    transfer.copy(file)
                return expected._replace(filename=transfer.filename)
        return None

    def _from_source(self, transfer: Transfer, expected: Content | None, verify: bool) -> Content:
        url = transfer.url
        if self._options.offline and is_remote(url):
            raise PermanentFault("is not in the cache, and offline=True forbids a download")
        if url.startswith(("http://", "https://", "ftp://")):
            return self._with_retries(transfer, expected, verify)
        with files.if_present():
            return self._from_file(transfer, files.path(re.sub("^file://", "", url)), expected)
        raise PermanentFault("is gone (no such file)")

    def _from_file(self, transfer: Transfer, file: Path, expected: Content | None) -> Content:
        with self._bytes:
            transfer.copy(file)
        try:
            return self._judge(transfer, expected)
        except TransientFault as fault:
            transfer.discard()
            raise PermanentFault(f"is {fault}") from None

    def _with_retries(self, transfer: Transfer, expected: Content | None, verify: bool) -> Content:
        """Give up after `retries` more attempts in a row that get no further than any before."""
        timeout = max(self._options.stall_timeout / 4, _SHORTEST_TIMEOUT)
        attempts, failures, furthest = 0, 0, transfer.size
        while True:
            attempts += 1
            try:
                with self._bytes:
                    transfer.attempt(None if timeout == float("inf") else timeout, verify)
                return self._judge(transfer, expected)
            except TransientFault as fault:
                failures = 1 if transfer.resumed and transfer.size > furthest else failures + 1
                furthest = max(furthest, transfer.size)
                if failures > self._options.retries:
                    self._give_up(transfer, fault, attempts)
                self._pause(transfer.url, fault, failures)

    def _give_up(self, transfer: Transfer, fault: TransientFault, attempts: int) -> NoReturn:
        if transfer.total is None or transfer.size >= transfer.total:  # There is nothing to resume.
            transfer.discard()
        raise RetriesExhausted(f"failed {attempts} time{'s' * (attempts > 1)}: {fault}") from None

    def _pause(self, url: str, fault: TransientFault, failures: int) -> None:
        pause = max(min(_FIRST_PAUSE * 2 ** min(failures - 1, 16), _LONGEST_PAUSE), fault.pause)
        with self._bytes:
            self._meter.extend_deadline(pause)
            self._meter.note(f"{url}: {fault}; retry {failures} of {self._options.retries} in {format_seconds(pause)}")
            time.sleep(pause)

    def _judge(self, transfer: Transfer, expected: Content | None) -> Content:
        """The content of a finished transfer if it is right, or else a fault that says how it is wrong."""
        file = files.path(transfer.file)
        content = self.checksum(file)._replace(filename=transfer.filename)
        if expected and content[:2] == expected[:2]:
            return content
        if is_web_page(file) and _wants_no_web_page(transfer, expected):
            transfer.discard()
            raise PermanentFault("is a web page, not the file: perhaps a login, a quota notice or a proxy's error")
        if expected is None:
            return content
        if content.size < expected.size:
            raise TransientFault(
                f"truncated at {content.size:,} of {expected.size:,} bytes, or replaced by a smaller file"
            )
        resumed = transfer.resumed
        transfer.discard()
        if resumed:
            raise TransientFault("the resumed parts do not fit together")
        raise PermanentFault(
            f"has changed upstream: expected {expected.size:,} bytes with SHA-256 {expected.checksum}, "
            f"got {content.size:,} bytes with {content.checksum}. A newer TFDS may know the new file"
        )

    def _from_manual_dir(self, transfer: Transfer, expected: Content | None, fault: PermanentFault) -> Content:
        """TFDS itself takes a user's copy only of a file whose checksum it knows."""
        url, name = transfer.url, (expected and expected.filename) or tfds_internals.url_filename(transfer.url)
        try:
            file = self._manual.find(url, name, has_checksum=expected is not None)
        except PrepareError as advice:
            error = PrepareError(f"{url} {fault}.\n{advice}")
            raise (transient(error) if isinstance(fault, RetriesExhausted) else error) from None
        self._meter.note(f"{url} {fault}; using {file}")
        transfer.filename = name
        try:
            return self._from_file(transfer, file, expected)
        except PermanentFault as wrong:
            raise PrepareError(f"{file}, your copy of {url}, {wrong}.") from None

    def _check_space(self, transfer: Transfer) -> None:
        free = resources.free_space(self._places.partial)
        if self._options.check_space and (transfer.total or 0) > free:
            raise PrepareError(
                f"Not enough disk space in {self._places.scratch}: {transfer.url} is "
                f"{resources.format_size(transfer.total)}, and {resources.format_size(free)} is free. "
                "Free some, or pass another scratch_dir. Finished downloads are kept."
            )

    def _account(self, url: str, size: int, total: int | None) -> None:
        with self._lock:
            old_size, old_total = self._sizes.get(url, (0, 0))
            self._sizes[url] = size, total
            self._known_total += (total or 0) - (old_total or 0)
            self._unknown_sizes += (total is None) - (old_total is None)
            self._bytes.total = None if self._unknown_sizes else self._known_total
            self._bytes.add(size - old_size)


def _wants_no_web_page(transfer: Transfer, expected: Content | None) -> bool:
    if expected:
        return not re.search(r"\.html?$", expected.filename or "")
    names = [tfds_internals.url_filename(transfer.url), transfer.filename]
    is_served_as_page = transfer.source_file is None and transfer.content_type.lower().startswith("text/html")
    return any(_DATA_FILE.search(name) or (is_served_as_page and _TEXT_FILE.search(name)) for name in names)


def is_web_page(file: Path) -> bool:
    with file.open("rb") as reader:
        return _WEB_PAGE.match(reader.read(1024)) is not None

"""One attempt at one URL, resuming where an earlier attempt or run stopped."""

from __future__ import annotations

import contextlib
import email.utils
import http.client
import json
import os
import re
import time
import urllib.error
from http import HTTPStatus
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import requests
import urllib3

from ...base.failures import TRANSIENT_STATUSES
from ...base.storage import write_bytes
from .. import tfds_internals, tfds_paths

FORMAT_VERSION = 1
_LONGEST_PAUSE = 300.0
_HEAD_TIMEOUT = 10.0
_SMALL_CHUNK_BYTES = 2**14
_UNCOMPRESSED = {"Accept-Encoding": "identity"}
_REFUSAL = re.compile(r"CERTIFICATE_VERIFY_FAILED|\b550\b")  # 550 is FTP's 404.


class TransientFault(Exception):
    """A failure that a retry may fix. The server may have asked for a `pause` of some seconds."""

    def __init__(self, text: str, pause: float = 0.0) -> None:
        super().__init__(text)
        self.pause = pause


class PermanentFault(Exception):
    """A failure that no retry can fix. Its text continues a sentence that begins with the URL."""


class RetriesExhausted(PermanentFault):
    """Transient faults, for longer than this run waits."""


class Transfer:
    """A download in progress: a file in `folder`, beside a state file that records what the server said about it.

    `on_change` is called whenever `size` or `total` changes.
    """

    def __init__(self, url: str, folder: tfds_paths.Path, on_change: Callable[[Transfer], None]) -> None:
        self.url = url
        self.file = Path(folder, tfds_paths.hashed_name(url))
        self.filename = tfds_internals.url_filename(url)
        self.size = 0  # The bytes so far.
        self.total: int | None = None
        self.resumed = False
        self.content_type = ""
        self.source_file: str | None = None  # Set if the content is copied from a file.
        self.source_version: str | None = None  # That file's signature, or else the download's ETag.
        self._validator: str | None = None  # The ETag or date by which the server can tell that the file is unchanged.
        self._state_file = self.file.with_suffix(".state")
        self._on_change = on_change

    def restore(self, has_checksum: bool) -> None:
        """Resume from an earlier run's bytes, if a change of the file since then would be noticed."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            state = json.loads(self._state_file.read_bytes())
            if state["version"] != FORMAT_VERSION:
                return
            total = state["total"]
            filename = state["filename"]
            validator = state["validator"]
            if validator or has_checksum:
                self.size = self.file.stat().st_size
                self.total = total
                self.filename = filename
                self._validator = validator

    def discard(self) -> None:
        self.size = 0
        self.total = None
        self.resumed = False
        tfds_paths.remove_file(self._state_file)
        tfds_paths.remove_file(self.file)

    def copy(self, source: tfds_paths.Path) -> None:
        """Take the content from a file on a disk or in a bucket."""
        self.source_version = tfds_paths.signature(source)
        self.source_file = os.fspath(source)
        self._start_over(total=source.stat().length, validator=None)
        with source.open("rb") as reader:
            self._append(tfds_paths.chunks_of(reader))

    def attempt(self, timeout: float | None, verify: bool) -> None:
        """Fetch the rest, or raise a TransientFault or a PermanentFault."""
        with _classifying_errors():
            if tfds_internals.needs_tfds_opener(self.url):
                self._fetch_with_tfds(verify)
            else:
                self._fetch_with_requests(timeout, verify)
        if self.total is not None and self.size < self.total:
            raise self._truncation()

    def _fetch_with_tfds(self, verify: bool) -> None:
        with tfds_internals.open_url(self.url, verify) as (response, chunks):
            self.filename = tfds_internals.response_filename(response)
            self.content_type = response.headers.get("Content-Type", "")
            self._start_over(total=_content_length(response.headers), validator=None)
            self._append(chunks)

    def _fetch_with_requests(self, timeout: float | None, verify: bool) -> None:
        headers = self._request_headers()
        with requests.get(self.url, headers=headers, stream=True, timeout=timeout, verify=verify) as response:
            self.source_version = _strong_etag(response.headers)
            self.content_type = response.headers.get("Content-Type", "")
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # We may have every byte already.
                self._resume(response)
                return
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                self._resume(response)
            else:
                _raise_for_status(response)
                self.filename = tfds_internals.response_filename(response)
                self._start_over(total=_content_length(response.headers), validator=_validator(response.headers))
            try:
                self._append(_body_chunks(response.raw))
            except urllib3.exceptions.ProtocolError:
                raise self._truncation() from None

    def _request_headers(self) -> dict[str, str]:
        headers = dict(_UNCOMPRESSED)
        if self.size and self.total is not None:
            headers["Range"] = f"bytes={self.size}-"
            if self._validator:
                headers["If-Range"] = self._validator
        return headers

    def _resume(self, response: Any) -> None:
        """Accept the answer to a range request if it continues the same file. Otherwise discard our bytes."""
        last_byte = (self.total or 0) - 1
        wanted_range = "*" if self.size == self.total else f"{self.size}-{last_byte}"
        is_wanted_range = response.headers.get("Content-Range") == f"bytes {wanted_range}/{self.total}"
        is_same_file = _validator(response.headers) in (None, self._validator)
        if not is_wanted_range or not is_same_file:
            self.discard()
            raise TransientFault("the server could not resume")
        self.resumed = True

    def _start_over(self, total: int | None, validator: str | None) -> None:
        self.discard()
        self.total = total
        self._validator = validator
        state = {"version": FORMAT_VERSION, "total": total, "validator": validator, "filename": self.filename}
        write_bytes(self._state_file, json.dumps(state).encode())
        self._on_change(self)

    def _append(self, chunks: Iterable[bytes]) -> None:
        with self.file.open("ab") as writer:
            for chunk in chunks:
                writer.write(chunk)
                writer.flush()
                self.size += len(chunk)
                self._on_change(self)

    def _truncation(self) -> TransientFault:
        if self.total is None:
            return TransientFault(f"truncated at {self.size:,} bytes")
        return TransientFault(f"truncated at {self.size:,} of {self.total:,} bytes")


def current_etag(url: str) -> str | None:
    """The strong ETag that a server now gives for `url`, if it answers."""
    try:
        response = requests.head(url, headers=_UNCOMPRESSED, timeout=_HEAD_TIMEOUT, allow_redirects=True)
    except requests.RequestException:
        return None
    if not response.ok:
        return None
    return _strong_etag(response.headers)


def _body_chunks(raw: Any) -> Iterator[bytes]:
    """Each piece of a body as it arrives, so that a trickle shows as progress."""
    if hasattr(raw, "read1"):
        return iter(lambda: raw.read1(tfds_paths.CHUNK_BYTES, decode_content=True), b"")
    return raw.stream(_SMALL_CHUNK_BYTES, decode_content=True)


def _content_length(headers: Any) -> int | None:
    """The file's size, if the headers give it. The length of a compressed body is not the file's size."""
    length = headers.get("Content-Length") or ""
    is_compressed = headers.get("Content-Encoding", "identity") != "identity"
    if is_compressed or not length.isdigit():
        return None
    return int(length)


def _strong_etag(headers: Any) -> str | None:
    etag = headers.get("ETag")
    if not etag or etag.startswith("W/"):
        return None
    return etag


def _validator(headers: Any) -> str | None:
    return _strong_etag(headers) or headers.get("Last-Modified")


def _raise_for_status(response: Any) -> None:
    status = f"HTTP {response.status_code} {response.reason}".strip()
    if response.status_code in TRANSIENT_STATUSES:
        raise TransientFault(status, _requested_pause(response.headers.get("Retry-After", "")))
    if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise PermanentFault(f"is gone ({status})")
    if response.status_code != HTTPStatus.OK:
        raise PermanentFault(f"was refused ({status})")


def _requested_pause(retry_after: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    date = email.utils.parsedate_tz(retry_after)
    seconds: float = 0
    if retry_after.isdigit():
        seconds = int(retry_after)
    elif date:
        seconds = email.utils.mktime_tz(date) - time.time()
    return min(max(seconds, 0), _LONGEST_PAUSE)


@contextlib.contextmanager
def _classifying_errors() -> Iterator[None]:
    """Turn the network's errors into transient and permanent faults. The disk's errors are left as they are."""
    try:
        yield
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise TransientFault("the server stopped answering") from None
    except (requests.ConnectionError, urllib3.exceptions.HTTPError, urllib.error.URLError) as error:
        reason = _root_cause(error)
        if _REFUSAL.search(reason):
            raise PermanentFault(f"was refused ({reason})") from None
        raise TransientFault(f"no connection ({reason})") from None
    except (requests.exceptions.ChunkedEncodingError, http.client.HTTPException, ConnectionError, EOFError) as error:
        raise TransientFault(f"truncated ({_root_cause(error)})") from None
    except (requests.RequestException, tfds_internals.download_error_class()) as error:
        raise PermanentFault(f"cannot be fetched ({error})") from None


def _root_cause(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    return str(error) or type(error).__name__

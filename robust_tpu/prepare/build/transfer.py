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
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator

import requests
import urllib3

from ...base.failures import TRANSIENT_STATUSES
from ...base.storage import write_bytes
from .. import files, stamps, tfds_internals

FORMAT_VERSION = 1
_LONGEST_PAUSE = 300.0
_HEAD_TIMEOUT = 10.0
_UNCOMPRESSED = {"Accept-Encoding": "identity"}


class TransientFault(Exception):
    """A failure that a retry may fix. The server may have asked for a `pause` of some seconds."""

    def __init__(self, text: str, pause: float = 0.0) -> None:
        super().__init__(text)
        self.pause = pause


class PermanentFault(Exception):
    """A failure that no retry can fix."""


class RetriesExhausted(PermanentFault):
    """Transient faults, for longer than this run waits."""


class Transfer:
    """A download in progress: a file in `folder`, with a record of what the server said about it.

    `on_change` is called whenever `size` or `total` changes.
    """

    def __init__(self, url: str, folder: files.Path, on_change: Callable[[Transfer], None]) -> None:
        self.url = url
        self.file = Path(folder, stamps.digest(url))
        self._state = self.file.with_suffix(".state")
        self._on_change = on_change
        self.size = 0
        self.total: int | None = None
        self.resumed = False
        self.filename = tfds_internals.url_filename(url)
        self._validator: str | None = None
        self.source_file: str | None = None  # With its signature as `identity`. For a download, that is the ETag.
        self.identity: str | None = None
        self.content_type = ""

    def restore(self, has_checksum: bool) -> None:
        """Resume from an earlier run's bytes, if a change of the file since then would be noticed."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            state = json.loads(self._state.read_bytes())
            if state["version"] == FORMAT_VERSION and (state["validator"] or has_checksum):
                self.size = self.file.stat().st_size
                self.total, self.filename, self._validator = state["total"], state["filename"], state["validator"]

    def discard(self) -> None:
        self.size, self.total, self.resumed = 0, None, False
        files.remove_file(self._state)
        files.remove_file(self.file)

    def copy(self, source: files.Path) -> None:
        """Take the content from a file on a disk or in a bucket."""
        self.source_file, self.identity = os.fspath(source), stamps.signature(source)
        self._begin(source.stat().length, None)
        with source.open("rb") as reader:
            self._write(iter(lambda: reader.read(files.CHUNK), b""))

    def attempt(self, timeout: float | None, verify: bool) -> None:
        """Fetch the rest, or raise a TransientFault or a PermanentFault."""
        with _named_faults():
            if tfds_internals.needs_own_opener(self.url):
                with tfds_internals.open_url(self.url, verify) as (response, chunks):
                    self.filename = tfds_internals.response_filename(response)
                    self.content_type = response.headers.get("Content-Type", "")
                    self._begin(_length(response.headers), None)
                    self._write(chunks)
            else:
                self._get(timeout, verify)
        if self.total is not None and self.size < self.total:
            raise TransientFault(f"truncated at {self.size:,} of {self.total:,} bytes")

    def _get(self, timeout: float | None, verify: bool) -> None:
        headers = dict(_UNCOMPRESSED)
        if self.size and self.total is not None:
            headers["Range"] = f"bytes={self.size}-"
            if self._validator:
                headers["If-Range"] = self._validator
        with requests.get(self.url, headers=headers, stream=True, timeout=timeout, verify=verify) as response:
            self.identity, self.content_type = _etag(response.headers), response.headers.get("Content-Type", "")
            if response.status_code in (206, 416):
                self._check_range(response)
                if response.status_code == 416:
                    return
            else:
                _check_status(response)
                self.filename = tfds_internals.response_filename(response)
                self._begin(_length(response.headers), _validator(response.headers))
            try:
                self._write(_chunks(response.raw))
            except urllib3.exceptions.ProtocolError:
                total = "" if self.total is None else f" of {self.total:,}"
                raise TransientFault(f"truncated at {self.size:,}{total} bytes") from None

    def _check_range(self, response: Any) -> None:
        """Resume only if the response continues the same file."""
        rest = "*" if self.size == self.total else f"{self.size}-{(self.total or 0) - 1}"
        same_file = _validator(response.headers) in (None, self._validator)
        if response.headers.get("Content-Range") != f"bytes {rest}/{self.total}" or not same_file:
            self.discard()
            raise TransientFault("the server could not resume")
        self.resumed = True

    def _begin(self, total: int | None, validator: str | None) -> None:
        self.discard()
        self.total, self._validator = total, validator
        state = {"version": FORMAT_VERSION, "total": total, "validator": validator, "filename": self.filename}
        write_bytes(self._state, json.dumps(state).encode())
        self._on_change(self)

    def _write(self, chunks: Iterable[bytes]) -> None:
        with self.file.open("ab") as writer:
            for chunk in chunks:
                writer.write(chunk)
                writer.flush()
                self.size += len(chunk)
                self._on_change(self)


def _chunks(raw: Any) -> Iterator[bytes]:
    """Each piece of a body as it arrives, so that a trickle shows as progress."""
    if hasattr(raw, "read1"):
        return iter(lambda: raw.read1(files.CHUNK, decode_content=True), b"")
    return raw.stream(2**14, decode_content=True)


def _length(headers: Any) -> int | None:
    length = headers.get("Content-Length") or ""
    return int(length) if length.isdigit() and headers.get("Content-Encoding", "identity") == "identity" else None


def current_etag(url: str) -> str | None:
    """The strong ETag that a server now gives for `url`, if it answers."""
    with contextlib.suppress(requests.RequestException):
        response = requests.head(url, headers=_UNCOMPRESSED, timeout=_HEAD_TIMEOUT, allow_redirects=True)
        return _etag(response.headers) if response.ok else None
    return None


def _etag(headers: Any) -> str | None:
    tag = headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else None


def _validator(headers: Any) -> str | None:
    return _etag(headers) or headers.get("Last-Modified")


def _check_status(response: Any) -> None:
    status = f"HTTP {response.status_code} {response.reason}".strip()
    if response.status_code in TRANSIENT_STATUSES:
        raise TransientFault(status, _pause(response.headers.get("Retry-After", "")))
    if response.status_code in (404, 410):
        raise PermanentFault(f"is gone ({status})")
    if response.status_code != 200:
        raise PermanentFault(f"was refused ({status})")


def _pause(retry_after: str) -> float:
    date = email.utils.parsedate_tz(retry_after)
    seconds = int(retry_after) if retry_after.isdigit() else email.utils.mktime_tz(date) - time.time() if date else 0
    return min(max(seconds, 0), _LONGEST_PAUSE)


@contextlib.contextmanager
def _named_faults() -> Iterator[None]:
    """Sort the network's errors into transient and permanent ones. The disk's are left as they are."""
    try:
        yield
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise TransientFault("the server stopped answering") from None
    except (requests.ConnectionError, urllib3.exceptions.HTTPError, urllib.error.URLError) as error:
        reason = _innermost(error)
        if re.search(r"CERTIFICATE_VERIFY_FAILED|\b550\b", reason):  # 550 is FTP's 404.
            raise PermanentFault(f"was refused ({reason})") from None
        raise TransientFault(f"no connection ({reason})") from None
    except (requests.exceptions.ChunkedEncodingError, http.client.HTTPException, ConnectionError, EOFError) as error:
        raise TransientFault(f"truncated ({_innermost(error)})") from None
    except (requests.RequestException, tfds_internals.download_error()) as error:
        raise PermanentFault(f"cannot be fetched ({error})") from None


def _innermost(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    return str(error) or type(error).__name__

"""Lets one prepare at a time work in a folder, on a disk or in a bucket, and removes what dead prepares left there.

A claim is a small file that its owner keeps rewriting, beside a work folder of the same name. It needs no lock from
the store: a prepare writes its claim, and holds the folder if it then lists no other live claim.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import random
import re
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from ..base.meter import Meter
from ..base.output import log
from ..base.storage import is_remote
from . import resources, tfds_internals, tfds_paths
from .tfds_paths import Path

FORMAT_VERSION = 1
LEASE_SECONDS = 90.0  # A claim that was last written this long ago is dead.
_RENEW_SECONDS = 10.0
_POLL_SECONDS = 1.0
_PREFIX = "incomplete.robust_tpu."
_CLAIM_SUFFIX = ".claim"
_OWNER_PATTERN = r"(?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{4}"
_CLAIM_BYTES = 100  # One length for all: TensorFlow caches an object's size, and fails to read it after a change.
_COMPLETE_MARKER = "whole.json"


def new_owner() -> str:
    """A name for this process's files, by which `has_ended` can tell when they are leftovers."""
    return f"{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"


def has_ended(owner: str) -> bool:
    """Whether the process of `owner` is known to have ended. For another machine, that is never known."""
    match = re.fullmatch(_OWNER_PATTERN, owner)
    if not match or match["machine"] != _machine_id():
        return False
    try:
        return psutil.Process(int(match["pid"])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.lru_cache(maxsize=None)
def _machine_id() -> str:
    """Names the set of processes within which a process id has meaning."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        facts += [boot_id.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


class Site:
    """What can be claimed: one `subject` in a folder, such as a dataset's version or its download cache."""

    def __init__(self, folder: Path, subject: str) -> None:
        self.folder = folder
        self._prefix = f"{_PREFIX}{subject}."

    def work_folder(self, owner: str) -> Path:
        return self.folder / f"{self._prefix}{owner}"

    def claim_file(self, owner: str) -> Path:
        return self.folder / f"{self._prefix}{owner}{_CLAIM_SUFFIX}"

    def kept_splits_folder(self, destination: Path) -> Path:
        """Where the finished splits of a failed build wait for the next build."""
        return self.folder / f"{_PREFIX}splits.{tfds_paths.hashed_name(destination, 8)}"

    def owners(self) -> list[str]:
        """Everyone who has a claim or a work folder here."""
        tfds_internals.forget_listings(self.folder)
        pattern = f"{re.escape(self._prefix)}(?P<owner>{_OWNER_PATTERN})(?:{re.escape(_CLAIM_SUFFIX)})?"
        matches = [re.fullmatch(pattern, name) for name in tfds_paths.list_names(self.folder)]
        return sorted({match["owner"] for match in matches if match})

    def live_claim(self, owner: str) -> dict[str, Any] | None:
        """The content of the owner's claim, or None if the claim is missing or dead."""
        if has_ended(owner):
            return None
        file = self.claim_file(owner)
        with tfds_paths.ignore_missing():
            claim = _read_claim(file) or {"time": file.stat().mtime}
            if abs(time.time() - claim["time"]) < LEASE_SECONDS:
                return claim
        return None

    def sweep(self, done_with: Path | None = None) -> list[str]:
        """Remove what dead owners left, and return the owners who remain.

        A complete dataset stays for a later run to publish, unless its destination is `done_with`.
        """
        remaining = []
        for owner in self.owners():
            if self.live_claim(owner) or self._awaits_publishing(owner, done_with):
                remaining.append(owner)
            else:
                tfds_paths.remove_file(self.claim_file(owner))
                tfds_paths.remove_folder(self.work_folder(owner))
        return remaining

    def remove_kept_splits(self, destination: Path) -> None:
        if not is_remote(self.folder):  # Splits are kept only on a disk.
            tfds_paths.remove_folder(self.kept_splits_folder(destination))

    def _awaits_publishing(self, owner: str, done_with: Path | None) -> bool:
        destination = complete_for(self.work_folder(owner))
        return destination is not None and destination != str(done_with)


def _read_claim(file: Path) -> dict[str, Any] | None:
    """None if the claim is half-written, even by an owner that has died, or if TensorFlow has cached another length."""
    try:
        return json.loads(file.read_bytes())
    except Exception as error:
        if isinstance(error, ValueError) or "File contents are inconsistent" in str(error):
            return None
        raise


def mark_complete(work_folder: Path, destination: Path) -> None:
    """Record that a work folder holds a verified dataset, which a later run can publish if this run fails."""
    marker = {"version": FORMAT_VERSION, "destination": str(destination)}
    (work_folder / _COMPLETE_MARKER).write_text(json.dumps(marker))


def complete_for(work_folder: Path) -> str | None:
    """The destination of the verified dataset in a work folder, or None if the folder holds no such dataset."""
    with tfds_paths.ignore_missing(), contextlib.suppress(ValueError):
        marker = json.loads((work_folder / _COMPLETE_MARKER).read_bytes())
        return marker["destination"]
    return None


class Claim:
    """Inside `with`, no other prepare works at `site`. Entering waits for any that does."""

    def __init__(self, site: Site, meter: Meter) -> None:
        self.site = site
        self._meter = meter
        self._owner = new_owner()
        self._file = site.claim_file(self._owner)
        self.work_folder = site.work_folder(self._owner)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_released, name="robust_tpu claim", daemon=True)

    def __enter__(self) -> Claim:
        tfds_paths.make_folder(self.site.folder)
        self._write()
        while self._progress_of_rivals():
            tfds_paths.remove_file(self._file)
            self._wait_for_rivals()
            self._write()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        try:
            tfds_paths.remove_file(self._file)
        except Exception as error:
            log.warning("Could not remove %s, which the next run will: %s", self._file, error)

    def is_lost(self) -> bool:
        """Whether another prepare has removed this claim, as it does when the lease expires."""
        tfds_internals.forget_listings(self.site.folder)
        return not self._file.exists()

    def _progress_of_rivals(self) -> dict[str, int | None]:
        """How far each other live owner has come."""
        progress = {}
        for owner in self.site.owners():
            if owner == self._owner:
                continue
            claim = self.site.live_claim(owner)
            if claim:
                progress[owner] = claim.get("advances")
        return progress

    def _wait_for_rivals(self) -> None:
        """A rival's progress counts as ours, so the wait stalls only if the rival does."""
        with self._meter.count("wait", "signs of progress", extra_seconds=LEASE_SECONDS + _RENEW_SECONDS) as count:
            self._meter.note(f"another prepare is running in {self.site.folder}")
            previous = self._progress_of_rivals()
            while True:
                time.sleep(random.uniform(0.2, 1) * _POLL_SECONDS)  # Jitter keeps two prepares from colliding again.
                current = self._progress_of_rivals()
                if not current:
                    return
                if current != previous:
                    count.add()
                previous = current

    def _write(self) -> None:
        chunks_read = resources.bytes_read(psutil.Process()) // tfds_paths.CHUNK_BYTES
        claim = {"version": FORMAT_VERSION, "time": time.time(), "advances": self._meter.advances + chunks_read}
        self._file.write_text(json.dumps(claim).ljust(_CLAIM_BYTES))

    def _renew_until_released(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            try:
                if self.is_lost():
                    return
                self._write()
            except Exception as error:
                log.warning("Could not renew %s: %s", self._file, error)

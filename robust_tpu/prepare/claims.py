"""Lets one prepare at a time work in a folder, on a disk or in a bucket, and finds what dead ones left there.

A claim is a small file that its owner keeps rewriting, beside a work folder of the same name. It needs no lock from
the store: a prepare writes its claim, and holds the folder if it then lists no other live one.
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
from . import files, resources, stamps, tfds_internals
from .files import Path

FORMAT_VERSION = 1
LEASE_SECONDS = 90.0  # A claim that was last written this long ago is dead.
_RENEW_SECONDS = 10.0
_POLL_SECONDS = 1.0
_PREFIX, _SUFFIX = "incomplete.robust_tpu.", ".claim"
_OWNER = r"([0-9a-f]{8})-(\d+)-[0-9a-f]{4}"
_CLAIM_BYTES = 100  # One length for all: TensorFlow caches an object's size, and fails to read it after a change.
_COMPLETE_MARKER = "whole.json"


def new_owner() -> str:
    """A name for this process's files, by which `has_ended` can tell when they are leftovers."""
    return f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"


def has_ended(owner: str) -> bool:
    """Whether `owner` is known to have ended: never, if it ran on another machine."""
    match = re.fullmatch(_OWNER, owner)
    if not match or match[1] != _machine():
        return False
    try:
        return psutil.Process(int(match[2])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@functools.lru_cache(maxsize=None)
def _machine() -> str:
    """Names the set of processes within which a process id has meaning."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        facts += [boot.read(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


class Site:
    """The claims on one `subject` in a folder."""

    def __init__(self, folder: Path, subject: str) -> None:
        self.folder = folder
        self._prefix = f"{_PREFIX}{subject}."

    def work_folder(self, owner: str) -> Path:
        return self.folder / f"{self._prefix}{owner}"

    def claim_file(self, owner: str) -> Path:
        return self.folder / f"{self._prefix}{owner}{_SUFFIX}"

    def kept_splits(self, destination: Path) -> Path:
        """Where the finished splits of a failed build wait for the next one."""
        return self.folder / f"{_PREFIX}splits.{stamps.digest(destination, 8)}"

    def owners(self) -> list[str]:
        """Everyone who has a claim or a work folder here."""
        tfds_internals.forget_listings(self.folder)
        pattern = re.compile(f"{re.escape(self._prefix)}({_OWNER})(?:{re.escape(_SUFFIX)})?")
        return sorted({match[1] for match in map(pattern.fullmatch, files.names(self.folder)) if match})

    def live_claim(self, owner: str) -> dict[str, Any] | None:
        if has_ended(owner):
            return None
        with files.if_present():
            file = self.claim_file(owner)
            claim = _read_claim(file) or {"time": file.stat().mtime}
            return claim if abs(time.time() - claim["time"]) < LEASE_SECONDS else None
        return None

    def sweep(self, done_with: Path | None = None) -> list[str]:
        """Remove what dead owners left, but a complete dataset only if it was for `done_with`. Returns who remains."""
        others = []
        for owner in self.owners():
            if self.live_claim(owner) or complete_for(self.work_folder(owner)) not in (None, str(done_with)):
                others.append(owner)
            else:
                files.remove_file(self.claim_file(owner))
                files.remove_folder(self.work_folder(owner))
        return others


def _read_claim(file: Path) -> dict[str, Any] | None:
    """None if it is being rewritten, if its owner died at that, or if TensorFlow has cached another length for it."""
    try:
        return json.loads(file.read_bytes())
    except Exception as error:
        if isinstance(error, ValueError) or "File contents are inconsistent" in str(error):
            return None
        raise


def mark_complete(work_folder: Path, destination: Path) -> None:
    """Record that a work folder holds a verified dataset, which a later run can publish if this one fails."""
    (work_folder / _COMPLETE_MARKER).write_text(
        json.dumps({"version": FORMAT_VERSION, "destination": str(destination)})
    )


def complete_for(work_folder: Path) -> str | None:
    with files.if_present(), contextlib.suppress(ValueError):
        return json.loads((work_folder / _COMPLETE_MARKER).read_bytes())["destination"]
    return None


class Claim:
    """Inside `with`, no other prepare works at `site`. Entering waits for those that do."""

    def __init__(self, site: Site, meter: Meter) -> None:
        self.site = site
        self._meter = meter
        self._owner = new_owner()
        self._file = site.claim_file(self._owner)
        self.work_folder = site.work_folder(self._owner)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="robust_tpu claim", daemon=True)

    def __enter__(self) -> Claim:
        files.make_folder(self.site.folder)
        while True:
            self._write()
            if not self._rivals():
                self._renewer.start()
                return self
            files.remove_file(self._file)
            self._wait()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        try:
            files.remove_file(self._file)
        except Exception as error:
            log.warning("Could not remove %s, which the next run will: %s", self._file, error)

    def is_lost(self) -> bool:
        """Whether another prepare has taken over this claim, as it does when the lease expires."""
        tfds_internals.forget_listings(self.site.folder)
        return not self._file.exists()

    def _rivals(self) -> dict[str, Any]:
        """How far each other live owner has come."""
        claims = {owner: self.site.live_claim(owner) for owner in self.site.owners() if owner != self._owner}
        return {owner: claim.get("advances") for owner, claim in claims.items() if claim}

    def _wait(self) -> None:
        with self._meter.count("wait", "signs of progress", extra_seconds=LEASE_SECONDS + _RENEW_SECONDS) as count:
            self._meter.note(f"another prepare is running in {self.site.folder}")
            before = self._rivals()
            while True:
                time.sleep(random.uniform(0.2, 1) * _POLL_SECONDS)  # Jitter keeps two prepares from colliding again.
                now = self._rivals()
                if not now:
                    return
                count.add(now != before)
                before = now

    def _write(self) -> None:
        advances = self._meter.advances + resources.bytes_read(psutil.Process()) // files.CHUNK
        claim = {"version": FORMAT_VERSION, "time": time.time(), "advances": advances}
        self._file.write_text(json.dumps(claim).ljust(_CLAIM_BYTES))

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            try:
                if self.is_lost():
                    return
                self._write()
            except Exception as error:
                log.warning("Could not renew %s: %s", self._file, error)

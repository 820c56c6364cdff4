"""Getting the index of every file: from a cache, or else by scanning the files on all cores, with progress."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence, Tuple

from ..base.failures import transient
from ..base.meter import Meter
from ..base.output import log
from ..base.progress import Reporter
from ..datafiles.access import File
from ..errors import CorpusError
from . import parallel
from .budget import Budget, ScanProgress
from .cache import Cache, CacheEntry, Header, Index

_LISTED = 10
Scan = Callable[[File, CacheEntry, Callable[[ScanProgress], None]], Tuple[Header, bytes]]


class BadFile(Exception):
    """A fault in a file's content. Unlike a failure to read, it is the same on every host."""


class Indexed(NamedTuple):
    indexes: dict[File, Index]  # In the order of the files.
    faults: list[BadFile]
    unsaved: list[str]  # Why some indexes were not kept.


def index_files(
    found: Sequence[File], cache: Cache, scan: Scan, reporter: Reporter, pool: parallel.Pool, reuse: bool = True
) -> Indexed:
    """Unless `reuse`, every file is scanned again. If the cache is `only_shared`, the indexes lack their bodies."""
    results: dict[File, Index | BadFile | None] = dict.fromkeys(found)
    budget = Budget(found, holds_indexes=not cache.only_shared)
    if reuse and not cache.only_shared:
        for file in found:
            index = results[file] = cache.load(file)
            if index:
                budget.record(file, ScanProgress(file.size, len(index.body)))
    pending = sorted((file for file in found if results[file] is None), key=lambda file: -file.size)
    if pending:
        budget.write_to(cache.open_for_writing())
        job = _Job(cache, scan, budget, reporter.meter, sum(file.size for file in pending), reuse)
        with reporter, job.count:
            results.update(zip(pending, pool.map(job.index, pending)))
    if cache.unsaved:
        reason = cache.unsaved[0]
        log.warning("Cannot cache the index: %s. Set ROBUST_TPU_CACHE or index_dir to a writable folder.", reason)
    indexes = {file: one for file, one in results.items() if isinstance(one, Index)}
    return Indexed(indexes, [one for one in results.values() if isinstance(one, BadFile)], cache.unsaved)


def require_good(faults: Sequence[object], has_good: bool, skip_bad_shards: bool, hints: Sequence[str] = ()) -> None:
    """Raise for the faults, or warn that their files are left out."""
    if faults and not (skip_bad_shards and has_good):
        advice = ["To leave out bad shards, use skip_bad_shards."] if has_good else []
        raise CorpusError("\n".join([*abridged([str(fault) for fault in faults]), *hints, *advice]))
    for fault in faults:
        log.warning("Skipping a bad shard: %s", fault)


def abridged(items: Sequence[str]) -> list[str]:
    """The first few items, and how many more there are."""
    if len(items) <= _LISTED:
        return list(items)
    return [*items[:_LISTED], f"and {len(items) - _LISTED:,} more"]


class _Job:
    """The work on the files that have no index on this host. Its methods run on many threads."""

    def __init__(self, cache: Cache, scan: Scan, budget: Budget, meter: Meter, size: int, reuse: bool) -> None:
        self._cache = cache
        self._scan = scan
        self._budget = budget
        self._meter = meter
        self._reuse = reuse
        self.count = meter.count("scanning", "bytes", size)

    def index(self, file: File, worker: parallel.Worker) -> Index | BadFile:
        result: Index | BadFile
        try:
            if self._cache.only_shared:
                result = self._index_shared(file, worker)
            else:
                result = self._index_locally(file, worker)
        except BadFile as fault:
            result = fault
        except OSError as error:  # A read error has already become a CorpusError.
            folder = self._cache.entry(file).copy.rpartition("/")[0]
            fix = "Set ROBUST_TPU_CACHE or index_dir to a folder with room for the unpacked corpus."
            raise transient(CorpusError(f"{file.path}: cannot write its copy to {folder} ({error}). {fix}")) from error
        self._advance(file, worker, self._budget.progress(file)._replace(read=file.size))
        return result

    def _index_shared(self, file: File, worker: parallel.Worker) -> Index:
        index = self._cache.load_shared(file)
        if index is None:
            entry = self._cache.entry(file)
            advance = functools.partial(self._advance, file, worker)
            index = Index(*worker.call(self._scan, file, entry, report=advance), entry)
            entry.save(index.header, index.body)
        return index._replace(body=b"")

    def _index_locally(self, file: File, worker: parallel.Worker) -> Index:
        """Find, download or make the index on this host, and upload it if a bucket lacks it."""
        entry = self._cache.entry(file)
        advance = functools.partial(self._advance, file, worker)
        index = in_bucket = None
        if self._reuse:
            index = entry.load()
            in_bucket = self._cache.to_download(file)
        if in_bucket and not index:
            advance(ScanProgress(file.size, len(in_bucket.body), in_bucket.copy_bytes))
            index = self._cache.download(file, in_bucket, advance)
            if not index:  # The bucket's copy is missing or corrupt, and will be replaced.
                in_bucket = None
        if not index:
            index = Index(*worker.call(self._scan, file, entry, report=advance), entry)
        try:
            entry.save(index.header, index.body)
        except OSError as error:
            self._cache.unsaved.append(f"{file.path}: {error}")
        if not in_bucket:
            try:
                self._cache.upload(file, index, advance)
            except CorpusError as error:
                self._cache.unsaved.append(str(error).rstrip("."))
        return index

    def _advance(self, file: File, worker: parallel.Worker, progress: ScanProgress | None = None) -> None:
        worker.stop_if_cancelled()
        self._meter.touch()
        if progress is not None:
            before = self._budget.progress(file).read
            read = min(max(progress.read, before), file.size)
            self.count.add(read - before)
            self._budget.record(file, progress._replace(read=read))

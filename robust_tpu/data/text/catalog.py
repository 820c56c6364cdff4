"""One small file in `index_dir` that describes a whole corpus, so that a host can stream it without its indexes.

A span is SPAN_BLOCKS consecutive blocks of a file. The catalog has each span's tokens, and a checksum of its part of
the file's index. That part has the blocks' offsets and checksums, and is fetched when the span is read.
"""

from __future__ import annotations

import posixpath
import zlib
from multiprocessing.pool import ThreadPool
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ...base import storage
from ...base.arrays import Array
from ...base.failures import transient
from ...base.output import log
from ...base.progress import Reporter
from ...datafiles.access import File
from ...errors import CorpusError
from ..cache import Cache, CacheEntry, Index
from ..indexing import BadFile
from . import inventory, local_corpus, text_file
from .formats import Scanner
from .inventory import Inventory, Summary
from .shard import BLOCK

FORMAT_VERSION = 1
SPAN_BLOCKS = 512  # The order with `cache_limit` depends on it.
SPAN = np.dtype([("tokens", "<i8"), ("checksum", "<u4")])
_SUFFIX = f".catalog-v{FORMAT_VERSION}"
_THREADS = 16


class Stored(NamedTuple):
    """Where a file's scan is, within its folder in `index_dir`."""

    index_file: str
    body_offset: int
    copy: str | None  # None if the file is read in place.
    size: int  # Of the copy, or of the file.


class Catalog(NamedTuple):
    inventory: Inventory
    folder: str
    stored: list[Stored]  # For each of the inventory's shards.
    spans: Array


class _Entry(NamedTuple):
    summary: Summary
    stored: Stored
    spans: Array


class Cataloguer:
    """Finds or makes the catalog of some files."""

    def __init__(self, found: Sequence[File], scanner: Scanner, index_dir: storage.PathLike, progress: str) -> None:
        self._found = found
        self._scanner = scanner
        self._index_dir = index_dir
        self._progress = progress
        self._limit = scanner.reading.max_bad_documents
        self._place = self.new_cache().entry_for_all(found, _SUFFIX)

    def new_cache(self) -> Cache:
        """Each lists `index_dir` anew."""
        return local_corpus.cache_of(self._scanner, self._index_dir, only_shared=True)

    def load(self) -> Catalog | None:
        saved = self._place.load()
        if saved is None:
            return None
        header = saved.header
        summaries = [Summary(self._found[number].path, *facts) for number, *facts in header["summaries"]]
        most_bad = max((len(one.bad_documents) for one in summaries), default=0)
        if header["max_bad_documents"] != self._limit and (header["faults"] or most_bad > self._limit):
            return None  # This limit refuses other files.
        faults = [_fault(what, is_document) for what, is_document in header["faults"]]
        stored = [Stored(*one) for one in header["stored"]]
        return self._catalog(Inventory(summaries, faults, header["digest"]), stored, np.frombuffer(saved.body, SPAN))

    def make(self) -> Catalog:
        """Scan what `index_dir` lacks, describe it all, and save that if it can be."""
        cache = self.new_cache()
        entries = self._describe(self._found, cache)
        lacking = [file for file in self._found if file not in entries]
        faults: list[BadFile] = []
        if lacking:
            scanned = local_corpus.scan(lacking, self._scanner, cache, self._progress)
            faults = scanned.faults
            cache = self.new_cache()
            entries.update(self._describe(list(scanned.indexes), cache))
            if len(entries) + len(faults) != len(self._found):
                raise self._changed()
        ordered = {file: entries[file] for file in self._found if file in entries}
        shards = {file: entry for file, entry in ordered.items() if entry.summary.sentences}
        found = Inventory([entry.summary for entry in ordered.values()], faults, self._digest(shards, cache))
        spans = np.concatenate([np.zeros(0, SPAN), *(entry.spans for entry in shards.values())])
        catalog = self._catalog(found, [entry.stored for entry in shards.values()], spans)
        self._save(catalog)
        return catalog

    def _catalog(self, found: Inventory, stored: list[Stored], spans: Array) -> Catalog:
        return Catalog(found, posixpath.dirname(self._place.path), stored, spans)

    def _describe(self, some: Sequence[File], cache: Cache) -> dict[File, _Entry]:
        """Those of the files that have a usable index."""
        return {
            file: _entry(file, index)
            for file, index in zip(some, self._load_indexes(some, cache))
            if index and not inventory.fault_of(file.path, index, self._limit)
        }

    def _digest(self, shards: dict[File, _Entry], cache: Cache) -> str:
        """It begins with every file's size, so the indexes, which may not fit in memory, are read a second time."""

        def blocks_of(index: Index | None) -> Array:
            if index is None:
                raise self._changed()
            return np.frombuffer(index.body, BLOCK)

        counts = [entry.summary.blocks for entry in shards.values()]
        return inventory.digest(counts, map(blocks_of, self._load_indexes(list(shards), cache)))

    def _load_indexes(self, some: Sequence[File], cache: Cache) -> Iterator[Index | None]:
        with Reporter("corpus", style=self._progress) as reporter, ThreadPool(_THREADS) as pool:
            with reporter.meter.count("cataloguing", "files", len(some)) as count:
                for first in range(0, len(some), _THREADS):
                    loaded = pool.map(cache.load_shared, some[first : first + _THREADS])
                    count.add(len(loaded))
                    yield from loaded

    def _save(self, catalog: Catalog) -> None:
        found = catalog.inventory
        numbers = {file.path: number for number, file in enumerate(self._found)}
        header = {
            "max_bad_documents": self._limit,
            "digest": found.digest,
            "summaries": [[numbers[path], *facts] for path, *facts in found.summaries],
            "faults": [[str(fault), isinstance(fault, text_file.BadDocument)] for fault in found.faults],
            "stored": [list(one) for one in catalog.stored],
        }
        try:
            _save_if_changed(self._place, header, catalog.spans.tobytes())
        except (OSError, CorpusError) as error:
            log.warning("Cannot save the catalog, so a host with cache_limit reads every index at its start: %s", error)

    def _changed(self) -> CorpusError:
        return transient(CorpusError(f"{self._index_dir} changed while it was read. Try again."))


def _fault(what: str, is_document: bool) -> BadFile:
    return text_file.BadDocument(what) if is_document else BadFile(what)


def _entry(file: File, index: Index) -> _Entry:
    blocks = np.frombuffer(index.body, BLOCK)
    parts = [blocks[first : first + SPAN_BLOCKS] for first in range(0, len(blocks), SPAN_BLOCKS)]
    spans = np.array([(part["tokens"].sum(dtype=np.int64), zlib.crc32(part.tobytes())) for part in parts], SPAN)
    copy = posixpath.basename(index.entry.copy) if index.header["copied"] else None
    stored = Stored(posixpath.basename(index.entry.path), index.body_offset, copy, index.header["size"])
    return _Entry(Summary.of(file.path, index), stored, spans)


def _save_if_changed(place: CacheEntry, header: dict[str, object], body: bytes) -> None:
    saved = place.load()
    if saved is None or (saved.header, saved.body) != ({**header, "stamp": place.stamp}, body):
        place.save(header, body)

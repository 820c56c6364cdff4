"""Indexing a file by its words. One that can't be read in place gets a plain UTF-8 copy."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Iterator

from ....datafiles.access import File, Source
from ... import parallel
from ...budget import ScanProgress
from ...cache import CacheEntry, Header
from .. import documents, formats, text_file
from ..shard import Indexer
from . import words

_PROCESS_BYTES = 256 << 20


@dataclass
class WordScanner(formats.Scanner):
    reading: documents.ReadOptions
    copy_suffix = ".txt"

    @property
    def pool(self) -> parallel.Pool:
        return parallel.Pool(parallel.cores(), _PROCESS_BYTES)

    def cache_keys(self, path: str) -> list[list[Any]]:
        return [self.reading.cache_key(path)]

    def __call__(self, file: File, entry: CacheEntry, report: Callable[[ScanProgress], None]) -> tuple[Header, bytes]:
        if documents.format_of(file.path) != documents.LINES:
            return self._scan_documents(file, entry, report)
        try:
            return self._scan_lines(file, entry, report, skips_lines=False)
        except text_file.BadDocument:
            if not self.reading.max_bad_documents:
                raise
        return self._scan_lines(file, entry, report, skips_lines=True)

    def _scan_lines(
        self, file: File, entry: CacheEntry, report: Callable[[ScanProgress], None], skips_lines: bool
    ) -> tuple[Header, bytes]:
        """A file from which lines are left out cannot be read in place."""
        limit = self.reading.max_bad_documents if skips_lines else 0
        bad = text_file.BadDocuments(file.path, limit)
        with Source(file.path) as source:
            lines = text_file.TextFile(source, self.reading.encoding, bad=bad)
            chunks = iter(lines)
            first = next(filter(None, chunks), b"")
            documents.require_no_column(file.path, first, self.reading.text_field)
            parts = ((chunk, source.fraction_read) for chunk in itertools.chain([first], chunks))
            offset = None if skips_lines else lines.offset
            indexer = _index(file, parts, offset, entry, report)
        is_json = documents.looks_like_json(first)
        return indexer.result(copied=offset is None, looks_like_json=is_json, bad_documents=bad.faults)

    def _scan_documents(
        self, file: File, entry: CacheEntry, report: Callable[[ScanProgress], None]
    ) -> tuple[Header, bytes]:
        with Source(file.path) as source:
            texts = documents.Documents(source, self.reading)
            parts = (("\n".join([*group, ""]).encode(), texts.done) for group in texts.groups(0))
            indexer = _index(file, parts, None, entry, report)
        return indexer.result(copied=True, bad_documents=texts.bad.faults)


def _index(
    file: File,
    parts: Iterator[tuple[bytes, float]],
    offset: int | None,
    entry: CacheEntry,
    report: Callable[[ScanProgress], None],
) -> Indexer:
    """Each part is a chunk of lines, with the share of the file that is done. Without an offset, they are copied."""
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(entry.writing_copy()) if offset is None else None
        indexer = Indexer(offset or 0)
        for chunk, done in parts:
            # `as_text` puts one byte before the chunk, so a line end's place is the next line's start.
            indexer.add(chunk, *words.measure_sentences(words.as_text(chunk)))
            copied_bytes = 0
            if copy:
                copy.write(chunk)
                copied_bytes = indexer.position
            report(ScanProgress(int(done * file.size), indexer.index_bytes, copied_bytes))
        file.require_unchanged()
    return indexer

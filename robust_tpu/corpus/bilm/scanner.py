"""Indexing a file by its words. One that can't be read in place gets a plain UTF-8 copy."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator

from ...data import parallel
from ...data.budget import Progress
from ...data.cache import CacheEntry, Header
from ...data.files import File, Source
from .. import documents, formats, text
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

    def cache_key(self, path: str) -> list[Any]:
        return self.reading.cache_key(path)

    def __call__(self, file: File, entry: CacheEntry, report: Callable[[Progress], None]) -> tuple[Header, bytes]:
        with Source(file.path) as source, contextlib.ExitStack() as stack:
            offset, chunks = self._open(source)
            copy = stack.enter_context(entry.writing_copy()) if offset is None else None
            indexer, is_json = Indexer(offset or 0), None
            for chunk, done in chunks:
                is_json = documents.looks_like_json(chunk) if is_json is None and chunk else is_json
                # `as_text` puts one byte before the chunk, so a line end's place is the next line's start.
                indexer.add(chunk, *words.measure_sentences(words.as_text(chunk)))
                if copy:
                    copy.write(chunk)
                report(Progress(int(done * file.size), indexer.index_bytes, indexer.position if copy else 0))
            file.require_unchanged()
        is_json = is_json and documents.format_of(file.path) == documents.LINES
        return indexer.result(copied=bool(copy), looks_like_json=is_json)

    def _open(self, source: Source) -> tuple[int | None, Iterator[tuple[bytes, float]]]:
        """Where the text begins, if it is the file's own bytes; and chunks of lines, with the share that is done."""
        if documents.format_of(source.path) == documents.LINES:
            file = text.TextFile(source, self.reading.encoding)
            return file.offset, ((chunk, source.share_read) for chunk in file)
        texts = documents.Documents(source, self.reading)
        return None, (("\n".join([*group, ""]).encode(), texts.done) for group in texts.groups(0))

"""From a dataset's patterns to its corpus: choosing the files, and scanning them or finding their scan."""

from __future__ import annotations

import os
import re
from typing import Sequence

from ...base import arguments, storage
from ...base.output import log
from ...datafiles import access
from ...datafiles.access import File
from .. import audit
from ..cache import Cache
from ..indexing import abridged
from . import documents, local_corpus
from .catalog import Cataloguer
from .epoch import BlockStore
from .formats import Scanner
from .streamed_corpus import StreamedCorpus

_NO_TRAINING_TEXT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|held.?out|vocab|vocabulary)(?![a-z])")


def find(
    patterns: access.Patterns, index_dir: storage.PathLike | None = None, held_out: access.Patterns | None = None
) -> list[File]:
    """The corpus's files, with a warning of what is suspicious about them."""
    matches = access.outside(access.find(patterns), index_dir)
    found = audit.require_data(list(filter(audit.may_be_text, matches)), matches)
    audit.warn(audit.gaps(found))
    if held_out is not None:
        found = _without(found, held_out)
    _warn_of_other_files(found)
    return found


def _without(found: list[File], held_out: access.Patterns) -> list[File]:
    unwanted = {os.path.realpath(file.path) for file in access.find(held_out, "held_out")}
    overlap = [file.path for file in found if os.path.realpath(file.path) in unwanted]
    if len(overlap) == len(found):
        arguments.refuse("held_out", held_out, "matches every file of the corpus", "Narrow it.")
    if overlap:
        log.warning("Leaving out held-out files that the pattern matches: %s", ", ".join(abridged(overlap)))
    return [file for file in found if os.path.realpath(file.path) not in unwanted]


def _warn_of_other_files(found: Sequence[File]) -> None:
    lines = [file for file in found if documents.format_of(file.path) == documents.LINES]
    strays = {file.path for file in found if audit.named_like_no_data(file)}
    if len(lines) < len(found) - len(lines):
        strays.update(file.path for file in lines if file.size)
    if strays and len(found) > 1:
        log.warning(
            "The pattern matches files that do not look like data: %s. Narrow it, or pass held_out.",
            ", ".join(abridged(sorted(strays))),
        )
    tables = [file.path for file in lines if documents.is_table(file.path)]
    if tables:
        log.warning(
            "Reading CSV or TSV files as raw lines, with their headers and quotes: %s. For one column, convert them to "
            "JSON Lines or Parquet.",
            ", ".join(abridged(tables)),
        )


def warn_if_not_for_training(found: Sequence[File]) -> None:
    suspect = [file.path for file in found if _NO_TRAINING_TEXT.search(os.path.basename(file.path).lower())]
    if 0 < len(suspect) < len(found):
        log.warning(
            "Training on files that, by their names, are not training text: %s. Narrow the pattern, or pass held_out.",
            ", ".join(abridged(suspect)),
        )


def open_corpus(
    found: Sequence[File], scanner: Scanner, index_dir: storage.PathLike | None, cache_limit: int | None, progress: str
) -> BlockStore:
    if cache_limit is None:
        cache = local_corpus.cache_of(scanner, index_dir)
        if scanner.reuses:
            _warn_of_other_scan(found, cache)
        return local_corpus.LocalCorpus(found, scanner, progress, cache)
    if index_dir is None:
        arguments.refuse("cache_limit", cache_limit, "needs a folder to stream from", "Pass index_dir too.")
    if not scanner.reuses:
        rule = "cannot find again the ids of a function with no name"
        arguments.refuse("cache_limit", cache_limit, rule, "Pass a name to the Tokenizer.")
    cataloguer = Cataloguer(found, scanner, index_dir, progress)
    catalog = cataloguer.load()
    if catalog is None:
        _warn_of_other_scan(found, cataloguer.new_cache())
        catalog = cataloguer.make()
    return StreamedCorpus(catalog, cache_limit)


def _warn_of_other_scan(found: Sequence[File], cache: Cache) -> None:
    if cache.shared_paths() and not any(map(cache.is_shared, found)):
        log.warning(
            "index_dir %s holds a scan, but of other files, or with another tokenizer, bos, add_special_tokens, "
            "text_field or encoding. This host scans all %d files itself.",
            cache.index_dir,
            len(found),
        )

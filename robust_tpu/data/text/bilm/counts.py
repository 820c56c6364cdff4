"""Writing a corpus's vocabulary."""

from __future__ import annotations

import collections

from ....base import arguments, storage
from ....base.failures import transient
from ....datafiles import access
from ....errors import CorpusError
from .. import opening
from ..documents import ReadOptions
from ..local_corpus import LocalCorpus
from .entries import IGNORED, SPECIAL
from .scanner import WordScanner


def write_vocabulary(
    filepattern: access.Patterns,
    filename: storage.PathLike,
    *,
    max_size: int | None = None,
    min_count: int = 1,
    encoding: str | None = None,
    text_field: str = "text",
    skip_bad_shards: bool = False,
    max_bad_documents: int = 0,
    progress: str = "auto",
) -> int:
    """Write a vocabulary: `<S>`, `</S>`, `<UNK>` and the corpus's words, the most frequent first.

    It holds each distinct word in memory. It never replaces a file that differs, since a model may depend on its ids.

    Args:
        filepattern: A path, a glob (`**` too) or a list of them, local or in a bucket.
        filename: The file to write.
        max_size: The maximum number of lines.
        min_count: Leave out words that occur less often.
        encoding: The encoding of files with no byte-order mark. By default UTF-8, whatever the locale.
        text_field: The field of JSON Lines and Parquet files that holds the text.
        skip_bad_shards: Leave out files with invalid content, with a warning.
        max_bad_documents: Leave out up to this many lines or rows that hold no valid text, each with a warning.
        progress: How the scan shows its progress: "auto", "bars", "lines", "json" or "none".

    Returns:
        The number of lines.

    Raises:
        CorpusError: A file is missing or invalid, or `filename` exists and differs.
        ConfigError: An argument is invalid.

    Examples:
        >>> robust_tpu.write_vocabulary("train/*.txt", "vocab.txt", min_count=2)
        6
    """
    scanner = WordScanner(ReadOptions.of(encoding, text_field, max_bad_documents))
    corpus = LocalCorpus(opening.find(filepattern), scanner, progress)
    corpus.inventory.require_text(skip_bad_shards, max_bad_documents)
    return write(corpus, filename, max_size, min_count, progress)


def write(corpus: LocalCorpus, filename: storage.PathLike, max_size: int | None, min_count: int, progress: str) -> int:
    arguments.integer("min_count", min_count)
    if max_size is not None:
        arguments.integer("max_size", max_size, minimum=len(SPECIAL) + 1)
    counts: collections.Counter[str] = collections.Counter()
    for blocks in corpus.texts("counting words", progress):
        counts.update(b"\n".join(blocks).decode().split())
    for word in (*SPECIAL, IGNORED):
        del counts[word]
    frequent = sorted(word for word, count in counts.items() if count >= min_count)
    frequent.sort(key=counts.__getitem__, reverse=True)  # Stable, so ties stay in the order of their code points.
    lines = [*SPECIAL, *frequent][:max_size]
    _write_once(filename, ("\n".join(lines) + "\n").encode())
    return len(lines)


def _write_once(filename: storage.PathLike, content: bytes) -> None:
    try:
        if storage.read_if_there(filename) not in (None, b"", content):
            raise CorpusError(
                f"{filename} exists and differs, and a model may need it. Delete it, or use another name."
            )
        storage.write_bytes(filename, content)
    except OSError as error:
        unwritten = CorpusError(f"{filename}: cannot be written ({error}). Name a file in a writable folder.")
        raise transient(unwritten, because=error) from error

"""The entries of a vocabulary, numbered exactly as bilm numbers them."""

from __future__ import annotations

import hashlib

import numpy as np

from ....base.arrays import Array
from ....base.output import log
from ....errors import CorpusError
from . import words
from .table import WordTable
from .words import Words

SPECIAL = ("<S>", "</S>", "<UNK>")
IGNORED = "!!!MAXTERMID"  # The one line to which bilm gives no id.


class Entries:
    """Each line, stripped, is an entry, even a blank or repeated one. `chunks` are complete lines of UTF-8."""

    def __init__(self, name: str, chunks: list[bytes]) -> None:
        self._name = name
        chunks = [chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for chunk in chunks]
        content = b"".join(chunks)
        parts = [np.zeros((3, 0), np.int32)]
        offset = 0
        for chunk in filter(None, chunks):
            parts.append(_stripped_lines(chunk, offset))
            offset += len(chunk)
        starts, lengths, counts = np.concatenate(parts, axis=1)
        self.words = Words(words.as_text(content), starts, lengths)
        self._ignored = np.zeros(0, int)
        if IGNORED.encode() in content:
            self._ignored = self._lines_equal_to(IGNORED.encode())
            kept = np.delete(np.arange(len(starts)), self._ignored)
            self.words, counts = self.words.select(kept), counts[kept]
        self.size = len(counts)
        self._blank = np.flatnonzero(counts == 0)
        self._phrases = np.flatnonzero(counts > 1)
        self.table = WordTable(self.words)
        special = words.split(words.as_text(" ".join(SPECIAL).encode()))
        self.bos, self.eos, self.unk = self.table.look_up(special, -1).tolist()

    def word(self, word_id: int) -> str:
        return self.words.select(np.array([word_id])).as_bytes()[0].decode()

    def digest(self) -> str:
        """A digest of the entries and their ids, however the file was saved."""
        digest = hashlib.sha256(self.words.lengths.astype("<i4").tobytes())
        digest.update(self.words.heads().tobytes())
        digest.update(b"".join(self.words.select(self.words.lengths > words.HEAD).as_bytes()))
        return digest.hexdigest()[:16]

    def require_usable(self) -> None:
        if len(self._phrases) > max(self.size - len(SPECIAL), 0) / 2:
            raise CorpusError(
                f"{self._about(self._phrases)} is more than one word, like most lines, so it can never match. "
                "Keep one word on each line, with no counts."
            )
        missing = [word for word, word_id in zip(SPECIAL, (self.bos, self.eos, self.unk)) if word_id < 0]
        if missing:
            raise CorpusError(
                f"{self._name}: no line holds {' or '.join(missing)}. A vocabulary needs <S>, </S> and <UNK>, "
                "in capitals, each on a line of its own; they usually come first."
            )

    def warn(self) -> None:
        """Name the entries that take an id and can never be used."""
        repeats = np.setdiff1d(np.array(self.table.repeats, int), self._blank)
        for ids, fault in (
            (self._blank, "is blank"),
            (repeats, "comes again later, and the later id is used"),
            (self._phrases, "is more than one word, so it can never match"),
        ):
            if len(ids):
                log.warning(
                    "%s %s (%d in all). Such lines take an id, as in bilm; remove them only for a new model.",
                    self._about(ids),
                    fault,
                    len(ids),
                )

    def _about(self, ids: Array) -> str:
        """The first of some entries, and where it is."""
        first = int(ids[0])
        skipped = np.searchsorted(self._ignored - np.arange(len(self._ignored)), first, "right")
        return f"{self._name}, line {first + skipped + 1}: {self.word(first)[:60]!r}"

    def _lines_equal_to(self, word: bytes) -> Array:
        alike = np.flatnonzero(self.words.lengths == len(word))
        return alike[[other == word for other in self.words.select(alike).as_bytes()]]


def _stripped_lines(chunk: bytes, offset: int) -> Array:
    """Three rows: each line's start in the text that has `chunk` at `offset`, its length and its number of words."""
    if chunk.endswith(b"\n"):
        chunk = chunk[:-1]
    text = words.as_text(chunk)
    bounds = words.word_bounds(text)
    lines = words.line_bounds(text, bounds)
    counts = np.diff(lines)
    edges = np.append(bounds, 0)
    starts = edges[2 * lines[:-1]]
    return np.array([starts + offset, np.where(counts, edges[2 * lines[1:] - 1] - starts, 0), counts], np.int32)

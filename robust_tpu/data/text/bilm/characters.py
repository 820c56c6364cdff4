"""bilm's character ids: a word's UTF-8 bytes between two marks, cut or padded to a fixed length."""

from __future__ import annotations

import numpy as np

from ....base.arrays import Array
from .words import HEAD, Words

BEGIN_SENTENCE, END_SENTENCE, BEGIN_WORD, END_WORD, PADDING = range(256, 261)
COUNT = 261


class Speller:
    def __init__(self, max_word_length: int) -> None:
        self._room = room = max_word_length - 2
        # Row n is a word of n zero bytes.
        self._frames = np.full((room + 1, max_word_length), PADDING, np.int32)
        self._frames[:, 1:-1][np.tri(room + 1, room, -1, dtype=bool)] = 0
        self._frames[:, 0] = BEGIN_WORD
        self._frames[np.arange(room + 1), np.arange(room + 1) + 1] = END_WORD
        self._inner = self._frames[:, 1:-1].astype(np.int16)
        self._parts: dict[tuple[int, int], Array] = {}

    def mark(self, character: int) -> Array:
        """The spelling of BEGIN_SENTENCE or END_SENTENCE."""
        row = self._frames[1].copy()
        row[1] = character
        return row

    def spell(self, words: Words, heads: Array) -> Array:
        """One row for each word, given the words' `heads` of any width."""
        rows = self._frames.take(words.lengths, axis=0, mode="clip")
        self._fill(rows, slice(None), 0, words.lengths, heads)
        for done in range(8 * heads.shape[1], self._room, HEAD):
            longer = np.flatnonzero(words.lengths > done)
            if not len(longer):
                break
            lengths = words.lengths[longer]
            self._fill(
                rows, longer, done, lengths, Words(words.text, words.starts[longer] + done, lengths - done).heads()
            )
        return rows

    def _fill(self, rows: Array, which: slice | Array, done: int, lengths: Array, heads: Array) -> None:
        """Write the bytes after the first `done`. Adding them in a narrow array of their own is twice as fast."""
        columns = done, done + 8 * heads.shape[1]
        if columns not in self._parts:
            self._parts[columns] = self._inner[:, slice(*columns)].copy()
        part = self._parts[columns].take(lengths, axis=0, mode="clip")
        part += heads.view(np.uint8)[:, : part.shape[1]]
        rows[which, 1 + done : 1 + done + part.shape[1]] = part

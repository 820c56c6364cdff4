"""bilm's character ids: a word's UTF-8 bytes between two marks, cut or padded to a fixed length."""

from __future__ import annotations

import numpy as np

from .words import HEAD, Array, Words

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

    def mark(self, character: int) -> Array:
        """The spelling of BEGIN_SENTENCE or END_SENTENCE."""
        row = self._frames[1].copy()
        row[1] = character
        return row

    def spell(self, words: Words, heads: Array) -> Array:
        """One row for each word, given the words' `heads()`."""
        rows = self._frames.take(words.lengths, axis=0, mode="clip")
        width = min(HEAD, self._room)
        rows[:, 1 : 1 + width] += heads.view(np.uint8)[:, :width]
        for done in range(HEAD, self._room, HEAD):
            longer = np.flatnonzero(words.lengths > done)
            if not len(longer):
                break
            rests = Words(words.text, words.starts[longer] + done, words.lengths[longer] - done)
            width = min(HEAD, self._room - done)
            rows[longer, 1 + done : 1 + done + width] += rests.heads().view(np.uint8)[:, :width]
        return rows

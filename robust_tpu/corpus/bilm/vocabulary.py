"""Vocabularies with the interface and the ids of bilm's."""

from __future__ import annotations

import os
from typing import Any, Iterable

import numpy as np

from ...base import arguments, storage
from ...base.arrays import Array
from ...data import files
from ...data.indexing import BadFile
from ...errors import CorpusError
from .. import text
from . import characters
from .entries import Entries
from .words import WIDEST, Words

MAX_BYTES = 1 << 30
MAX_WORD_LENGTH = 1024


class Vocabulary:
    """Maps words to ids. The file has one word on each line, among them <S>, </S> and <UNK>; ids count from 0.

    Blank and repeated lines are warned of, and keep the ids that bilm gives them. With `validate_file`, a file that
    lacks a special word, or that lists counts beside its words, is a CorpusError.
    """

    def __init__(self, filename: storage.PathLike, validate_file: bool = True, *, encoding: str | None = None) -> None:
        if not isinstance(filename, (str, os.PathLike)):
            arguments.refuse("filename", filename, "must be a path", 'Pass, say, "vocab.txt".')
        self._path = files.describe(filename).path
        self._entries = Entries(self._path, _read(self._path, text.check_encoding(encoding)))
        self._ids: dict[str, int] | None = None
        if validate_file:
            self._entries.require_usable()
        self._entries.warn()

    @property
    def bos(self) -> int:
        return self._entries.bos

    @property
    def eos(self) -> int:
        return self._entries.eos

    @property
    def unk(self) -> int:
        return self._entries.unk

    @property
    def size(self) -> int:
        return self._entries.size

    def word_to_id(self, word: str) -> int:
        if self._ids is None:  # Built late, as it is large, and datasets have no need of it.
            self._ids = {entry.decode(): number for number, entry in enumerate(self._entries.words.as_bytes())}
        return self._ids.get(word, self.unk)

    def id_to_word(self, cur_id: int) -> str:
        return self._entries.word(cur_id)

    def decode(self, cur_ids: Iterable[int]) -> str:
        """The words of some ids, with spaces between them."""
        return " ".join(map(self.id_to_word, cur_ids))

    def encode(self, sentence: Any, reverse: bool = False, split: bool = True) -> Array:
        """The ids of a string's words (or with `split=False`, of a list of words) between <S> and </S>.

        `reverse` says that the words are reversed already, and only swaps the two marks.
        """
        first, last = (self.eos, self.bos) if reverse else (self.bos, self.eos)
        return np.array([first, *map(self.word_to_id, sentence.split() if split else sentence), last], np.int32)


class UnicodeCharsVocabulary(Vocabulary):
    """A Vocabulary that also spells any word, known or not, as `max_word_length` character ids."""

    bos_char = characters.BEGIN_SENTENCE
    eos_char = characters.END_SENTENCE
    bow_char = characters.BEGIN_WORD
    eow_char = characters.END_WORD
    pad_char = characters.PADDING

    def __init__(
        self,
        filename: storage.PathLike,
        max_word_length: int,
        *,
        validate_file: bool = True,
        encoding: str | None = None,
    ) -> None:
        self._max_word_length = arguments.integer("max_word_length", max_word_length, minimum=3)
        if max_word_length > MAX_WORD_LENGTH:
            arguments.refuse("max_word_length", max_word_length, f"must be at most {MAX_WORD_LENGTH}", "ELMo uses 50.")
        super().__init__(filename, validate_file, encoding=encoding)
        self._speller = characters.Speller(self._max_word_length)
        self._word_char_ids: Array | None = None
        self.bos_chars = self._speller.mark(self.bos_char)
        self.eos_chars = self._speller.mark(self.eos_char)

    @property
    def max_word_length(self) -> int:
        return self._max_word_length

    @property
    def word_char_ids(self) -> Array:
        """The character ids of every entry, by word id."""
        if self._word_char_ids is None:
            rows = self._speller.spell(self._entries.words, self._entries.words.heads())
            rows[self.bos], rows[self.eos] = self.bos_chars, self.eos_chars
            self._word_char_ids = rows
        return self._word_char_ids

    def word_to_char_ids(self, word: str) -> Array:
        return self._spell([word])[0]

    def encode_chars(self, sentence: Any, reverse: bool = False, split: bool = True) -> Array:
        """Like `encode`, with a row of character ids in place of each word id."""
        first, last = (self.eos_chars, self.bos_chars) if reverse else (self.bos_chars, self.eos_chars)
        return np.vstack([first, self._spell(list(sentence.split() if split else sentence)), last])

    def _spell(self, some: list[str]) -> Array:
        encoded = [word.encode("utf-8", "ignore") for word in some]
        lengths = np.array([len(word) for word in encoded], int)
        words = Words(np.frombuffer(b"".join(encoded) + bytes(WIDEST), np.uint8), np.cumsum(lengths) - lengths, lengths)
        rows = self._speller.spell(words, words.heads())
        rows[[word == "<S>" for word in some]] = self.bos_chars
        rows[[word == "</S>" for word in some]] = self.eos_chars
        return rows


def _read(path: str, encoding: str | None) -> list[bytes]:
    chunks, size = [], 0
    try:
        with files.Source(path) as source:
            for chunk in text.TextFile(source, encoding):
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_BYTES:
                    raise CorpusError(f"{path}: past the limit of {MAX_BYTES:,} bytes. Is it really the vocabulary?")
    except BadFile as fault:
        raise CorpusError(str(fault)) from None
    return chunks

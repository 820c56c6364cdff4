"""Vocabularies with the interface and the ids of bilm's."""

from __future__ import annotations

import os
from typing import Any, Iterable

import numpy as np

from ....base import arguments, storage
from ....base.arrays import Array
from ....datafiles import access
from ....errors import CorpusError
from ...indexing import BadFile
from .. import text_file
from . import characters
from .entries import Entries
from .words import WIDEST, Words

MAX_BYTES = 1 << 30
MAX_WORD_LENGTH = 1024


class Vocabulary:
    """Maps words to ids, exactly as bilm's class of this name does.

    Ids count from 0. Blank, repeated and multi-word lines get a warning, and keep the ids that bilm gives them.

    Args:
        filename: A text file with one word on each line, among them `<S>`, `</S>` and `<UNK>`.
        validate_file: Refuse a file that lacks a special word, or that lists counts beside its words.
        encoding: The file's encoding, if it has no byte-order mark. By default UTF-8.

    Raises:
        CorpusError: The file is missing, invalid or larger than 1 GiB.
        ConfigError: An argument is invalid.

    Examples:
        >>> vocab = robust_tpu.Vocabulary("vocab.txt")
        >>> vocab.decode(vocab.encode("the dog sat"))
        '<S> the <UNK> sat </S>'
    """

    def __init__(self, filename: storage.PathLike, validate_file: bool = True, *, encoding: str | None = None) -> None:
        if not isinstance(filename, (str, os.PathLike)):
            arguments.refuse("filename", filename, "must be a path", 'For example, pass "vocab.txt".')
        self._path = access.describe(filename).path
        self._entries = Entries(self._path, _read(self._path, text_file.check_encoding(encoding)))
        self._ids: dict[str, int] | None = None
        if validate_file:
            self._entries.require_usable()
        self._entries.warn()

    @property
    def bos(self) -> int:
        """The id of `<S>`."""
        return self._entries.bos

    @property
    def eos(self) -> int:
        """The id of `</S>`."""
        return self._entries.eos

    @property
    def unk(self) -> int:
        """The id of `<UNK>`."""
        return self._entries.unk

    @property
    def size(self) -> int:
        """The number of entries."""
        return self._entries.size

    def word_to_id(self, word: str) -> int:
        """Look up a word.

        Args:
            word: Any word.

        Returns:
            Its id, or `unk` if it is not in the vocabulary.
        """
        if self._ids is None:  # Built late, as it is large, and datasets have no need of it.
            self._ids = {entry.decode(): number for number, entry in enumerate(self._entries.words.as_bytes())}
        return self._ids.get(word, self.unk)

    def id_to_word(self, cur_id: int) -> str:
        """Look up an id.

        Args:
            cur_id: An id below `size`.

        Returns:
            Its word.
        """
        return self._entries.word(cur_id)

    def decode(self, cur_ids: Iterable[int]) -> str:
        """Turn ids into text.

        Args:
            cur_ids: Ids below `size`.

        Returns:
            Their words, joined by spaces.
        """
        return " ".join(map(self.id_to_word, cur_ids))

    def encode(self, sentence: Any, reverse: bool = False, split: bool = True) -> Array:
        """Turn a sentence into word ids.

        Args:
            sentence: A string, or with `split=False` a list of words.
            reverse: The words are already reversed, so swap `<S>` and `</S>`.
            split: Split the string at white space.

        Returns:
            The ids as int32, between those of `<S>` and `</S>`.
        """
        first, last = (self.eos, self.bos) if reverse else (self.bos, self.eos)
        tokens = sentence.split() if split else sentence
        return np.array([first, *map(self.word_to_id, tokens), last], np.int32)


class UnicodeCharsVocabulary(Vocabulary):
    """A Vocabulary that also spells any word, known or not, as character ids for ELMo.

    Args:
        filename: A text file with one word on each line, among them `<S>`, `</S>` and `<UNK>`.
        max_word_length: The number of character ids per word. Longer words are truncated. ELMo uses 50.
        validate_file: Refuse a file that lacks a special word, or that lists counts beside its words.
        encoding: The file's encoding, if it has no byte-order mark. By default UTF-8.

    Raises:
        CorpusError: The file is missing, invalid or larger than 1 GiB.
        ConfigError: An argument is invalid.

    Examples:
        >>> robust_tpu.UnicodeCharsVocabulary("vocab.txt", 50).encode_chars("the dog").shape
        (4, 50)
    """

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
        """The number of character ids per word."""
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
        """Spell a word.

        Args:
            word: Any word.

        Returns:
            Its `max_word_length` character ids.
        """
        return self._spell([word])[0]

    def encode_chars(self, sentence: Any, reverse: bool = False, split: bool = True) -> Array:
        """Turn a sentence into character ids.

        Args:
            sentence: A string, or with `split=False` a list of words.
            reverse: The words are already reversed, so swap `<S>` and `</S>`.
            split: Split the string at white space.

        Returns:
            A row for each word, between those for `<S>` and `</S>`.
        """
        first, last = (self.eos_chars, self.bos_chars) if reverse else (self.bos_chars, self.eos_chars)
        tokens = sentence.split() if split else sentence
        return np.vstack([first, self._spell(list(tokens)), last])

    def _spell(self, some: list[str]) -> Array:
        encoded = [word.encode("utf-8", "ignore") for word in some]
        lengths = np.array([len(word) for word in encoded], int)
        words = Words(np.frombuffer(b"".join(encoded) + bytes(WIDEST), np.uint8), np.cumsum(lengths) - lengths, lengths)
        rows = self._speller.spell(words, words.heads())
        rows[[word == "<S>" for word in some]] = self.bos_chars
        rows[[word == "</S>" for word in some]] = self.eos_chars
        return rows


def _read(path: str, encoding: str | None) -> list[bytes]:
    chunks = []
    size = 0
    try:
        with access.Source(path) as source:
            for chunk in text_file.TextFile(source, encoding):
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_BYTES:
                    raise CorpusError(f"{path}: past the limit of {MAX_BYTES:,} bytes. Is it really the vocabulary?")
    except BadFile as fault:
        raise CorpusError(str(fault)) from None
    return chunks

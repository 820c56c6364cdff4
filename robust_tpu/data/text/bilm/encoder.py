"""Turning tokens into the arrays that bilm's model takes."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from ....base import arguments
from ....base.arrays import Array
from .. import formats
from ..formats import Located, Tokens
from . import characters, words
from .entries import Entries
from .vocabulary import UnicodeCharsVocabulary, Vocabulary
from .words import Words

_NEEDED = ("size", "id_to_word", "encode")
_TRIED_WORDS = 2000


class WordEncoder(formats.Encoder):
    """Does for many words at once what a vocabulary, ours or bilm's, does for one. The marker is the empty word."""

    def __init__(self, vocab: Any) -> None:
        if not all(hasattr(vocab, name) for name in _NEEDED):
            fix = "Pass Tokenizer(source), Vocabulary(filename) or UnicodeCharsVocabulary(filename, 50)."
            arguments.refuse("vocab", vocab, "must be a vocabulary object, ours or bilm's, or a Tokenizer", fix)
        self._vocab = vocab
        self.entries = vocab._entries if isinstance(vocab, Vocabulary) else _entries_of(vocab)
        self.entries.require_usable()
        self.max_word_length = vocab.max_word_length if hasattr(vocab, "encode_chars") else None
        self._speller = characters.Speller(self.max_word_length) if self.max_word_length else None

    def describe(self) -> str:
        return f"{self.entries.size} entries, max_word_length={self.max_word_length}, digest {self.entries.digest()}"

    def locate(self, blocks: list[bytes]) -> Located:
        text = words.as_text(*blocks)
        found = words.word_bounds(text)
        bounds = np.empty((len(found) + 1, 2), np.min_scalar_type(len(text)))
        bounds[:-1], bounds[-1] = found, 0
        return Located(text, bounds, *words.sentences(text, found))

    def markers(self, tokens: Tokens) -> Array:
        return tokens.items[..., 0] == tokens.items[..., 1]

    def count_unknown(self, some: Words) -> int:
        return int(np.count_nonzero(self.entries.table.look_up(some, -1) < 0))

    def require_same_as_vocab(self, sample: Words) -> None:
        """A subclass may change how words are encoded, which would otherwise be ignored silently."""
        if type(self._vocab) in (Vocabulary, UnicodeCharsVocabulary):
            return
        some = sample.select(np.arange(0, len(sample.starts), len(sample.starts) // _TRIED_WORDS + 1))
        line = b" ".join(some.as_bytes()).decode()
        ids = self.entries.table.look_up(some, self.entries.unk)
        same = np.array_equal(self._vocab.encode(line)[1:-1], ids)
        if not same or (
            self._speller
            and not np.array_equal(self._vocab.encode_chars(line)[1:-1], self._spell(some, some.heads(), ids))
        ):
            fix = "Apply its changes, such as lower case, to the corpus, and pass a plain vocabulary."
            arguments.refuse("vocab", type(self._vocab).__name__, "encodes words unlike bilm's vocabularies", fix)

    def batches(self, tokens: Tokens, num_steps: int, reverse: bool) -> Iterator[dict[str, Any]]:
        run = _as_words(tokens)
        rows = len(tokens.items)
        heads = run.heads(self.entries.table.width)
        inputs, targets = (ids.reshape(rows, -1) for ids in self._ids(run, heads, reverse))
        starts = run.starts.reshape(rows, -1)
        lengths = run.lengths.reshape(rows, -1)
        heads = heads.reshape(*starts.shape, -1)
        for first in range(0, inputs.shape[1] - 1, num_steps):
            now = np.s_[:, first : first + num_steps]
            batch: dict[str, Any] = {"token_ids": inputs[now].copy(), "tokens_characters": None}
            if self._speller:
                some = Words(run.text, starts[now].ravel(), lengths[now].ravel())
                own_heads = np.ascontiguousarray(heads[now]).reshape(len(some.starts), -1)
                spelled = self._spell(some, own_heads, batch["token_ids"].ravel())
                batch["tokens_characters"] = spelled.reshape(rows, num_steps, -1)
            batch["next_token_id"] = targets[:, first + 1 : first + num_steps + 1].copy()
            yield batch

    def sentences(self, tokens: Tokens, reverse: bool) -> Iterator[tuple[Array, Array | None]]:
        run = _as_words(tokens)
        marks = np.flatnonzero(run.lengths == 0)
        doubled = run.select(np.insert(np.arange(len(run.starts)), marks[1:-1], marks[1:-1]))
        ends = marks[1:] + np.arange(len(marks) - 1)
        heads = doubled.heads(self.entries.table.width)
        ids, targets = self._ids(doubled, heads, reverse)
        ids[ends] = targets[ends]
        spelled = self._spell(doubled, heads, ids) if self._speller else None
        for first, last in zip([0, *(ends + 1).tolist()], (ends + 1).tolist()):
            yield ids[first:last], None if spelled is None else spelled[first:last]

    def _ids(self, tokens: Words, heads: Array, reverse: bool) -> tuple[Array, Array]:
        """The tokens' ids as inputs and as targets, which differ at the markers."""
        entries = self.entries
        inputs = entries.table.look_up(tokens, entries.unk, heads)
        targets = inputs.copy()
        marks = np.flatnonzero(tokens.lengths == 0)
        inputs[marks], targets[marks] = (entries.eos, entries.bos) if reverse else (entries.bos, entries.eos)
        return inputs, targets

    def _spell(self, some: Words, heads: Array, ids: Array) -> Array:
        assert self._speller
        rows = self._speller.spell(some, heads)
        rows[np.flatnonzero(ids == self.entries.bos)] = self._speller.mark(characters.BEGIN_SENTENCE)
        rows[np.flatnonzero(ids == self.entries.eos)] = self._speller.mark(characters.END_SENTENCE)
        return rows


def _as_words(tokens: Tokens) -> Words:
    starts = tokens.items[..., 0]
    ends = tokens.items[..., 1]
    return Words(tokens.text, (starts + tokens.offsets).ravel(), np.subtract(ends, starts, dtype=np.intp).ravel())


def _entries_of(vocab: Any) -> Entries:
    lines = "".join([vocab.id_to_word(number) + "\n" for number in range(vocab.size)])
    entries = Entries("the vocabulary", [lines.encode("utf-8", "surrogatepass")])
    entries.warn()
    return entries

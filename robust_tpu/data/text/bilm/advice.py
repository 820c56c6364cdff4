"""Warnings of a corpus and a vocabulary that would train a useless model. Each judges by a sample of the text."""

from __future__ import annotations

import numpy as np

from ....base.output import log
from .encoder import WordEncoder
from .words import Words

_LONG_WORD_BYTES = 48  # ELMo's longest word, in bytes.
_FREQUENT_WORDS = 20  # How many of the most frequent words are checked,
_FREQUENT_FACTOR = 10  # if their counts are this many times the mean.


def check(encoder: WordEncoder, sample: Words) -> None:
    warn_if_mostly_unknown(encoder.count_unknown(sample) / len(sample.starts))
    warn_if_unsplit(sample, encoder.max_word_length)


def warn_if_mostly_unknown(rate: float) -> None:
    if rate > 0.5:
        log.warning(
            "%.0f%% of the words are not in the vocabulary. Check that it was made for this corpus, with the same "
            "case, tokenization and encoding.",
            100 * rate,
        )


def warn_if_unsplit(sample: Words, max_word_length: int | None) -> None:
    """Chinese, Japanese or Thai has no spaces until it is tokenized, so a "word" is an entire sentence."""
    room = max_word_length - 2 if max_word_length else _LONG_WORD_BYTES
    share_of_words = float(np.mean(sample.lengths > room))
    share_of_text = sample.lengths[sample.lengths > _LONG_WORD_BYTES].sum() / sample.lengths.sum()
    if share_of_words > 0.5 or share_of_text > 0.5:
        effect = ", where their characters are cut off" if max_word_length else ""
        log.warning(
            "The text does not seem to be split into words: %.0f%% of them are longer than %d bytes%s. "
            "Put spaces between the words, or use a Tokenizer.",
            100 * share_of_words,
            room,
            effect,
        )


def warn_if_not_by_frequency(encoder: WordEncoder, sample: Words) -> None:
    entries = encoder.entries
    ids = entries.table.look_up(sample, -1)
    known, counts = np.unique(ids[ids >= 0], return_counts=True)
    if not len(known):
        return
    top = np.argsort(-counts)[:_FREQUENT_WORDS]
    frequent = known[top[counts[top] >= _FREQUENT_FACTOR * counts.mean()]]
    if len(frequent) and np.median(frequent) > max(entries.size / 20, 5 * _FREQUENT_WORDS):
        log.warning(
            "The vocabulary is not in order of frequency: the common word %r has id %d of %d. bilm's sampled softmax "
            "takes ids for ranks, so it will train badly. For a new model, use write_vocabulary.",
            entries.word(int(frequent.max())),
            frequent.max(),
            entries.size,
        )

"""The rules that bilm's `options` must follow to train on a corpus."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from ....base.output import log
from ....errors import Problem
from ...batches import Share
from ..batches import TextBatches
from . import characters
from .encoder import WordEncoder


def fitted(
    options: Mapping[str, Any], batches: TextBatches, share: Share, size: int, start_step: int
) -> dict[str, Any]:
    """`train()` counts its batches from 1 even after a restart, so it is then told of one epoch with those left."""
    tokens = batches.layout(share).num_tokens // share.host_count
    facts = {"n_train_tokens": tokens, "n_epochs": batches.epochs, "n_tokens_vocab": size}
    for key, value in facts.items():
        if options.get(key, value) != value:
            log.warning("options[%r] was %s, but the dataset has %d. Using that.", key, options[key], value)
    if start_step:
        facts.update(
            n_epochs=1, n_train_tokens=(batches.count(share) - start_step) * share.batch_size * share.num_steps
        )
    return {**options, **facts}


def problems(options: Mapping[str, Any], batches: TextBatches, encoder: WordEncoder) -> list[Problem]:
    found = [
        *_softmax(options, encoder.entries.size),
        *_characters(options.get("char_cnn"), encoder.max_word_length),
    ]
    if options.get("bidirectional") and len(batches.reversals) == 1:
        rule = "the dataset has one direction only"
        found.append(_problem("bidirectional", True, rule, "Pass bidirectional=True to ShardedLMDataset."))
    if batches.padded:
        rule = "bilm ignores the weights, and would train on the padding"
        found.append(_problem("pad_last_batch", True, rule, "Leave it out."))
    return found


def _softmax(options: Mapping[str, Any], size: int) -> Iterator[Problem]:
    if options.get("n_tokens_vocab", size) != size:
        fix = f"Set it to {size}, or if you restart from a checkpoint, use the vocabulary that it was trained with."
        yield _problem("n_tokens_vocab", options["n_tokens_vocab"], f"the vocabulary has {size} entries", fix)
    samples = options.get("n_negative_samples_batch", 0)
    if options.get("sample_softmax", True) and samples > size:
        rule = f"more than the {size} entries of the vocabulary, from which they are drawn without repeats"
        fix = f"Use at most {size}, or the full softmax with 'sample_softmax': False."
        yield _problem("n_negative_samples_batch", samples, rule, fix)


def _characters(cnn: Mapping[str, Any] | None, max_word_length: int | None) -> Iterator[Problem]:
    if cnn is None:
        return
    length = cnn.get("max_characters_per_token")
    if length != max_word_length:
        rule = f"the vocabulary's max_word_length is {max_word_length}"
        fix = f"Use UnicodeCharsVocabulary(filename, {length})."
        yield _problem("char_cnn.max_characters_per_token", length, rule, fix)
    if cnn.get("n_characters") != characters.COUNT:
        rule = f"bilm trains with {characters.COUNT} character ids"
        yield _problem("char_cnn.n_characters", cnn.get("n_characters"), rule, f"Set it to {characters.COUNT}.")


def _problem(key: str, value: Any, rule: str, fix: str) -> Problem:
    return Problem("bilm-options", key, value, rule, fix)

"""ShardedLMDataset, the replacement for bilm's LMDataset and BidirectionalLMDataset."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any, Callable, Iterator, Mapping

from ..base import arguments, storage
from ..base.output import log
from ..errors import ConfigError
from . import files, fingerprint as fingerprints, options as bilm_options, tf_input, tfrecords, words
from .batches import Batch, Batches
from .encoder import Encoder
from .index import Corpus, abridged
from .schedule import Order, Share
from .words import Array

_NO_TRAINING_TEXT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|held.?out|vocab|vocabulary)(?![a-z])")


class ShardedLMDataset:
    """Batches for a language model from text files with one tokenised sentence on each line.

    The positional arguments and the batches are bilm's. Unlike bilm's datasets, this one ends, after `epochs` passes;
    it never holds a whole shard; and a batch depends only on its step, so a job can resume exactly. The
    files are scanned here, so that a bad one raises CorpusError before training starts.

    Args:
        filepattern: A path or glob, local or in a bucket, or a list of them.
        vocab: A Vocabulary or UnicodeCharsVocabulary, ours or bilm's.
        reverse: Reverse each sentence.
        test: Read the shards in sorted order, and by default once. Otherwise each epoch shuffles them.
        shuffle_on_load: Shuffle the sentences too.
        epochs: Passes over the corpus. Required unless `test`, as a default would cut training short.
        bidirectional: Add the reversed sentences, under keys that end in "_reverse".
        seed: Fixes the order, on every machine and in every release.
        host_index, host_count: Which part of the global batch this process reads.
        pad_last_batch: Pad each epoch's last tokens to a batch instead of dropping them, and add "weights".
        held_out: Files to leave out although `filepattern` matches them.
        encoding: Of files with no byte-order mark. The default is UTF-8, whatever the locale.
        skip_bad_shards: Leave out, with a warning, files whose content is at fault.
        progress: How the scan shows progress: "auto", "bars", "lines", "json" or "none".
    """

    def __init__(
        self,
        filepattern: files.Patterns,
        vocab: Any,
        reverse: bool = False,
        test: bool = False,
        shuffle_on_load: bool = False,
        *,
        epochs: int | None = None,
        bidirectional: bool = False,
        seed: int = 0,
        host_index: int = 0,
        host_count: int = 1,
        pad_last_batch: bool = False,
        held_out: files.Patterns | None = None,
        encoding: str | None = None,
        skip_bad_shards: bool = False,
        progress: str = "auto",
    ) -> None:
        if epochs is None and not test:
            arguments.refuse("epochs", epochs, "is required unless test=True", "Pass the number of passes, say 10.")
        epochs = arguments.integer("epochs", 1 if epochs is None else epochs)
        if reverse and bidirectional:
            fix = "Drop it. To replace BidirectionalLMDataset, pass test and shuffle_on_load by name."
            arguments.refuse("reverse", reverse, "a bidirectional dataset has both directions", fix)
        if arguments.integer("seed", seed, minimum=0) >= 2**64:
            arguments.refuse("seed", seed, "must be below 2**64", "Pass a smaller one.")
        self._host = (
            arguments.integer("host_index", host_index, minimum=0),
            arguments.integer("host_count", host_count),
        )
        if host_index >= host_count:
            arguments.refuse("host_index", host_index, f"must be below host_count={host_count}", "Count from 0.")

        self._vocab = vocab
        self._progress = progress
        encoder = Encoder(vocab)
        corpus = Corpus(_choose_files(filepattern, held_out, test), encoding, progress)
        corpus.require_text(skip_bad_shards)
        sample = words.split(corpus.sample())
        encoder.require_same_as_vocab(sample)
        warn_if_mostly_unknown(encoder.count_unknown(sample) / len(sample.starts))
        order = Order(int(seed), 0, not test, bool(shuffle_on_load))
        reversals = (False, True) if bidirectional else (bool(reverse),)
        self._batches = Batches(corpus, encoder, order, reversals, epochs, bool(pad_last_batch))

    @property
    def vocab(self) -> Any:
        return self._vocab

    @property
    def max_word_length(self) -> int | None:
        """None if the vocabulary has no character ids."""
        return self._batches.encoder.max_word_length

    @property
    def shards(self) -> list[str]:
        """The files in use, sorted."""
        return [shard.path for shard in self._batches.corpus.shards]

    @property
    def num_tokens(self) -> int:
        """Predictions in one epoch, over all hosts: the words, and one for each sentence."""
        return self._batches.corpus.num_tokens

    @property
    def epoch(self) -> int:
        """The epoch being read, from 0."""
        return self._batches.epoch

    def num_batches(self, batch_size: int, num_steps: int) -> int:
        """Batches in all epochs, the same on every host. Here and below, `batch_size` is this host's rows."""
        return self._batches.count(self._share(batch_size, num_steps))

    def num_dropped_tokens(self, batch_size: int, num_steps: int) -> int:
        """Tokens at the end of each epoch that do not fill a global batch."""
        return self._batches.layout(self._share(batch_size, num_steps)).dropped

    def fingerprint(self, batch_size: int, num_steps: int) -> str:
        """Stands for all that decides the batches. Save it with a checkpoint, and pass it back when you resume."""
        return self._batches.fingerprint(self._share(batch_size, num_steps))

    def iter_batches(
        self, batch_size: int, num_steps: int, *, start_step: int = 0, fingerprint: str | None = None
    ) -> Iterator[Batch]:
        """The batches from number `start_step` to the end. Each row continues in the same row of the next batch."""
        share = self._share(batch_size, num_steps, fingerprint)
        return self._batches.read(share, self._batches.check_start(share, start_step))

    def get_sentence(self) -> Iterator[tuple[Array, Array | None]]:
        """Word ids and character ids of each sentence of each epoch. Hosts take the sentences in turn."""
        index, count = self._host
        return itertools.islice(self._batches.sentences(), index, None, count)

    def fit_options(self, options: Mapping[str, Any], n_gpus: int = 1) -> dict[str, Any]:
        """A copy of bilm's `options` with which its `train()` ends, and saves, on this dataset's last batch.

        Raises ConfigError if the options do not suit the vocabulary or the dataset.
        """
        batches = self._batches
        size = batches.encoder.entries.size
        problems = bilm_options.problems(options, batches)
        if problems:
            raise ConfigError(problems)
        rows = arguments.integer("batch_size", options.get("batch_size")) * arguments.integer("n_gpus", n_gpus)
        share = self._share(rows, arguments.integer("unroll_steps", options.get("unroll_steps")))
        tokens = batches.layout(share).num_tokens // share.host_count
        fitted = {"n_train_tokens": tokens, "n_epochs": batches.epochs, "n_tokens_vocab": size}
        for key, value in fitted.items():
            if options.get(key, value) != value:
                log.warning("options[%r] was %s, but the dataset has %d. Using that.", key, options[key], value)
        return {**options, **fitted}

    def as_tf_dataset(
        self,
        batch_size: int,
        num_steps: int,
        *,
        start_step: int = 0,
        fingerprint: str | None = None,
        input_context: Any = None,
        tfrecords: storage.PathLike | None = None,
    ) -> Any:
        """`iter_batches` as a tf.data.Dataset with static shapes.

        With tf.distribute's `input_context`, the host comes from there and `batch_size` is one replica's rows. With
        `tfrecords`, the batches are read from that folder, which `export_tfrecords` wrote.
        """
        feed = tf_input.Feed.of(self._share(batch_size, num_steps), input_context=input_context)
        self._require_fingerprint(feed.share, fingerprint)
        return tf_input.dataset(self._batches, feed, self._batches.check_start(feed.share, start_step), tfrecords)

    def input_fn(
        self,
        num_steps: int,
        *,
        batch_size: int | None = None,
        first_step: int = 0,
        tfrecords: storage.PathLike | None = None,
    ) -> Callable[..., Any]:
        """An input_fn for Estimator and TPUEstimator. Each batch is the `features`; there are no `labels`.

        Training resumes at the global step, and is refused if the data is not what the model folder began with.
        `first_step` is the global step at which this dataset begins, for training on from another's checkpoint.
        `batch_size` is needed only if `params` has none.
        """
        arguments.integer("num_steps", num_steps)
        arguments.integer("first_step", first_step, minimum=0)

        def input_fn(params: Any = None, mode: str | None = None, config: Any = None, input_context: Any = None) -> Any:
            share = self._share(tf_input.batch_size_from(params, batch_size), num_steps)
            feed = tf_input.Feed.of(share, params=params, config=config, input_context=input_context)
            return tf_input.estimator_dataset(self._batches, feed, mode, config, first_step, tfrecords)

        return input_fn

    def export_tfrecords(self, folder: storage.PathLike, batch_size: int, num_steps: int) -> None:
        """Write all hosts' batches of all epochs to `folder`, for a remote TPU, which cannot run a Python generator."""
        share = self._share(batch_size, num_steps)
        tfrecords.export(self._batches, Share(share.global_rows, num_steps, 0, 1), folder, self._progress)

    def _share(self, batch_size: Any, num_steps: int, fingerprint: str | None = None) -> Share:
        share = Share(
            arguments.integer("batch_size", batch_size), arguments.integer("num_steps", num_steps), *self._host
        )
        self._require_fingerprint(share, fingerprint)
        return share

    def _require_fingerprint(self, share: Share, saved: str | None) -> None:
        if saved is not None:
            fix = "Go back to the saved data and settings, or start again at step 0."
            fingerprints.require_same(saved, self._batches.fingerprint(share), source="the saved fingerprint", fix=fix)


def warn_if_mostly_unknown(rate: float) -> None:
    if rate > 0.5:
        log.warning(
            "%.0f%% of the words are not in the vocabulary. Check that it was made for this corpus, with the same "
            "case, tokenisation and encoding.",
            100 * rate,
        )


def _choose_files(filepattern: files.Patterns, held_out: files.Patterns | None, test: bool) -> list[files.File]:
    found = files.find(filepattern)
    if held_out is not None:
        unwanted = {os.path.realpath(file.path) for file in files.find(held_out, "held_out")}
        overlap = [file.path for file in found if os.path.realpath(file.path) in unwanted]
        if len(overlap) == len(found):
            arguments.refuse("held_out", held_out, "matches every file of the corpus", "Narrow it.")
        if overlap:
            log.warning("Leaving out held-out files that the pattern matches: %s", ", ".join(abridged(overlap)))
        found = [file for file in found if os.path.realpath(file.path) not in unwanted]
    doubtful = [file.path for file in found if _NO_TRAINING_TEXT.search(os.path.basename(file.path).lower())]
    if not test and 0 < len(doubtful) < len(found):
        log.warning(
            "Training on files that, by their names, are not training text: %s. Narrow the pattern, or pass held_out.",
            ", ".join(abridged(doubtful)),
        )
    return found

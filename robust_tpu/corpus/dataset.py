"""ShardedLMDataset: text for language models, and the replacement for bilm's LMDataset and BidirectionalLMDataset."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any, Callable, Iterable, Iterator, Mapping

from ..base import arguments, storage
from ..base.arrays import Array
from ..base.output import log
from ..data import batches as stepwise, files, keras_fit
from ..data.batches import Share
from ..data.feed import Feed, batch_size_from
from ..data.indexing import abridged
from ..errors import ConfigError
from . import tf_input, tfrecords
from .batches import Batch, TextBatches
from .bilm import advice, options as bilm_options, words
from .bilm.encoder import WordEncoder
from .bilm.scanner import WordScanner
from .documents import Reading
from .formats import Encoder, Scanner
from .index import Corpus
from .schedule import Order
from .subwords.encoder import SubwordEncoder, SubwordScanner
from .subwords.tokenizer import Tokenizer

_NO_TRAINING_TEXT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|held.?out|vocab|vocabulary)(?![a-z])")


class ShardedLMDataset:
    """Batches for a language model from text, JSON Lines or Parquet files.

    The positional arguments and the batches are bilm's. Unlike bilm's datasets, this one ends, after `epochs` passes;
    it never holds a whole shard; and a batch depends only on its step, so a job can resume exactly. The
    files are scanned here, so that a bad one raises CorpusError before training starts.

    Args:
        filepattern: A path or glob, local or in a bucket, or a list of them.
        vocab: A Tokenizer, or for text that is split into words a vocabulary, ours or bilm's.
        reverse: Reverse each sentence.
        test: Read the shards in sorted order, and by default once. Otherwise each epoch shuffles them.
        shuffle_on_load: Shuffle the sentences too.
        epochs: Passes over the corpus. Required unless `test`, as a default would cut training short.
        bidirectional: Add the reversed sentences, under keys that end in "_reverse".
        seed: Fixes the order, on every machine and in every release.
        host_index, host_count: Which part of the global batch this process reads.
        pad_last_batch: Pad each epoch's last tokens to a batch instead of dropping them, and add "weights".
        segments: Add "segment_ids" and "positions", which tell the documents of a row apart.
        start_step: The batch to begin at where no other is given, for a loop that gives none, such as bilm's.
        text_field: The field of JSON Lines and Parquet files that holds the text.
        held_out: Files to leave out although `filepattern` matches them.
        encoding: Of files with no byte-order mark. The default is UTF-8, whatever the locale.
        skip_bad_shards: Leave out, with a warning, files whose content is at fault.
        index_dir: A folder that hosts share, in which the scan's results are looked for and kept.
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
        segments: bool = False,
        start_step: int = 0,
        text_field: str = "text",
        held_out: files.Patterns | None = None,
        encoding: str | None = None,
        skip_bad_shards: bool = False,
        index_dir: storage.PathLike | None = None,
        progress: str = "auto",
    ) -> None:
        if epochs is None and not test:
            arguments.refuse("epochs", epochs, "is required unless test=True", "Pass the number of passes, say 10.")
        epochs = arguments.integer("epochs", 1 if epochs is None else epochs)
        if reverse and bidirectional:
            fix = "Drop it. To replace BidirectionalLMDataset, pass test and shuffle_on_load by name."
            arguments.refuse("reverse", reverse, "a bidirectional dataset has both directions", fix)
        order = Order(stepwise.check_seed(seed), 0, not test, bool(shuffle_on_load))
        self._host = stepwise.check_host(host_index, host_count)
        self._start_step = arguments.integer("start_step", start_step, minimum=0)
        self._vocab, self._progress = vocab, progress

        scanner, encoder = _format(vocab, Reading.of(encoding, text_field))
        corpus = Corpus(_choose_files(filepattern, held_out, test), scanner, progress, index_dir)
        corpus.require_text(skip_bad_shards)
        if isinstance(encoder, WordEncoder):
            sample = words.of_blocks(corpus.sample())
            encoder.require_same_as_vocab(sample)
            advice.check(encoder, sample)
        reversals = (False, True) if bidirectional else (bool(reverse),)
        self._batches = TextBatches(corpus, encoder, order, reversals, epochs, bool(pad_last_batch), bool(segments))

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
        """Predictions in one epoch, over all hosts: the words or ids, and one for each sentence or document."""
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
        share = self._share(batch_size, num_steps)
        return stepwise.hand_out(self._batches.read(share, self._start(share, start_step, fingerprint)))

    def get_sentence(self) -> Iterator[tuple[Array, Array | None]]:
        """Word ids and character ids of each sentence of each epoch. Hosts take the sentences in turn.

        With a Tokenizer, these are a document's ids with its end token, and None.
        """
        index, count = self._host
        return itertools.islice(self._batches.sentences(), index, None, count)

    def fit_options(
        self, options: Mapping[str, Any], n_gpus: int = 1, *, fingerprint: str | None = None
    ) -> dict[str, Any]:
        """A copy of bilm's `options` with which its `train()` ends, and saves, on this dataset's last batch.

        Raises ConfigError if the options do not suit the vocabulary or the dataset, and CorpusError if a saved
        `fingerprint` is of other data.
        """
        batches, encoder = self._batches, self._batches.encoder
        if not isinstance(encoder, WordEncoder):
            arguments.refuse("vocab", "Tokenizer", "bilm trains on words", "Pass a Vocabulary.")
        problems = bilm_options.problems(options, batches, encoder)
        if problems:
            raise ConfigError(problems)
        if options.get("sample_softmax", True):
            advice.warn_if_not_by_frequency(encoder, words.of_blocks(batches.corpus.sample()))
        rows = arguments.integer("batch_size", options.get("batch_size")) * arguments.integer("n_gpus", n_gpus)
        share = self._share(rows, arguments.integer("unroll_steps", options.get("unroll_steps")))
        return bilm_options.fitted(options, batches, share, encoder.entries.size, self._start(share, 0, fingerprint))

    def fit_arguments(
        self, model: Any, batch_size: int, num_steps: int, *, callbacks: Iterable[Any] = (), first_step: int = 0
    ) -> dict[str, Any]:
        """Keyword arguments for Keras's `model.fit`. The batches are those of `as_tf_dataset(as_supervised=True)`.

        Training resumes at the optimizer's step, after a BackupAndRestore among `callbacks` has restored it.
        `first_step` is the optimizer's step at which this dataset begins.
        """
        share = self._share(batch_size, num_steps)

        def dataset_from(step: int) -> Any:
            return tf_input.dataset(self._batches, Feed(share), step, None, supervised=True)

        return keras_fit.fit_arguments(self._batches, share, dataset_from, model, callbacks, first_step)

    def as_tf_dataset(
        self,
        batch_size: int,
        num_steps: int,
        *,
        start_step: int = 0,
        fingerprint: str | None = None,
        input_context: Any = None,
        tfrecords: storage.PathLike | None = None,
        as_supervised: bool = False,
    ) -> Any:
        """`iter_batches` as a tf.data.Dataset with static shapes.

        With tf.distribute's `input_context`, the host comes from there and `batch_size` is one replica's rows. With
        `tfrecords`, the batches are read from that folder, which `export_tfrecords` wrote. With `as_supervised`, a
        batch is Keras's tuple: the inputs, the targets and, if it may be padded, the weights.
        """
        feed = Feed.of(self._share(batch_size, num_steps), input_context=input_context)
        start = self._start(feed.share, start_step, fingerprint)
        return tf_input.dataset(self._batches, feed, start, tfrecords, as_supervised)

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
            share = self._share(batch_size_from(params, batch_size), num_steps)
            feed = Feed.of(share, params=params, config=config, input_context=input_context)
            return tf_input.estimator_dataset(self._batches, feed, mode, config, first_step, tfrecords)

        return input_fn

    def export_tfrecords(self, folder: storage.PathLike, batch_size: int, num_steps: int) -> None:
        """Write all hosts' batches of all epochs to `folder`, for a remote TPU, which cannot run a Python generator."""
        share = self._share(batch_size, num_steps)
        tfrecords.export(self._batches, Share(share.global_rows, 0, 1, num_steps), folder, self._progress)

    def _share(self, batch_size: Any, num_steps: int) -> Share:
        return Share(
            arguments.integer("batch_size", batch_size), *self._host, arguments.integer("num_steps", num_steps)
        )

    def _start(self, share: Share, start_step: int, fingerprint: str | None) -> int:
        step = arguments.integer("start_step", start_step, minimum=0) or self._start_step
        return self._batches.check_start(share, step, fingerprint)


def _format(vocab: Any, reading: Reading) -> tuple[Scanner, Encoder]:
    if not isinstance(vocab, Tokenizer):
        return WordScanner(reading), WordEncoder(vocab)
    encoder = SubwordEncoder(vocab)
    return SubwordScanner(encoder.backend, reading), encoder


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

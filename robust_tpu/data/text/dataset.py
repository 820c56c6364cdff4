"""ShardedLMDataset: text for language models, and the replacement for bilm's LMDataset and BidirectionalLMDataset."""

from __future__ import annotations

import itertools
import math
import numbers
from typing import Any, Callable, Iterable, Iterator, Mapping

from ...base import arguments, storage
from ...base.arrays import Array
from ...datafiles import access
from ...errors import ConfigError
from .. import batches as stepwise, keras_fit
from ..batches import Share
from ..feed import Feed, batch_size_from
from . import export, opening, tf_input
from .batches import Batch, TextBatches
from .bilm import advice, options as bilm_options, words
from .bilm.encoder import WordEncoder
from .bilm.scanner import WordScanner
from .documents import ReadOptions
from .formats import Encoder, Scanner
from .schedule import Order
from .subwords.encoder import SubwordEncoder, SubwordScanner
from .subwords.tokenizer import Tokenizer


class ShardedLMDataset:
    """Batches for a language model from text, JSON Lines or Parquet files.

    The positional arguments and the batches are bilm's. Unlike bilm's datasets, this one ends after `epochs` passes and
    never holds an entire shard. A batch depends only on its step, so a job can resume exactly. The constructor scans
    the files, so that a bad one is found before training starts.

    Args:
        filepattern: A path, a glob (`**` too) or a list of them, local or in a bucket.
        vocab: A Tokenizer, or for text that is split into words a vocabulary, ours or bilm's.
        reverse: Reverse each sentence.
        test: Read the shards in sorted order, and by default once. Otherwise each epoch shuffles them.
        shuffle_on_load: Shuffle the sentences too.
        epochs: Passes over the corpus. Required unless `test`, since a default could end training early.
        bidirectional: Add the reversed sentences, under keys that end in "_reverse".
        seed: Fixes the order, on every machine and in every release.
        host_index: Which part of the global batch this process reads, from 0.
        host_count: The number of hosts. The global batch has `batch_size * host_count` rows.
        pad_last_batch: Pad each epoch's last tokens to a batch instead of dropping them, and add "weights".
        segments: Add "segment_ids" and "positions", which distinguish the documents in a row.
        start_step: The first batch, for a loop that passes no start, such as bilm's.
        text_field: The field of JSON Lines and Parquet files that holds the text, or its path, such as "meta.body".
        held_out: Files to leave out although `filepattern` matches them.
        encoding: The encoding of files with no byte-order mark. By default UTF-8, whatever the locale.
        skip_bad_shards: Leave out files with invalid content, with a warning.
        max_bad_documents: Leave out up to this many lines or rows that hold no valid text, each with a warning.
        index_dir: A folder in which hosts share the scan's results.
        cache_limit: Stream this host's share from `index_dir`, holding at most this many bytes of it, and none on disk.
            With `shuffle_on_load`, the order is not the one without a limit. The limit's value has no effect on it.
        progress: How the scan shows its progress: "auto", "bars", "lines", "json" or "none".

    Raises:
        CorpusError: A file is missing or invalid, or the corpus is too large. The message has the file and the line.
        ConfigError: An argument is invalid.

    Examples:
        >>> data = robust_tpu.ShardedLMDataset("train/*.txt", robust_tpu.Vocabulary("vocab.txt"), epochs=2)
        >>> data.num_tokens, data.num_batches(batch_size=4, num_steps=10)
        (400, 20)
        >>> [batch["token_ids"].shape for batch in data.iter_batches(4, 10, start_step=18)]
        [(4, 10), (4, 10)]
    """

    def __init__(
        self,
        filepattern: access.Patterns,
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
        held_out: access.Patterns | None = None,
        encoding: str | None = None,
        skip_bad_shards: bool = False,
        max_bad_documents: int = 0,
        index_dir: storage.PathLike | None = None,
        cache_limit: float | None = None,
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
        self._vocab = vocab
        self._progress = progress

        scanner, encoder = _format(vocab, ReadOptions.of(encoding, text_field, max_bad_documents))
        found = opening.find(filepattern, index_dir, held_out)
        if not test:
            opening.warn_if_not_for_training(found)
        corpus = opening.open_corpus(found, scanner, index_dir, _check_cache_limit(cache_limit), progress)
        corpus.inventory.require_text(skip_bad_shards, max_bad_documents)
        if isinstance(encoder, WordEncoder):
            sample = words.of_blocks(corpus.sample())
            encoder.require_same_as_vocab(sample)
            advice.check(encoder, sample)
        reversals = (False, True) if bidirectional else (bool(reverse),)
        self._batches = TextBatches(corpus, encoder, order, reversals, epochs, bool(pad_last_batch), bool(segments))

    @property
    def vocab(self) -> Any:
        """The vocabulary or Tokenizer that was passed."""
        return self._vocab

    @property
    def max_word_length(self) -> int | None:
        """The number of character ids per word, or None if the vocabulary has none."""
        return self._batches.encoder.max_word_length

    @property
    def shards(self) -> list[str]:
        """The files in use, sorted."""
        return [shard.path for shard in self._batches.corpus.inventory.shards]

    @property
    def num_tokens(self) -> int:
        """Predictions in one epoch, over all hosts: the words or ids, and one for each sentence or document."""
        return self._batches.corpus.inventory.num_tokens

    @property
    def epoch(self) -> int:
        """The epoch being read, from 0."""
        return self._batches.epoch

    def num_batches(self, batch_size: int, num_steps: int) -> int:
        """Count the batches.

        Args:
            batch_size: This host's rows.
            num_steps: The tokens in each row.

        Returns:
            The number in all epochs, which is the same on every host.

        Raises:
            CorpusError: The data does not fill one batch.
        """
        return self._batches.count(self._share(batch_size, num_steps))

    def num_dropped_tokens(self, batch_size: int, num_steps: int) -> int:
        """Count the tokens that are left out.

        Args:
            batch_size: This host's rows.
            num_steps: The tokens in each row.

        Returns:
            The tokens at the end of each epoch that do not fill a global batch.
        """
        return self._batches.layout(self._share(batch_size, num_steps)).dropped

    def fingerprint(self, batch_size: int, num_steps: int) -> str:
        """Identify everything that decides the batches.

        Args:
            batch_size: This host's rows.
            num_steps: The tokens in each row.

        Returns:
            A string to save with each checkpoint, and to pass back when resuming.
        """
        return self._batches.fingerprint(self._share(batch_size, num_steps))

    def iter_batches(
        self, batch_size: int, num_steps: int, *, start_step: int = 0, fingerprint: str | None = None
    ) -> Iterator[Batch]:
        """Iterate over the batches. Each row continues in the same row of the next batch.

        Args:
            batch_size: This host's rows.
            num_steps: The tokens in each row.
            start_step: The first batch, from 0. Earlier ones are not read.
            fingerprint: A saved result of `fingerprint`, to check that the data is unchanged.

        Returns:
            An iterator over dicts of NumPy arrays, such as "token_ids" and "next_token_id".

        Raises:
            CorpusError: The fingerprint differs, or the data does not fill one batch.
            ConfigError: An argument is invalid, or `start_step` is past the end.
        """
        share = self._share(batch_size, num_steps)
        return stepwise.hand_out(self._batches.read(share, self._start(share, start_step, fingerprint)))

    def get_sentence(self) -> Iterator[tuple[Array, Array | None]]:
        """Iterate over the sentences of every epoch. Hosts take them in turn.

        Returns:
            An iterator over pairs of word ids and character ids. With a Tokenizer, each pair is a document's ids with
                its end token, and None.
        """
        index, count = self._host
        return itertools.islice(self._batches.sentences(), index, None, count)

    def fit_options(
        self, options: Mapping[str, Any], n_gpus: int = 1, *, fingerprint: str | None = None
    ) -> dict[str, Any]:
        """Adjust bilm's options so that its `train()` ends, and saves, on this dataset's last batch.

        Args:
            options: bilm's options.
            n_gpus: The number that `train()` will be given.
            fingerprint: A saved result of `fingerprint`, to check that the data is unchanged.

        Returns:
            A copy of the options.

        Raises:
            ConfigError: The options do not match the vocabulary or the dataset.
            CorpusError: The fingerprint differs.
        """
        batches = self._batches
        encoder = self._batches.encoder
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
        """Make the arguments for Keras's `model.fit`, which resume at the optimizer's step.

        Args:
            model: A compiled Keras model.
            batch_size: This host's rows.
            num_steps: The tokens in each row.
            callbacks: Your callbacks. A BackupAndRestore among them is restored first.
            first_step: The optimizer's step at which this dataset begins.

        Returns:
            Keyword arguments with the data, the epochs and the callbacks.

        Raises:
            CorpusError: The data differs from what the backup was trained on.
            ConfigError: The model is not compiled, or its step is past the end of the data.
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
        """Make a tf.data.Dataset of the batches of `iter_batches`.

        Args:
            batch_size: This host's rows.
            num_steps: The tokens in each row.
            start_step: The first batch, from 0. Earlier ones are not read.
            fingerprint: A saved result of `fingerprint`, to check that the data is unchanged.
            input_context: tf.distribute's InputContext. It gives the host, and `batch_size` is then one replica's rows.
            tfrecords: Read the batches from this folder, which `export_tfrecords` wrote.
            as_supervised: Give Keras's tuples: the inputs, the targets and, with `pad_last_batch`, the weights.

        Returns:
            The dataset, with static shapes.

        Raises:
            CorpusError: The fingerprint differs, or the data does not fill one batch.
            ConfigError: An argument is invalid, or `start_step` is past the end.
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
        """Make an input function for Estimator or TPUEstimator, which resumes at the global step.

        Args:
            num_steps: The tokens in each row.
            batch_size: This host's rows. Needed only if `params` has no batch size.
            first_step: The global step at which this dataset begins, to continue a checkpoint with new data.
            tfrecords: Read the batches from this folder, which `export_tfrecords` wrote.

        Returns:
            The input function. It raises CorpusError if the data differs from what the model folder was trained on.

        Raises:
            ConfigError: An argument is invalid.
        """
        arguments.integer("num_steps", num_steps)
        arguments.integer("first_step", first_step, minimum=0)

        def input_fn(params: Any = None, mode: str | None = None, config: Any = None, input_context: Any = None) -> Any:
            share = self._share(batch_size_from(params, batch_size), num_steps)
            feed = Feed.of(share, params=params, config=config, input_context=input_context)
            return tf_input.estimator_dataset(self._batches, feed, mode, config, first_step, tfrecords)

        return input_fn

    def export_tfrecords(self, folder: storage.PathLike, batch_size: int, num_steps: int) -> None:
        """Write every host's batches of all epochs, for a remote TPU, which cannot run a Python generator.

        Args:
            folder: Where to write, local or in a bucket.
            batch_size: This host's rows.
            num_steps: The tokens in each row.

        Raises:
            CorpusError: The folder holds an export of other data, or cannot be written.
        """
        share = self._share(batch_size, num_steps)
        export.write(self._batches, Share(share.global_rows, 0, 1, num_steps), folder, self._progress)

    def _share(self, batch_size: Any, num_steps: int) -> Share:
        return Share(
            arguments.integer("batch_size", batch_size), *self._host, arguments.integer("num_steps", num_steps)
        )

    def _start(self, share: Share, start_step: int, fingerprint: str | None) -> int:
        step = arguments.integer("start_step", start_step, minimum=0) or self._start_step
        return self._batches.check_start(share, step, fingerprint)


def _format(vocab: Any, reading: ReadOptions) -> tuple[Scanner, Encoder]:
    if not isinstance(vocab, Tokenizer):
        return WordScanner(reading), WordEncoder(vocab)
    encoder = SubwordEncoder(vocab)
    return SubwordScanner(encoder.backend, reading, encoder.bos), encoder


def _check_cache_limit(limit: float | None) -> int | None:
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not 0 < limit < math.inf:
        arguments.refuse("cache_limit", limit, "must be a number of bytes above 0", "For 1 GiB, pass 2**30.")
    return int(limit)

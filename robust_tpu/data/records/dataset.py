"""ShardedRecordDataset."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator

from ...base import arguments, storage
from ...datafiles import access
from .. import audit, batches as stepwise, indexing, keras_fit, resume
from ..batches import Share
from ..feed import Feed, batch_size_from
from . import shards, tfds
from .batches import RecordBatches, as_numpy
from .parsing import Parse
from .schedule import SHUFFLE_WINDOW, WIDE, WIDE_LANES, Order

_LARGEST_WINDOW = 1 << 26


class ShardedRecordDataset:
    """Batches from existing TFRecord files: plain, GZIP or ZLIB.

    The dataset ends after `epochs` passes, and every host gets the same number of batches. A batch depends only on its
    step, so a job can resume exactly, even with another host count. The constructor scans the files once.

    Args:
        filepattern: A path, a glob (`**` too) or a list of them, local or in a bucket.
        epochs: Passes over the records.
        shuffle: Shuffle each epoch anew. Otherwise the batches follow the files, sorted by path. "wide" gives another
            order, which also mixes a few large files, and in which up to 256 hosts each read only their share.
        seed: Fixes the order, on every machine and in every release.
        host_index: Which part of the global batch this process reads, from 0.
        host_count: The number of hosts. The global batch has `batch_size * host_count` rows.
        pad_last_batch: Pad each epoch's last records to a batch instead of dropping them, and add weights.
        shuffle_window: How many records, over all hosts, are permuted together. At most 2**26.
        skip_bad_shards: Leave out files that are empty, truncated or corrupt, with a warning. All hosts leave out the
            same.
        index_dir: A folder in which hosts share the scan's results.
        progress: How the scan shows its progress: "auto", "bars", "lines", "json" or "none".

    Raises:
        CorpusError: A file is missing, empty, truncated or corrupt. The message has its path and the offset.
        ConfigError: An argument is invalid.

    Examples:
        >>> records = robust_tpu.ShardedRecordDataset("records/*", epochs=2)
        >>> records.num_records, records.num_batches(batch_size=8)
        (32, 8)
        >>> [len(batch) for batch in records.iter_batches(8, start_step=6)]
        [8, 8]
    """

    def __init__(
        self,
        filepattern: access.Patterns,
        *,
        epochs: int,
        shuffle: bool | str = True,
        seed: int = 0,
        host_index: int = 0,
        host_count: int = 1,
        pad_last_batch: bool = False,
        shuffle_window: int = SHUFFLE_WINDOW,
        skip_bad_shards: bool = False,
        index_dir: storage.PathLike | None = None,
        progress: str = "auto",
    ) -> None:
        self._configure(epochs, shuffle, seed, host_index, host_count, pad_last_batch, shuffle_window)
        scanned = shards.scan(shards.find(filepattern, index_dir), index_dir, progress)
        indexing.require_good(scanned.faults, bool(scanned.shards), skip_bad_shards)
        audit.warn(scanned.doubts)
        self._batches.shards = scanned.shards

    @classmethod
    def from_tfds(
        cls,
        dataset: Any,
        split: Any,
        *,
        epochs: int,
        data_dir: storage.PathLike | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        host_index: int = 0,
        host_count: int = 1,
        pad_last_batch: bool = False,
        shuffle_window: int = SHUFFLE_WINDOW,
        scan: bool = False,
        skip_bad_shards: bool = False,
        progress: str = "auto",
    ) -> ShardedRecordDataset:
        """Read a split of a prepared TFDS dataset. The other arguments are the constructor's.

        To decode its records, pass `builder.info.features.deserialize_example` as `parse`.

        Args:
            dataset: A name, a builder class or a builder. With TFDS 3, only a builder.
            split: Such as "train", "train[:90%]" or "train+validation".
            epochs: Passes over the records.
            data_dir: Where the dataset is. By default TFDS's own folder.
            shuffle: Shuffle each epoch anew. With "wide", fewer than 256 files are always scanned, to seek in them.
            seed: Fixes the order.
            host_index: Which part of the global batch this process reads.
            host_count: The number of hosts.
            pad_last_batch: Pad each epoch's last batch, and add weights.
            shuffle_window: How many records are permuted together.
            scan: Read every record first. Otherwise that happens only if the files' sizes contradict TFDS's metadata.
            skip_bad_shards: Leave out files that are empty, truncated or corrupt.
            progress: How a scan shows its progress.

        Returns:
            The dataset.

        Raises:
            CorpusError: The dataset is not prepared, or a file is truncated or corrupt.
            ConfigError: An argument is invalid, or the dataset is not stored as TFRecord files.
        """
        self = cls.__new__(cls)
        self._configure(epochs, shuffle, seed, host_index, host_count, pad_last_batch, shuffle_window)
        builder = tfds.builder_of(dataset, data_dir)
        parts = tfds.split_parts(builder, split)
        must_seek = self._batches.order.is_wide and len(parts) < WIDE_LANES
        self._batches.shards = tfds.verified(builder, parts, scan or must_seek, skip_bad_shards, progress)
        return self

    def _configure(
        self, epochs: int, shuffle: bool | str, seed: int, host_index: int, host_count: int, padded: bool, window: int
    ) -> None:
        if arguments.integer("shuffle_window", window) > _LARGEST_WINDOW:
            rule = f"must be at most {_LARGEST_WINDOW:,}"
            arguments.refuse("shuffle_window", window, rule, "The window is held in memory; pass a smaller one.")
        self._host = stepwise.check_host(host_index, host_count)
        order = Order(bool(shuffle), stepwise.check_seed(seed), int(window), is_wide=shuffle == WIDE)
        self._batches = RecordBatches([], order, arguments.integer("epochs", epochs), bool(padded))

    @property
    def shards(self) -> list[str]:
        """The files in use."""
        return [shard.path for shard in self._batches.shards]

    @property
    def num_records(self) -> int:
        """The records in one epoch, over all hosts."""
        return self._batches.records

    def num_batches(self, batch_size: int) -> int:
        """Count the batches.

        Args:
            batch_size: This host's rows.

        Returns:
            The number in all epochs, which is the same on every host.

        Raises:
            CorpusError: The data does not fill one batch.
        """
        return self._batches.count(self._share(batch_size))

    def num_dropped_records(self, batch_size: int) -> int:
        """Count the records that are left out.

        Args:
            batch_size: This host's rows.

        Returns:
            The records of each epoch that do not fill a global batch. With `shuffle`, they differ between epochs.
        """
        return self._batches.layout(self._share(batch_size)).dropped

    def fingerprint(self, batch_size: int) -> str:
        """Identify everything that decides the batches.

        Args:
            batch_size: This host's rows.

        Returns:
            A string to save with each checkpoint, and to pass back when resuming.
        """
        return self._batches.fingerprint(self._share(batch_size))

    def as_tf_dataset(
        self,
        batch_size: int,
        *,
        parse: Parse | None = None,
        start_step: int = 0,
        fingerprint: str | None = None,
        input_context: Any = None,
    ) -> Any:
        """Make a tf.data.Dataset of the batches.

        Args:
            batch_size: This host's rows.
            parse: A TensorFlow function of serialized records. It gets a batch if it accepts one, which is faster, and
                otherwise one record at a time. Without it, a batch is a vector of serialized records.
            start_step: The first batch, from 0. Earlier ones are not read.
            fingerprint: A saved result of `fingerprint`, to check that the data is unchanged.
            input_context: tf.distribute's InputContext. It gives the host, and `batch_size` is then one replica's rows.

        Returns:
            The dataset.

        Raises:
            CorpusError: The fingerprint differs, or the data does not fill one batch.
            ConfigError: An argument is invalid, or `start_step` is past the end.
        """
        feed = Feed.of(self._share(batch_size), input_context=input_context)
        return self._batches.dataset(feed, parse, self._batches.check_start(feed.share, start_step, fingerprint))

    def iter_batches(
        self, batch_size: int, *, parse: Parse | None = None, start_step: int = 0, fingerprint: str | None = None
    ) -> Iterator[Any]:
        """Iterate over the batches.

        Args:
            batch_size: This host's rows.
            parse: As for `as_tf_dataset`.
            start_step: The first batch, from 0. Earlier ones are not read.
            fingerprint: A saved result of `fingerprint`, to check that the data is unchanged.

        Returns:
            An iterator over the batches of `as_tf_dataset`, as NumPy arrays.

        Raises:
            CorpusError: The fingerprint differs, or the data does not fill one batch.
            ConfigError: An argument is invalid, or `start_step` is past the end.
        """
        return stepwise.hand_out(
            as_numpy(
                lambda: self.as_tf_dataset(batch_size, parse=parse, start_step=start_step, fingerprint=fingerprint)
            )
        )

    def input_fn(
        self, parse: Parse | None, *, batch_size: int | None = None, first_step: int = 0
    ) -> Callable[..., Any]:
        """Make an input function for Estimator or TPUEstimator, which resumes at the global step.

        Args:
            parse: Returns the features, or the features and the labels, of serialized records.
            batch_size: This host's rows. Needed only if `params` has no batch size.
            first_step: The global step at which this dataset begins, to continue a checkpoint with new data.

        Returns:
            The input function. It raises CorpusError if the data differs from what the model folder was trained on.

        Raises:
            ConfigError: An argument is invalid.
        """
        arguments.integer("first_step", first_step, minimum=0)

        def input_fn(params: Any = None, mode: str | None = None, config: Any = None, input_context: Any = None) -> Any:
            share = self._share(batch_size_from(params, batch_size))
            feed = Feed.of(share, params=params, config=config, input_context=input_context)
            start = resume.estimator_start(self._batches, feed.share, mode, config, first_step)
            return self._batches.dataset(feed, parse, start, for_estimator=True)

        return input_fn

    def fit_arguments(
        self, model: Any, batch_size: int, *, parse: Parse, callbacks: Iterable[Any] = (), first_step: int = 0
    ) -> dict[str, Any]:
        """Make the arguments for Keras's `model.fit`, which resume at the optimizer's step.

        Args:
            model: A compiled Keras model.
            batch_size: This host's rows.
            parse: Returns the inputs and the targets of serialized records.
            callbacks: Your callbacks. A BackupAndRestore among them is restored first.
            first_step: The optimizer's step at which this dataset begins.

        Returns:
            Keyword arguments with the data, the epochs and the callbacks.

        Raises:
            CorpusError: The data differs from what the backup was trained on.
            ConfigError: The model is not compiled, or its step is past the end of the data.
        """
        share = self._share(batch_size)

        def dataset_from(step: int) -> Any:
            return self._batches.dataset(Feed(share), parse, step)

        return keras_fit.fit_arguments(self._batches, share, dataset_from, model, callbacks, first_step)

    def _share(self, batch_size: int) -> Share:
        return Share(arguments.integer("batch_size", batch_size), *self._host)

"""ShardedRecordDataset."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator

from ..base import arguments, storage
from ..data import batches as stepwise, files, indexing, keras_fit, resume
from ..data.batches import Share
from ..data.feed import Feed, batch_size_from
from . import shards, tfds
from .batches import RecordBatches, as_numpy
from .parsing import Parse
from .schedule import SHUFFLE_WINDOW, Order

_LARGEST_WINDOW = 1 << 26


class ShardedRecordDataset:
    """Batches from existing TFRecord files: plain, GZIP or ZLIB.

    The dataset ends after `epochs` passes, every host gets the same number of batches, and a batch depends only on its
    step, so a job can resume exactly, on another host count too. The files are scanned here, once.

    Args:
        filepattern: A path or glob, local or in a bucket, or a list of them.
        epochs: Passes over the records.
        shuffle: Shuffle each epoch anew. Otherwise the batches follow the files, sorted by path.
        seed: Fixes the order, on every machine and in every release.
        host_index, host_count: Which rows of the global batch this process reads.
        pad_last_batch: Pad each epoch's last records to a batch instead of dropping them, and add weights.
        shuffle_window: How many records, over all hosts, are permuted together.
        skip_bad_shards: Leave out, with a warning, files that are empty, truncated or corrupt.
        index_dir: A folder that hosts share, in which the scan's results are looked for and kept.
        progress: How the scan shows progress: "auto", "bars", "lines", "json" or "none".

    Raises:
        CorpusError: A file is missing, empty, truncated or corrupt. The message has its path and the offset.
        ConfigError: An argument is wrong.
    """

    def __init__(
        self,
        filepattern: files.Patterns,
        *,
        epochs: int,
        shuffle: bool = True,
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
        self._batches.shards = scanned.shards

    @classmethod
    def from_tfds(
        cls,
        dataset: Any,
        split: Any,
        *,
        epochs: int,
        data_dir: storage.PathLike | None = None,
        shuffle: bool = True,
        seed: int = 0,
        host_index: int = 0,
        host_count: int = 1,
        pad_last_batch: bool = False,
        shuffle_window: int = SHUFFLE_WINDOW,
        scan: bool = False,
        skip_bad_shards: bool = False,
        progress: str = "auto",
    ) -> ShardedRecordDataset:
        """The records of a prepared TFDS split, such as "train", "train[:90%]" or "train+validation".

        `dataset` is a name, a builder class or a builder. TFDS's counts spare the scan, unless the files' sizes
        contradict them or `scan` asks for it. To decode, pass `builder.info.features.deserialize_example` as `parse`.
        """
        self = cls.__new__(cls)
        self._configure(epochs, shuffle, seed, host_index, host_count, pad_last_batch, shuffle_window)
        builder = tfds.builder_of(dataset, data_dir)
        self._batches.shards = tfds.split_shards(builder, split, scan, skip_bad_shards, progress)
        return self

    def _configure(
        self, epochs: int, shuffle: bool, seed: int, host_index: int, host_count: int, padded: bool, window: int
    ) -> None:
        if arguments.integer("shuffle_window", window) > _LARGEST_WINDOW:
            rule = f"must be at most {_LARGEST_WINDOW:,}"
            arguments.refuse("shuffle_window", window, rule, "The window is held in memory; pass a smaller one.")
        self._host = stepwise.check_host(host_index, host_count)
        order = Order(bool(shuffle), stepwise.check_seed(seed), int(window))
        self._batches = RecordBatches([], order, arguments.integer("epochs", epochs), bool(padded))

    @property
    def shards(self) -> list[str]:
        """The files in use."""
        return [shard.path for shard in self._batches.shards]

    @property
    def num_records(self) -> int:
        """In one epoch, over all hosts."""
        return self._batches.records

    def num_batches(self, batch_size: int) -> int:
        """Batches in all epochs, the same on every host. Here and below, `batch_size` is this host's rows."""
        return self._batches.count(self._share(batch_size))

    def num_dropped_records(self, batch_size: int) -> int:
        """Records of each epoch that do not fill a global batch. With `shuffle`, they differ from epoch to epoch."""
        return self._batches.layout(self._share(batch_size)).dropped

    def fingerprint(self, batch_size: int) -> str:
        """Stands for all that decides the batches. Save it with a checkpoint, and pass it back when you resume."""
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
        """The batches from number `start_step` to the end, as a tf.data.Dataset.

        `parse` is a TensorFlow function of serialized records. It is given a whole batch if it accepts one, and else
        one record at a time. Without it, a batch is a vector of serialized records. With tf.distribute's
        `input_context`, the host comes from there and `batch_size` is one replica's rows.
        """
        feed = Feed.of(self._share(batch_size), input_context=input_context)
        return self._batches.dataset(feed, parse, self._batches.check_start(feed.share, start_step, fingerprint))

    def iter_batches(
        self, batch_size: int, *, parse: Parse | None = None, start_step: int = 0, fingerprint: str | None = None
    ) -> Iterator[Any]:
        """The batches of `as_tf_dataset` as NumPy arrays."""
        return stepwise.hand_out(
            as_numpy(
                lambda: self.as_tf_dataset(batch_size, parse=parse, start_step=start_step, fingerprint=fingerprint)
            )
        )

    def input_fn(
        self, parse: Parse | None, *, batch_size: int | None = None, first_step: int = 0
    ) -> Callable[..., Any]:
        """An input_fn for Estimator and TPUEstimator. `parse` returns the features, or the features and the labels.

        Training resumes at the global step, and is refused if the data is not what the model folder began with.
        `first_step` is the global step at which this dataset begins, for training on from another's checkpoint.
        `batch_size` is needed only if `params` has none.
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
        """Keyword arguments for Keras's `model.fit`. `parse` returns the inputs and the targets.

        Training resumes at the optimizer's step, after a BackupAndRestore among `callbacks` has restored it.
        `first_step` is the optimizer's step at which this dataset begins.
        """
        share = self._share(batch_size)

        def dataset_from(step: int) -> Any:
            return self._batches.dataset(Feed(share), parse, step)

        return keras_fit.fit_arguments(self._batches, share, dataset_from, model, callbacks, first_step)

    def _share(self, batch_size: int) -> Share:
        return Share(arguments.integer("batch_size", batch_size), *self._host)

"""Mixture."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterator, Mapping, Sequence

from ...base import arguments, storage
from ..batches import check_host
from ..text.dataset import ShardedLMDataset
from . import checks
from .checks import Dataset
from .records import MixedRecords
from .text import MixedText

_MOST_ARCS = 1 << 26  # The schedule has one for each step and source.


class Mixture:
    """Batches whose rows come from several datasets, in proportion to their weights.

    In each global batch, and in all batches so far, every source has its share to within two rows. A batch depends
    only on its step, so a job can resume exactly, even with another host count. Each method takes the arguments that
    it takes on the sources. The first call for a batch size reports the epochs that each source will see.

    Args:
        sources: ShardedLMDatasets, or ShardedRecordDatasets. Each is read in its own order, for at most its `epochs`.
        weights: A number for each source, or a dict of such lists by the step from which each holds. Weights for steps
            after a checkpoint may be added or changed when the job resumes.
        steps: The number of batches. Times the number of sources, at most 2**26.
        host_index: Which part of the global batch this process reads, from 0.
        host_count: The number of hosts. The global batch has `batch_size * host_count` rows.
        progress: How the report is shown, unless the logger shows it at level INFO: "auto", "bars", "lines", "json" or
            "none".

    Raises:
        ConfigError: An argument is invalid, or the sources' batches are not alike.

    Examples:
        >>> sources = [robust_tpu.ShardedRecordDataset(f"records/part-00{n}", epochs=5) for n in (0, 1)]
        >>> mixture = robust_tpu.Mixture(sources, weights={0: [3, 1], 8: [1, 1]}, steps=10)
        >>> [len(batch) for batch in mixture.iter_batches(4, start_step=8)]
        [4, 4]
    """

    def __init__(
        self,
        sources: Sequence[Dataset],
        weights: Sequence[float] | Mapping[int, Sequence[float]],
        *,
        steps: int,
        host_index: int = 0,
        host_count: int = 1,
        progress: str = "auto",
    ) -> None:
        datasets = checks.mixable(sources)
        phases = checks.phases_of(weights, len(datasets))
        if arguments.integer("steps", steps) * len(datasets) > _MOST_ARCS:
            rule = f"with {len(datasets)} sources, the limit is {_MOST_ARCS // len(datasets):,}"
            arguments.refuse("steps", steps, rule, "Pass fewer, or join small sources into one dataset.")
        names = [checks.name_of(source) for source in datasets]
        kind = MixedText if isinstance(datasets[0], ShardedLMDataset) else MixedRecords

        # A dataset's methods turn its batches into what each framework needs, and serve mixed batches as well.
        self._dataset = copy.copy(datasets[0])
        self._dataset._batches = kind([one._batches for one in datasets], names, phases, int(steps), progress)
        self._dataset._host = checks.common_host(check_host(host_index, host_count), datasets)

    def num_batches(self, batch_size: int, *args: Any, **options: Any) -> int:
        """Count the batches, and check that no source runs out. The methods below check that too.

        Args:
            batch_size: This host's rows.
            *args: For text, `num_steps`.
            **options: The same, by name.

        Returns:
            `steps`.

        Raises:
            ConfigError: A source would run out. The message has the `epochs` that it needs.
            CorpusError: A source does not fill one global batch.
        """
        return self._dataset.num_batches(batch_size, *args, **options)

    def fingerprint(self, batch_size: int, *args: Any, **options: Any) -> str:
        """Identify everything that decides the batches.

        Args:
            batch_size: This host's rows.
            *args: For text, `num_steps`.
            **options: The same, by name.

        Returns:
            A string to save with each checkpoint. When it is passed back, the steps before `start_step` are compared.
        """
        return self._dataset.fingerprint(batch_size, *args, **options)

    def iter_batches(self, batch_size: int, *args: Any, **options: Any) -> Iterator[Any]:
        """Iterate over the batches.

        Args:
            batch_size: This host's rows.
            *args: For text, `num_steps`.
            **options: Such as `start_step` and `fingerprint`. For records, `parse` may be a list with a function for
                each source, whose results have the same keys, dtypes and fixed shapes.

        Returns:
            An iterator over batches of NumPy arrays.
        """
        return self._dataset.iter_batches(batch_size, *args, **options)

    def as_tf_dataset(self, batch_size: int, *args: Any, **options: Any) -> Any:
        """Make a tf.data.Dataset of the batches.

        Args:
            batch_size: This host's rows.
            *args: For text, `num_steps`.
            **options: Those of the sources' method.

        Returns:
            The dataset.
        """
        return self._dataset.as_tf_dataset(batch_size, *args, **options)

    def input_fn(self, *args: Any, **options: Any) -> Callable[..., Any]:
        """Make an input function for Estimator or TPUEstimator, which resumes at the global step.

        Args:
            *args: For text `num_steps`, and for records `parse`.
            **options: Those of the sources' method.

        Returns:
            The input function.
        """
        return self._dataset.input_fn(*args, **options)

    def fit_arguments(self, model: Any, batch_size: int, *args: Any, **options: Any) -> dict[str, Any]:
        """Make the arguments for Keras's `model.fit`, which resume at the optimizer's step. All steps are one epoch.

        Args:
            model: A compiled Keras model.
            batch_size: This host's rows.
            *args: For text, `num_steps`.
            **options: Those of the sources' method.

        Returns:
            Keyword arguments with the data, the epochs and the callbacks.
        """
        return self._dataset.fit_arguments(model, batch_size, *args, **options)

    def export_tfrecords(self, folder: storage.PathLike, batch_size: int, num_steps: int) -> None:
        """Write every host's batches of a text mixture, for a remote TPU, which cannot run a Python generator.

        Args:
            folder: Where to write, local or in a bucket.
            batch_size: This host's rows.
            num_steps: The tokens in each row.

        Raises:
            ConfigError: The sources are records, which need no export.
        """
        if not isinstance(self._dataset, ShardedLMDataset):
            arguments.refuse("sources", "records", "already run on a remote host", "Use input_fn with no export.")
        self._dataset.export_tfrecords(folder, batch_size, num_steps)

"""The private names of Keras 3 and tf-keras that a dataset needs in order to resume, and not to be sharded twice."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any, Callable, Iterator

from ..base import arguments
from ..base.output import log
from ..base.patches import Patches

_host_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # Of our tf.data datasets.


def batches_taken(optimizer: Any) -> int:
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    # With gradient accumulation, Keras 3's public `iterations` counts updates instead of batches.
    return int(getattr(optimizer, "_iterations", optimizer.iterations).numpy())


def is_tf_keras(model: Any) -> bool:
    return hasattr(model, "_maybe_load_initial_counters_from_ckpt")


def overrule_backup(model: Any, epoch: int, batch: int) -> None:
    """Begin at `epoch`, whatever a backup has noted, and in tf-keras at `batch`. Call it from `on_train_begin`."""
    if not is_tf_keras(model):
        model._initial_epoch = None
        return
    patches = Patches()

    def counters(*_: object) -> tuple[int, int]:
        patches.undo()
        return epoch, batch

    patches.replace(model, _maybe_load_initial_counters_from_ckpt=counters)


def begin_epoch_at(batch: int) -> None:
    """Make Keras 3 leave out the first batches of the epoch that is beginning. Call it from `on_epoch_begin`."""
    iterator_class = sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator
    patches = Patches()

    def rest_of_epoch(stock: Callable[[Any], Iterator[Any]], epoch_iterator: Any) -> Iterator[Any]:
        patches.undo()
        epoch_iterator.steps_per_epoch -= batch
        try:
            for *numbers, data in stock(epoch_iterator):
                yield (*(batch + number for number in numbers), data)
        finally:
            epoch_iterator.steps_per_epoch += batch

    if hasattr(iterator_class, "_enumerate_iterator"):  # From Keras 3.7.
        patches.wrap(iterator_class, "_enumerate_iterator", rest_of_epoch)


def note_hosts(dataset: Any, host_count: int) -> None:
    """Keras 3 takes any dataset's batch for the global one, and keeps a part. Ours may already be a host's part."""
    _host_counts[dataset] = host_count
    module = sys.modules.get("keras.src.trainers.data_adapters.tf_dataset_adapter")
    if module is not None:
        _install(module.TFDatasetAdapter)


@functools.lru_cache(maxsize=None)
def _install(adapter_class: Any) -> None:
    Patches().wrap(adapter_class, "__init__", _adapt_dataset)


def _adapt_dataset(stock: Callable[..., None], adapter: Any, dataset: Any, *args: Any, **options: Any) -> None:
    distribution = options.get("distribution")
    if getattr(distribution, "_is_multi_process", False):
        host_count = _host_count_of(dataset)
        if host_count is not None:
            _check_host_count(host_count, distribution)
        if host_count not in (None, 1):
            options["distribution"] = None
    stock(adapter, dataset, *args, **options)


def _host_count_of(dataset: Any) -> int | None:
    """That of our dataset which this one is made from, if there is one."""
    pending = [dataset]
    while pending:
        one = pending.pop()
        if one in _host_counts:
            return _host_counts[one]
        pending.extend(getattr(one, "_inputs", list)())
    return None


def _check_host_count(host_count: int, distribution: Any) -> None:
    shards = getattr(distribution, "num_data_shards", host_count)
    is_sharded_by_keras = host_count == 1 and getattr(distribution, "auto_shard_dataset", True)
    if host_count == shards or is_sharded_by_keras:
        return
    rule = f"Keras divides each batch into {shards} part(s), so rows would be lost or repeated"
    fix = f"Pass host_index={distribution.data_shard_id} and host_count={shards} in this process."
    if distribution.auto_shard_dataset:
        arguments.refuse("host_count", host_count, rule, fix)
    log.warning("host_count=%d: %s. %s", host_count, rule, fix)

"""A corpus's batches as a tf.data.Dataset: from a Python generator, or from an export."""

from __future__ import annotations

from typing import Any, Iterator, NoReturn

from ...base import storage
from ...base.extras import is_tensorflow_2, tensorflow
from ...errors import ConfigError, Problem
from .. import batches as stepwise, resume
from ..batches import Share
from ..feed import Feed
from . import exit_guard, export
from .batches import Batch, TokenBatches


def dataset(
    batches: TokenBatches, feed: Feed, start_step: int, records: storage.PathLike | None, supervised: bool = False
) -> Any:
    tf = tensorflow()
    if records is None and tf.executing_eagerly():
        for device in tf.config.experimental.list_logical_devices("TPU"):
            if tf.DeviceSpec.from_string(device.name).job not in (None, "localhost"):
                _refuse_remote("device", device.name)
    data = _from(batches, feed, tf.constant(start_step, tf.int64), records)
    if supervised:
        data = data.map(_for_keras)
    return feed.finish(data, batches.steps_left(feed.share, start_step))


def estimator_dataset(
    batches: TokenBatches, feed: Feed, mode: str | None, config: Any, first_step: int, records: storage.PathLike | None
) -> Any:
    master = resume.remote_master(config, mode)
    if master and records is None:
        _refuse_remote("master", master)
    start_step = resume.estimator_start(batches, feed.share, mode, config, first_step)
    return feed.finish(_from(batches, feed, start_step, records))


def _from(batches: TokenBatches, feed: Feed, start_step: Any, records: storage.PathLike | None) -> Any:
    """The dataset that begins at the value that the tensor `start_step` has when an iterator is made."""
    if records is None:
        return feed.split(_generated(batches, feed.share, start_step))
    return feed.split(export.read(batches, feed.share, records, start_step))


def _generated(batches: TokenBatches, share: Share, start_step: Any) -> Any:
    tf = tensorflow()
    spec = batches.spec(share)

    def generate(step: Any) -> Iterator[Batch]:
        for batch in exit_guard.until_exit(stepwise.hand_out(batches.read(share, int(step)))):
            yield {key: batch[key] for key in spec}

    if is_tensorflow_2():
        kinds = {"output_signature": {key: tf.TensorSpec(shape, dtype) for key, (dtype, shape) in spec.items()}}
    else:
        kinds = {
            "output_types": {key: tf.as_dtype(dtype) for key, (dtype, _) in spec.items()},
            "output_shapes": {key: tf.TensorShape(shape) for key, (_, shape) in spec.items()},
        }
    exit_guard.install()
    return tf.data.Dataset.from_generator(generate, args=(start_step,), **kinds)


def _for_keras(batch: Batch) -> tuple[Any, ...]:
    """The inputs, the targets, and any weights. Each is a dict, unless it has one array."""
    targets = {key: value for key, value in batch.items() if key.startswith("next_token_id")}
    inputs = {key: value for key, value in batch.items() if key not in targets and not key.startswith("weights")}
    weights = {key: batch["weights"] for key in targets if "weights" in batch}
    return tuple(_unwrap_single(part) for part in (inputs, targets, weights) if part)


def _unwrap_single(arrays: Batch) -> Any:
    if len(arrays) > 1:
        return arrays
    (array,) = arrays.values()
    return array


def _refuse_remote(field: str, value: str) -> NoReturn:
    rule = "the input would run on a remote host, where a Python generator cannot run"
    fix = "Call export_tfrecords(folder, ...) once, with a folder that the host can read, and pass tfrecords=folder."
    raise ConfigError([Problem("remote-generator", field, value, rule, fix)])

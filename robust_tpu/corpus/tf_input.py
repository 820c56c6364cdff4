"""Batches as a tf.data.Dataset, for Estimators, tf.distribute and plain loops."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple, NoReturn

from ..base import arguments, storage
from ..base.extras import tensorflow
from ..errors import ConfigError, Problem
from ..model_dir.checkpoints import latest_checkpoint
from . import fingerprint, tfrecords
from .batches import Batch, Batches
from .schedule import Share

FINGERPRINT_FILE = "robust_tpu_corpus.json"
_PREFETCH_STEPS = 2


class Feed(NamedTuple):
    """A host's rows, which TensorFlow takes in `pulls` equal parts on each step: one per replica, or all at once."""

    share: Share
    pulls: int

    @classmethod
    def of(cls, share: Share, *, params: Any = None, config: Any = None, input_context: Any = None) -> Feed:
        """Take the host from TPUEstimator or tf.distribute, if either gives one. `share` has the rows of one pull."""
        tpu_context = _param(params, "context")
        if hasattr(tpu_context, "current_input_fn_deployment"):
            _, index, count, replicas = tpu_context.current_input_fn_deployment()
            pulls = replicas if _pulls_per_replica(config) else 1
        elif input_context is not None:
            index, count = input_context.input_pipeline_id, input_context.num_input_pipelines
            pulls = input_context.num_replicas_in_sync // count
        else:
            return cls(share, 1)
        if share.host_count > 1 and (share.host_index, share.host_count) != (index, count):
            rule = f"TensorFlow says that this is host {index} of {count}"
            arguments.refuse("host_index", share.host_index, rule, "Leave out host_index and host_count.")
        return cls(Share(share.batch_size * pulls, share.num_steps, index, count), pulls)


def batch_size_from(params: Any, default: int | None) -> int:
    size = _param(params, "batch_size")
    if size is None and default is None:
        fix = "Give the TPUEstimator a batch size for this mode, or pass batch_size to input_fn()."
        arguments.refuse("params['batch_size']", None, "the input needs a batch size", fix)
    return default if size is None else size  # type: ignore[return-value]


def dataset(batches: Batches, feed: Feed, start_step: int, records: storage.PathLike | None) -> Any:
    tf = tensorflow()
    if records is None and tf.executing_eagerly():
        for device in tf.config.experimental.list_logical_devices("TPU"):
            if tf.DeviceSpec.from_string(device.name).job not in (None, "localhost"):
                _refuse_remote("device", device.name)
    data = _from(batches, feed, tf.constant(start_step, tf.int64), records)
    if _is_tensorflow_2():  # Lets Keras show the number of steps.
        data = data.apply(
            tf.data.experimental.assert_cardinality((batches.count(feed.share) - start_step) * feed.pulls)
        )
    return data


def estimator_dataset(
    batches: Batches, feed: Feed, mode: str | None, config: Any, first_step: int, records: storage.PathLike | None
) -> Any:
    tf = tensorflow()
    training = mode == "train" if mode else batches.order.shuffle_shards  # With no mode, go by `test`.
    master = getattr(config, "master" if mode != "eval" else "evaluation_master", "")
    remote = _is_another_process(master)
    if remote and records is None:
        _refuse_remote("master", master)
    batches.layout(feed.share)  # Refuses too small a corpus here, where TensorFlow does not wrap the error.
    if not training:
        return _from(batches, feed, tf.constant(0, tf.int64), records)

    def saved_step() -> int:
        checkpoint = latest_checkpoint(config.model_dir) if config is not None else None
        return (checkpoint.step or 0) if checkpoint else 0

    if config is not None:
        _guard_resume(batches, feed.share, config, saved_step(), first_step)
    # The step is read when the iterator is initialised, which is after each restore: recovery resumes exactly too.
    step = tf.compat.v1.train.get_global_step()
    if step is None and remote:
        step = saved_step()
    elif step is None:  # Under a distribution strategy, the input is built before the global step.
        step = tf.reshape(tf.compat.v1.py_func(lambda: tf.int64.as_numpy_dtype(saved_step()), [], tf.int64), [])
    return _from(batches, feed, tf.maximum(tf.cast(tf.identity(step), tf.int64) - first_step, 0), records)


def _guard_resume(batches: Batches, share: Share, config: Any, step: int, first_step: int) -> None:
    """Keep the data's fingerprint in the model folder, and hold every later start to it."""
    path = storage.join(config.model_dir, FINGERPRINT_FILE)
    current = fingerprint.make(batches.fingerprint(share), first_step=first_step)
    if step < first_step:
        rule = f"the newest checkpoint in {config.model_dir} is at step {step}"
        arguments.refuse("first_step", first_step, rule, f"Pass {step}.")
    saved = storage.read_if_there(path) if step > first_step else None
    move_on = f"To train this checkpoint on from the start of this data, pass first_step={step} to input_fn()."
    if saved is not None:
        fix = f"Go back to the saved data and settings, or use a new model_dir. {move_on}"
        fingerprint.require_same(saved.decode(errors="replace"), current, source=path, fix=fix)
    if step - first_step > batches.count(share):
        rule = f"the data ends at step {first_step + batches.count(share)}, before the checkpoint's {step}"
        arguments.refuse("epochs", batches.epochs, rule, f"Raise it. {move_on}")
    if saved is None and getattr(config, "is_chief", True):
        storage.write_bytes(path, current.encode())


def _from(batches: Batches, feed: Feed, start_step: Any, records: storage.PathLike | None) -> Any:
    """The dataset that begins at the value that the tensor `start_step` has when an iterator is made."""
    tf = tensorflow()
    if records is None:
        data = _generated(batches, feed.share, start_step)
    else:
        data = tfrecords.read(batches, feed.share, records, start_step)
    if feed.pulls > 1:
        data = data.flat_map(_splitter(feed.pulls))
    if _is_tensorflow_2():  # A strategy may divide a global batch by rows, but never by files, and never twice.
        policies, options = tf.data.experimental.AutoShardPolicy, tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policies.OFF if feed.share.host_count > 1 else policies.DATA
        data = data.with_options(options)
    return data.prefetch(_PREFETCH_STEPS * feed.pulls)


def _generated(batches: Batches, share: Share, start_step: Any) -> Any:
    tf = tensorflow()
    spec = batches.spec(share)

    def generate(step: Any) -> Iterator[Batch]:
        for batch in batches.read(share, int(step)):
            yield {key: batch[key] for key in spec}

    if _is_tensorflow_2():
        kinds = {"output_signature": {key: tf.TensorSpec(shape, dtype) for key, (dtype, shape) in spec.items()}}
    else:
        kinds = {
            "output_types": {key: tf.as_dtype(dtype) for key, (dtype, _) in spec.items()},
            "output_shapes": {key: tf.TensorShape(shape) for key, (_, shape) in spec.items()},
        }
    return tf.data.Dataset.from_generator(generate, args=(start_step,), **kinds)


def _splitter(parts: int) -> Callable[[Batch], Any]:
    tf = tensorflow()
    return lambda batch: tf.data.Dataset.from_tensor_slices({k: tf.stack(tf.split(v, parts)) for k, v in batch.items()})


def _pulls_per_replica(config: Any) -> bool:
    per_host_v2 = 3  # InputPipelineConfig.PER_HOST_V2, whose module differs between the stacks.
    return config is not None and config.tpu_config.per_host_input_for_training == per_host_v2


def _is_another_process(master: str | None) -> bool:
    """Whether a session on `master` runs its ops out of reach of this process's Python."""
    if not master or "://" not in master:
        return False
    import psutil

    me = psutil.Process()
    sockets = me.net_connections() if hasattr(me, "net_connections") else me.connections()
    return master.rpartition(":")[2] not in {str(s.laddr.port) for s in sockets if s.status == psutil.CONN_LISTEN}


def _refuse_remote(field: str, value: str) -> NoReturn:
    rule = "the input would run on a remote host, where a Python generator cannot run"
    fix = "Call export_tfrecords(folder, ...) once, with a folder that the host can read, and pass tfrecords=folder."
    raise ConfigError([Problem("remote-generator", field, value, rule, fix)])


def _param(params: Any, name: str) -> Any:
    """`params` may be a dict, an HParams or None."""
    return params.get(name) if params is not None else None


def _is_tensorflow_2() -> bool:
    return not tensorflow().__version__.startswith("1.")

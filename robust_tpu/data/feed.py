"""How TensorFlow takes a host's rows, under TPUEstimator, under tf.distribute or in a plain loop."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..base import arguments
from ..base.extras import is_tensorflow_2, tensorflow
from . import keras_internals
from .batches import Share

_PREFETCH_STEPS = 2


class Feed(NamedTuple):
    """A host's rows, which TensorFlow takes in `pulls` equal parts on each step: one per replica, or all at once."""

    share: Share
    pulls: int = 1

    @classmethod
    def of(cls, share: Share, *, params: Any = None, config: Any = None, input_context: Any = None) -> Feed:
        """Take the host from TPUEstimator or tf.distribute, if either gives one. `share` has the rows of one pull."""
        tpu_context = _param(params, "context")
        if hasattr(tpu_context, "current_input_fn_deployment"):
            _, index, count, replicas = tpu_context.current_input_fn_deployment()
            pulls = replicas if _pulls_per_replica(config) else 1
        elif input_context is not None:
            index = input_context.input_pipeline_id
            count = input_context.num_input_pipelines
            pulls = input_context.num_replicas_in_sync // count
        else:
            return cls(share)
        if share.host_count > 1 and (share.host_index, share.host_count) != (index, count):
            rule = f"TensorFlow says that this is host {index} of {count}"
            arguments.refuse("host_index", share.host_index, rule, "Leave out host_index and host_count.")
        return cls(share._replace(batch_size=share.batch_size * pulls, host_index=index, host_count=count), pulls)

    def split(self, steps: Any) -> Any:
        """From a dataset with an element for each step, one with an element for each pull."""
        if self.pulls == 1:
            return steps
        tf = tensorflow()

        def cut(rows: Any) -> Any:
            return tf.reshape(rows, [self.pulls, self.share.batch_size // self.pulls, *rows.shape.as_list()[1:]])

        return steps.flat_map(lambda batch: tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(cut, batch)))

    def finish(self, pulls: Any, steps: int | None = None) -> Any:
        """The dataset that the user gets. With the number of its `steps`, Keras and `len` know its length."""
        tf = tensorflow()
        if is_tensorflow_2():
            pulls = pulls.with_options(self._sharding_options())
            if steps is not None:
                pulls = pulls.apply(tf.data.experimental.assert_cardinality(steps * self.pulls))
        dataset = pulls.prefetch(_PREFETCH_STEPS * self.pulls)
        keras_internals.note_hosts(dataset, self.share.host_count)
        return dataset

    def _sharding_options(self) -> Any:
        """A strategy may divide a global batch by rows, but never by files, and never a host's part again."""
        tf = tensorflow()
        policies = tf.data.experimental.AutoShardPolicy
        is_divided = self.share.host_count > 1
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = policies.OFF if is_divided else policies.DATA
        return options


def batch_size_from(params: Any, default: int | None) -> int:
    size = _param(params, "batch_size")
    if size is not None:
        return size
    if default is None:
        fix = "Give the TPUEstimator a batch size for this mode, or pass batch_size to input_fn()."
        arguments.refuse("params['batch_size']", None, "the input needs a batch size", fix)
    return default


def _pulls_per_replica(config: Any) -> bool:
    per_host_v2 = 3  # InputPipelineConfig.PER_HOST_V2, whose module differs between the stacks.
    return config is not None and config.tpu_config.per_host_input_for_training == per_host_v2


def _param(params: Any, name: str) -> Any:
    """`params` may be a dict, an HParams or None."""
    return params.get(name) if params is not None else None

"""Applying the user's `parse` function, and adding the weights of a padded batch to its result."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Mapping

from ...base import arguments
from ...base.extras import tensorflow
from .pipeline import in_order

Parse = Callable[[Any], Any]
WEIGHTS = "weights"


def parsed(batches: Any, parse: Parse | None, rows: int) -> Any:
    """`parse` gets entire batches if it can take them, which is several times faster, and else single records."""
    if parse is None:
        return batches
    if not callable(parse):
        fix = "For example, pass lambda records: tf.io.parse_example(records, features)."
        arguments.refuse("parse", type(parse).__name__, "must be a function", fix)
    tf = tensorflow()
    parallel = {"num_parallel_calls": tf.data.experimental.AUTOTUNE, **in_order()}
    with contextlib.suppress(Exception):  # An error unrelated to batching is raised again below.
        whole = batches.map(parse, **parallel)
        shapes = tf.nest.flatten(tf.compat.v1.data.get_output_shapes(whole))
        if all(shape.rank and shape.as_list()[0] in (rows, None) for shape in shapes):
            return whole
    return batches.unbatch().map(parse, **parallel).batch(rows, drop_remainder=True)


def weighted(batch: Any, weights: Any, for_estimator: bool) -> Any:
    """The weights join a dict, or else follow as Keras's sample weights. An Estimator finds them in its features."""
    if isinstance(batch, Mapping):
        if WEIGHTS in batch:
            rule = "is the key that pad_last_batch adds"
            arguments.refuse("parse's result", WEIGHTS, rule, "Give your feature another name.")
        return {**batch, WEIGHTS: weights}
    parts = batch if isinstance(batch, tuple) else (batch,)
    if for_estimator:
        if not isinstance(parts[0], Mapping):
            rule = "with pad_last_batch, the features must be a dict, which gets the weights"
            arguments.refuse("parse's result", type(parts[0]).__name__, rule, "Return a dict of features.")
        return (weighted(parts[0], weights, for_estimator), *parts[1:])
    if len(parts) != 3:
        return (*parts, weights)
    tf = tensorflow()
    scaled = tf.nest.map_structure(lambda own: tf.transpose(tf.transpose(own) * tf.cast(weights, own.dtype)), parts[2])
    return (*parts[:2], scaled)

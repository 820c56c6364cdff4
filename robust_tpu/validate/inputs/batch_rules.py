"""Rules for the batches that reach a TPU, through TPUEstimator's infeed or through tf.distribute."""

from __future__ import annotations

from typing import Iterator, Mapping, Optional, Sequence

from ...errors import Problem
from .. import tf_internals
from ..problems import as_warning, error, warning
from ..settings import PER_HOST_V2, PER_SHARD_V1
from .iterable_pipeline import IterablePipeline
from .pipeline import Pipeline, Shapes, named_leaves

PartialShapes = Mapping[str, Sequence[Optional[int]]]  # By name, with None for a size that is unknown.

_CASTS = {"float16": "float32", "float64": "float32", "complex128": "complex64", "uint64": "int64"}
_STRING_FIX = "Drop it, or turn it into ids."


# Structure and dtypes.


def check_infeed_structure(pipeline: Pipeline, mode: str, input_mode: int | None) -> Iterator[Problem]:
    element = pipeline.element

    def problem(rule: str, fix: str) -> Problem:
        returned = "Dataset" if pipeline.is_dataset else type(element).__name__
        return error("bad-input-structure", "input_fn()", returned, rule, fix)

    if not named_leaves(element):
        yield problem("holds no tensor", "Return a tf.data.Dataset of features, or of (features, labels).")
    elif isinstance(element, tuple) and len(element) != 2:
        rule = f"a tuple is read as (features, labels), and this one has {len(element)} parts"
        yield problem(rule, "Put the features in a dict.")
    elif not pipeline.is_dataset and (mode == "predict" or input_mode == PER_HOST_V2):
        yield problem("prediction and PER_HOST_V2 need a Dataset", "Return the dataset itself, not its next element.")
    elif pipeline.is_dataset and mode == "train" and input_mode == PER_SHARD_V1:
        yield problem("PER_SHARD_V1 training takes no Dataset", "Use PER_HOST_V2.")
    yield from _check_dense(pipeline)


def check_infeed_dtypes(dtypes: Mapping[str, str]) -> Iterator[Problem]:
    """`dtypes` has the name of each array's dtype, by the array's name."""
    allowed = sorted(dtype.name for dtype in tf_internals.infeed_dtypes())
    for name, dtype in dtypes.items():
        if dtype in allowed:
            continue
        fix = _STRING_FIX if dtype == "string" else f"Cast it to {_CASTS.get(dtype, 'int32')}."
        yield error("infeed-type", name, dtype, f"infeed takes only {', '.join(allowed)}", fix)


def not_a_dataset(pipeline: Pipeline) -> Problem:
    returned = type(pipeline.element).__name__
    rule = "not a tf.data.Dataset or another iterable of batches"
    return error("bad-input-structure", "dataset()", returned, rule, "Return the dataset itself.")


def check_dataset_types(pipeline: Pipeline) -> Iterator[Problem]:
    """tf.distribute takes any nesting, and more dtypes than the infeed."""
    yield from _check_dense(pipeline)
    for name, spec in pipeline.specs.items():
        if spec.dtype in ("string", "variant", "resource"):
            yield error("infeed-type", name, spec.dtype, "a TPU cannot hold this type", _STRING_FIX)


def _check_dense(pipeline: Pipeline) -> Iterator[Problem]:
    for name, part in pipeline.non_dense_parts().items():
        fix = "Make it a tensor of fixed shape, with tf.sparse.to_dense, to_tensor or tf.constant."
        yield error("bad-input-structure", name, type(part).__name__, "a TPU takes only dense tensors", fix)


# Shapes.


def check_static_shapes(pipeline: Pipeline, mode: str) -> Iterator[Problem]:
    for name, spec in pipeline.specs.items():
        yield from _check_static_shape(name, spec.shape, mode)


def _check_static_shape(name: str, shape: list[int | None] | None, mode: str) -> Iterator[Problem]:
    if shape is None:
        fix = "Call set_shape on it; tf.py_func and from_generator lose shapes."
        yield error("dynamic-shape", name, None, "its rank is unknown, and a TPU needs static shapes", fix)
        return
    unknown_axes = [axis for axis, size in enumerate(shape) if size is None]
    if mode == "predict":  # TPUEstimator then pads the last batch by itself.
        if not shape:
            yield error("bad-input-structure", name, shape, "prediction pads each tensor's axis 0", "Batch or drop it.")
        unknown_axes = [axis for axis in unknown_axes if axis != 0]
    if unknown_axes:
        axes_in_words = " and ".join(str(axis) for axis in unknown_axes)
        fix = " ".join(_fix_for_unknown_axis(axis) for axis in unknown_axes)
        yield error(
            "dynamic-shape", name, shape, f"axis {axes_in_words} is unknown, and a TPU needs static shapes", fix
        )


def _fix_for_unknown_axis(axis: int) -> str:
    if axis == 0:
        return "Batch with drop_remainder=True."
    return f"Pad or cut axis {axis} to a fixed length, and call set_shape."


def check_dataset_shapes(pipeline: Pipeline, first: Shapes, second: Shapes) -> Iterator[Problem]:
    """TensorFlow 2 can pad a batch, and compiles again for a new shape. So only rows that do vary are errors."""
    for name, spec in pipeline.specs.items():
        for problem in _check_static_shape(name, spec.shape, "train"):
            if spec.shape is not None and first[name][1:] == second[name][1:]:
                yield as_warning(problem, "each new shape is padded or compiled anew")
            else:
                yield problem


def check_later_shapes(pipeline: IterablePipeline) -> Iterator[Problem]:
    if pipeline.first_new_shape is None:
        return
    name, shape = pipeline.first_new_shape
    rule = f"the first batch has {list(pipeline.first_batch[name].shape)}, and each new shape is compiled anew"
    yield warning("dynamic-shape", name, shape, rule, "Drop or pad the last batch, and pad to a fixed length.")


# Batch sizes.


def check_first_batch_size(pipeline: Pipeline, first: Shapes, allowed: Sequence[int], fix: str) -> Iterator[Problem]:
    """`allowed` are the numbers of rows that a batch may have, the usual number first."""
    usual = allowed[0]
    wrong_arrays = [name for name, shape in first.items() if not _has_allowed_rows(pipeline, name, shape, allowed)]
    may_be_transposed = any(usual in shape for shape in first.values())
    is_certain = len(wrong_arrays) == len(first) and not may_be_transposed
    if is_certain:
        wrong_arrays = wrong_arrays[:1]  # The batch as a whole is wrong, so one error is enough.
    for name in wrong_arrays:
        yield error("wrong-batch-size", name, first[name], f"a batch must have {usual} rows", fix, certain=is_certain)


def _has_allowed_rows(pipeline: Pipeline, name: str, shape: list[int], allowed: Sequence[int]) -> bool:
    """A first batch that is also the last may be short."""
    if not shape:
        return False
    rows = shape[0]
    if rows in allowed:
        return True
    return 0 < rows < allowed[0] and pipeline.has_ended and pipeline.may_have_short_batch(name)


def check_batch_follows_params(size: int, shapes: PartialShapes, doubled: PartialShapes) -> Iterator[Problem]:
    """`shapes` and `doubled` are a batch's shapes for a params["batch_size"] of `size`, and of twice that."""
    fix = 'Batch by params["batch_size"], which TPUEstimator sets to the share of one host or replica.'
    batched = {name: list(shape) for name, shape in shapes.items() if shape and name in doubled}
    if not batched:
        return
    unchanged = [name for name, shape in batched.items() if shape == list(doubled[name])]
    for name in unchanged:
        rule = f'its shape is the same whether params["batch_size"] is {size} or {2 * size}'
        yield error("fixed-batch-size", name, batched[name], rule, fix, certain=len(unchanged) == len(batched))
    if not unchanged and not any(size in shape for shape in batched.values()):
        name = next(iter(batched))
        yield warning("fixed-batch-size", name, batched[name], f'no axis has params["batch_size"], {size}', fix)

"""Rules for the batches that reach a TPU, through TPUEstimator's infeed or through tf.distribute."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Optional, Sequence

from ...errors import Problem
from .. import tf_internals
from ..problems import as_warning, error, warning
from ..settings import PER_HOST_V2, PER_SHARD_V1
from .iterables import IterablePipeline
from .pipeline import Pipeline

Shapes = Mapping[str, Sequence[Optional[int]]]

_CASTS = {"float16": "float32", "float64": "float32", "complex128": "complex64", "uint64": "int64"}


def structure(pipeline: Pipeline, mode: str, input_mode: int | None) -> Iterator[Problem]:
    def fault(rule: str, fix: str) -> Problem:
        returned = "Dataset" if pipeline.is_dataset else type(pipeline.element).__name__
        return error("bad-input-structure", "input_fn()", returned, rule, fix)

    leaves = pipeline.leaves()
    if not leaves:
        yield fault("holds no tensor", "Return a tf.data.Dataset of features, or of (features, labels).")
    elif isinstance(pipeline.element, tuple) and len(pipeline.element) != 2:
        rule = f"a tuple is read as (features, labels), and this one has {len(pipeline.element)} parts"
        yield fault(rule, "Put the features in a dict.")
    elif not pipeline.is_dataset and (mode == "predict" or input_mode == PER_HOST_V2):
        yield fault("prediction and PER_HOST_V2 need a Dataset", "Return the dataset itself, not its next element.")
    elif pipeline.is_dataset and mode == "train" and input_mode == PER_SHARD_V1:
        yield fault("PER_SHARD_V1 training takes no Dataset", "Use PER_HOST_V2.")
    yield from _dense(pipeline)


def dataset_structure(pipeline: Pipeline) -> Iterator[Problem]:
    """tf.distribute takes any nesting, and more dtypes than the infeed."""
    if not pipeline.is_dataset:
        returned, rule = type(pipeline.element).__name__, "not a tf.data.Dataset or another iterable of batches"
        yield error("bad-input-structure", "dataset()", returned, rule, "Return the dataset itself.")
        return
    if pipeline.is_tensorflow:
        yield from _dense(pipeline)
    for name, tensor in pipeline.tensors.items():
        if tensor.dtype.name in ("string", "variant", "resource"):
            rule = "a TPU cannot hold this type"
            yield error("infeed-type", name, tensor.dtype.name, rule, "Drop it, or turn it into ids.")


def _dense(pipeline: Pipeline) -> Iterator[Problem]:
    for name, leaf in pipeline.leaves().items():
        if name not in pipeline.tensors:
            fix = "Make it a tensor of fixed shape, with tf.sparse.to_dense, to_tensor or tf.constant."
            yield error("bad-input-structure", name, type(leaf).__name__, "a TPU takes only dense tensors", fix)


def dtypes(tensors: Mapping[str, Any]) -> Iterator[Problem]:
    allowed = sorted(dtype.name for dtype in tf_internals.infeed_dtypes())
    for name, tensor in tensors.items():
        dtype = tensor.dtype.base_dtype.name
        if dtype not in allowed:
            fix = f"Cast it to {_CASTS.get(dtype, 'int32')}." if dtype != "string" else "Drop it, or turn it into ids."
            yield error("infeed-type", name, dtype, f"infeed takes only {', '.join(allowed)}", fix)


def shapes(pipeline: Pipeline, mode: str) -> Iterator[Problem]:
    pads_batch = mode == "predict"  # TPUEstimator then fills up the last batch by itself.
    for name, tensor in pipeline.tensors.items():
        if tensor.shape.ndims is None:
            fix = "Call set_shape on it; tf.py_func and from_generator lose shapes."
            yield error("dynamic-shape", name, None, "its rank is unknown, and a TPU needs static shapes", fix)
            continue
        shape = tensor.shape.as_list()
        if pads_batch and not shape:
            yield error("bad-input-structure", name, shape, "prediction pads each tensor's axis 0", "Batch or drop it.")
        axes = [axis for axis, size in enumerate(shape) if size is None and (axis or not pads_batch)]
        fixes = ["Batch with drop_remainder=True."] * (0 in axes)
        fixes += [f"Pad or cut axis {axis} to a fixed length, and call set_shape." for axis in axes if axis]
        if axes:
            rule = f"axis {' and '.join(map(str, axes))} is unknown, and a TPU needs static shapes"
            yield error("dynamic-shape", name, shape, rule, " ".join(fixes))


def dataset_shapes(pipeline: Pipeline, first: Shapes, second: Shapes) -> Iterator[Problem]:
    """TensorFlow 2 can pad a batch, and compiles again for a new shape. So only shapes that do vary are errors."""
    for problem in shapes(pipeline, "train"):
        is_steady = problem.value is not None and first[problem.field][1:] == second[problem.field][1:]
        yield as_warning(problem, "each new shape is padded or compiled anew") if is_steady else problem


def rows(pipeline: Pipeline, first: Shapes, allowed: Sequence[int], fix: str) -> Iterator[Problem]:
    """The size of the first batch. The only one may be short."""

    def fits(name: str) -> bool:
        size = first[name][0] if first[name] else None
        may_be_short = size and pipeline.has_ended and _has_open_rows(pipeline, name)
        return size in allowed or bool(may_be_short and size and size < allowed[0])

    wrong = [name for name in first if not fits(name)]
    is_certain = not any(map(fits, first)) and not any(allowed[0] in shape for shape in first.values())
    for name in wrong[:1] if is_certain else wrong:
        rule = f"a batch must have {allowed[0]} rows"
        yield (error if is_certain else warning)("wrong-batch-size", name, list(first[name]), rule, fix)


def _has_open_rows(pipeline: Pipeline, name: str) -> bool:
    return not pipeline.is_tensorflow or pipeline.tensors[name].shape[:1].as_list() == [None]


def later_shapes(pipeline: IterablePipeline) -> Iterator[Problem]:
    if pipeline.odd_shape:
        name, shape = pipeline.odd_shape
        rule = f"the first batch has {list(pipeline.first[name].shape)}, and each new shape is compiled anew"
        yield warning("dynamic-shape", name, shape, rule, "Drop or pad the last batch, and pad to a fixed length.")


def batch_sizes(size: int, found: Shapes, doubled: Shapes) -> Iterator[Problem]:
    """`found` and `doubled` are a batch's shapes for params["batch_size"] of `size` and of twice that."""
    batched = {name: list(shape) for name, shape in found.items() if shape and name in doubled}
    fixed = [name for name, shape in batched.items() if shape == list(doubled[name])]
    fix = 'Batch by params["batch_size"], which TPUEstimator sets to the share of one host or replica.'
    for name in fixed:
        rule = f'its shape is the same whether params["batch_size"] is {size} or {2 * size}'
        yield (error if len(fixed) == len(batched) else warning)("fixed-batch-size", name, batched[name], rule, fix)
    if batched and not fixed and not any(size in shape for shape in batched.values()):
        name = next(iter(batched))
        yield warning("fixed-batch-size", name, batched[name], f'no axis has params["batch_size"], {size}', fix)

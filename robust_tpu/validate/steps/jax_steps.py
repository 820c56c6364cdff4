"""A JAX function, traced with the global batch as `jit` traces it, and lowered for the platform "tpu"."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Callable, Iterator

from ...base import error_texts
from ...errors import ConfigError, Problem
from ..problems import as_warning, error
from . import batch_specs, explanations, jax_internals, jax_memory
from .findings import CannotJudge, Findings

_CONCRETE_VALUE_ERRORS = ("ConcretizationTypeError", "NonConcreteBooleanIndexError", "TracerIntegerConversionError")
_RAW_KEY_SHAPES = ((2,), (4,))  # Those of a random key that is a plain array of uint32.


def check_function(step: Any, batch: Any, findings: Findings) -> None:
    batch_specs.require_static_arrays(sys.modules["jax"].tree.leaves(batch))
    args, kwargs = batch_specs.as_arguments(step, _as_jax_specs(batch))
    batch_parts = [*args, *kwargs.values()]
    while isinstance(step, functools.partial):
        args = (*step.args, *args)
        kwargs = {**step.keywords, **kwargs}
        step = step.func
    is_pmapped = inspect.isfunction(step) and hasattr(step, "lower")
    if is_pmapped:
        raise CannotJudge("pmap needs the TPU's devices", "Check the step under jax.jit or jax.shard_map.")
    if "tensorflow" in sys.modules and not hasattr(step, "trace"):
        findings.fix_of_failure += " It was traced with JAX: wrap a TensorFlow step in tf.function."
    _check_traced(_trace(step, args, kwargs), batch_parts, findings)


def check_function_with_state(step: Callable[..., Any], state: Any, batch: Any, findings: Findings) -> None:
    """For a step that is called as `step(state, batch)`."""
    batch = _as_jax_specs(batch)
    _check_traced(_trace(step, (state, batch), {}), [batch], findings)


def needs_concrete_value(failure: Exception) -> bool:
    """Whether JAX failed because Python wanted the value of a traced array."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    return isinstance(failure, tuple(getattr(jax.errors, name) for name in _CONCRETE_VALUE_ERRORS))


# Tracing.


def _as_jax_specs(batch: Any) -> Any:
    """The batch with JAX's specs in place of other libraries' arrays and specs."""
    jax = sys.modules["jax"]

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)) or not batch_specs.is_array(leaf):
            return leaf
        dtype = batch_specs.dtype_name(leaf)
        if dtype == "string":
            rule = "JAX takes only numbers"
            raise ConfigError([error("unsupported-dtype", "batch", dtype, rule, explanations.STRINGS_FIX)])
        return jax.ShapeDtypeStruct(batch_specs.static_shape(leaf), jax.dtypes.canonicalize_dtype(dtype))

    return jax.tree.map(convert, batch)


def _trace(step: Any, args: Any, kwargs: Any) -> Any:
    """A function that is not jitted is traced with its arrays as arguments, and anything else as static."""
    jax = sys.modules["jax"]
    jitted_class = type(jax.jit(abs))
    if isinstance(step, jitted_class):
        return step.trace(*args, **kwargs)
    leaves, structure = jax.tree.flatten((args, kwargs))

    def call(tracers: dict[int, Any]) -> Any:
        """`tracers` take the places of the arrays among the leaves, by index."""
        args, kwargs = structure.unflatten([tracers.get(index, leaf) for index, leaf in enumerate(leaves)])
        result = step(*args, **kwargs)
        # An array that the step has put into its arguments, as Flax NNX does, is a result too.
        tracer_ids = {id(tracer) for tracer in tracers.values()}
        updated_in_place = [array for array in _arrays_in((args, kwargs)) if id(array) not in tracer_ids]
        return _arrays_in(result), updated_in_place

    arrays_by_index = {index: leaf for index, leaf in enumerate(leaves) if batch_specs.is_array(leaf)}
    return jax.jit(call).trace(arrays_by_index)


def _arrays_in(tree: Any) -> list[Any]:
    return batch_specs.arrays_among(sys.modules["jax"].tree.leaves(tree))


# Lowering.


def _check_traced(traced: Any, batch_parts: list[Any], findings: Findings) -> None:
    """`batch_parts` are the arguments that came from the batch."""
    jax_memory.count_constants(traced.jaxpr.consts, findings)
    if findings.exceeds_memory:
        return  # Lowering would copy the constants.
    findings.problems += _check_for_complex128(traced)
    lowered = _lower(traced, findings)
    if lowered is None:
        return
    findings.is_traced = True
    findings.is_lowered = True

    # The last candidate gives the batch size, and every candidate of that size is an input.
    candidates = _find_input_candidates(batch_parts, traced)
    rows = _rows_of(candidates[-1]) if candidates else 0
    inputs = []
    for arrays in candidates:
        if _rows_of(arrays) == rows:
            inputs += arrays
    signature = jax_internals.signature_of(lowered)
    jax_memory.count_arguments(signature, inputs, findings)
    if jax_memory.has_own_shardings(signature):
        return
    problems = batch_specs.check_divisible(rows, findings.devices)
    if any(_rows_of(arrays) != rows for arrays in candidates):
        problems = [as_warning(problem, "if this argument is the batch") for problem in problems]
    findings.problems += problems


def _check_for_complex128(traced: Any) -> Iterator[Problem]:
    for equation in jax_internals.equations(traced.jaxpr):
        if "complex128" in equation.result_dtypes:
            yield explanations.complex128_error(explanations.location(equation.stack()))
            return


def _lower(traced: Any, findings: Findings) -> Any:
    """None if a primitive cannot be lowered for a TPU, which is then added to the findings."""
    try:
        return jax_internals.lower_for_tpu(traced)
    except NotImplementedError as failure:
        match = error_texts.UNLOWERED_PRIMITIVE.search(str(failure))
        if match is None:
            raise
        primitive = match[1]
        rule = f"JAX cannot compile it for a TPU{_location_of(primitive, traced)}"
        findings.problems.append(error("unsupported-op", "op", primitive, rule, explanations.fix_for_op(primitive)))
        return None


def _location_of(primitive: str, traced: Any) -> str:
    for equation in jax_internals.equations(traced.jaxpr):
        if equation.primitive == primitive:
            return explanations.location(equation.stack())
    return ""


# Telling a step's inputs from its state.


def _find_input_candidates(batch_parts: list[Any], traced: Any) -> list[list[Any]]:
    """The arrays of each part that may be divided over the replicas, because they all have the same rows.

    A part that the step returns anew is state, and no candidate, unless that is true of all parts.
    """
    if len(batch_parts) == 1:
        batch_parts = _children_of(batch_parts[0])
    candidates = []
    for part in batch_parts:
        arrays = [array for array in _arrays_in(part) if _has_rows(array)]
        if len({array.shape[0] for array in arrays}) == 1:
            candidates.append(arrays)
    returned_shapes = {tuple(array.shape) for array in sys.modules["jax"].tree.leaves(traced.out_info)}
    consumed = [arrays for arrays in candidates if not _are_all_returned(arrays, returned_shapes)]
    return consumed or candidates


def _children_of(tree: Any) -> list[Any]:
    return sys.modules["jax"].tree.leaves(tree, is_leaf=lambda node: node is not tree)


def _are_all_returned(arrays: list[Any], returned_shapes: set[tuple[int, ...]]) -> bool:
    return all(tuple(array.shape) in returned_shapes for array in arrays)


def _has_rows(array: Any) -> bool:
    is_raw_key = tuple(array.shape) in _RAW_KEY_SHAPES and batch_specs.dtype_name(array) == "uint32"
    return bool(array.shape) and not is_raw_key


def _rows_of(arrays: list[Any]) -> int:
    return arrays[0].shape[0]

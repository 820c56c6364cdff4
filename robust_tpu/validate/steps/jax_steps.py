"""A JAX function, traced with the global batch as `jit` traces it, and lowered for the platform "tpu"."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any, Callable, Iterator

from ...base import error_texts
from ...errors import ConfigError, Problem
from ..problems import as_warning, error
from . import advice, batches, jax_internals, jax_memory
from .findings import CannotJudge, Findings

_CONCRETE_VALUE_ERRORS = ("ConcretizationTypeError", "NonConcreteBooleanIndexError", "TracerIntegerConversionError")


def judge_function(step: Any, batch: Any, findings: Findings) -> None:
    batches.rows(sys.modules["jax"].tree.leaves(batch))
    args, kwargs = batches.as_arguments(step, _abstract(batch))
    parts = [*args, *kwargs.values()]
    while isinstance(step, functools.partial):
        step, args, kwargs = step.func, (*step.args, *args), {**step.keywords, **kwargs}
    if inspect.isfunction(step) and hasattr(step, "lower"):
        raise CannotJudge("pmap needs the TPU's devices", "Check the step under jax.jit or jax.shard_map.")
    if "tensorflow" in sys.modules and not hasattr(step, "trace"):
        findings.fix_of_failure += " It was traced with JAX: wrap a TensorFlow step in tf.function."
    _judge(_trace(step, args, kwargs), parts, findings)


def judge_with_state(step: Callable[..., Any], state: Any, batch: Any, findings: Findings) -> None:
    batch = _abstract(batch)
    _judge(_trace(step, (state, batch), {}), [batch], findings)


def needs_concrete_value(failure: Exception) -> bool:
    """Whether JAX failed because Python wanted the value of a traced array."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(failure, tuple(getattr(jax.errors, name) for name in _CONCRETE_VALUE_ERRORS))


def _abstract(batch: Any) -> Any:
    """The batch with JAX's specs in place of other libraries' arrays and specs."""
    jax = sys.modules["jax"]

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)) or not batches.is_array(leaf):
            return leaf
        if batches.dtype_name(leaf) == "string":
            rule, fix = "JAX takes only numbers", advice.replacement("String")
            raise ConfigError([error("unsupported-dtype", "batch", batches.dtype_name(leaf), rule, fix)])
        return jax.ShapeDtypeStruct(batches.static_shape(leaf), jax.dtypes.canonicalize_dtype(batches.dtype_name(leaf)))

    return jax.tree.map(convert, batch)


def _trace(step: Any, args: Any, kwargs: Any) -> Any:
    """A function that is not jitted is traced with its arrays as arguments, and anything else as static."""
    jax = sys.modules["jax"]
    if isinstance(step, type(jax.jit(abs))):
        return step.trace(*args, **kwargs)
    leaves, tree = jax.tree.flatten((args, kwargs))

    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = tree.unflatten([arrays.get(index, leaf) for index, leaf in enumerate(leaves)])
        result = step(*args, **kwargs)
        given = set(map(id, arrays.values()))
        updated_in_place = [leaf for leaf in batches.arrays(jax.tree.leaves((args, kwargs))) if id(leaf) not in given]
        return batches.arrays(jax.tree.leaves(result)), updated_in_place

    return jax.jit(call).trace({index: leaf for index, leaf in enumerate(leaves) if batches.is_array(leaf)})


def _judge(traced: Any, parts: list[Any], findings: Findings) -> None:
    """`parts` are the arguments that came from the batch."""
    jax_memory.count_constants(traced.jaxpr.consts, findings)
    if findings.exceeds_memory:
        return  # Lowering would copy them.
    findings.problems += _wide_types(traced)
    lowered = _lower(traced, findings)
    if lowered is None:
        return
    findings.is_traced = findings.is_lowered = True
    inputs, is_certain = _inputs(parts, traced)
    layout = jax_internals.layout(lowered)
    jax_memory.count_arguments(layout, inputs, findings)
    if not jax_memory.is_sharded(layout):
        for problem in batches.indivisible(batches.rows(inputs) if inputs else 0, findings.devices):
            findings.problems.append(problem if is_certain else as_warning(problem, "if this argument is the batch"))


def _lower(traced: Any, findings: Findings) -> Any:
    try:
        return jax_internals.lower_for_tpu(traced)
    except NotImplementedError as failure:
        missing = error_texts.UNLOWERED_PRIMITIVE.search(str(failure))
        if not missing:
            raise
        stacks = (one.stack() for one in jax_internals.equations(traced.jaxpr) if one.primitive == missing[1])
        rule = f"JAX cannot compile it for a TPU{advice.place(next(stacks, []))}"
        findings.problems.append(error("unsupported-op", "op", missing[1], rule, advice.replacement(missing[1])))
        return None


def _wide_types(traced: Any) -> Iterator[Problem]:
    for equation in jax_internals.equations(traced.jaxpr):
        if "complex128" in equation.dtypes:
            rule = f"a TPU has no such type{advice.place(equation.stack())}"
            yield error("unsupported-dtype", "dtype", "complex128", rule, advice.WIDE_COMPLEX)
            return


def _inputs(parts: list[Any], traced: Any) -> tuple[list[Any], bool]:
    """The arrays that are divided over the replicas, and whether no others could be meant.

    They are the last part whose arrays all have the same rows, and every other part with those rows. A part that the
    step returns anew is state, unless all parts are.
    """
    jax = sys.modules["jax"]
    if len(parts) == 1:
        [whole] = parts
        parts = jax.tree.leaves(whole, is_leaf=lambda node: node is not whole)
    groups = [[array for array in batches.arrays(jax.tree.leaves(part)) if _has_rows(array)] for part in parts]
    groups = [group for group in groups if len({array.shape[0] for array in group}) == 1]
    returned = {tuple(array.shape) for array in jax.tree.leaves(traced.out_info)}
    consumed = [group for group in groups if any(tuple(array.shape) not in returned for array in group)]
    sizes = [group[0].shape[0] for group in consumed or groups]
    inputs = [array for group in consumed or groups for array in group if array.shape[0] == sizes[-1]]
    return inputs, len(set(sizes)) == 1


def _has_rows(array: Any) -> bool:
    is_raw_key = tuple(array.shape) in ((2,), (4,)) and batches.dtype_name(array) == "uint32"
    return bool(array.shape) and not is_raw_key

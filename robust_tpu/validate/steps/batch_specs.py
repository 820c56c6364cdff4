"""The batch that a step is checked with. Only the shapes and dtypes of its arrays are read."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterable, Mapping, NamedTuple

from ...base import arguments
from ...errors import ConfigError, Problem
from ..problems import error, indivisible_batch


class CallArguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array, a tensor or the spec of one."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def arrays_among(leaves: Iterable[Any]) -> list[Any]:
    return [leaf for leaf in leaves if is_array(leaf)]


def dtype_name(array: Any) -> str:
    name = getattr(array.dtype, "name", None)
    if name is None:  # PyTorch's dtypes only print as "torch.float32".
        name = str(array.dtype).rpartition(".")[2]
    if name.lower().startswith(("str", "bytes", "object")):
        return "string"
    return name


def static_shape(array: Any) -> list[int]:
    """Raises a ConfigError if any size is unknown."""
    shape = None
    has_known_rank = getattr(array.shape, "ndims", 0) is not None
    if has_known_rank:
        shape = [getattr(size, "value", size) for size in array.shape]  # TensorFlow 1 wraps each in a Dimension.
    if shape is None or None in shape:
        fix = "Pass a real batch, or give every size. In a pipeline, batch with drop_remainder=True, and pad."
        raise ConfigError([error("dynamic-shape", "batch", shape, "a TPU needs static shapes", fix)])
    return shape


def require_static_arrays(leaves: Iterable[Any]) -> list[list[int]]:
    """Return the shapes of a batch's arrays. Raises a ConfigError if it has no array, or one of unknown size."""
    shapes = [static_shape(array) for array in arrays_among(leaves)]
    if not shapes:
        fix = "Pass one batch, such as next(iter(dataset)), or specs of its shapes and dtypes."
        arguments.refuse("batch", [], "holds no array", fix)
    return shapes


def count_rows(shapes: list[list[int]]) -> int:
    """The size of the first axis of the first array that has one, or else 0."""
    for shape in shapes:
        if shape:
            return shape[0]
    return 0


def check_divisible(rows: int, replicas: int) -> list[Problem]:
    rule = f"a global batch of this size is not divisible by the {replicas} replicas"
    return indivisible_batch("batch", rows, replicas, rule)


def require_divisible(rows: int, replicas: int) -> None:
    """Raises a ConfigError if a replica's batch has no shape, since the check then cannot go on."""
    problems = check_divisible(rows, replicas)
    if problems:
        raise ConfigError(problems)


def as_arguments(function: Callable[..., Any], batch: Any) -> CallArguments:
    """The batch is the one argument, unless the function needs several. Then a tuple or a dict is unpacked."""
    signature = inspect.signature(function)
    for call in _ways_to_pass(batch, signature):
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError:
            continue
        return call
    fix = "Pass a tuple with one part for each argument, or bind the others with functools.partial."
    return arguments.refuse("batch", type(batch).__name__, f"does not match the step's arguments {signature}", fix)


def _ways_to_pass(batch: Any, signature: inspect.Signature) -> list[CallArguments]:
    """The likeliest way comes first."""
    whole = CallArguments((batch,), {})
    if isinstance(batch, (tuple, list)):
        unpacked = CallArguments(tuple(batch), {})
        if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
            return [unpacked, whole]
        return [whole, unpacked]
    if isinstance(batch, Mapping):
        return [whole, CallArguments((), dict(batch))]
    return [whole]

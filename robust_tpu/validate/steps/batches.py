"""The batch that a step is checked with. Only the shapes and dtypes of its arrays are read."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterable, Mapping

from ...base import arguments
from ...errors import ConfigError, Problem
from ..problems import either, error, nearest_multiples


def is_array(leaf: Any) -> bool:
    """Whether it is an array, a tensor or the spec of one."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def arrays(leaves: Iterable[Any]) -> list[Any]:
    return [leaf for leaf in leaves if is_array(leaf)]


def dtype_name(array: Any) -> str:
    name = getattr(array.dtype, "name", str(array.dtype).rpartition(".")[2])  # PyTorch's is "torch.float32".
    return "string" if name.lower().startswith(("str", "bytes", "object")) else name


def static_shape(array: Any) -> list[int]:
    shape = None if getattr(array.shape, "ndims", 0) is None else [getattr(n, "value", n) for n in array.shape]
    if shape is None or None in shape:
        fix = "Pass a real batch, or give every size. In a pipeline, batch with drop_remainder=True, and pad."
        raise ConfigError([error("dynamic-shape", "batch", shape, "a TPU needs static shapes", fix)])
    return shape


def rows(leaves: Iterable[Any]) -> int:
    """The first axis of the first array that has one, or else 0."""
    shapes = [static_shape(array) for array in arrays(leaves)]
    if not shapes:
        fix = "Pass one batch, such as next(iter(dataset)), or specs of its shapes and dtypes."
        arguments.refuse("batch", [], "holds no array", fix)
    return next((shape[0] for shape in shapes if shape), 0)


def indivisible(size: int, replicas: int) -> list[Problem]:
    if size % replicas == 0:
        return []
    rule = f"a global batch of this size is not divisible by the {replicas} replicas"
    return [error("indivisible-batch", "batch", size, rule, f"Use {either(nearest_multiples(size, replicas))}.")]


def require_divisible(size: int, replicas: int) -> None:
    """Otherwise a replica's batch has no shape, and the check cannot go on."""
    if size % replicas:
        raise ConfigError(indivisible(size, replicas))


def as_arguments(function: Callable[..., Any], batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The batch is the one argument, unless the function needs several. Then a tuple or a dict is unpacked."""
    signature = inspect.signature(function)
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((batch,), {})]
    if isinstance(batch, (tuple, list)):
        takes_any_number = any(one.kind == one.VAR_POSITIONAL for one in signature.parameters.values())
        calls.insert(0 if takes_any_number else 1, (tuple(batch), {}))
    elif isinstance(batch, Mapping):
        calls.append(((), dict(batch)))
    for args, kwargs in calls:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return args, kwargs
    fix = "Pass a tuple with one part for each argument, or bind the others with functools.partial."
    return arguments.refuse("batch", type(batch).__name__, f"does not match the step's arguments {signature}", fix)

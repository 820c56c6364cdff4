"""Rules for splitting tensors over a mesh."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator, Mapping

from ..errors import Problem
from .mesh_syntax import Layout, Mesh, format_mesh
from .problems import divisors, either, error, is_count, nearest_multiples, warning

BATCH_METHODS = ("sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica")

_OPTIONAL_AXES = ("ensemble", "batch", "model")  # tpu_mesh_shape leaves these out when their size is 1.
_TRANSFORMER_TENSORS = (
    ("batch", "length", "d_model"),
    ("batch", "length", "d_ff"),
    ("batch", "length", "heads", "d_kv"),
    ("batch", "length", "vocab"),
    ("d_model", "d_ff"),
    ("d_model", "heads"),
    ("d_model", "vocab"),
)


def axes(mesh: Mesh, layout: Layout, used: set[str]) -> Iterator[Problem]:
    """The layout against the mesh. `used` names dimensions that the model is known to have."""
    text = ",".join(map(":".join, layout))
    for dimension, axis in layout:
        if axis not in mesh and axis not in _OPTIONAL_AXES:
            rule = f"the mesh {format_mesh(mesh)!r} has no axis {axis!r}, so {dimension!r} is silently left unsharded"
            yield warning("unused-layout", "layout", text, rule, "Name an axis of the mesh, or drop the rule.")
    for axis, size in mesh.items():
        if size > 1 and axis not in [axis for _, axis in layout]:
            rule = f"nothing is split over the axis {axis!r}, so its {size} devices all do the same work"
            yield warning("unused-layout", "layout", text, rule, f"Add a rule such as 'batch:{axis}'.")
    active = [(dimension, axis) for dimension, axis in layout if axis in mesh]
    for (first, first_axis), (second, second_axis) in itertools.combinations(active, 2):
        if first == second:
            rule = f"{first!r} is split over both {first_axis!r} and {second_axis!r}"
            certain = first in used or _in_one_tensor(first)
            yield (error if certain else warning)("layout-conflict", "layout", text, rule, "Keep one of the rules.")
        elif first_axis == second_axis and _in_one_tensor(first, second):
            rule = f"{first!r} and {second!r} meet in one tensor, so they cannot share the axis {first_axis!r}"
            yield error("layout-conflict", "layout", text, rule, "Give one of them another axis, or drop its rule.")


def dimensions(mesh: Mesh, layout: Layout, sizes: Mapping[str, int]) -> Iterator[Problem]:
    for name, size in sizes.items():
        axis, ways = _split(mesh, layout, name)
        if size % ways:
            workable = divisors(math.gcd(size, ways))
            rule = f"not divisible by the mesh axis {axis!r} of size {ways}"
            fix = (
                f"Give that axis a size of {either(workable)}, or make {name} {either(nearest_multiples(size, ways))}."
            )
            yield error("indivisible-dimension", name, size, rule, fix)


def batch(mesh: Mesh, layout: Layout, given: Any, length: int | None, outer: int) -> Iterator[Problem]:
    """`given` is a number of sequences or a (method, value) pair; `length` is that of the longest sequence."""
    method, value = given if isinstance(given, (list, tuple)) and len(given) == 2 else (BATCH_METHODS[0], given)
    if method not in BATCH_METHODS or not is_count(value):
        rule = f"must be an integer above 0, or a pair of that and a method: {either(BATCH_METHODS)}"
        yield error("bad-setting", "batch_size", given, rule, "For example, use ('tokens_per_batch', 65536).")
        return
    tokens = length if method.startswith("tokens") else 1
    if tokens is None:
        rule = "a batch size in tokens was not checked"
        yield warning("not-checked", "sequence_length", None, rule, "Pass the lengths of the sequences.")
        return
    axis, ways = _split(mesh, layout, "batch")
    replicas = ways * _split(mesh, layout, "outer_batch")[1] if method.endswith("replica") else 1
    step = ways * outer // math.gcd(ways * outer, replicas)
    if value % (tokens * step) == 0:
        return
    if value % tokens:
        rule = f"not divisible by the longest sequence length, {tokens}"
    else:
        parts = [f"outer_batch_size {outer}"] * (outer > 1) + [f"the mesh axis {axis!r} of size {ways}"] * (ways > 1)
        rule = f"{value // tokens * replicas} sequences are not divisible by {' times '.join(parts)}"
    fix = f"Use {either(nearest_multiples(value, tokens * step))}."
    yield error("indivisible-batch", "batch_size", given, rule, fix)


def _split(mesh: Mesh, layout: Layout, dimension: str) -> tuple[str | None, int]:
    """The axis that a dimension is split over, and into how many parts."""
    return next(((axis, mesh[axis]) for name, axis in layout if name == dimension and axis in mesh), (None, 1))


def _in_one_tensor(*names: str) -> bool:
    return any(set(names) <= set(tensor) for tensor in _TRANSFORMER_TENSORS)

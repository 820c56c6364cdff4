"""Rules for splitting tensors over a mesh, in any framework."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator, Mapping, NamedTuple

from ..errors import Problem
from .mesh_syntax import Layout, Mesh, format_mesh
from .problems import divisors, either, error, is_count, nearest_multiples, warning

_BATCH_METHODS = ("sequences_per_batch", "tokens_per_batch", "sequences_per_replica", "tokens_per_replica")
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


class ModelSizes(NamedTuple):
    """The sizes of what is split over a mesh, apart from the batch."""

    dimensions: Mapping[str, int]
    longest_sequence: int | None
    outer_batch_size: int


class _Split(NamedTuple):
    """How one dimension is split."""

    axis: str | None
    parts: int


def _split_of(dimension: str, mesh: Mesh, layout: Layout) -> _Split:
    for rule in layout:
        if rule.dimension == dimension and rule.axis in mesh:
            return _Split(rule.axis, mesh[rule.axis])
    return _Split(axis=None, parts=1)


def _format_layout(layout: Layout) -> str:
    return ",".join(f"{dimension}:{axis}" for dimension, axis in layout)


def check_axes_are_used(mesh: Mesh, layout: Layout) -> Iterator[Problem]:
    text = _format_layout(layout)
    for dimension, axis in layout:
        if axis not in mesh and axis not in _OPTIONAL_AXES:
            rule = f"the mesh {format_mesh(mesh)!r} has no axis {axis!r}, so {dimension!r} is silently left unsharded"
            yield warning("unused-layout", "layout", text, rule, "Name an axis of the mesh, or drop the rule.")
    used_axes = {axis for _, axis in layout}
    for axis, size in mesh.items():
        if size > 1 and axis not in used_axes:
            rule = f"nothing is split over the axis {axis!r}, so its {size} devices all do the same work"
            yield warning("unused-layout", "layout", text, rule, f"Add a rule such as 'batch:{axis}'.")


def check_conflicts(mesh: Mesh, layout: Layout, dimensions: Mapping[str, int]) -> Iterator[Problem]:
    """`dimensions` are those that the model is known to have."""
    text = _format_layout(layout)
    active_rules = [rule for rule in layout if rule.axis in mesh]
    for first, second in itertools.combinations(active_rules, 2):
        if first.dimension == second.dimension:
            rule = f"{first.dimension!r} is split over both {first.axis!r} and {second.axis!r}"
            is_in_model = first.dimension in dimensions or _are_in_one_tensor(first.dimension)
            yield error("layout-conflict", "layout", text, rule, "Keep one of the rules.", certain=is_in_model)
        elif first.axis == second.axis and _are_in_one_tensor(first.dimension, second.dimension):
            rule = (
                f"{first.dimension!r} and {second.dimension!r} meet in one tensor, "
                f"so they cannot share the axis {first.axis!r}"
            )
            yield error("layout-conflict", "layout", text, rule, "Give one of them another axis, or drop its rule.")


def _are_in_one_tensor(*dimensions: str) -> bool:
    return any(set(dimensions) <= set(tensor) for tensor in _TRANSFORMER_TENSORS)


def check_dimensions(mesh: Mesh, layout: Layout, dimensions: Mapping[str, int]) -> Iterator[Problem]:
    for name, size in dimensions.items():
        axis, parts = _split_of(name, mesh, layout)
        if size % parts == 0:
            continue
        axis_sizes = divisors(math.gcd(size, parts))
        rule = f"not divisible by the mesh axis {axis!r} of size {parts}"
        fix = f"Give that axis a size of {axis_sizes}, or make {name} {nearest_multiples(size, parts)}."
        yield error("indivisible-dimension", name, size, rule, fix)


def check_batch_size(mesh: Mesh, layout: Layout, batch_size: Any, sizes: ModelSizes) -> Iterator[Problem]:
    """`batch_size` is a number of sequences, or a pair of a method and a value."""
    if isinstance(batch_size, (list, tuple)) and len(batch_size) == 2:
        method, value = batch_size
    else:
        method = "sequences_per_batch"
        value = batch_size
    if method not in _BATCH_METHODS or not is_count(value):
        rule = f"must be an integer above 0, or a pair of that and a method: {either(_BATCH_METHODS)}"
        yield error("bad-setting", "batch_size", batch_size, rule, "For example, use ('tokens_per_batch', 65536).")
        return

    # The value counts tokens or sequences, and is for one replica or for all.
    units_per_sequence = sizes.longest_sequence if method.startswith("tokens") else 1
    if units_per_sequence is None:
        rule = "a batch size in tokens was not checked"
        yield warning("not-checked", "sequence_length", None, rule, "Pass the lengths of the sequences.")
        return
    split = _split_of("batch", mesh, layout)
    replicas = 1
    if method.endswith("replica"):
        replicas = split.parts * _split_of("outer_batch", mesh, layout).parts

    # The global batch has `value / units_per_sequence * replicas` sequences, and is cut into `pieces`.
    pieces = split.parts * sizes.outer_batch_size
    smallest_value = units_per_sequence * (pieces // math.gcd(pieces, replicas))
    if value % smallest_value == 0:
        return
    if value % units_per_sequence != 0:
        rule = f"not divisible by the longest sequence length, {units_per_sequence}"
    else:
        sequences = value // units_per_sequence * replicas
        rule = f"{sequences} sequences are not divisible by {_describe_pieces(split, sizes.outer_batch_size)}"
    yield error("indivisible-batch", "batch_size", batch_size, rule, f"Use {nearest_multiples(value, smallest_value)}.")


def _describe_pieces(split: _Split, outer_batch_size: int) -> str:
    factors = []
    if outer_batch_size > 1:
        factors.append(f"outer_batch_size {outer_batch_size}")
    if split.parts > 1:
        factors.append(f"the mesh axis {split.axis!r} of size {split.parts}")
    return " times ".join(factors)

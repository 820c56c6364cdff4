"""The least that one device holds of a JAX function's arguments and constants."""

from __future__ import annotations

import collections
import sys
from typing import Any, Iterable

from ..problems import error, product
from . import batches
from .findings import Findings
from .jax_internals import Layout


def is_sharded(layout: Layout) -> bool:
    """Whether the function brings shardings of its own."""
    return layout.devices > 1 or any(_names_an_axis(sharding) for _, sharding in layout.arguments)


def count_constants(constants: Iterable[Any], findings: Findings) -> None:
    """The arrays that the function closes over."""
    sizes = [_held(array, getattr(array, "sharding", None), findings.devices) for array in batches.arrays(constants)]
    if sizes:
        findings.state_bytes = sum(sizes)


def count_arguments(layout: Layout, inputs: list[Any], findings: Findings) -> None:
    """Outputs are left out, so a donated argument counts once."""
    has_shardings = is_sharded(layout)
    if has_shardings:
        _compare_mesh(layout.devices, findings)
    awaited = collections.Counter(map(_type, inputs))
    state_bytes = 0 if layout.has_constants else findings.state_bytes or 0
    for array, sharding in layout.arguments:
        is_input = awaited[_type(array)] > 0
        awaited[_type(array)] -= 1
        if has_shardings and _is_named(sharding):
            size = _held(array, sharding, findings.devices)
        elif (has_shardings or is_input) and not _is_offloaded(sharding):
            size = _bytes(array) // findings.devices  # XLA may spread an argument that has no sharding.
        else:
            size = _held(array, sharding, findings.devices)
        if is_input:
            findings.input_bytes += size
        else:
            state_bytes += size
    findings.state_bytes = state_bytes


def _compare_mesh(size: int, findings: Findings) -> None:
    name, devices = findings.system.name, findings.devices
    if size > devices:
        rule = f"its mesh has {size} devices, and there are {devices} on the {name}"
        fix = f"Use a mesh of {devices} devices or a larger TPU, or pass num_slices."
        findings.problems.append(error("mesh-size", "step", findings.name, rule, fix))
    elif size < devices:
        reason = f"its mesh has {size} device(s), so each sharded array was counted as if spread over all {devices}"
        findings.skip(reason, f"Shard it over a jax.sharding.AbstractMesh of {devices} devices.")


def _held(array: Any, sharding: Any, devices: int) -> int:
    if _is_offloaded(sharding):
        return 0
    if not _names_an_axis(sharding):
        return _bytes(array)
    if sharding.mesh.size < devices:  # It stands in for a mesh whose shape is not known.
        return _bytes(array) // devices
    return product(sharding.shard_shape(array.shape)) * _bits(array) // 8


def _is_named(sharding: Any) -> bool:
    return isinstance(sharding, sys.modules["jax"].sharding.NamedSharding)


def _names_an_axis(sharding: Any) -> bool:
    return _is_named(sharding) and any(axes for axes in sharding.spec)


def _is_offloaded(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def _type(array: Any) -> tuple[tuple[int, ...], str]:
    return tuple(array.shape), batches.dtype_name(array)


def _bytes(array: Any) -> int:
    return product(array.shape) * _bits(array) // 8


def _bits(array: Any) -> int:
    """A TPU packs types that are narrower than a byte."""
    jnp = sys.modules["jax"].numpy
    if jnp.issubdtype(array.dtype, jnp.integer):
        return jnp.iinfo(array.dtype).bits
    if jnp.issubdtype(array.dtype, jnp.floating):
        return jnp.finfo(array.dtype).bits
    return 8 * array.dtype.itemsize

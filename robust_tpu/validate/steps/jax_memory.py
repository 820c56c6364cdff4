"""The least memory that one device needs for a JAX function's arguments and constants."""

from __future__ import annotations

import collections
import sys
from typing import Any, Hashable, Iterable

from ..problems import error, product
from . import batch_specs
from .findings import Findings
from .jax_internals import Argument, LoweredSignature


def has_own_shardings(signature: LoweredSignature) -> bool:
    if signature.devices > 1:
        return True
    return any(_splits_an_axis(argument.sharding) for argument in signature.arguments)


def count_constants(constants: Iterable[Any], findings: Findings) -> None:
    """Record the size of the arrays that the function closes over, as its state."""
    arrays = batch_specs.arrays_among(constants)
    if arrays:
        sizes = [_bytes_on_device(array, getattr(array, "sharding", None), findings.devices) for array in arrays]
        findings.state_bytes = sum(sizes)


def count_arguments(signature: LoweredSignature, inputs: list[Any], findings: Findings) -> None:
    """Record the size of the arguments that are `inputs`, and of the others, which are state.

    The function's outputs are left out, so a donated argument counts once.
    """
    is_sharded = has_own_shardings(signature)
    if is_sharded:
        _check_mesh_size(signature.devices, findings)
    state_bytes = findings.state_bytes or 0
    if signature.includes_constants:  # They are counted again below.
        state_bytes = 0
    # Lowering drops unused arguments, so the inputs are recognized by their shapes and dtypes.
    unmatched_inputs = collections.Counter(_shape_and_dtype(array) for array in inputs)
    for argument in signature.arguments:
        key = _shape_and_dtype(argument.array)
        if unmatched_inputs[key] > 0:
            unmatched_inputs[key] -= 1
            findings.input_bytes += _bytes_of_argument(argument, findings.devices, is_sharded, is_input=True)
        else:
            state_bytes += _bytes_of_argument(argument, findings.devices, is_sharded, is_input=False)
    findings.state_bytes = state_bytes


def _check_mesh_size(mesh_size: int, findings: Findings) -> None:
    devices = findings.devices
    if mesh_size > devices:
        rule = f"its mesh has {mesh_size} devices, and there are {devices} on the {findings.system.name}"
        fix = f"Use a mesh of {devices} devices or a larger TPU, or pass num_slices."
        findings.problems.append(error("mesh-size", "step", findings.name, rule, fix))
    elif mesh_size < devices:
        rule = f"its mesh has {mesh_size} device(s), so each sharded array was counted as if spread over all {devices}"
        findings.add_not_checked(rule, f"Shard it over a jax.sharding.AbstractMesh of {devices} devices.")


def _bytes_of_argument(argument: Argument, devices: int, is_function_sharded: bool, is_input: bool) -> int:
    """In a sharded function, XLA may spread any argument that has no sharding. In any other, the inputs are spread."""
    array, sharding = argument
    may_be_spread = not _is_named_sharding(sharding) if is_function_sharded else is_input
    if may_be_spread and not _is_offloaded(sharding):
        return _total_bytes(array) // devices
    return _bytes_on_device(array, sharding, devices)


def _bytes_on_device(array: Any, sharding: Any, devices: int) -> int:
    if _is_offloaded(sharding):
        return 0
    if not _splits_an_axis(sharding):
        return _total_bytes(array)
    if sharding.mesh.size < devices:  # The mesh stands in for the TPU's, whose shape is not known.
        return _total_bytes(array) // devices
    return product(sharding.shard_shape(array.shape)) * _bits_per_element(array) // 8


def _is_named_sharding(sharding: Any) -> bool:
    return isinstance(sharding, sys.modules["jax"].sharding.NamedSharding)


def _splits_an_axis(sharding: Any) -> bool:
    return _is_named_sharding(sharding) and any(mesh_axes for mesh_axes in sharding.spec)


def _is_offloaded(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def _shape_and_dtype(array: Any) -> Hashable:
    return tuple(array.shape), batch_specs.dtype_name(array)


def _total_bytes(array: Any) -> int:
    return product(array.shape) * _bits_per_element(array) // 8


def _bits_per_element(array: Any) -> int:
    """A TPU packs types that are narrower than a byte."""
    jnp = sys.modules["jax"].numpy
    if jnp.issubdtype(array.dtype, jnp.integer):
        return jnp.iinfo(array.dtype).bits
    if jnp.issubdtype(array.dtype, jnp.floating):
        return jnp.finfo(array.dtype).bits
    return 8 * array.dtype.itemsize

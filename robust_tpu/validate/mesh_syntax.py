"""Reads meshes, layouts and topologies as Mesh TensorFlow does. Each reader raises a ConfigError for bad input."""

from __future__ import annotations

import re
from typing import Any, Dict, List, Mapping, NamedTuple

from ..errors import ConfigError
from .problems import error, is_count, product


class LayoutRule(NamedTuple):
    """A dimension of the model is split over an axis of the mesh."""

    dimension: str
    axis: str


Mesh = Dict[str, int]  # By axis, its size.
Layout = List[LayoutRule]

REST = -1  # The size of an axis that takes the devices that the other axes leave.


def read_mesh(mesh_shape: Any, allow_rest: bool = False, field: str = "mesh_shape") -> Mesh:
    def bad_mesh(rule: str) -> ConfigError:
        return ConfigError([error("bad-mesh", field, mesh_shape, rule, "Use a form such as 'batch:4,model:2'.")])

    try:
        axes = _read_pairs(mesh_shape)
        if isinstance(mesh_shape, str):
            axes = [(name, int(size)) for name, size in axes]
    except (TypeError, ValueError):
        raise bad_mesh("a mesh is a list of name:size pairs") from None
    rest_axes = []
    if allow_rest:
        rest_axes = [name for name, size in axes if isinstance(size, int) and size == REST]
    if len(rest_axes) > 1:
        raise bad_mesh("only one axis can have the size -1")
    for name, size in axes:
        if not isinstance(name, str) or not (is_count(size) or name in rest_axes):
            raise bad_mesh("each axis needs a name, and an integer size above 0")
    mesh = dict(axes)
    if len(mesh) < len(axes):
        raise bad_mesh("two axes have the same name")
    return mesh


def format_mesh(mesh: Mesh) -> str:
    return ",".join(f"{name}:{size}" for name, size in mesh.items())


def mesh_size(mesh: Mesh) -> int:
    return product(mesh.values())


def read_layout(layout: Any) -> Layout:
    try:
        pairs = _read_pairs(getattr(layout, "_pairs", layout))  # mtf.LayoutRules has no public list of its rules.
    except (TypeError, ValueError):
        pairs = None
    if pairs is None or not all(isinstance(dimension, str) and isinstance(axis, str) for dimension, axis in pairs):
        fix = "Use a form such as 'batch:batch,heads:model'."
        raise ConfigError([error("bad-layout", "layout", layout, "a layout is a list of dimension:axis pairs", fix)])
    return sorted({LayoutRule(dimension, axis) for dimension, axis in pairs})


def _read_pairs(value: Any) -> list[tuple[Any, Any]]:
    """Read text such as "a:1,b:2", a mapping, or pairs. Anything else raises a TypeError or a ValueError."""
    if isinstance(value, str):
        value = [word.split(":") for word in re.findall(r"[^\s,.;]+", value)]
    elif isinstance(value, Mapping):
        value = value.items()
    return [(first, second) for first, second in value]


def read_topology(topology: Any, cores_per_chip: int) -> int:
    """The number of cores that Mesh TensorFlow takes `topology` to have."""
    try:
        factors = _topology_factors(topology, cores_per_chip)
    except (AttributeError, TypeError, ValueError):
        factors = None
    if factors is None or min(factors) < 1:
        rule = "a topology is a TPU type or a grid of chips, in lower case"
        fix = "Use a form such as 'v3-8', '2x2' or '4x4x8_twisted'."
        raise ConfigError([error("bad-topology", "topology", topology, rule, fix)])
    return product(factors)


def _topology_factors(topology: Any, cores_per_chip: int) -> list[int]:
    if topology.startswith("v"):  # A TPU type, which ends in its number of cores.
        return [int(topology.rpartition("-")[2])]
    grid = re.sub("_(un)?twisted.*", "", topology)
    return [cores_per_chip] + [int(chips) for chips in grid.split("x")]


def read_tiling(tiling: list[Any], cores: int) -> Mesh:
    """The mesh of a list of (axis, tile) pairs. The first tile may be None, to take the cores that are left."""
    try:
        mesh = _mesh_of_tiling(tiling, cores)
    except (TypeError, ValueError, ZeroDivisionError):  # A ConfigError is a ValueError.
        mesh = None
    if mesh is None or mesh_size(mesh) != cores:
        rule = f"a tiling is a list of (axis, tile) pairs whose tiles multiply to the {cores} cores of the topology"
        fix = "Use a form such as [('batch', None), ('model', [1, 1, 2])]."
        raise ConfigError([error("model-parallelism", "model_parallelism", tiling, rule, fix)])
    return mesh


def _mesh_of_tiling(tiling: list[Any], cores: int) -> Mesh:
    (first_axis, first_tile), *others = tiling
    other_axes = [(axis, product(tile)) for axis, tile in others]
    cores_of_others = (size for _, size in other_axes)
    first_size = cores // product(cores_of_others) if first_tile is None else product(first_tile)
    return read_mesh([(first_axis, first_size), *other_axes])


def tiles_fill(tiling: list[Any], physical_shape: list[int]) -> bool:
    """Whether a tiling covers a physical shape, axis by axis."""
    try:
        tiles = [list(tile) for _, tile in tiling if tile is not None]
        covered = []
        for axis in range(len(physical_shape)):
            covered.append(product(tile[axis] for tile in tiles))
        if len(tiles) == len(tiling):
            return covered == physical_shape
        # A tile that is None takes whatever the others leave.
        return all(size % part == 0 for size, part in zip(physical_shape, covered))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return False

"""Reads meshes, layouts and topologies as Mesh TensorFlow does. Each reader raises a ConfigError for bad input."""

from __future__ import annotations

import re
from typing import Any, Dict, List, Mapping, NoReturn, Tuple

from ..errors import ConfigError
from .problems import error, is_count, product

Mesh = Dict[str, int]
Layout = List[Tuple[str, str]]
REST = -1  # The size of an axis that takes the devices that the others leave.


def read_mesh(mesh_shape: Any, allow_rest: bool = False, field: str = "mesh_shape") -> Mesh:
    def refuse(rule: str) -> NoReturn:
        fix = "Use a form such as 'batch:4,model:2'."
        raise ConfigError([error("bad-mesh", field, mesh_shape, rule, fix)])

    try:
        pairs = _pairs(mesh_shape)
        axes = [(name, int(size)) for name, size in pairs] if isinstance(mesh_shape, str) else pairs
    except (TypeError, ValueError):
        refuse("a mesh is a list of name:size pairs")
    rest = [name for name, size in axes if allow_rest and isinstance(size, int) and size == REST]
    if len(rest) > 1:
        refuse("only one axis can have the size -1")
    if not all(isinstance(name, str) and (is_count(size) or name in rest) for name, size in axes):
        refuse("each axis needs a name, and an integer size above 0")
    if len(dict(axes)) < len(axes):
        refuse("two axes have the same name")
    return dict(axes)


def read_layout(layout: Any) -> Layout:
    try:
        rules = _pairs(getattr(layout, "_pairs", layout))  # mtf.LayoutRules has no public list of its rules.
    except (TypeError, ValueError):
        rules = [(None, None)]
    if not all(isinstance(name, str) for rule in rules for name in rule):
        fix = "Use a form such as 'batch:batch,heads:model'."
        raise ConfigError([error("bad-layout", "layout", layout, "a layout is a list of dimension:axis pairs", fix)])
    return sorted(set(rules))


def read_topology(topology: Any, cores_per_chip: int) -> int:
    """The number of cores that Mesh TensorFlow takes `topology` to have."""
    try:
        if topology.startswith("v"):
            factors = [int(topology.rpartition("-")[2])]
        else:
            factors = [cores_per_chip, *map(int, re.sub("_(un)?twisted.*", "", topology).split("x"))]
    except (AttributeError, TypeError, ValueError):
        factors = [0]
    if min(factors) < 1:
        rule = "a topology is a TPU type or a grid of chips, in lower case"
        fix = "Use a form such as 'v3-8', '2x2' or '4x4x8_twisted'."
        raise ConfigError([error("bad-topology", "topology", topology, rule, fix)])
    return product(factors)


def read_tiling(spec: list[Any], cores: int) -> Mesh:
    """The mesh of a list of (axis, tile) pairs. The first tile may be None, to take the cores that are left."""
    try:
        (first, first_tile), *others = spec
        rest = [(name, product(tile)) for name, tile in others]
        size = cores // product(size for _, size in rest) if first_tile is None else product(first_tile)
        mesh = read_mesh([(first, size), *rest])
    except (TypeError, ValueError, ZeroDivisionError):
        mesh = {}
    if not mesh or product(mesh.values()) != cores:
        rule = f"a tiling is a list of (axis, tile) pairs whose tiles multiply to the {cores} cores of the topology"
        fix = "Use a form such as [('batch', None), ('model', [1, 1, 2])]."
        raise ConfigError([error("model-parallelism", "model_parallelism", spec, rule, fix)])
    return mesh


def tiles_fill(spec: list[Any], shape: list[int]) -> bool:
    """Whether a tiling covers a physical shape, axis by axis."""
    try:
        tiles = [list(tile) for _, tile in spec if tile is not None]
        covered = [product(tile[axis] for tile in tiles) for axis in range(len(shape))]
        if len(tiles) == len(spec):
            return covered == shape
        return all(size % part == 0 for size, part in zip(shape, covered))
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return False


def format_mesh(mesh: Mesh) -> str:
    return ",".join(f"{name}:{size}" for name, size in mesh.items())


def _pairs(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, str):
        value = [word.split(":") for word in re.findall(r"[^\s,.;]+", value)]
    return [(first, second) for first, second in (value.items() if isinstance(value, Mapping) else value)]

"""Rules for the meshes of JAX and Keras: named axes over the devices of one or more slices."""

from __future__ import annotations

import re
from typing import Any, Dict, Iterator, Mapping, Tuple

from ..base import arguments
from ..errors import ConfigError, Problem
from . import hardware, layout_rules
from .mesh_syntax import REST, Mesh, format_mesh, read_mesh
from .problems import divisors, either, error, product, warning
from .settings import MeshSettings

Rules = Dict[str, Tuple[str, ...]]  # The axes that each dimension is split over.

_DATA_AXES = ("data", "dp", "fsdp", "replica")
_MODEL_DIMENSIONS = ("d_ff", "heads", "vocab")
_MTF_ARGUMENTS = ("topology", "model_parallelism", "ensemble_parallelism", "outer_batch_size")


def framework_of(settings: MeshSettings) -> str:
    """The framework that was named, or else Mesh TensorFlow unless something shows that it is another."""
    mesh, layout = settings.mesh_shape, settings.layout
    if settings.framework is not None:
        if settings.framework not in ("mtf", "jax", "keras"):
            arguments.refuse("framework", settings.framework, "not a framework", "Use 'jax', 'keras' or 'mtf'.")
        return settings.framework
    if hasattr(mesh, "device_mesh") or hasattr(mesh, "axis_names"):
        return "jax" if isinstance(getattr(mesh, "shape", None), Mapping) else "keras"
    if settings.num_slices is not None or settings.dcn_mesh_shape is not None:
        return "jax"
    if mesh is None or any(getattr(settings, name) is not None for name in _MTF_ARGUMENTS):
        return "mtf"
    try:
        axes = read_mesh(mesh, allow_rest=True)
        splits_over_several = any(len(some) > 1 for some in _read_rules(layout or {}).values())
    except ConfigError:
        return "jax" if str(REST) in str(mesh) else "mtf"
    needs_jax = splits_over_several or not hardware.runs_tensorflow(settings.tpu_type)
    has_data_axis = any(name in _DATA_AXES for name in axes) and (layout is None or needs_jax)
    is_jax = REST in axes.values() or has_data_axis or (splits_over_several and not _is_mtf_text(layout))
    return "jax" if is_jax else "mtf"


def problems(settings: MeshSettings, framework: str, sizes: Mapping[str, int], length: int | None) -> list[Problem]:
    """`sizes` are those of the model's dimensions, and `length` is that of the longest sequence."""
    for name in _MTF_ARGUMENTS:
        if getattr(settings, name) is not None:
            rule = "only Mesh TensorFlow has this setting"
            arguments.refuse(name, getattr(settings, name), rule, "Leave it out, and pass mesh_shape.")
    found = hardware.type_problems(settings.tpu_type, tensorflow=False)
    try:
        mesh = _complete_mesh(settings, found)
        rules = {**_default_rules(settings, mesh, framework), **_read_rules(settings.layout or {})}
    except ConfigError as refusal:
        return found + refusal.problems
    faults = list(_rule_problems(mesh, rules))
    if faults or REST in mesh.values():
        return found + faults
    # To a dimension, several axes are the same as one of their combined size.
    combined = {"+".join(axes): product(mesh[axis] for axis in axes) for axes in rules.values()}
    layout = [(dimension, "+".join(axes)) for dimension, axes in rules.items()]
    found += layout_rules.dimensions(combined, layout, sizes)
    if settings.batch_size is not None:
        found += layout_rules.batch(combined, layout, settings.batch_size, length, 1)
    wanted = ["batch"] * (settings.batch_size is not None) + list(sizes) * (settings.layout is None)
    return found + [_unplaced(mesh, dimension) for dimension in wanted if dimension not in rules]


def _complete_mesh(settings: MeshSettings, found: list[Problem]) -> Mesh:
    """The mesh over all slices, with -1 replaced where the devices are known. Its faults are added to `found`."""
    given = getattr(settings.mesh_shape, "device_mesh", settings.mesh_shape)
    if hasattr(given, "axis_names"):
        given = given.shape if isinstance(given.shape, Mapping) else list(zip(given.axis_names, given.shape))
    mesh = {"data": REST} if given is None else read_mesh(given, allow_rest=True)
    slices = None if settings.num_slices is None else arguments.integer("num_slices", settings.num_slices)
    across: Mesh = {}
    if settings.dcn_mesh_shape is not None:
        across = read_mesh(settings.dcn_mesh_shape, allow_rest=True, field="dcn_mesh_shape")
        if slices or REST in across.values():
            across = _fit(across, "dcn_mesh_shape", slices or 1, f"num_slices is {slices or 1}", found)
        slices = None
    for system in hardware.systems(settings.tpu_type)[:1]:
        devices = system.devices * (slices or 1)
        whole = f"{slices} slices of a {system.name} have" if slices and slices > 1 else f"a {system.name} has"
        mesh = _fit(mesh, "mesh_shape", devices, f"{whole} {devices} devices", found)
    if not settings.tpu_type:
        rule = "the mesh was not checked against the size of the TPU"
        found.append(warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v6e-8'."))
    factors = {name: (across.get(name, 1), mesh.get(name, 1)) for name in {**mesh, **across}}
    return {name: REST if REST in pair else product(pair) for name, pair in factors.items()}


def _fit(mesh: Mesh, field: str, total: int, has: str, found: list[Problem]) -> Mesh:
    """`mesh` with -1 replaced so that it has `total` positions. If it cannot have them, that is added to `found`."""
    fixed = product(size for size in mesh.values() if size != REST)
    if REST not in mesh.values():
        if fixed != total:
            fix = f"Make the sizes multiply to {total}, or set one to -1."
            found.append(error("mesh-size", field, format_mesh(mesh), f"has {fixed} positions, and {has}", fix))
        return mesh
    if total % fixed:
        rule = f"no size can stand for -1: the other axes multiply to {fixed}, and {has}"
        fix = f"Make them multiply to {either(divisors(total))}."
        found.append(error("mesh-size", field, format_mesh(mesh), rule, fix))
        return mesh
    return {name: total // fixed if size == REST else size for name, size in mesh.items()}


def _default_rules(settings: MeshSettings, mesh: Mesh, framework: str) -> Rules:
    if framework == "keras":
        batch: tuple[str, ...] = (getattr(settings.mesh_shape, "batch_dim_name", None) or next(iter(mesh), ""),)
    else:
        batch = tuple(name for name in mesh if name in ("batch", *_DATA_AXES))
    model: Rules = dict.fromkeys(_MODEL_DIMENSIONS if settings.layout is None and "model" in mesh else (), ("model",))
    return {"batch": batch, **model} if batch and mesh else model


def _read_rules(layout: Any) -> Rules:
    """In text, the axes of a repeated dimension add up. In a list, its first rule counts, as in Flax."""
    rules: Rules = {}
    try:
        if isinstance(layout, str):
            for dimension, text in (word.split(":") for word in re.findall(r"[^\s,;]+", layout)):
                rules[dimension] = (*rules.get(dimension, ()), *filter(None, text.split("+")))
        else:
            for dimension, axes in layout.items() if isinstance(layout, Mapping) else layout:
                rules.setdefault(dimension, (axes,) if isinstance(axes, str) else tuple(axes or ()))
        if all(isinstance(name, str) for dimension, axes in rules.items() for name in (dimension, *axes)):
            return rules
    except (TypeError, ValueError):
        pass
    fix = "Use a form such as 'batch:data+fsdp,heads:model' or {'batch': ('data', 'fsdp')}."
    raise ConfigError([error("bad-layout", "layout", layout, "a layout maps dimensions to axes", fix)])


def _is_mtf_text(layout: Any) -> bool:
    return isinstance(layout, str) and "+" not in layout


def _rule_problems(mesh: Mesh, rules: Rules) -> Iterator[Problem]:
    for dimension, axes in rules.items():
        text = f"{dimension}:{'+'.join(axes)}"
        for axis in axes:
            if axis not in mesh:
                rule = f"the mesh {format_mesh(mesh)!r} has no axis {axis!r}"
                yield error("bad-layout", "layout", text, rule, "Name an axis of the mesh.")
        if len(set(axes)) < len(axes):
            yield error("layout-conflict", "layout", text, "an axis can split a tensor only once", "Name it once.")


def _unplaced(mesh: Mesh, dimension: str) -> Problem:
    rule = f"it is not known which axes split {dimension!r}, so its size was not checked"
    return warning(
        "not-checked", "layout", None, rule, f"Pass a rule such as '{dimension}:{next(iter(mesh), 'data')}'."
    )

"""Rules for the meshes of JAX and Keras: named axes over the devices of one or more slices."""

from __future__ import annotations

import re
from typing import Any, Dict, Iterator, Mapping, Tuple

from ..base import arguments
from ..errors import ConfigError, Problem
from . import hardware, layout_rules
from .layout_rules import ModelSizes
from .mesh_syntax import REST, LayoutRule, Mesh, format_mesh, read_mesh
from .problems import divisors, error, product, warning
from .settings import MeshSettings

ShardingRules = Dict[str, Tuple[str, ...]]  # By dimension, the axes that it is split over.

_DATA_AXES = ("data", "dp", "fsdp", "replica")
_MODEL_DIMENSIONS = ("d_ff", "heads", "vocab")
_MTF_ARGUMENTS = ("topology", "model_parallelism", "ensemble_parallelism", "outer_batch_size")


# Telling these meshes from those of Mesh TensorFlow.


def framework_of(settings: MeshSettings) -> str:
    """The framework that was named, or else Mesh TensorFlow unless something shows that it is another."""
    if settings.framework is not None:
        if settings.framework not in ("mtf", "jax", "keras"):
            arguments.refuse("framework", settings.framework, "not a framework", "Use 'jax', 'keras' or 'mtf'.")
        return settings.framework
    mesh = settings.mesh_shape
    is_framework_object = hasattr(mesh, "device_mesh") or hasattr(mesh, "axis_names")
    if is_framework_object:
        if isinstance(getattr(mesh, "shape", None), Mapping):
            return "jax"
        return "keras"
    if settings.num_slices is not None or settings.dcn_mesh_shape is not None:
        return "jax"
    if mesh is None or _given_mtf_arguments(settings):
        return "mtf"
    if _is_written_as_for_jax(settings):
        return "jax"
    return "mtf"


def _given_mtf_arguments(settings: MeshSettings) -> list[str]:
    return [name for name in _MTF_ARGUMENTS if getattr(settings, name) is not None]


def _is_written_as_for_jax(settings: MeshSettings) -> bool:
    layout = settings.layout
    try:
        mesh = read_mesh(settings.mesh_shape, allow_rest=True)
        rules = _read_rules(layout or {})
    except ConfigError:
        return str(REST) in str(settings.mesh_shape)
    if REST in mesh.values():
        return True
    splits_over_several_axes = any(len(axes) > 1 for axes in rules.values())
    may_be_mtf_layout = isinstance(layout, str) and "+" not in layout
    if splits_over_several_axes and not may_be_mtf_layout:
        return True
    if not any(axis in _DATA_AXES for axis in mesh):
        return False
    return layout is None or splits_over_several_axes or not hardware.runs_tensorflow(settings.tpu_type)


# The check.


def check(settings: MeshSettings, framework: str, sizes: ModelSizes) -> list[Problem]:
    for name in _given_mtf_arguments(settings):
        rule = "only Mesh TensorFlow has this setting"
        arguments.refuse(name, getattr(settings, name), rule, "Leave it out, and pass mesh_shape.")
    problems = hardware.type_problems(settings.tpu_type, tensorflow=False)
    try:
        mesh = _complete_mesh(settings, problems)
        rules = _default_rules(settings, mesh, framework)
        rules.update(_read_rules(settings.layout or {}))
    except ConfigError as refusal:
        return problems + refusal.problems
    rule_problems = list(_check_rules(mesh, rules))
    if rule_problems or REST in mesh.values():
        return problems + rule_problems
    problems += _check_sizes(settings, mesh, rules, sizes)
    problems += _warn_of_dimensions_without_rule(settings, mesh, rules, sizes)
    return problems


def _check_rules(mesh: Mesh, rules: ShardingRules) -> Iterator[Problem]:
    for dimension, axes in rules.items():
        text = f"{dimension}:{'+'.join(axes)}"
        for axis in axes:
            if axis not in mesh:
                rule = f"the mesh {format_mesh(mesh)!r} has no axis {axis!r}"
                yield error("bad-layout", "layout", text, rule, "Name an axis of the mesh.")
        if len(set(axes)) < len(axes):
            yield error("layout-conflict", "layout", text, "an axis can split a tensor only once", "Name it once.")


def _check_sizes(settings: MeshSettings, mesh: Mesh, rules: ShardingRules, sizes: ModelSizes) -> Iterator[Problem]:
    """To a dimension, several axes are the same as one axis of their combined size."""
    combined_mesh = {}
    layout = []
    for dimension, axes in rules.items():
        combined_axis = "+".join(axes)
        combined_mesh[combined_axis] = product(mesh[axis] for axis in axes)
        layout.append(LayoutRule(dimension, combined_axis))
    yield from layout_rules.check_dimensions(combined_mesh, layout, sizes.dimensions)
    if settings.batch_size is not None:
        yield from layout_rules.check_batch_size(combined_mesh, layout, settings.batch_size, sizes)


def _warn_of_dimensions_without_rule(
    settings: MeshSettings, mesh: Mesh, rules: ShardingRules, sizes: ModelSizes
) -> Iterator[Problem]:
    dimensions = []
    if settings.batch_size is not None:
        dimensions.append("batch")
    if settings.layout is None:  # A layout that leaves a dimension out says that it is not split.
        dimensions.extend(sizes.dimensions)
    example_axis = next(iter(mesh), "data")
    for dimension in dimensions:
        if dimension not in rules:
            rule = f"it is not known which axes split {dimension!r}, so its size was not checked"
            yield warning("not-checked", "layout", None, rule, f"Pass a rule such as '{dimension}:{example_axis}'.")


# The mesh.


def _complete_mesh(settings: MeshSettings, problems: list[Problem]) -> Mesh:
    """The mesh over all slices, with -1 replaced where the devices are known. Its faults are added to `problems`."""
    mesh = _read_named_mesh(settings.mesh_shape)
    slices = 1
    if settings.num_slices is not None:
        slices = arguments.integer("num_slices", settings.num_slices)
    dcn_mesh: Mesh = {}
    if settings.dcn_mesh_shape is not None:
        dcn_mesh = read_mesh(settings.dcn_mesh_shape, allow_rest=True, field="dcn_mesh_shape")
        if settings.num_slices is not None or REST in dcn_mesh.values():
            dcn_mesh = _fit(dcn_mesh, "dcn_mesh_shape", slices, f"num_slices is {slices}", problems)
        slices = 1  # Beside `dcn_mesh_shape`, `mesh_shape` covers one slice.
    mesh = _fit_to_tpu(mesh, settings.tpu_type, slices, problems)
    return _multiply_meshes(mesh, dcn_mesh)


def _read_named_mesh(mesh_shape: Any) -> Mesh:
    given = getattr(mesh_shape, "device_mesh", mesh_shape)  # A Keras distribution holds its mesh.
    if given is None:
        return {"data": REST}
    if hasattr(given, "axis_names"):
        if isinstance(given.shape, Mapping):  # JAX's.
            given = given.shape
        else:  # Keras's.
            given = list(zip(given.axis_names, given.shape))
    return read_mesh(given, allow_rest=True)


def _fit_to_tpu(mesh: Mesh, tpu_type: str | None, slices: int, problems: list[Problem]) -> Mesh:
    if not tpu_type:
        rule = "the mesh was not checked against the size of the TPU"
        problems.append(warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v6e-8'."))
    system = hardware.likeliest_system(tpu_type)
    if system is None:
        return mesh
    devices = system.devices * slices
    if slices > 1:
        available = f"{slices} slices of a {system.name} have {devices} devices"
    else:
        available = f"a {system.name} has {devices} devices"
    return _fit(mesh, "mesh_shape", devices, available, problems)


def _fit(mesh: Mesh, field: str, total: int, available: str, problems: list[Problem]) -> Mesh:
    """`mesh` with -1 replaced so that it has `total` positions. If it cannot have them, that is added to `problems`.

    `available` says in words where `total` comes from.
    """
    fixed = product(size for size in mesh.values() if size != REST)
    if REST not in mesh.values():
        if fixed != total:
            rule = f"has {fixed} positions, and {available}"
            fix = f"Make the sizes multiply to {total}, or set one to -1."
            problems.append(error("mesh-size", field, format_mesh(mesh), rule, fix))
        return mesh
    if total % fixed != 0:
        rule = f"no size can stand for -1: the other axes multiply to {fixed}, and {available}"
        fix = f"Make them multiply to {divisors(total)}."
        problems.append(error("mesh-size", field, format_mesh(mesh), rule, fix))
        return mesh
    fitted = dict(mesh)
    for axis, size in mesh.items():
        if size == REST:
            fitted[axis] = total // fixed
    return fitted


def _multiply_meshes(slice_mesh: Mesh, dcn_mesh: Mesh) -> Mesh:
    """Each axis has its size within a slice, times its size across the slices."""
    whole = {}
    for axis in {**slice_mesh, **dcn_mesh}:
        sizes = [slice_mesh.get(axis, 1), dcn_mesh.get(axis, 1)]
        whole[axis] = REST if REST in sizes else product(sizes)
    return whole


# The sharding rules.


def _default_rules(settings: MeshSettings, mesh: Mesh, framework: str) -> ShardingRules:
    rules: ShardingRules = {}
    batch_axes = _default_batch_axes(settings, mesh, framework)
    if batch_axes:
        rules["batch"] = batch_axes
    if settings.layout is None and "model" in mesh:
        for dimension in _MODEL_DIMENSIONS:
            rules[dimension] = ("model",)
    return rules


def _default_batch_axes(settings: MeshSettings, mesh: Mesh, framework: str) -> tuple[str, ...]:
    if not mesh:
        return ()
    if framework == "keras":
        first_axis = next(iter(mesh))
        return (getattr(settings.mesh_shape, "batch_dim_name", None) or first_axis,)
    return tuple(axis for axis in mesh if axis == "batch" or axis in _DATA_AXES)


def _read_rules(layout: Any) -> ShardingRules:
    try:
        rules = _rules_from_text(layout) if isinstance(layout, str) else _rules_from_pairs(layout)
    except (TypeError, ValueError):
        rules = None
    if rules is None or not _has_only_strings(rules):
        fix = "Use a form such as 'batch:data+fsdp,heads:model' or {'batch': ('data', 'fsdp')}."
        raise ConfigError([error("bad-layout", "layout", layout, "a layout maps dimensions to axes", fix)])
    return rules


def _rules_from_text(text: str) -> ShardingRules:
    """The axes of a repeated dimension add up."""
    rules: ShardingRules = {}
    for word in re.findall(r"[^\s,;]+", text):
        dimension, joined_axes = word.split(":")
        axes = tuple(axis for axis in joined_axes.split("+") if axis)
        rules[dimension] = rules.get(dimension, ()) + axes
    return rules


def _rules_from_pairs(layout: Any) -> ShardingRules:
    """The first rule for a dimension counts, as in Flax."""
    pairs = layout.items() if isinstance(layout, Mapping) else layout
    rules: ShardingRules = {}
    for dimension, axes in pairs:
        if isinstance(axes, str):
            axes = [axes]
        rules.setdefault(dimension, tuple(axes or ()))
    return rules


def _has_only_strings(rules: ShardingRules) -> bool:
    names = list(rules)
    for axes in rules.values():
        names.extend(axes)
    return all(isinstance(name, str) for name in names)

"""validate_mesh, and its rules for Mesh TensorFlow. No framework is imported."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar

from ..base import arguments
from ..errors import ConfigError, Problem
from . import hardware, layout_rules, named_mesh
from .hardware import System
from .mesh_syntax import Mesh, format_mesh, read_layout, read_mesh, read_tiling, read_topology, tiles_fill
from .problems import (
    as_warning,
    conclude,
    divisors,
    either,
    error,
    is_count,
    product,
    silenced_codes,
    under_assumptions,
    warning,
)
from .settings import MeshSettings

T = TypeVar("T")
T5_LAYOUT = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"
_INHERITED = "The value may come from a gin file that you inherit, such as a checkpoint's operative_config.gin."


def validate_mesh(
    mesh_shape: Any = None,
    *,
    tpu_type: str | None = None,
    topology: str | None = None,
    model_parallelism: Any = None,
    ensemble_parallelism: int | None = None,
    logical_cores_per_chip: int = 2,
    layout: Any = None,
    batch_size: Any = None,
    outer_batch_size: int | None = None,
    sequence_length: int | Mapping[str, int] | None = None,
    dimensions: Mapping[str, int] | None = None,
    framework: str | None = None,
    num_slices: int | None = None,
    dcn_mesh_shape: Any = None,
    ignore: Iterable[str] = (),
) -> list[Problem]:
    """Check a device mesh of JAX, Keras or Mesh TensorFlow, and what is sharded over it.

    Args:
        mesh_shape: Text such as "data:4,model:2", a dict, pairs, or the framework's own mesh or distribution. For JAX
            and Keras, one size may be -1 to take the remaining devices, and the default is one axis, `data`. For Mesh
            TensorFlow, the default is what `tpu_mesh_shape` makes of `topology`.
        tpu_type: The TPU that will run it, such as "v3-8".
        topology: For Mesh TensorFlow's `tpu_mesh_shape`, such as "2x2". By default `tpu_type`.
        model_parallelism: For `tpu_mesh_shape`: the cores of a replica, or a tiling.
        ensemble_parallelism: For `tpu_mesh_shape`: the models in the ensemble.
        logical_cores_per_chip: Mesh TensorFlow's flag of that name, by which it multiplies a topology such as "2x2".
        layout: The axes that shard each dimension: text such as "batch:data+fsdp,heads:model", a dict, pairs or an
            mtf.LayoutRules. Among pairs, a dimension's first rule counts, as in Flax. The default is T5's for Mesh
            TensorFlow. For the others, an axis called `model` shards `heads`, `d_ff` and `vocab`.
        batch_size: The global batch in sequences, or a pair such as `("tokens_per_batch", 65536)`.
        outer_batch_size: Mesh TensorFlow's setting of that name.
        sequence_length: The length of the sequences, or their lengths by feature, for a batch size in tokens.
        dimensions: The sizes of the model's dimensions, such as `{"heads": 12, "d_ff": 3072}`.
        framework: "jax", "keras" or "mtf". By default "mtf", unless the mesh or the layout shows another.
        num_slices: For multislice, how many TPUs of this type the mesh spans.
        dcn_mesh_shape: The axes' sizes across slices, as for JAX's `create_hybrid_device_mesh`. `mesh_shape` then
            covers one slice.
        ignore: Problem codes to silence.

    Returns:
        The warnings. Each is also logged, once per process.

    Raises:
        ConfigError: With every error that was found.

    Examples:
        >>> robust_tpu.validate_mesh("data:-1,model:4", tpu_type="v6e-16", batch_size=64, dimensions={"heads": 16})
        []
    """
    silenced = silenced_codes(ignore)
    return conclude(mesh_problems(arguments.collect(MeshSettings, locals())), silenced)


def mesh_problems(settings: MeshSettings) -> list[Problem]:
    sizes = _sizes("dimensions", settings.dimensions)
    outer = 1
    if settings.outer_batch_size:
        outer = sizes["outer_batch"] = arguments.integer("outer_batch_size", settings.outer_batch_size)
    lengths = settings.sequence_length
    lengths = _sizes("sequence_length", {"all": lengths} if is_count(lengths) else lengths)
    longest, framework = max(lengths.values(), default=None), named_mesh.framework_of(settings)
    if framework != "mtf":
        return named_mesh.problems(settings, framework, sizes, longest)
    if settings.num_slices not in (None, 1) or settings.dcn_mesh_shape is not None:
        arguments.refuse("framework", framework, "Mesh TensorFlow runs on one slice", "Use 'jax' or 'keras'.")

    problems = hardware.type_problems(settings.tpu_type)
    mesh = _checked_mesh(settings, problems)
    layout = _attempt(problems, read_layout, T5_LAYOUT if settings.layout is None else settings.layout)
    if mesh is not None and layout is not None:
        problems += layout_rules.axes(mesh, layout, set(sizes))
        problems += layout_rules.dimensions(mesh, layout, sizes)
    if settings.batch_size is not None:
        problems += layout_rules.batch(mesh or {}, layout or [], settings.batch_size, longest, outer)
    return problems


def _sizes(field: str, sizes: Any) -> dict[str, int]:
    if sizes is not None and not isinstance(sizes, Mapping):
        arguments.refuse(field, sizes, "must map names to sizes", "Pass a dict of integers above 0.")
    return {name: arguments.integer(name, size) for name, size in (sizes or {}).items() if size is not None}


def _attempt(problems: list[Problem], read: Callable[..., T], *values: Any) -> T | None:
    """Return `read(*values)`, or None after adding its errors to `problems`."""
    try:
        return read(*values)
    except ConfigError as refusal:
        problems += refusal.problems
        return None


def _checked_mesh(settings: MeshSettings, problems: list[Problem]) -> Mesh | None:
    """The mesh in use, if it can be known. Its faults are added to `problems`."""
    faults: list[Problem] = []
    derived = _derived_mesh(settings, faults)
    mesh = derived if settings.mesh_shape is None else _attempt(problems, read_mesh, settings.mesh_shape)
    if settings.mesh_shape is None or (mesh is not None and mesh == derived):
        problems += _derived_problems(settings, mesh, faults)
    elif mesh is not None:
        problems += [as_warning(fault, "not a problem while mesh_shape is given") for fault in faults]
        problems += _given_problems(settings, mesh, derived)
    return mesh


def _given_problems(settings: MeshSettings, mesh: Mesh, derived: Mesh | None) -> Iterator[Problem]:
    """For a mesh that was written out, which overrides the topology."""
    yield from _against_type(settings, mesh, settings.tpu_type, None)
    if not settings.tpu_type and derived is not None and product(derived.values()) != product(mesh.values()):
        rule = f"has {product(mesh.values())} positions, unlike the topology {settings.topology!r}, which it overrides"
        yield warning("mesh-size", "mesh_shape", format_mesh(mesh), rule, "Correct or drop one of them.")


def _derived_problems(settings: MeshSettings, mesh: Mesh | None, faults: list[Problem]) -> Iterator[Problem]:
    """For a mesh that `tpu_mesh_shape` made. `faults` are those of its arguments."""
    if mesh is None:
        yield from faults or [
            warning("not-checked", "mesh_shape", None, "no mesh was checked", "Pass it, or topology.")
        ]
        return
    tpu_type = settings.tpu_type
    if not tpu_type and settings.topology.startswith("v"):
        tpu_type = settings.topology
        yield from hardware.type_problems(tpu_type, "topology")
    if not faults:
        yield from _against_type(settings, mesh, tpu_type, settings.topology)
    elif any(system.devices == product(mesh.values()) for system in hardware.systems(tpu_type)):
        yield from (as_warning(fault, "the mesh fits the TPU anyway") for fault in faults)
    else:
        yield from faults


def _against_type(settings: MeshSettings, mesh: Mesh, tpu_type: str | None, topology: str | None) -> Iterator[Problem]:
    systems = hardware.systems(tpu_type)
    if not tpu_type:
        rule = "the mesh was not checked against the size of the TPU"
        yield warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v3-8'.")
    elif systems:
        yield from under_assumptions({str(system): list(_size(mesh, system, topology)) for system in systems})
        yield from _physical(settings, [system for system in systems if system.devices == product(mesh.values())])


def _physical(settings: MeshSettings, systems: list[System]) -> Iterator[Problem]:
    """How the transformer library lays a mesh of the right size on the chips. Other models may do it their own way."""
    per_chip, tiling = settings.logical_cores_per_chip, settings.model_parallelism
    if systems and all(system.devices_per_chip != per_chip for system in systems):
        found = systems[0].devices_per_chip
        rule = f"a chip of a {systems[0].name} shows {found} device(s)"
        yield warning("bad-topology", "logical_cores_per_chip", per_chip, rule, f"Set that flag to {found}.")
    shapes = [[*system.grid, system.devices_per_chip] for system in systems if system.grid]
    if isinstance(tiling, list) and shapes and not any(tiles_fill(tiling, shape) for shape in shapes):
        rule = f"the tiles do not fill the physical shape {shapes[0]} of a {systems[0].name}"
        yield warning("model-parallelism", "model_parallelism", tiling, rule, "Make them multiply to it, axis by axis.")


def _derived_mesh(settings: MeshSettings, faults: list[Problem]) -> Mesh | None:
    """The mesh that `tpu_mesh_shape` makes, which silently rounds down."""
    cores = _cores(settings, faults)
    if cores is None:
        return None
    model = 1 if settings.model_parallelism is None else settings.model_parallelism
    ensemble = arguments.integer("ensemble_parallelism", settings.ensemble_parallelism or 1)
    if isinstance(model, list):
        return _attempt(faults, read_tiling, model, cores)
    if not is_count(model) or cores % (model * ensemble):
        times = f", times ensemble_parallelism {ensemble}," if ensemble > 1 else ""
        rule = f"this{times} must divide the {cores} cores of {settings.topology or settings.tpu_type!r}"
        fix = f"Use {either(divisors(cores // ensemble))}." if cores % ensemble == 0 else "Change the ensemble."
        faults.append(error("model-parallelism", "model_parallelism", model, rule, f"{fix} {_INHERITED}"))
    if not is_count(model):
        return None
    sizes = {"ensemble": ensemble, "batch": cores // model // ensemble, "model": model}
    return {axis: size for axis, size in sizes.items() if size > 1}


def _cores(settings: MeshSettings, faults: list[Problem]) -> int | None:
    if settings.topology is None:
        return next((system.devices for system in hardware.systems(settings.tpu_type)), None)
    per_chip = arguments.integer("logical_cores_per_chip", settings.logical_cores_per_chip)
    return _attempt(faults, read_topology, settings.topology, per_chip)


def _size(mesh: Mesh, system: System, topology: str | None) -> Iterator[Problem]:
    size, has = product(mesh.values()), f"a {system.name} has {system.devices} devices"
    if size == system.devices:
        return
    if topology is None:
        fix = f"Make the sizes multiply to {system.devices}."
        yield error("mesh-size", "mesh_shape", format_mesh(mesh), f"has {size} positions, and {has}", fix)
    else:
        by_name = system.name.endswith(f"-{system.devices}")
        fix = f"Use {system.name!r}." if by_name else f"Set mesh_shape itself, with {system.devices} positions."
        rule = f"makes the mesh {format_mesh(mesh)!r} of {size} positions, and {has}"
        yield error("mesh-size", "topology", topology, rule, f"{fix} {_INHERITED}")

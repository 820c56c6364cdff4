"""Rules for the meshes of Mesh TensorFlow, which are written out or derived from a topology by `tpu_mesh_shape`."""

from __future__ import annotations

from typing import Any, Callable, Iterator, TypeVar

from ..base import arguments
from ..errors import ConfigError, Problem
from . import hardware, layout_rules
from .hardware import System
from .layout_rules import ModelSizes
from .mesh_syntax import Mesh, format_mesh, mesh_size, read_layout, read_mesh, read_tiling, read_topology, tiles_fill
from .problems import as_warning, divisors, error, is_count, under_assumptions, warning
from .settings import MeshSettings

T = TypeVar("T")

_T5_LAYOUT = "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch"
_GIN_HINT = "The value may come from a gin file that you inherit, such as a checkpoint's operative_config.gin."


def check(settings: MeshSettings, sizes: ModelSizes) -> list[Problem]:
    if settings.num_slices not in (None, 1) or settings.dcn_mesh_shape is not None:
        arguments.refuse("framework", "mtf", "Mesh TensorFlow runs on one slice", "Use 'jax' or 'keras'.")
    problems = hardware.type_problems(settings.tpu_type)
    mesh = _find_and_check_mesh(settings, problems)
    given_layout = _T5_LAYOUT if settings.layout is None else settings.layout
    layout = _try_to_read(read_layout, given_layout, errors=problems)
    if mesh is not None and layout is not None:
        problems += layout_rules.check_axes_are_used(mesh, layout)
        problems += layout_rules.check_conflicts(mesh, layout, sizes.dimensions)
        problems += layout_rules.check_dimensions(mesh, layout, sizes.dimensions)
    if settings.batch_size is not None:
        problems += layout_rules.check_batch_size(mesh or {}, layout or [], settings.batch_size, sizes)
    return problems


def _try_to_read(read: Callable[..., T], *values: Any, errors: list[Problem]) -> T | None:
    """Return `read(*values)`, or None after adding what it has refused to `errors`."""
    try:
        return read(*values)
    except ConfigError as refusal:
        errors.extend(refusal.problems)
        return None


def _find_and_check_mesh(settings: MeshSettings, problems: list[Problem]) -> Mesh | None:
    """The mesh in use, if it can be known. What is wrong with it is added to `problems`."""
    argument_errors: list[Problem] = []  # In the arguments of `tpu_mesh_shape`.
    derived = _derive_mesh(settings, argument_errors)
    if settings.mesh_shape is None:
        problems += _check_derived_mesh(settings, derived, argument_errors)
        return derived
    given = _try_to_read(read_mesh, settings.mesh_shape, errors=problems)
    if given is None:
        return None
    if given == derived:
        problems += _check_derived_mesh(settings, given, argument_errors)
    else:
        problems += [as_warning(problem, "not a problem while mesh_shape is given") for problem in argument_errors]
        problems += _check_given_mesh(settings, given, derived)
    return given


# Deriving a mesh from a topology.


def _derive_mesh(settings: MeshSettings, errors: list[Problem]) -> Mesh | None:
    """The mesh that `tpu_mesh_shape` makes, which silently rounds down. Bad arguments are added to `errors`."""
    cores = _count_cores(settings, errors)
    if cores is None:
        return None
    model = 1 if settings.model_parallelism is None else settings.model_parallelism
    ensemble = arguments.integer("ensemble_parallelism", settings.ensemble_parallelism or 1)
    if isinstance(model, list):
        return _try_to_read(read_tiling, model, cores, errors=errors)
    if not is_count(model):
        errors.append(_parallelism_error(settings, model, ensemble, cores))
        return None
    if cores % (model * ensemble) != 0:
        errors.append(_parallelism_error(settings, model, ensemble, cores))
    sizes = {"ensemble": ensemble, "batch": cores // model // ensemble, "model": model}
    return {axis: size for axis, size in sizes.items() if size > 1}


def _count_cores(settings: MeshSettings, errors: list[Problem]) -> int | None:
    if settings.topology is not None:
        cores_per_chip = arguments.integer("logical_cores_per_chip", settings.logical_cores_per_chip)
        return _try_to_read(read_topology, settings.topology, cores_per_chip, errors=errors)
    system = hardware.likeliest_system(settings.tpu_type)
    if system is None:
        return None
    return system.devices


def _parallelism_error(settings: MeshSettings, model: Any, ensemble: int, cores: int) -> Problem:
    subject = f"this, times ensemble_parallelism {ensemble}," if ensemble > 1 else "this"
    rule = f"{subject} must divide the {cores} cores of {settings.topology or settings.tpu_type!r}"
    fix = f"Use {divisors(cores // ensemble)}." if cores % ensemble == 0 else "Change the ensemble."
    return error("model-parallelism", "model_parallelism", model, rule, f"{fix} {_GIN_HINT}")


# Checking a mesh against the TPU.


def _check_given_mesh(settings: MeshSettings, mesh: Mesh, derived: Mesh | None) -> Iterator[Problem]:
    """For a mesh that was written out, which overrides the topology."""
    yield from _check_against_type(settings, mesh, settings.tpu_type, topology=None)
    if settings.tpu_type or derived is None:
        return
    if mesh_size(derived) != mesh_size(mesh):
        rule = f"has {mesh_size(mesh)} positions, unlike the topology {settings.topology!r}, which it overrides"
        yield warning("mesh-size", "mesh_shape", format_mesh(mesh), rule, "Correct or drop one of them.")


def _check_derived_mesh(settings: MeshSettings, mesh: Mesh | None, argument_errors: list[Problem]) -> Iterator[Problem]:
    """For a mesh that `tpu_mesh_shape` made, or failed to make."""
    if mesh is None:
        yield from argument_errors
        if not argument_errors:
            yield warning("not-checked", "mesh_shape", None, "no mesh was checked", "Pass it, or topology.")
        return
    tpu_type = settings.tpu_type
    if not tpu_type and settings.topology.startswith("v"):
        tpu_type = settings.topology
        yield from hardware.type_problems(tpu_type, "topology")
    if not argument_errors:
        yield from _check_against_type(settings, mesh, tpu_type, settings.topology)
    elif _systems_that_fit(mesh, tpu_type):
        for problem in argument_errors:
            yield as_warning(problem, "the mesh fits the TPU anyway")
    else:
        yield from argument_errors


def _systems_that_fit(mesh: Mesh, tpu_type: str | None) -> list[System]:
    return [system for system in hardware.systems(tpu_type) if system.devices == mesh_size(mesh)]


def _check_against_type(
    settings: MeshSettings, mesh: Mesh, tpu_type: str | None, topology: str | None
) -> Iterator[Problem]:
    """`topology` is what the mesh was derived from, if anything."""
    if not tpu_type:
        rule = "the mesh was not checked against the size of the TPU"
        yield warning("not-checked", "tpu_type", None, rule, "Pass the type, such as 'v3-8'.")
        return
    systems = hardware.systems(tpu_type)
    if not systems:
        return
    outcomes = {str(system): list(_check_size(mesh, system, topology)) for system in systems}
    yield from under_assumptions(outcomes)
    fitting_systems = _systems_that_fit(mesh, tpu_type)
    if fitting_systems:
        yield from _check_physical_layout(settings, fitting_systems)


def _check_size(mesh: Mesh, system: System, topology: str | None) -> Iterator[Problem]:
    size = mesh_size(mesh)
    if size == system.devices:
        return
    available = f"a {system.name} has {system.devices} devices"
    if topology is None:
        fix = f"Make the sizes multiply to {system.devices}."
        yield error("mesh-size", "mesh_shape", format_mesh(mesh), f"has {size} positions, and {available}", fix)
        return
    if system.name.endswith(f"-{system.devices}"):  # Then the name works as a topology.
        fix = f"Use {system.name!r}."
    else:
        fix = f"Set mesh_shape itself, with {system.devices} positions."
    rule = f"makes the mesh {format_mesh(mesh)!r} of {size} positions, and {available}"
    yield error("mesh-size", "topology", topology, rule, f"{fix} {_GIN_HINT}")


def _check_physical_layout(settings: MeshSettings, systems: list[System]) -> Iterator[Problem]:
    """Check how the transformer library lays a mesh of the right size on the chips.

    These are only warnings, since other models may do it their own way.
    """
    likeliest = systems[0]
    cores_per_chip = settings.logical_cores_per_chip
    if all(system.devices_per_chip != cores_per_chip for system in systems):
        rule = f"a chip of a {likeliest.name} shows {likeliest.devices_per_chip} device(s)"
        fix = f"Set that flag to {likeliest.devices_per_chip}."
        yield warning("bad-topology", "logical_cores_per_chip", cores_per_chip, rule, fix)

    tiling = settings.model_parallelism
    shapes = [[*system.grid, system.devices_per_chip] for system in systems if system.grid is not None]
    if not isinstance(tiling, list) or not shapes:
        return
    if not any(tiles_fill(tiling, shape) for shape in shapes):
        rule = f"the tiles do not fill the physical shape {shapes[0]} of a {likeliest.name}"
        yield warning("model-parallelism", "model_parallelism", tiling, rule, "Make them multiply to it, axis by axis.")

"""validate_mesh: its arguments, and which framework's rules apply. No framework is imported."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from ..base import arguments
from ..errors import Problem
from . import mtf_mesh, named_mesh
from .layout_rules import ModelSizes
from .problems import conclude, is_count, silenced_codes
from .settings import MeshSettings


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
    settings = arguments.collect(MeshSettings, locals())
    return conclude(mesh_problems(settings), silenced)


def mesh_problems(settings: MeshSettings) -> list[Problem]:
    sizes = _read_model_sizes(settings)
    framework = named_mesh.framework_of(settings)
    if framework == "mtf":
        return mtf_mesh.check(settings, sizes)
    return named_mesh.check(settings, framework, sizes)


def _read_model_sizes(settings: MeshSettings) -> ModelSizes:
    dimensions = _read_sizes("dimensions", settings.dimensions)
    outer_batch_size = 1
    if settings.outer_batch_size:
        outer_batch_size = arguments.integer("outer_batch_size", settings.outer_batch_size)
        dimensions["outer_batch"] = outer_batch_size
    lengths = settings.sequence_length
    if is_count(lengths):
        lengths = {"all": lengths}
    longest_sequence = max(_read_sizes("sequence_length", lengths).values(), default=None)
    return ModelSizes(dimensions, longest_sequence, outer_batch_size)


def _read_sizes(field: str, sizes: Any) -> dict[str, int]:
    if sizes is None:
        return {}
    if not isinstance(sizes, Mapping):
        arguments.refuse(field, sizes, "must map names to sizes", "Pass a dict of integers above 0.")
    return {name: arguments.integer(name, size) for name, size in sizes.items() if size is not None}

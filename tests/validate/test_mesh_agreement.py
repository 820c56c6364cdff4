"""Our verdicts against those of the real Mesh TensorFlow."""

import itertools
import random

import pytest

from robust_tpu import validate_mesh

from .outcomes import errors, problems, summary

pytestmark = pytest.mark.stacks("estimator")

LAYOUTS = [
    "ensemble:ensemble,batch:batch,d_ff:model,heads:model,vocab:model,experts:batch",
    *("batch:batch;heads:model", "batch:batch,batch:model", "batch:model,heads:model", "d_ff:batch,heads:model"),
]


def lowers(mtf, chips, topology, model_parallelism, layout, batch_size, sequence_length, dimensions):
    """Whether Mesh TensorFlow can lay the mesh on the chips, and a transformer's tensors on the mesh."""
    utils = mtf.transformer.utils
    try:
        mesh = utils.tpu_mesh_shape(topology, model_parallelism)
        mtf.simd_mesh_impl.auto_logical_to_physical_tpu(mesh.to_integer_list, [*chips, 1, 2])
        batch = ("batch", utils.compute_batch_size(sequence_length, mesh, layout, batch_size))
        for dimension in dimensions.items():
            mtf.MeshImpl(mesh, layout).slice_shape(mtf.Shape([batch, dimension]))
    except (ValueError, ZeroDivisionError):
        return False
    return True


def test_a_seeded_grid_agrees_in_both_directions(mtf):
    rng = random.Random(0)
    batch_sizes = [
        *itertools.product(["sequences_per_batch", "sequences_per_replica"], [4, 12, 64]),
        *itertools.product(["tokens_per_batch", "tokens_per_replica"], [1000, 2048, 65536]),
    ]
    accepted = 0
    for _ in range(2000):
        tpu_type, chips = rng.choice([("v3-8", (2, 2)), ("v2-32", (4, 4))])
        options = {
            "topology": rng.choice([tpu_type] * 4 + ["{}x{}".format(*chips)] * 4 + ["2x4", "v3-128", "2X2"]),
            "model_parallelism": rng.choice([1, 1, 1, 2, 2, 4, 8, 0, 3, 32]),
            "layout": rng.choice(LAYOUTS),
            "batch_size": rng.choice(batch_sizes),
            "sequence_length": {"inputs": 512, "targets": 128},
            "dimensions": {"heads": rng.choice([6, 12, 32]), "d_ff": rng.choice([3072, 100])},
        }
        ours = errors(validate_mesh, tpu_type=tpu_type, **options)
        assert lowers(mtf, chips, **options) == (not ours), (tpu_type, options, ours)
        accepted += not ours
    assert 400 < accepted < 1600


def test_tilings_agree(mtf):
    for tile in itertools.product([1, 2, 4, 8], repeat=3):
        tiling = [("batch", None), ("model", list(tile))]
        try:
            mtf.simd_mesh_impl.HierarchicalTiling(tiling, [4, 4, 2])
            expected = []
        except ValueError:
            expected = ["model-parallelism"]
        found = problems(validate_mesh, tpu_type="v3-32", model_parallelism=tiling)
        assert [problem.code for problem in found] == expected, tiling


def test_its_own_objects_are_read(mtf):
    mesh, layout = mtf.convert_to_shape("x:8"), mtf.convert_to_layout_rules("heads:x")
    found = errors(validate_mesh, mesh, tpu_type="v3-8", layout=layout, dimensions={"heads": 12})
    assert summary(found) == ["indivisible-dimension heads"]

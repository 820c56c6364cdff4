"""The meshes of JAX and Keras."""

import json
import os

import pytest

from robust_tpu import validate_mesh
from tests.support import processes

from .outcomes import problems, summary

FSDP = {"mesh_shape": "data:2,fsdp:2,model:2"}
HYBRID = {"mesh_shape": "fsdp:8", "dcn_mesh_shape": "data:2"}


def check(mesh_shape="data:2,model:4", **options):
    return problems(validate_mesh, mesh_shape, **{"tpu_type": "v6e-8", **options})


# What is found ("?" for a warning), the settings at fault, and the change that fixes it.
RULES = [
    ("indivisible-batch batch_size", {"batch_size": 3}, {"batch_size": 2}),
    ("indivisible-batch batch_size", {**FSDP, "batch_size": 6}, {"batch_size": 4}),
    *[
        (
            "indivisible-batch batch_size",
            {"mesh_shape": "x:2,y:4", "layout": layout, "batch_size": 4},
            {"batch_size": 8},
        )
        for layout in ("batch:x+y", {"batch": ("x", "y")}, [("batch", ["y", "x"]), ("batch", "x"), ("embed", None)])
    ],
    ("indivisible-batch batch_size", {"layout": "batch:data,batch:model", "batch_size": 4}, {"batch_size": 8}),
    ("indivisible-batch batch_size", {"mesh_shape": {"batch": -1, "model": 2}, "batch_size": 6}, {"batch_size": 4}),
    ("indivisible-batch batch_size", {"mesh_shape": None, "framework": "jax", "batch_size": 4}, {"batch_size": 8}),
    ("indivisible-batch batch_size", {"mesh_shape": "a:8", "framework": "keras", "batch_size": 4}, {"batch_size": 8}),
    ("indivisible-batch batch_size", {"mesh_shape": "data:-1", "num_slices": 3, "batch_size": 16}, {"batch_size": 24}),
    ("indivisible-batch batch_size", {**HYBRID, "batch_size": 8}, {"batch_size": 16}),
    ("indivisible-dimension heads", {"dimensions": {"heads": 6}}, {"mesh_shape": "data:4,model:2"}),
    (
        "indivisible-dimension embed",
        {**FSDP, "layout": "embed:fsdp+model", "dimensions": {"embed": 6}},
        {"layout": "embed:fsdp+model", "dimensions": {"embed": 8}},
    ),
    ("not-checked layout?", {"dimensions": {"embed": 6}}, {"framework": "jax", "layout": {"embed": None}}),
    ("not-checked layout?", {"mesh_shape": "x:-1", "batch_size": 8}, {"layout": "batch:x"}),
    ("not-checked tpu_type?", {"mesh_shape": "data:-1", "tpu_type": None, "batch_size": 4}, {"tpu_type": "v5p-8"}),
    ("mesh-size mesh_shape", {"tpu_type": "v4-8"}, {"tpu_type": "v4-16"}),
    ("mesh-size mesh_shape", {"tpu_type": "tpu7x-16"}, {"tpu_type": "tpu7x-8"}),
    ("mesh-size mesh_shape", {"tpu_type": "tpu7x-2x2x2"}, {"tpu_type": "TPU7x-2x2x1"}),
    ("mesh-size mesh_shape", {"mesh_shape": "data:-1,model:3", "batch_size": 5}, {"mesh_shape": "data:-1,model:8"}),
    ("mesh-size mesh_shape", {"num_slices": 2}, {"mesh_shape": "data:4,model:4"}),
    ("mesh-size mesh_shape", {**HYBRID, "mesh_shape": "fsdp:16"}, HYBRID),
    ("mesh-size dcn_mesh_shape", {**HYBRID, "num_slices": 4}, {"dcn_mesh_shape": "data:-1"}),
    ("bad-mesh dcn_mesh_shape", {**HYBRID, "dcn_mesh_shape": "2"}, HYBRID),
    ("bad-mesh mesh_shape", {"mesh_shape": "data:-1,model:-1"}, {"mesh_shape": "data:-1,model:1"}),
    ("bad-mesh mesh_shape", {"mesh_shape": "data:-2"}, {"mesh_shape": [("data", -1)]}),
    ("bad-layout layout", {"layout": "batch:data+fdsp"}, {"layout": "batch:data+model"}),
    ("bad-layout layout", {"framework": "jax", "layout": {"batch": 3}}, {"layout": {"batch": "data"}}),
    ("layout-conflict layout", {"layout": "batch:data+data"}, {"layout": None}),
    ("unsupported-tpu-type tpu_type", {"tpu_type": "tpu7x-8", "mesh_shape": "batch:8"}, {"framework": "keras"}),
    ("unknown-tpu-type tpu_type?", {"tpu_type": "tpu7x-12"}, {"tpu_type": "tpu7x-8"}),
    ("bad-argument framework", {"framework": "torch"}, {"framework": "jax"}),
    ("bad-argument framework", {"framework": "mtf", "num_slices": 2}, {"framework": None, "num_slices": 1}),
    ("bad-argument topology", {"framework": "jax", "topology": "2x4"}, {"topology": None}),
    ("bad-argument num_slices", {"num_slices": 0}, {"num_slices": 1}),
]


@pytest.mark.parametrize(("expected", "fault", "fix"), RULES, ids=[rule[0] for rule in RULES])
def test_each_rule_has_a_refused_and_an_accepted_case(expected, fault, fix):
    assert summary(check(**fault)) == [expected]
    assert check(**{**fault, **fix}) == []


def test_a_batch_is_told_its_axes_and_the_nearest_sizes():
    [problem] = check(**FSDP, batch_size=6)
    assert (problem.rule, problem.fix) == (
        "6 sequences are not divisible by the mesh axis 'data+fsdp' of size 4",
        "Use 4 or 8.",
    )


AGREEMENT = """
import itertools, json
import jax, keras, numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from robust_tpu import validate_mesh

def works(function):
    try:
        function()
    except ValueError:
        return False
    return True

pairs = []
for shape, rows in itertools.product([(8, 1), (4, 2), (2, 4)], [2, 4, 6, 8, 12]):
    batch, options = np.zeros(rows), {"tpu_type": "tpu7x-8", "batch_size": rows}
    mesh = jax.make_mesh(shape, ("x", "y"))
    for given, axes in itertools.product([mesh, mesh.abstract_mesh], ["x", "y", ("x", "y"), None]):
        theirs = works(lambda: jax.device_put(batch, NamedSharding(mesh, PartitionSpec(axes))))
        pairs.append((theirs, works(lambda: validate_mesh(given, layout={"batch": axes}, **options))))
    mesh = keras.distribution.DeviceMesh(shape, ["x", "y"])
    for axis in (None, "y"):
        spread = keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh), batch_dim_name=axis)
        theirs = works(lambda: jax.device_put(batch, spread.get_data_layout(batch.shape).backend_layout))
        pairs.append((theirs, works(lambda: validate_mesh(spread if axis else mesh, **options))))
print(json.dumps(pairs))
"""


@pytest.mark.stacks("current")
def test_the_frameworks_own_meshes_get_the_frameworks_verdicts():
    result = processes.python("-c", AGREEMENT, env=dict(os.environ, KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="8"))
    assert result.returncode == 0, result.stderr
    assert set(map(tuple, json.loads(result.stdout.splitlines()[-1]))) == {(True, True), (False, False)}

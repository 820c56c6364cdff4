import pytest

from robust_tpu import validate_mesh
from tests.support import processes

from .outcomes import errors, problems, summary


def check(mesh_shape=None, **options):
    return problems(validate_mesh, mesh_shape, **{"tpu_type": "v3-8", **options})


def tokens(method, value):
    return {"batch_size": (method, value), "sequence_length": {"inputs": 512, "targets": 128}}


GRID = {"mesh_shape": "batch:4,model:2"}
OUTER = {**GRID, "layout": "batch:batch,outer_batch:model"}

# What is found ("?" for a warning), the settings at fault, and the change that cures it.
RULES = [
    *[("bad-topology topology", {"topology": bad}, {"topology": "2x2"}) for bad in ("2X2", "V3-8", "2x0", "v3", 8)],
    ("bad-topology topology", {"topology": "2x2x1_bent"}, {"topology": "2x2x1_twisted"}),
    ("bad-topology logical_cores_per_chip?", {"tpu_type": "v6e-8"}, {"logical_cores_per_chip": 1}),
    ("unknown-tpu-type topology?", {"tpu_type": None, "topology": "v9-8"}, {"topology": "v3-8"}),
    ("unsupported-tpu-type tpu_type", {**GRID, "tpu_type": "tpu7x-8"}, {"tpu_type": "v2-8"}),
    ("not-checked tpu_type?", {**GRID, "tpu_type": None}, {"tpu_type": "v3-8"}),
    ("not-checked mesh_shape?", {"tpu_type": None}, {"topology": "v3-8"}),
    ("mesh-size topology", {"topology": "2x4"}, {"tpu_type": "v5litepod-8", "logical_cores_per_chip": 1}),
    ("mesh-size topology", {"topology": "8x8"}, {"mesh_shape": "batch:8"}),
    ("mesh-size topology", {"topology": "2x4", "mesh_shape": "batch:16"}, {"topology": "2x2", **GRID}),
    ("mesh-size topology?", {"topology": "v4-8", "tpu_type": None}, {"topology": "v3-8"}),
    ("mesh-size mesh_shape", {"mesh_shape": "batch:4"}, {"mesh_shape": [("batch", 8)]}),
    ("mesh-size mesh_shape", {"mesh_shape": f"batch:{10**30}", "batch_size": 10**30}, GRID),
    *[
        ("model-parallelism model_parallelism", {"model_parallelism": bad}, {"model_parallelism": 8})
        for bad in (0, -1, 3, 32, 2.0, "2", [("batch", [1, 2, 2])], [None])
    ],
    ("model-parallelism model_parallelism", {"ensemble_parallelism": 3}, {"ensemble_parallelism": 2}),
    (
        "model-parallelism model_parallelism?",
        {"topology": "2x2", "model_parallelism": 3, **GRID},
        {"model_parallelism": 2},
    ),
    (
        "model-parallelism model_parallelism?",
        {"model_parallelism": [("batch", None), ("model", [1, 1, 4])]},
        {"model_parallelism": [("batch", None), ("model", [1, 2, 2])]},
    ),
    *[
        ("bad-mesh mesh_shape", {"mesh_shape": bad}, {"mesh_shape": " batch:4; model:2 "})
        for bad in ("batch:4,batch:2", "batch:0", "batch=8", "batch:x", "2x4", 8, [("batch", "8")])
    ],
    ("bad-layout layout", {"layout": "batch"}, {"layout": [("batch", "batch")]}),
    ("unused-layout layout?", {"layout": "batch:batch,heads:modle"}, {"layout": "batch:batch,heads:model"}),
    ("unused-layout layout?", {**GRID, "layout": "batch:batch"}, {"layout": None}),
    ("layout-conflict layout", {**GRID, "layout": "batch:batch,batch:model"}, {"layout": "batch:batch,d_ff:model"}),
    ("layout-conflict layout", {"layout": "batch:batch,heads:batch"}, {"layout": "batch:batch,experts:batch"}),
    ("indivisible-dimension heads", {"mesh_shape": "model:8", "dimensions": {"heads": 12}}, GRID),
    ("indivisible-dimension outer_batch", {**OUTER, "outer_batch_size": 3}, {"outer_batch_size": 2}),
    ("indivisible-batch batch_size", {"batch_size": 4}, GRID),
    ("indivisible-batch batch_size", {**OUTER, "outer_batch_size": 2, "batch_size": 12}, {"batch_size": 16}),
    ("indivisible-batch batch_size", tokens("tokens_per_batch", 2048), tokens("tokens_per_batch", 4096)),
    ("indivisible-batch batch_size", tokens("tokens_per_replica", 1000), tokens("tokens_per_replica", 512)),
    ("bad-setting batch_size", tokens("words_per_batch", 8), tokens("sequences_per_replica", 1)),
    ("not-checked sequence_length?", {"batch_size": ("tokens_per_batch", 4096)}, {"sequence_length": 512}),
    ("bad-argument dimensions", {"dimensions": [12]}, {"dimensions": {"heads": 12, "d_ff": None}}),
]


@pytest.mark.parametrize(("expected", "fault", "cure"), RULES, ids=[rule[0] for rule in RULES])
def test_each_rule_has_a_refused_and_an_accepted_case(expected, fault, cure):
    assert summary(check(**fault)) == [expected]
    assert check(**{**fault, **cure}) == []


def test_both_faults_of_the_wt5_command():
    mesh, batch = check(topology="2x4", batch_size=8)
    assert (mesh.code, mesh.value, batch.code, batch.value) == ("mesh-size", "2x4", "indivisible-batch", 8)
    assert mesh.fix.startswith("Use 'v3-8'.")
    assert check(topology="v3-8", batch_size=8) == []


def test_model_parallelism_is_told_its_choices_and_where_it_may_come_from():
    [problem] = check(topology="v3-8", model_parallelism=32)
    assert problem.fix.startswith("Use 1, 2, 4 or 8.")
    assert "gin file" in problem.fix


def test_a_dimension_is_told_the_axis_sizes_that_work():
    [problem] = check("model:8", layout="heads:model", dimensions={"heads": 12})
    assert problem.fix == "Give that axis a size of 1, 2 or 4, or make heads 8 or 16."


def test_a_mesh_that_contradicts_its_topology_is_doubtful():
    assert "mesh-size mesh_shape?" in summary(check("batch:16", tpu_type=None, topology="v3-8"))


def test_a_code_can_be_silenced():
    assert summary(check(topology="2x4", batch_size=8, ignore=["mesh-size"])) == ["indivisible-batch batch_size"]


@pytest.mark.parametrize(
    ("tpu_type", "model_parallelism", "heads", "d_ff"),
    [
        *(("v3-8", 1, 8, 2048), ("v3-8", 1, 12, 3072), ("v3-8", 2, 16, 4096), ("v3-8", 8, 32, 16384)),
        *(("v3-128", 1, 12, 3072), ("v3-1024", 32, 128, 65536)),
    ],
)
def test_the_published_t5_sizes_pass(tpu_type, model_parallelism, heads, d_ff):
    options = {"topology": tpu_type, "model_parallelism": model_parallelism, **tokens("tokens_per_batch", 65536)}
    assert errors(validate_mesh, dimensions={"heads": heads, "d_ff": d_ff, "vocab": 32128}, **options) == []


def test_no_heavy_library_is_imported():
    script = """
import sys, robust_tpu
robust_tpu.validate_mesh("batch:8", tpu_type="v3-8")
robust_tpu.validate_device_spec("/cpu:0")
print(*sys.modules)
"""
    loaded = set(processes.python("-c", script).stdout.split())
    assert "robust_tpu.validate.mesh" in loaded
    assert not loaded & {"tensorflow", "mesh_tensorflow", "numpy"}

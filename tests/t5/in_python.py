"""T5 from Python after `guard_all`, which changes its process for good. test_in_python.py runs these in a child."""

# ruff: noqa: E402
import pytest

import robust_tpu

robust_tpu.guard_all(step_timeout=3, tpu_type="v3-8")

import gin
import t5.models
import tensorflow.compat.v1 as tf
from mesh_tensorflow.transformer import utils

from robust_tpu.adapters.t5.mixtures import mixture_sources
from tests.support.docs import run_page
from tests.t5 import tasks

tf.disable_v2_behavior()
tf.flags.FLAGS.mark_as_parsed()  # Or they would be read from pytest's command line.
TINY = "num_layers = 1\nd_model = 16\nd_ff = 32\nnum_heads = 2\nd_kv = 8\nmesh_train_dataset_fn.pack = False"
NOWHERE = "grpc://127.0.0.1:1"


@pytest.fixture(scope="module", autouse=True)
def data_dir(tmp_path_factory):
    t5.data.set_tfds_data_dir_override(str(tmp_path_factory.mktemp("data")))


@pytest.fixture(autouse=True)
def tiny_model():
    gin.clear_config()
    gin.parse_config_file("mesh_tensorflow/transformer/gin/defaults.gin")
    gin.parse_config(TINY)


def codes(error):
    return {problem.code for problem in error.value.problems}


def run(tpu=None):
    """Passes our checks, and then fails at one of Mesh TensorFlow's first."""
    utils.run(None, tpu, None, None, "unused", dataset_split="test", train_steps=1)


def test_a_model_whose_input_stops_raises(tmp_path):
    model = t5.models.MtfModel(str(tmp_path), tpu=None, batch_size=8, sequence_length=16, learning_rate_schedule=0.003)
    with pytest.raises(robust_tpu.StallError, match="waiting for input"):
        model.train("input_stops", steps=20)


def test_a_models_mesh_is_checked_whether_passed_or_bound(tmp_path):
    with pytest.raises(robust_tpu.ConfigError, match="topology='2x4'"):
        t5.models.MtfModel(str(tmp_path), NOWHERE, tpu_topology="2x4", model_parallelism=1)
    gin.parse_config("MtfModel.model_parallelism = 32")
    with pytest.raises(robust_tpu.ConfigError, match="1, 2, 4 or 8"):
        t5.models.MtfModel(str(tmp_path), NOWHERE, tpu_topology="v3-8")


def test_a_models_batch_and_dimensions_are_checked_when_they_are_final(tmp_path):
    model = t5.models.MtfModel(str(tmp_path), None, mesh_shape="batch:2,model:4", sequence_length=16)
    vocabulary = tasks.FEATURES["inputs"].vocabulary
    with pytest.raises(robust_tpu.ConfigError, match="heads") as error:
        model.estimator(vocabulary)
    assert codes(error) == {"indivisible-batch", "indivisible-dimension"}
    model.batch_size = 2
    gin.parse_config("encoder/SelfAttention.num_heads = 4\ndecoder/SelfAttention.num_heads = 8")
    assert model.estimator(vocabulary).model_dir == str(tmp_path)


@pytest.mark.parametrize(
    ("tpu", "bindings", "refused_for"),
    [
        (NOWHERE, "tpu_mesh_shape.tpu_topology = '2x2'", None),
        (NOWHERE, "T = 'v3-8'\ntpu_mesh_shape.tpu_topology = %T\ntpu_mesh_shape.model_parallelism = 8", None),
        (NOWHERE, "tpu_mesh_shape.tpu_topology = '8x8'\nrun.mesh_shape = 'batch:8'", None),
        (None, "run.mesh_shape = 'model:1,batch:1'", None),
        (None, "run.mesh_shape = 'batch:2'\nrun.mesh_devices = ['gpu:0', 'gpu:1']", None),
        (None, "tpu_mesh_shape.tpu_topology = '2x4'", "mesh-size"),
        (NOWHERE, "run.mesh_shape = 'batch:4'", "mesh-size"),
        (NOWHERE, "tpu_mesh_shape.tpu_topology = '2 by 2'", "bad-topology"),
        (
            NOWHERE,
            "tpu_mesh_shape.tpu_topology = 'v3-8'\nrun.batch_size = ('tokens_per_batch', 2048)",
            "indivisible-batch",
        ),
    ],
)
def test_what_gin_binds_for_a_run_is_checked(tpu, bindings, refused_for):
    gin.parse_config(bindings)
    with pytest.raises(ValueError, match=rf"\[{refused_for}\]" if refused_for else "requires dataset_split"):
        run(tpu)


def test_the_pytorch_model_says_what_it_needs():
    with pytest.raises(ImportError, match="pip install torch"):
        t5.models.HfPyTorchModel("t5-small", "unused", "cpu")


def test_a_task_may_take_each_split_from_another_dataset():
    sources = mixture_sources("split_by_dataset", [tasks.__name__])
    assert sources == ([("reversed_words:1.0.0", None), ("slow_words:1.0.0", "/elsewhere")], [], {})


def test_t5s_own_mixtures_need_no_module():
    assert any(name.startswith("glue/cola") for name, _ in mixture_sources("glue_v002_proportional").datasets)


def test_an_unknown_mixture_is_refused_with_the_nearest_name():
    with pytest.raises(robust_tpu.ConfigError, match="Did you mean 'reverse_words'"):
        mixture_sources("reverse_word", [tasks.__name__])


def test_the_programs_own_use_of_tfds_is_left_alone(tmp_path, capfd):
    tasks.ReversedWords(data_dir=tmp_path).download_and_prepare()
    assert "reversed_words: " not in capfd.readouterr().err
    assert list(tmp_path.glob("reversed_words/1.0.0/*.tfrecord*"))


def test_the_manuals_model_trains(tmp_path):
    """Last, since it sets other timeouts."""
    run_page("docs/t5.md", {"model_dir": str(tmp_path), "tpu_address": None})
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-20")

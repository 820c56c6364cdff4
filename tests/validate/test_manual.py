import pytest
import tensorflow.compat.v1 as tf

from tests.support import docs, processes

from .estimators import estimator

pytestmark = pytest.mark.stacks("estimator", "legacy")


def test_the_electra_failure_is_reproduced_and_caught_before_the_model_is_built():
    result = processes.python(processes.ROOT / "examples/electra_job_name.py")
    assert result.returncode == 0, result.stderr
    stock, ours = result.stdout.split("With validate_tpu_config")
    assert stock.index("building the model") < stock.index("Malformed device specification '/job:my tpu job /")
    assert "[bad-job-name]" in ours
    assert "building the model" not in ours
    assert ours.endswith("no errors, 0 warnings\n")


def test_the_python_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tf.io.TFRecordWriter("eval-0.tfrecord") as writer:
        for _ in range(256):
            writer.write(b"record")

    def input_fn(params):
        lengths = tf.data.TFRecordDataset("eval-0.tfrecord").map(tf.strings.length)
        return lengths.batch(params["batch_size"], drop_remainder=True)

    docs.run_page("docs/validate.md", {"estimator": estimator(), "input_fn": input_fn, "tf": tf})

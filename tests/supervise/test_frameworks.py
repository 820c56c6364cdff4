"""The verdicts that need real TensorFlow or Orbax in the command."""

import sys

import pytest

from tests.support.loopback import free_port

ONCE = ("--max-restarts", 0)
RECORDS = """
import tensorflow.compat.v1 as tf
paths = [str(here / f"shard-{number}") for number in range(3)]
for path in paths:
    with tf.io.TFRecordWriter(path) as writer:
        for number in range(20):
            writer.write(b"%04d" % number)
os.truncate(paths[1], 15 * 20 + 15)
def records():
    return tf.data.TFRecordDataset(paths).map(lambda text: tf.strings.to_number([text]))
"""
ESTIMATOR = "from tests.watch.jobs import generated, make_estimator, ones\n"
ESTIMATOR += "estimator = make_estimator('Estimator', model, save_checkpoints_steps=10)\n"


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(
            ESTIMATOR + "estimator.train(records, max_steps=50)", marks=pytest.mark.stacks("legacy", "estimator")
        ),
        pytest.param("data = records()\nlist(data)", marks=pytest.mark.stacks("current")),
    ],
    ids=["Estimator", "eager"],
)
def test_a_truncated_record_is_bad_data_and_its_file_is_named(job, read):
    result = job.run(job.python(RECORDS + read))
    assert (result.returncode, job.logged("outcome")) == (65, ["bad data"]), result.stderr[-3000:]
    assert f"{job.folder}/shard-1: the record at offset 300" in job.logged("cause")[0]


@pytest.mark.stacks("legacy")
def test_an_error_at_one_place_in_the_data_is_not_trained_past(job):
    script = "estimator.train(lambda: generated(lambda number: 1 / (number - 237)), max_steps=600)"
    result = job.run(job.python(ESTIMATOR + script))
    assert (result.returncode, job.logged("steps_made")) == (1, [237, 237])
    assert "ZeroDivisionError: division by zero" in job.logged("cause")[0]


@pytest.mark.stacks("legacy")
def test_relative_steps_are_not_trained_again(job):
    result = job.run(job.python(ESTIMATOR + "estimator.train(ones, steps=20); open('dev.tsv')"))
    assert (result.returncode, job.logged("to_step")) == (1, [20])


@pytest.mark.stacks("legacy")
def test_a_transient_error_in_a_generator_is_no_bad_data(job):
    script = """
from robust_tpu.base.failures import transient
def read(number):
    if number == 3 and attempt == 1:
        raise transient(robust_tpu.CorpusError("gs://b/shard: cannot be read"))
estimator.train(lambda: generated(read), max_steps=9)
"""
    assert job.run(job.python(ESTIMATOR + script)).returncode == 0
    assert job.logged("error_kind") == ["transient", None]


@pytest.mark.stacks("legacy")
def test_the_cause_is_the_last_line_of_an_error_in_converted_code(job):
    script = """
import tensorflow as tf
tf.data.Dataset.from_tensor_slices(tf.constant([])).interleave(tf.data.TFRecordDataset, 1)
"""
    job.run(job.python(script), *ONCE)
    assert "float32" in job.logged("cause")[0]
    assert ".py" not in job.logged("cause")[0]


@pytest.mark.stacks("legacy", "current")
def test_tensorflows_own_hook_reports_a_preemption(job):
    script = """
        import types, tensorflow
        from tensorflow.python.tpu import preempted_hook
        preempted_hook.tpu_cluster_resolver.is_running_in_gce = lambda: True
        tpu = types.SimpleNamespace(recoverable=bool, state=str, _tpu="t")
        tpu._fetch_cloud_tpu_metadata = lambda: {"state": "PREEMPTED"}
        tpu._cloud_tpu_client = tpu
        hook = preempted_hook.CloudTPUPreemptedHook(tpu)
        hook.after_create_session(None, None)
        hang()
    """
    result = job.run(job.python(script), *ONCE)
    assert (result.returncode, job.logged("outcome")) == (1, ["preempted"]), result.stderr[-3000:]


@pytest.mark.stacks("current")
def test_a_preemption_checkpoint_handler_that_saves_and_exits_with_0_was_preempted(job):
    script = f"""
        os.environ["GCE_METADATA_IP"] = "127.0.0.1:{free_port()}"  # The handler asks whether it is on Google Cloud.
        import tensorflow as tf
        step = tf.Variable(0)
        config = tf.distribute.experimental.TerminationConfig((here / "notice").exists, exit_fn=sys.exit)
        handler = tf.distribute.experimental.PreemptionCheckpointHandler(
            None, tf.train.Checkpoint(step=step), str(model), config
        )
        mark("notice")
        while True:
            handler.run(step.assign_add, 1)
            time.sleep(0.05)
    """
    result = job.run(job.python(script), *ONCE)
    assert (result.returncode, job.logged("outcome")) == (143, ["preempted"]), result.stderr[-3000:]
    assert job.logged("cause") == ["PreemptionCheckpointHandler got a notice"]


WAITS = {
    "TensorFlow": "import tensorflow as tf; wait = lambda: list(tf.train.checkpoints_iterator(str(model), timeout=2))",
    "Orbax": "import orbax.checkpoint as ocp\n"
    "wait = lambda: list(ocp.checkpoint_utils.checkpoints_iterator(model / 'checkpoints', timeout=2))",
}


@pytest.mark.parametrize(
    "library", [pytest.param("TensorFlow"), pytest.param("Orbax", marks=pytest.mark.stacks("current"))]
)
def test_an_evaluator_may_wait_and_gets_no_credit_for_the_trainers_checkpoints(job, library):
    script = f"""
{WAITS[library]}
(model / "checkpoints").mkdir()
save(10)
time.sleep(0.5)
trainer = subprocess.Popen(["sh", "-c", f"sleep 0.5; touch {{model}}/step-20"])
wait()
sys.exit(3)
"""
    result = job.run(job.python(script), "--checkpoint-timeout", 1.2, *ONCE)
    assert (result.returncode, job.logged("advanced"), job.logged("to_step")) == (3, [False], [None]), result.stderr


def test_an_evaluator_stops_when_its_trainer_gives_up(job):
    evaluator = job.python("import tensorflow as tf; mark('up'); list(tf.train.checkpoints_iterator(str(model)))")
    with job.started(evaluator, "--grace", 1) as run:
        job.wait_for("up")
        trainer = job.run([sys.executable, "-c", "import robust_tpu; robust_tpu.beat(1); {}['label']"], *ONCE)
        said = run.communicate(timeout=60)[1]
    assert (trainer.returncode, run.returncode) == (1, 1), said
    assert "the trainer has given up (KeyError: 'label')" in said
    assert job.logged("outcome") == ["failed", "failed"]

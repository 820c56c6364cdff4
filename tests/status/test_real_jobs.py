"""The status of real supervised jobs."""

import json

import pytest

from tests.support import processes

pytestmark = pytest.mark.stacks("estimator", "current")
on_estimator = pytest.mark.stacks("estimator")
on_current = pytest.mark.stacks("current")


def status(folder):
    return json.loads(processes.cli("status", folder, "--json").stdout or "{}")


@on_estimator
def test_a_running_job_shows_its_loss_its_idle_time_and_the_time_left(job):
    script = """
        for step in range(1, 99):
            time.sleep(0.05 if step <= 40 else 3600)
            robust_tpu.beat(step, loss=0.25)
    """
    with job.started(job.python(script), "--until-step", 1040):
        processes.wait_until(
            lambda: (status(job.model_dir).get("idle_seconds") or 0) > 4 and status(job.model_dir)["step"]
        )
        found = status(job.model_dir)
    assert (found["state"], found["loss"], found["step"], found["advice"]) == ("running", 0.25, 40, [])
    assert 45 < found["eta_seconds"] < 200
    assert found["time"]["stalls"] > found["time"]["steps_kept"]


@on_estimator
def test_a_job_that_has_yet_to_make_its_folder_is_running(job):
    with job.started(["sh", "-c", 'touch "$0"; sleep 100', job.folder / "started"]):
        processes.wait_until((job.folder / "started").exists)
        found = status(job.model_dir)
        assert not job.model_dir.exists()
    assert (found["state"], found["hosts"][0]["phase"]) == ("running", "startup")


@on_estimator
def test_a_failure_has_its_line_its_phase_and_why_restarts_stopped_and_its_text_stays_text(job):
    script = """
        for step in range(1, 34):
            robust_tpu.beat(step)
        raise OSError(28, "No space left on device \\x1b[2J")
    """
    result = job.run(job.python(script))
    found = status(job.model_dir)
    assert found["failure"]["source"].startswith(f"{job.folder}/train.py:")
    assert found["failure"]["gave_up"].startswith("the same error came again at step 33")
    assert found["cause"].startswith("failed: the disk is full: OSError")
    assert found["hosts"][0]["phase"] == "step"
    assert [line for line in result.stderr.splitlines() if "robust-tpu:" in line and "\x1b" in line] == []


@on_estimator
def test_a_stall_has_its_stack_and_what_to_try(job):
    script = (
        "def batches():\n    yield hang()\nwith robust_tpu.Watchdog(1, 1) as w, w.phase('input'):\n    next(batches())"
    )
    job.run(job.python(script), "--max-restarts", 0)
    failure = status(job.model_dir)["failure"]
    assert "check_input_fn" in failure["try"]
    assert "train.py" in failure["stack"][-1]


@on_estimator
def test_a_command_with_no_heartbeats_has_shares_that_are_not_measured(job):
    job.run(["sh", "-c", 'mkdir "$0"; for n in 1 2; do touch "$0/step-$n"; sleep 0.7; done', job.model_dir])
    assert [kind for kind, seconds in status(job.model_dir)["time"].items() if seconds is None] == [
        "compilation",
        "input",
        "saving",
    ]
    assert "not measured" in processes.cli("status", job.model_dir).stdout


@on_current
def test_jax_that_recompiles_and_reads_its_input_again_after_a_resume_is_told_so(job):
    script = """
        import jax, numpy as np
        @jax.jit
        def train_step(weights, batch):
            time.sleep(0.4)  # Each compilation. In all, they must be well over the least that earns advice.
            return weights + batch.mean(), batch.sum()
        weights, batches = np.zeros(8, "float32") + attempt, (np.arange(8.0 + n) + n for n in range(99))
        for step in range(1, 25) if attempt == 1 else range(25, 29):
            weights, loss = train_step(weights, next(batches))
            robust_tpu.beat(step)
        save(step)
        time.sleep(0.5)
        sys.exit(attempt == 1)
    """
    result = job.run(job.python(script))
    codes = sorted(one["code"] for one in status(job.model_dir)["advice"])
    assert codes == ["input-restarts", "recompiling"], result.stderr
    assert [result.stderr.count(f"[{code}]") for code in codes] == [1, 1]


@on_current
def test_the_wait_for_input_is_measured_inside_a_compiled_loop(job):
    script = """
        import tensorflow as tf
        from tensorflow.python.data.experimental.ops import testing
        batches = iter(tf.data.Dataset.from_tensors(tf.ones(3)).repeat().apply(testing.sleep(40_000)))
        total = tf.Variable(0.0)
        @tf.function
        def train_steps(batches):
            for _ in tf.range(10):
                total.assign_add(tf.reduce_sum(next(batches)))
        for step in range(15):
            train_steps(batches)
    """
    job.run(job.python(script))
    time = status(job.model_dir)["time"]
    assert time["input"] > time["steps_kept"]

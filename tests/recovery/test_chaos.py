"""Real trainers that would save nothing by themselves, through each fault, with every flag."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.supervise.harness import Job
from tests.support import processes

TRAINERS = Path(__file__).with_name("trainers.py")
FLAGS = "--step-timeout", "auto", "--save-every", 0.4, "--save-on-notice", "--rollback-on-nan"
NO_TPU = "--ignore", "no-tpu"
ROLLBACK_REASONS = {"nan": "nan", "corrupt": "unreadable"}  # By the fault that causes the rollback.
# The faults of a run, by step.
EVERY_FAULT = {20: "notice", 60: "nan", 100: "corrupt"}
ONE_BACKUP = {20: "notice", 54: "nan", 96: "kill"}
CASES = [
    pytest.param("orbax", EVERY_FAULT, marks=pytest.mark.stacks("current")),
    pytest.param("keras", ONE_BACKUP, marks=pytest.mark.stacks("current")),
    pytest.param("tf_keras", {20: "notice"}, marks=[pytest.mark.stacks("current"), pytest.mark.long]),
    pytest.param(
        "tensorflow", {20: "notice", 100: "corrupt"}, marks=[pytest.mark.stacks("estimator"), pytest.mark.long]
    ),
    pytest.param("tpu_estimator", EVERY_FAULT, marks=pytest.mark.stacks("estimator")),
    pytest.param("tpu_estimator", {20: "notice"}, marks=pytest.mark.stacks("legacy")),
]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("trainer", "faults"), CASES)
def test_a_disturbed_run_redoes_few_steps_and_ends_with_the_weights_of_an_undisturbed_one(tmp_path, trainer, faults):
    job = Job(tmp_path)
    calm = tmp_path / "calm"
    calm.mkdir()
    env = {**os.environ, "KERAS_BACKEND": "jax"}
    undisturbed = processes.python(TRAINERS, trainer, calm, env=env)
    assert undisturbed.returncode == 0, undisturbed.stderr
    for step, fault in faults.items():
        (tmp_path / f"fault-{step}").write_text(fault)

    command = [sys.executable, TRAINERS, trainer, tmp_path]
    result = job.run(command, *FLAGS, *NO_TPU, env={**env, "STEP_SECONDS": "0.04"}, timeout=500)

    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.glob("fault-*"))
    np.testing.assert_array_equal(np.load(tmp_path / "weights.npy"), np.load(calm / "weights.npy"))
    assert "cannot be honoured" not in result.stderr
    assert job.logged("outcome")[0] == "preempted"
    saved = job.logged("saved_on_notice")[0]
    steps = [int(line) for line in (tmp_path / "steps").read_text().split()]
    resumed_at = [step for before, step in zip(steps, steps[1:]) if step != before + 1]
    assert saved >= 20
    assert all(step > saved for step in resumed_at), resumed_at
    reasons = [rollback["why"] for rollback in job.logged("rollback") if rollback]
    assert reasons == [ROLLBACK_REASONS[fault] for fault in faults.values() if fault in ROLLBACK_REASONS]

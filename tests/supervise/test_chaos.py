"""A real TPUEstimator job, on a real gRPC worker, through every fault."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support.processes import wait_until
from tests.support.workers import Worker

from .chaos import FAULTS, Chaos
from .harness import read_log, run_command

pytestmark = pytest.mark.stacks("estimator")
STEPS = 190
OUTCOMES = {"killed worker": "preempted", "frozen worker": "preempted", "SIGSTOP": "stalled", "held GIL": "stalled"}


def finish(chaos, *loop):
    with chaos.under(*loop) as run:
        wait_until(lambda: chaos.serve() or run.poll() is not None, timeout=800)
    assert run.returncode == 0, chaos.output()[-6000:]
    reader = tf.train.load_checkpoint(str(chaos.model_dir))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@pytest.mark.timeout(900)
@pytest.mark.long
def test_a_disturbed_run_ends_with_the_weights_of_an_undisturbed_one(tmp_path):
    chance = random.Random(7)
    faults = chance.sample(FAULTS, len(FAULTS))
    plan = {30 * number + chance.randint(1, 8): fault for number, fault in enumerate(faults, 1)}
    with Worker() as worker:
        expected = finish(Chaos(tmp_path / "calm", worker, STEPS, {}))
        chaos = Chaos(tmp_path / "disturbed", worker, STEPS, plan)
        flags = ["--step-timeout", 4, "--startup-timeout", 120, "--before-restart", chaos.revive]
        weights = finish(chaos, *run_command(chaos.model_dir, *flags))

    assert list(chaos.struck_at) == faults
    assert weights["global_step"] == STEPS
    np.testing.assert_equal(weights, expected)
    attempts = read_log(chaos.model_dir)
    assert [attempt["outcome"] for attempt in attempts] == [*(OUTCOMES.get(f, "failed") for f in faults), "finished"]
    kept = [step // 10 * 10 - 10 * (fault == "truncated checkpoint") for step, fault in plan.items()]
    assert [attempt["to_step"] for attempt in attempts] == [*kept, STEPS]
    assert sum(attempt["steps_gained"] for attempt in attempts) == STEPS

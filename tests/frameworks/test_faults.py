"""Each framework, unmodified and supervised, through each fault."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import processes

TRAINERS = Path(__file__).with_name("trainers.py")
# Trainers of the current stack. The SIMILAR ones add little to these, so they run only among the long tests.
CURRENT = ("keras_3/jax", "jax_orbax")
SIMILAR = ("keras_3/tensorflow", "tf_keras", "tf_function", "jax_alone")
# By fault, the outcome and the cause of the attempt that meets it.
ENDINGS = {
    "blocked input": ("stalled", "waiting for input, in phase 'step'"),
    "blocked save": ("stalled", "checkpoint not finishing, in phase 'checkpoint'"),
    "crash": ("failed", "ValueError: a crash"),
    "SIGKILL": ("failed", "killed by SIGKILL"),
    "SIGTERM": ("preempted", "killed by SIGTERM"),
    "slow": ("finished", ""),
}
# The faults that a trainer skips. A signal ends any framework alike, and each start takes seconds.
SPARED = dict.fromkeys(["keras_3/tensorflow", "keras_3/jax", "tf_keras", "tf_function"], ("SIGKILL", "SIGTERM"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "trainer",
    [
        *(pytest.param(name, marks=pytest.mark.stacks("current")) for name in CURRENT),
        *(pytest.param(name, marks=[pytest.mark.stacks("current"), pytest.mark.long]) for name in SIMILAR),
        pytest.param("raw_session", marks=pytest.mark.stacks("legacy")),
    ],
)
def test_each_fault_is_named_and_the_weights_are_those_of_a_run_without_us(job, trainer):
    calm = job.folder / "calm"
    calm.mkdir()
    stock = processes.python(TRAINERS, trainer, calm)
    assert stock.returncode == 0, stock.stderr[-3000:]

    flags = ("--step-timeout", 3, "--startup-timeout", 150, "--grace", 5)
    endings = {fault: ending for fault, ending in ENDINGS.items() if fault not in SPARED.get(trainer, ())}
    env = {**os.environ, "FAULTS": ",".join(endings)}
    result = job.run([sys.executable, TRAINERS, trainer, job.folder], *flags, env=env, timeout=800)

    causes = [cause.partition("; the script ended")[0] for cause in job.logged("cause")]  # TensorFlow exits slowly.
    assert list(zip(job.logged("outcome"), causes)) == list(endings.values()), result.stderr[-6000:]
    reports = [json.loads(path.read_text()) for path in sorted(job.model_dir.glob("stall-*.json"))]
    assert {report["code"] for report in reports} == {"input", "checkpoint"}
    assert np.load(job.folder / "weights.npy").tobytes() == np.load(calm / "weights.npy").tobytes()
    assert "cannot instrument" not in result.stderr
    assert "did not resume" not in result.stderr
    if "keras" in trainer or "orbax" in trainer:
        assert job.logged("last_step")[-1] == 170

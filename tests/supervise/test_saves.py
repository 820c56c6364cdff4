"""The last save of real Orbax and TensorFlow, which goes on in the background after the script's last line."""

import pytest

from .test_verdicts import ONCE

pytestmark = pytest.mark.stacks("current", "estimator")

# Each calls `storage()` in the middle of its save.
ORBAX = """
import numpy as np, orbax.checkpoint as ocp
class Handler(ocp.StandardCheckpointHandler):
    def finalize(self, directory):
        storage()
        super().finalize(directory)
checkpointer = ocp.AsyncCheckpointer(Handler())
checkpointer.save(model / "step_7", {"weights": np.ones(3)})
"""
TENSORFLOW = """
import tensorflow as tf
manager = tf.train.CheckpointManager(tf.train.Checkpoint(weight=tf.Variable(0.0)), model, 3)
options = tf.train.CheckpointOptions(enable_async=True, experimental_write_callbacks=[lambda: storage()])
manager.save(tf.constant(7), options=options)
"""
LIBRARIES = pytest.mark.parametrize("library", [ORBAX, TENSORFLOW], ids=["Orbax", "TensorFlow"])


def run(job, library, storage, then=""):
    return job.run(job.python(f"def storage(): {storage}\n{library}{then}"), "--grace", 0.5, *ONCE)


@pytest.mark.stacks("current")
@LIBRARIES
def test_a_slow_one_is_waited_for(job, library):
    result = run(job, library, "time.sleep(3)")
    assert (result.returncode, job.logged("to_step"), job.logged("cause")) == (0, [7], [""]), result.stderr


@LIBRARIES
def test_one_that_fails_is_a_failure(job, library):
    result = run(job, library, "raise OSError('the disk is full')")
    assert (result.returncode, job.logged("outcome")) == (1, ["failed"]), result.stderr
    assert job.logged("cause")[0].endswith("7 failed: OSError: the disk is full")
    assert job.logged("last_step") == [7 if library is TENSORFLOW else None]


@pytest.mark.stacks("current")
def test_one_that_the_script_abandons_is_a_failure(job):
    assert run(job, ORBAX, "hang()", then="os._exit(0)").returncode == 1
    assert job.logged("cause")[0].endswith("step_7 never finished")


@pytest.mark.stacks("current")
def test_a_stall_elsewhere_does_not_cut_one_off(job):
    stall = "raise robust_tpu.StallError(robust_tpu.StallReport('step', 2, 1, code='input'))"
    assert run(job, ORBAX, "time.sleep(3)", then=stall).returncode == 75
    assert job.logged("to_step") == [7]

"""A preempted job freezes, so its restart loop never runs. Under `robust-tpu run` the same script finishes.

Run it on the estimator or legacy stack: python examples/preempted_worker.py
A gRPC worker on loopback stands in for the TPU.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support import loopback, processes
from tests.support.workers import Worker

NOTICE = "Resetting session loop due to worker shutdown"
PATIENCE = 10


def train(model_dir):
    """The user's script, which knows nothing of robust_tpu. On its first start, the TPU is taken away at step 25."""
    import tensorflow.compat.v1 as tf
    from tensorflow.python.tpu.session_support import CoordinatorResetError

    def model_fn(features, mode, params):
        loss = tf.square(tf.get_variable("weight", []) - features)
        train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    class Preempt(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 25:
                tpu.kill()
                raise CoordinatorResetError()  # As TPUEstimator's own hook does on a notice of preemption.

    tf.logging.set_verbosity(tf.logging.INFO)
    hooks = [] if tf.train.latest_checkpoint(model_dir) else [Preempt()]
    with Worker() as tpu:
        config = tf.estimator.tpu.RunConfig(master=tpu.target, model_dir=model_dir, save_checkpoints_steps=10)
        estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=1)
        estimator.train(lambda params: tf.data.Dataset.from_tensors(1.0).repeat(), hooks=hooks, max_steps=50)


def freezes_in_a_loop(model_dir):
    print("$ until python train.py; do :; done")
    with processes.started("sh", "-c", 'until "$@"; do :; done', "sh", sys.executable, __file__, model_dir) as loop:
        if not any(NOTICE in line for line in loop.stderr):
            return False
        print(f"  ... {NOTICE}.")
        try:
            loop.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            print(f"  {PATIENCE} s later, the script has neither gone on nor exited.")
            return not Path(model_dir, "model.ckpt-30.index").exists()
    return False


def finishes_under_the_supervisor(model_dir):
    print("$ robust-tpu run --model-dir DIR --step-timeout 4 -- python train.py")
    result = processes.cli(
        "run", "--model-dir", model_dir, "--step-timeout", 4, "--", sys.executable, __file__, model_dir
    )
    summary = result.stderr.partition("robust-tpu: Summary\n")[2]
    print(*(f"  {line}" for line in summary.splitlines()), sep="\n")
    return result.returncode == 0 and "preempted" in summary and Path(model_dir, "model.ckpt-50.index").exists()


if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1])
elif __name__ == "__main__":
    loopback.confine()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if freezes_in_a_loop(f"{folder}/loop") and finishes_under_the_supervisor(f"{folder}/run") else 1)

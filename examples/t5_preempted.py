"""T5 freezes when its TPU is preempted, so its restart loop never runs. Under `robust-tpu run` it finishes.

Run it on the estimator stack: python examples/t5_preempted.py
A gRPC worker on loopback stands in for the TPU.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from robust_tpu.adapters.t5 import repairs
from tests.support import loopback, processes
from tests.support.workers import Worker

NOTICE = "Resetting session loop due to worker shutdown"
PATIENCE = 10


def train(model_dir):
    """The user's script. On its first start, the TPU is taken away at step 15."""
    repairs.install()  # Without robust_tpu's import repairs, T5 would not even get as far as freezing.
    import gin
    import t5.models
    import tensorflow.compat.v1 as tf
    import tiny_t5_task  # noqa: F401
    from tensorflow.python.tpu.session_support import CoordinatorResetError

    class Preempt(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 15:
                tpu.kill()
                raise CoordinatorResetError()  # As TPUEstimator's own hook does on a preemption notice.

    class PreemptedModel(t5.models.MtfModel):
        def estimator(self, *args):
            estimator = super().estimator(*args)
            stock = estimator.train
            estimator.train = lambda hooks, **options: stock(hooks=[*hooks, Preempt()], **options)
            return estimator

    tf.disable_v2_behavior()
    tf.logging.set_verbosity(tf.logging.INFO)
    t5.data.set_tfds_data_dir_override(str(Path(model_dir).with_name("tfds")))
    gin.parse_config_files_and_bindings(["mesh_tensorflow/transformer/gin/defaults.gin"], [], finalize_config=False)
    gin.parse_config("num_layers = 1\nd_model = 16\nd_ff = 32\nd_kv = 2\nmesh_train_dataset_fn.pack = False")
    make_model = t5.models.MtfModel if tf.train.latest_checkpoint(model_dir) else PreemptedModel
    with Worker() as tpu:
        os.environ["TF_CONFIG"] = json.dumps({"session_master": tpu.target})
        options = {"batch_size": 8, "sequence_length": 16, "learning_rate_schedule": 0.003}
        make_model(model_dir, tpu=None, save_checkpoints_steps=10, **options).train("reverse_words", steps=30)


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
            return not Path(model_dir, "model.ckpt-20.index").exists()
    return False


def finishes_under_the_supervisor(model_dir):
    print("$ robust-tpu run --model-dir DIR --step-timeout 4 -- python train.py")
    result = processes.cli(
        "run", "--model-dir", model_dir, "--step-timeout", 4, "--", sys.executable, __file__, model_dir
    )
    summary = result.stderr.partition("robust-tpu: Summary\n")[2]
    print(*(f"  {line}" for line in summary.splitlines()), sep="\n")
    return result.returncode == 0 and "preempted" in summary and Path(model_dir, "model.ckpt-30.index").exists()


def main():
    loopback.confine()
    with tempfile.TemporaryDirectory() as folder:
        if not freezes_in_a_loop(f"{folder}/loop"):
            sys.exit("T5 did not freeze")
        if not finishes_under_the_supervisor(f"{folder}/run"):
            sys.exit("T5 did not finish under the supervisor")


if __name__ == "__main__":
    if len(sys.argv) > 1:  # main() starts this file again as the training script.
        train(sys.argv[1])
    else:
        main()

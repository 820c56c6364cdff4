"""The real t2t-trainer is asked for a GPU and trains on the CPU without a word. Then it is made to say so.

Run it with TensorFlow 1.15 and tensor2tensor: python examples/t2t_silent_cpu.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

# A GPU install that is broken looks to TensorFlow just like this. The second setting keeps it off the network.
os.environ.update(CUDA_VISIBLE_DEVICES="", NO_GCE_CHECK="true")


def trainer(folder, model_dir):
    return [
        str(Path(sys.executable).with_name("t2t-trainer")),
        *("--generate_data", f"--data_dir={folder}/data", f"--tmp_dir={folder}/tmp", f"--output_dir={model_dir}"),
        *("--problem=tiny_algo", "--model=lstm_seq2seq", "--hparams_set=lstm_seq2seq"),
        *("--hparams=num_hidden_layers=1,batch_size=64", "--schedule=train", "--train_steps=2", "--worker_gpu=1"),
    ]


def run(command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")


with tempfile.TemporaryDirectory() as folder:
    print("Stock t2t-trainer --worker_gpu=1:")
    stock = run(trainer(folder, f"{folder}/stock"))
    if stock.returncode != 0 or not Path(folder, "stock/model.ckpt-2.index").exists():
        sys.exit(stock.stdout)
    print("  trained on the CPU, and exited 0")

    print("Under robust-tpu run --require-device GPU:")
    model_dir = f"{folder}/guarded"
    cure = [sys.executable, "-m", "robust_tpu", "run", "--model-dir", model_dir, "--require-device", "GPU", "--"]
    guarded = run(cure + trainer(folder, model_dir))
    if guarded.returncode != 78:
        sys.exit(guarded.stdout)
    print(" ", next(line.strip() for line in guarded.stdout.splitlines() if "[missing-device]" in line))
    print("  exited 78 before the first step")

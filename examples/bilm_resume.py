"""Train bilm's model, or go on from its last checkpoint with the batch that follows it.

Run it on the legacy stack, and kill it whenever you like:
robust-tpu run --model-dir model -- python examples/bilm_resume.py 'train/*' vocab.txt model
"""

import sys
from pathlib import Path

import tensorflow as tf
from bilm.training import train

import robust_tpu

EPOCHS = 10
N_GPUS = 1
OPTIONS = {
    "bidirectional": True,
    "dropout": 0.0,
    "lstm": {"dim": 8, "n_layers": 1, "projection_dim": 8},
    "all_clip_norm_val": 10.0,
    "batch_size": 4,
    "unroll_steps": 2,
    "n_negative_samples_batch": 4,
}


def main(pattern, vocab_file, model_dir):
    checkpoint = tf.train.latest_checkpoint(model_dir)
    step = 0
    if checkpoint:
        step = int(tf.train.load_variable(checkpoint, "global_step"))
    vocab = robust_tpu.Vocabulary(vocab_file)
    data = robust_tpu.ShardedLMDataset(
        pattern, vocab, shuffle_on_load=True, bidirectional=True, epochs=EPOCHS, start_step=step
    )

    fingerprint = Path(model_dir, "fingerprint.json")
    if not checkpoint:
        fingerprint.parent.mkdir(parents=True, exist_ok=True)
        fingerprint.write_text(data.fingerprint(OPTIONS["batch_size"] * N_GPUS, OPTIONS["unroll_steps"]))
    options = data.fit_options(OPTIONS, N_GPUS, fingerprint=fingerprint.read_text())
    print(f"Starting at step {step}", flush=True)
    train(options, data, N_GPUS, model_dir, model_dir, restart_ckpt_file=checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])

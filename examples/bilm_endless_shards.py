"""bilm reloads a small corpus without end and saves nothing. With ShardedLMDataset it trains, saves and stops.

Run it on the legacy stack (TensorFlow 1.15 and bilm): python examples/bilm_endless_shards.py
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import tensorflow as tf
from bilm.data import BidirectionalLMDataset
from bilm.training import load_vocab, train

import robust_tpu

OPTIONS = {
    "bidirectional": True,
    "dropout": 0.0,
    "lstm": {"dim": 8, "n_layers": 1, "projection_dim": 8},
    "all_clip_norm_val": 10.0,
    "batch_size": 4,
    "unroll_steps": 5,
    "n_tokens_vocab": 8,
    "n_negative_samples_batch": 4,
    "n_epochs": 2,
    "n_train_tokens": 768648884,  # From bilm's training script, and easy to leave in.
}


class Impatient(io.StringIO):
    """Collects bilm's output, and presses Ctrl-C when the shard has been loaded 50 times."""

    def write(self, text):
        if self.getvalue().count("Loading data from") >= 50:
            raise KeyboardInterrupt
        return super().write(text)


def run_bilm(options, data, folder):
    """Train, and return whether that ended by itself, and the checkpoint."""
    folder.mkdir()
    output = Impatient()
    ended = False
    with tf.Graph().as_default(), contextlib.redirect_stdout(output), contextlib.suppress(KeyboardInterrupt):
        train(options, data, 1, str(folder), str(folder))
        ended = True
    checkpoint = tf.train.latest_checkpoint(str(folder))
    for line in output.getvalue().splitlines():
        if line.startswith("Training for"):
            print(f"  {line}")
    how = "Ended" if ended else "Interrupted after 50 loads of the same shard"
    print(f"  {how}. Checkpoint: {checkpoint}")
    return ended, checkpoint


def main(folder):
    (folder / "vocab.txt").write_text("<S>\n</S>\n<UNK>\nthe\ncat\nsat\non\nmat\n")
    (folder / "shard-0").write_text("the cat sat on the mat\n" * 30)
    vocab = load_vocab(str(folder / "vocab.txt"))
    pattern = str(folder / "shard-*")

    print("With bilm's dataset:")
    data = BidirectionalLMDataset(pattern, vocab, shuffle_on_load=True)
    ended, checkpoint = run_bilm(OPTIONS, data, folder / "before")
    if ended or checkpoint:
        sys.exit("bilm's dataset did not loop without saving")

    print("With ShardedLMDataset:")
    data = robust_tpu.ShardedLMDataset(pattern, vocab, shuffle_on_load=True, bidirectional=True, epochs=2)
    ended, checkpoint = run_bilm(data.fit_options(OPTIONS), data, folder / "after")
    last_step = data.num_batches(OPTIONS["batch_size"], OPTIONS["unroll_steps"])
    if not ended or not checkpoint.endswith(f"-{last_step}"):
        sys.exit("Training did not end with a checkpoint of its last step")


if __name__ == "__main__":
    tf.compat.v1.logging.set_verbosity("ERROR")
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))

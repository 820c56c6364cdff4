"""robust_tpu from end to end, on the CPU and without a network. `make demo` runs this.

It prepares a dataset, checks a TPU config, trains a small language model and catches a real hang. Then it restarts a
script that knows nothing of robust_tpu.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import tensorflow.compat.v1 as tf
import tensorflow_datasets as tfds

import robust_tpu

EPOCHS = 2
BATCH_SIZE = 32
NUM_STEPS = 16
WIDTH = 64
tpu = tf.estimator.tpu


class PythonDocs(tfds.core.GeneratorBasedBuilder):
    """The sentences of Python's reference manual, from an archive in the manual folder."""

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = "examples/demo.py makes topics.tar.gz."

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict({"text": tfds.features.Text()}))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(dl_manager.extract(dl_manager.manual_dir / "topics.tar.gz"))}

    def _generate_examples(self, folder):
        for path in sorted(folder.iterdir()):
            for number, sentence in enumerate(re.split(r"(?<=[.:])\s", path.read_text("utf-8"))):
                words = re.findall(r"[a-z]+|[,.]", sentence.lower())
                if words:
                    yield f"{path.name}/{number}", {"text": " ".join(words)}


def prepare(folder):
    """Build the dataset, and write it out as text shards with a vocabulary."""
    with tarfile.open(folder / "topics.tar.gz", "w:gz") as archive:
        for name, text in topics.items():
            (folder / "topic.txt").write_text(text, "utf-8")
            archive.add(folder / "topic.txt", f"{name}.txt")
    builder = robust_tpu.prepare_tfds(PythonDocs, data_dir=folder / "tfds", manual_dir=folder, offline=True)

    sentences = [example["text"] for example in tfds.as_numpy(builder.as_dataset(split="train"))]
    require(len(sentences) > 1000, "the dataset holds the text")
    for shard in range(4):
        (folder / f"shard-{shard}.txt").write_bytes(b"\n".join(sentences[shard::4]))
    robust_tpu.write_vocabulary(folder / "shard-*.txt", folder / "vocab.txt", max_size=2000)


def validate():
    """Returns a config that passes."""
    try:
        robust_tpu.validate_tpu_config(tpu.TPUConfig(tpu_job_name="my tpu job "), tpu_type="v3-8")
        require(False, "the bad job name is refused")
    except robust_tpu.ConfigError as error:
        print(f"ConfigError: {error}")
    fixed = tpu.TPUConfig(tpu_job_name=None)
    robust_tpu.validate_tpu_config(fixed, tpu_type="v3-8", train_batch_size=BATCH_SIZE)
    print("With tpu_job_name=None it is accepted.")
    return fixed


def model_fn(features, mode, params):
    """Predicts each word from the one before."""
    size = params["vocab_size"]
    embedded = tf.gather(tf.get_variable("embedding", [size, WIDTH]), features["token_ids"])
    logits = tf.tensordot(embedded, tf.get_variable("output", [WIDTH, size]), 1) + tf.get_variable("bias", [size])
    loss = tf.losses.sparse_softmax_cross_entropy(features["next_token_id"], logits)
    train_op = tf.train.AdamOptimizer(0.01).minimize(loss, tf.train.get_global_step())
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


class LossLog(tf.train.SessionRunHook):
    def __init__(self):
        self.losses = []

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(tf.losses.get_losses()[0])

    def after_run(self, run_context, run_values):
        self.losses.append(run_values.results)
        if len(self.losses) % 50 == 1:
            print(f"step {len(self.losses)}: loss {run_values.results:.2f}")


def make_estimator(model_dir, tpu_config, data):
    config = tpu.RunConfig(tpu_config, model_dir=str(model_dir))
    params = {"vocab_size": data.vocab.size}
    return tpu.TPUEstimator(model_fn, config=config, params=params, use_tpu=False, train_batch_size=BATCH_SIZE)


def train(estimator, data):
    steps = data.num_batches(BATCH_SIZE, NUM_STEPS)
    print(f"{data.num_tokens:,} tokens for {EPOCHS} epochs: this run will end at step {steps}.")
    log = LossLog()
    # There is no max_steps: the data ends the run.
    estimator.train(data.input_fn(NUM_STEPS), hooks=[robust_tpu.StallHook(step_timeout=60), log])

    ended_at = estimator.get_variable_value("global_step")
    first = statistics.mean(log.losses[:10])
    last = statistics.mean(log.losses[-10:])
    print(f"It ended at step {ended_at}. The loss went from {first:.2f} to {last:.2f}.")
    require(ended_at == steps, "the run ends at the step announced")
    require(last < 0.8 * first, "the loss falls")


def hang(estimator, data):
    def batches_until_the_disk_hangs():
        for step, batch in enumerate(data.iter_batches(BATCH_SIZE, NUM_STEPS)):
            if step == 5:
                time.sleep(3600)
            yield {key: batch[key] for key in ("token_ids", "next_token_id")}

    def input_fn(params):
        spec = dict.fromkeys(["token_ids", "next_token_id"], tf.TensorSpec([BATCH_SIZE, NUM_STEPS], tf.int32))
        return tf.data.Dataset.from_generator(batches_until_the_disk_hangs, output_signature=spec)

    try:
        estimator.train(input_fn, hooks=[robust_tpu.StallHook(step_timeout=3)], max_steps=100)
        require(False, "the hang raises")
    except robust_tpu.StallError as error:
        print(f"StallError: {error}")
        require(error.report.cause == "waiting for input", "the report names the cause")


def restart(model_dir):
    script = Path(__file__).with_name("unmodified_script.py")
    print(f"$ robust-tpu run --model-dir model --step-timeout 3 -- python {script.name} model")
    flags = ["--model-dir", model_dir, "--step-timeout", "3"]
    command = [sys.executable, "-m", "robust_tpu", "run", *flags, "--", sys.executable, script, model_dir]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8") as run:
        sys.stdout.writelines(without_tracebacks(run.stdout))
    attempts = (model_dir / "robust_tpu_attempts.jsonl").read_text().splitlines()
    require(run.returncode == 0 and len(attempts) == 2, "the script finishes after one restart")


def without_tracebacks(lines):
    """Part 4 has shown a report in full, so this leaves out the script's traceback and its report."""
    in_traceback = False
    for line in lines:
        if line.startswith("Traceback"):
            in_traceback = True
        elif "robust-tpu:" in line:
            in_traceback = False
        if not in_traceback:
            yield line


def require(happened, what):
    if not happened:
        sys.exit(f"The demo failed. This did not happen: {what}.")


def main(folder):
    print("\n1. Prepare a TFDS dataset from an archive of Python's documentation")
    prepare(folder)
    print("\n2. Check a TPU config")
    tpu_config = validate()
    print("\n3. Train a language model under TPUEstimator")
    vocab = robust_tpu.Vocabulary(folder / "vocab.txt")
    data = robust_tpu.ShardedLMDataset(folder / "shard-*.txt", vocab, shuffle_on_load=True, epochs=EPOCHS)
    train(make_estimator(folder / "model", tpu_config, data), data)
    print("\n4. Train again, on an input that blocks")
    hang(make_estimator(folder / "stalled", tpu_config, data), data)
    print("\n5. Run a script that hangs once, unmodified, under the supervisor")
    restart(folder / "restarted")
    print("\nAll five parts worked. To try it yourself, see docs/tutorial.md.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    tf.logging.set_verbosity(tf.logging.FATAL)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBUST_TPU_CACHE"] = scratch
        main(Path(scratch))

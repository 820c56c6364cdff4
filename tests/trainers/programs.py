"""One description for each training program: its data, its command, and what it prints and logs."""

import collections
import re
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from tests.support import processes

SCRIPTS = processes.ROOT / "tests" / "trainers" / "scripts"

# All programs train alike, and the scripts repeat these numbers.
STEPS, STEPS_PER_CHECKPOINT, STEPS_PER_SHARD = 600, 100, 10
BATCH_SIZE, LENGTH, VOCABULARY = 8, 64, 256
BLOCKED_STEP = 350

Loss = collections.namedtuple("Loss", "steps_done value time")


def token_shards():
    """Each shard's name without a suffix, and its rows. There are a few to spare, for readers that look ahead."""
    random = np.random.default_rng(0)
    for number in range(STEPS // STEPS_PER_SHARD + 4):
        yield f"shard-{number:03}", random.integers(3, VOCABULARY, (STEPS_PER_SHARD * BATCH_SIZE, LENGTH))


def scalars(path, tag):
    """The events of one tag in a TensorBoard file, each with its value."""
    for event in EventFileLoader(str(path)).Load():
        yield from ((event, make_ndarray(value.tensor).item()) for value in event.summary.value if value.tag == tag)


class Program:
    """The defaults suit a script that takes a data folder, a model folder and a learning rate."""

    name: str
    environment: str  # Under .venvs/.
    loss_tag: str  # In TensorBoard's events.
    midway: str  # Matches the output from some time between the second checkpoint and BLOCKED_STEP.
    last_step = STEPS  # As the program numbers it.
    blocked_shard = BLOCKED_STEP // STEPS_PER_SHARD
    trials = 1
    saves_at_any_step = False

    @property
    def python(self):
        return processes.ROOT / ".venvs" / self.environment / "bin" / "python"

    def prepare(self, data):
        for name, rows in token_shards():
            np.savetxt(data / f"{name}.txt", rows, fmt="%d")

    def arguments(self, data, model_dir, learning_rate):
        return [SCRIPTS / f"train_{self.name}.py", data, model_dir, learning_rate]

    def losses(self, model_dir, output):
        for path in model_dir.rglob("*tfevents*"):
            for event, value in scalars(path, self.loss_tag):
                yield Loss(self.steps_done(path, event.step), value, event.wall_time)

    def steps_done(self, path, step):
        """How many steps the whole job had made when it logged a loss at `step` in the event file `path`."""
        return step


class MaxText(Program):
    name = "maxtext"
    environment = "trainers-jax"
    midway = r"completed step: 250,"
    last_step = STEPS - 1

    def prepare(self, data):
        for name, rows in token_shards():
            pq.write_table(pa.table({"text": rows.tolist()}), data / f"{name}.parquet")

    def arguments(self, data, model_dir, learning_rate):
        (package,) = self.python.parents[1].glob("lib/*/site-packages/maxtext")
        settings = f"""
            run_name=run steps={STEPS} checkpoint_period={STEPS_PER_CHECKPOINT} learning_rate={learning_rate}
            hardware=cpu skip_jax_distributed_system=True enable_goodput_recording=False monitor_goodput=False
            base_emb_dim=64 base_num_query_heads=2 base_num_kv_heads=2 base_mlp_dim=128 base_num_decoder_layers=1
            head_dim=32 attention=dot_product dtype=float32 log_config=False
            vocab_size={VOCABULARY} max_target_length={LENGTH} per_device_batch_size={BATCH_SIZE}
            dataset_type=grain grain_file_type=parquet tokenize_train_data=False packing=False
            grain_worker_count=0 grain_num_threads=1 enable_data_shuffling=False
        """
        paths = [
            f"base_output_directory={model_dir}",
            f"grain_train_files={data}/*.parquet",
            f"tokenizer_path={package}/assets/tokenizers/tokenizer.llama2",
        ]
        return ["-m", "maxtext.trainers.pre_train.train", package / "configs" / "base.yml", *settings.split(), *paths]

    def losses(self, model_dir, output):
        """From its log. With the cloud switched off, it writes nothing for TensorBoard."""
        for stamp, step, value in re.findall(r"I(\d{4} \S+) .* completed step: (\d+),.*? loss: ([^,]+),", output):
            moment = datetime.strptime(f"{datetime.now().year}{stamp}", "%Y%m%d %H:%M:%S.%f")
            yield Loss(int(step) + 1, float(value), moment.timestamp())


class Tunix(Program):
    name = "tunix"
    environment = "trainers-jax"
    loss_tag = "train/loss"
    midway = r"Train step 250 "
    saves_at_any_step = True


class ModelGarden(Program):
    name = "model_garden"
    environment = "trainers-tensorflow"
    loss_tag = "training_loss"
    midway = r"train \| step: +250 "
    blocked_shard = 34  # Where the config's seed shuffles the files, this one is read at BLOCKED_STEP.
    saves_at_any_step = True  # Of those at which a loop ends.
    config = SCRIPTS / "model_garden.yaml"

    def prepare(self, data):
        super().prepare(data)
        done = processes.run(self.python, SCRIPTS / "prepare_model_garden.py", data, self.config)
        assert done.returncode == 0, done.stderr

    def arguments(self, data, model_dir, learning_rate):
        overrides = [
            f"task.init_checkpoint={data}/encoder",
            f"task.train_data.input_path={data}/shard-*.tfrecord",
            f"task.validation_data.input_path={data}/validation.tfrecord",
            f"trainer.optimizer_config.learning_rate.polynomial.initial_learning_rate={learning_rate}",
        ]
        flags = ["--experiment=bert/tagging", "--mode=train_and_eval", f"--config_file={self.config}"]
        flags += [f"--model_dir={model_dir}", f"--params_override={','.join(overrides)}"]
        return ["-m", "official.nlp.train", *flags]


class KerasHub(Program):
    name = "keras_hub"
    environment = "trainers-tensorflow"
    loss_tag = "epoch_loss"
    midway = r"(?s)Epoch 3/6.*?\D[3-9]\d/100"

    def steps_done(self, path, step):
        return (step + 1) * STEPS_PER_CHECKPOINT


class KerasTuner(KerasHub):
    name = "keras_tuner"
    midway = r"(?s)Running Trial #2.*?Epoch 3/6.*?\D[3-9]\d/100"
    trials = 3

    def steps_done(self, path, step):
        trial = int(path.parents[1].name)  # logs/TRIAL/train/EVENTS
        return trial * STEPS + super().steps_done(path, step)


class HuggingFace(Program):
    name = "hugging_face"
    environment = "trainers-torch"
    loss_tag = "train/loss"
    midway = r"\b(2[3-9]|3\d)\d/600"


PROGRAMS = [MaxText(), Tunix(), ModelGarden(), KerasHub(), KerasTuner(), HuggingFace()]

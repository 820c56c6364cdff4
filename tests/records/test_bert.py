"""Real BERT pretraining, killed twice."""

import json
import sys

import pytest
import tensorflow as tf

from tests.supervise.harness import read_log, run_command
from tests.support.processes import run

from .samples import write

pytestmark = pytest.mark.stacks("legacy")

SHARDS, ROWS, STEPS = [50, 7, 80, 63], 8, 25
MODEL = {"vocab_size": 200, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def instance(number):
    """Its first token is its number."""
    record = tf.train.Example()
    features = record.features.feature
    integers = {"input_ids": [number, 1], "input_mask": [1, 1], "segment_ids": [0, 1], "masked_lm_positions": [1]}
    for name, values in {**integers, "masked_lm_ids": [2], "next_sentence_labels": [0]}.items():
        features[name].int64_list.value.extend(values)
    features["masked_lm_weights"].float_list.value.append(1)
    return record.SerializeToString()


@pytest.mark.timeout(600)
def test_the_final_model_has_seen_each_record_once(tmp_path):
    (tmp_path / "bert.json").write_text(json.dumps(MODEL))
    flags = {
        "input_file": write(tmp_path / "data", SHARDS, encode=instance),
        "bert_config_file": "bert.json",
        "output_dir": "model",
        "do_train": True,
        "max_seq_length": 2,
        "max_predictions_per_seq": 1,
        "train_batch_size": ROWS,
        "num_train_steps": STEPS,
        "save_checkpoints_steps": 5,
    }
    job = [sys.executable, "-m", "tests.records.bert_job", *(f"--{name}={value}" for name, value in flags.items())]
    result = run(*run_command("model"), *job, cwd=tmp_path, timeout=550)
    assert result.returncode == 0, result.stderr[-6000:]

    kept = [attempt["steps_gained"] for attempt in read_log(tmp_path / "model")]
    assert kept == [10, 5, 10]
    taken = [json.loads((tmp_path / f"batches/{attempt}").read_text())[:steps] for attempt, steps in enumerate(kept)]
    seen = [number for batches in taken for batch in batches for number in batch]
    assert sorted(seen) == list(range(sum(SHARDS))) != seen

"""BERT's own pretraining script with only its input function swapped.

The input logs each batch that the model takes, and kills the process at the counts that the test has planned.
"""

import json
import os
import signal
from pathlib import Path

import tensorflow as tf
from bert import run_pretraining

from robust_tpu import ShardedRecordDataset

LOGS, KILLED_AT = Path("batches"), [13, 7]


def input_fn_builder(input_files, max_seq_length, max_predictions_per_seq, is_training):
    features = {
        **dict.fromkeys(["input_ids", "input_mask", "segment_ids"], tf.io.FixedLenFeature([max_seq_length], tf.int64)),
        "masked_lm_positions": tf.io.FixedLenFeature([max_predictions_per_seq], tf.int64),
        "masked_lm_ids": tf.io.FixedLenFeature([max_predictions_per_seq], tf.int64),
        "masked_lm_weights": tf.io.FixedLenFeature([max_predictions_per_seq], tf.float32),
        "next_sentence_labels": tf.io.FixedLenFeature([1], tf.int64),
    }
    records = ShardedRecordDataset(input_files, epochs=1, shuffle=is_training)
    input_fn = records.input_fn(lambda record: run_pretraining._decode_record(record, features))
    return lambda params, mode, config: input_fn(params, mode, config).map(logged)


def logged(batch):
    attempt, taken = len(list(LOGS.iterdir())), []

    def log(numbers):
        taken.append(numbers.tolist())
        (LOGS / str(attempt)).write_text(json.dumps(taken))
        if KILLED_AT[attempt : attempt + 1] == [len(taken)]:
            os.kill(os.getpid(), signal.SIGKILL)

    with tf.control_dependencies([tf.py_func(log, [batch["input_ids"][:, 0]], [])]):
        return {key: tf.identity(value) for key, value in batch.items()}


if __name__ == "__main__":
    LOGS.mkdir(exist_ok=True)
    run_pretraining.input_fn_builder = input_fn_builder
    tf.app.run(run_pretraining.main)

"""An ordinary TPUEstimator script on ShardedLMDataset, with no guard: python chaos_job.py FOLDER MASTER STEPS

Its one hook logs each step, and waits at the steps for which chaos.py has a fault.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

from robust_tpu import ShardedLMDataset, Vocabulary

folder = Path(sys.argv[1])
master = sys.argv[2]
steps = int(sys.argv[3])
BATCH_SIZE = 4
NUM_STEPS = 5
SAVE_EVERY = 10
vocabulary = Vocabulary(str(folder / "vocab.txt"))


def model_fn(features, mode, params):
    embedding = tf.get_variable("embedding", [vocabulary.size, 8])
    softmax = tf.get_variable("softmax", [8, vocabulary.size])
    logits = tf.tensordot(tf.tanh(tf.gather(embedding, features["token_ids"])), softmax, 1)
    loss = tf.losses.sparse_softmax_cross_entropy(features["next_token_id"], logits)
    train_op = tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


class MeetFaults(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        step = run_context.session.run(tf.train.get_global_step())
        with open(folder / "steps", "a") as log:
            print(step, os.getpid(), time.time(), file=log)
        fault = folder / f"fault-{step}"
        if fault.exists():
            kind = fault.read_text()
            fault.rename(folder / "waiting")
            while (folder / "waiting").exists():
                time.sleep(0.01)
            if kind == "SIGSTOP":  # Woken to give its stacks, a job this fast would run on into the next fault.
                time.sleep(3600)
            if kind == "held GIL":
                lock = ctypes.create_string_buffer(64)
                native = ctypes.PyDLL(None)
                native.pthread_mutex_lock(lock)
                native.pthread_mutex_lock(lock)


data = ShardedLMDataset(str(folder / "shard-*"), vocabulary, shuffle_on_load=True, epochs=3, seed=1)
data.export_tfrecords(folder / "records", BATCH_SIZE, NUM_STEPS)
config = tf.estimator.tpu.RunConfig(
    master=master, model_dir=str(folder / "model"), save_checkpoints_steps=SAVE_EVERY, tf_random_seed=1
)
estimator = tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=BATCH_SIZE)
estimator.train(data.input_fn(NUM_STEPS, tfrecords=folder / "records"), hooks=[MeetFaults()], max_steps=steps)

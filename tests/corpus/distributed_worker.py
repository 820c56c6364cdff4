"""One worker of a MultiWorkerMirroredStrategy. Saves the global batches that the workers see together."""

import sys

import numpy as np
import tensorflow as tf

from robust_tpu import ShardedLMDataset, Vocabulary
from tests.records import samples

ROWS, STEPS, START_STEP = 16, 20, 40


def main(pattern, vocab_file, records, record_pattern, output):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    data = ShardedLMDataset(pattern, Vocabulary(vocab_file), shuffle_on_load=True, epochs=2)

    def per_worker(context):
        rows = context.get_per_replica_batch_size(ROWS)
        return data.as_tf_dataset(rows, STEPS, start_step=START_STEP, input_context=context)

    def parse(serialized):
        return {"next_token_id": samples.parse(serialized)["id"]}

    def records_per_worker(context):
        rows = context.get_per_replica_batch_size(ROWS)
        return samples.dataset(record_pattern).as_tf_dataset(rows, parse=parse, start_step=3, input_context=context)

    def gather(batch):
        def on_replica(ids):
            return tf.distribute.get_replica_context().all_gather(tf.cast(ids, tf.float64), axis=0)

        return strategy.run(on_replica, args=(batch["next_token_id"],))

    ways = {
        "per worker": strategy.distribute_datasets_from_function(per_worker),
        "whole": strategy.experimental_distribute_dataset(data.as_tf_dataset(ROWS, STEPS, start_step=START_STEP)),
        "exported": strategy.experimental_distribute_dataset(
            data.as_tf_dataset(ROWS, STEPS, start_step=START_STEP, tfrecords=records)
        ),
        "records per worker": strategy.distribute_datasets_from_function(records_per_worker),
        "records whole": strategy.experimental_distribute_dataset(
            samples.dataset(record_pattern).as_tf_dataset(ROWS, parse=parse, start_step=3)
        ),
    }
    seen = {}
    for way, batches in ways.items():
        traced = tf.function(gather)
        seen[way] = [traced(batch).numpy() for batch in batches]
    np.savez(output, **seen)


if __name__ == "__main__":
    main(*sys.argv[1:])

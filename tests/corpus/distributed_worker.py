"""One worker of a MultiWorkerMirroredStrategy. Saves the global batches that the workers see together."""

import sys

import numpy as np
import tensorflow as tf

from robust_tpu import ShardedLMDataset, Vocabulary

ROWS, STEPS, START_STEP = 16, 20, 40


def main(pattern, vocab_file, records, output):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    data = ShardedLMDataset(pattern, Vocabulary(vocab_file), shuffle_on_load=True, epochs=2)

    def per_worker(context):
        rows = context.get_per_replica_batch_size(ROWS)
        return data.as_tf_dataset(rows, STEPS, start_step=START_STEP, input_context=context)

    @tf.function
    def gather(batch):
        def on_replica(ids):
            return tf.distribute.get_replica_context().all_gather(tf.cast(ids, tf.int64), axis=0)

        return strategy.run(on_replica, args=(batch["next_token_id"],))

    ways = {
        "per worker": strategy.distribute_datasets_from_function(per_worker),
        "whole": strategy.experimental_distribute_dataset(data.as_tf_dataset(ROWS, STEPS, start_step=START_STEP)),
        "exported": strategy.experimental_distribute_dataset(
            data.as_tf_dataset(ROWS, STEPS, start_step=START_STEP, tfrecords=records)
        ),
    }
    np.savez(output, **{way: [gather(batch).numpy() for batch in batches] for way, batches in ways.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])

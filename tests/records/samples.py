"""TFRecord files whose records know their own number."""

import numpy as np
import tensorflow as tf

from robust_tpu import ShardedRecordDataset

FEATURES = {"id": tf.io.FixedLenFeature([], tf.int64)}


def example(number):
    record = tf.train.Example()
    record.features.feature["id"].int64_list.value.append(number)
    record.features.feature["text"].bytes_list.value.append(b"x" * (number % 7))
    return record.SerializeToString(deterministic=True)


def write(folder, sizes, kinds=("",), encode=example):
    """Shards of these sizes, compressed in these ways in turn. Returns their pattern."""
    folder.mkdir(parents=True, exist_ok=True)
    ends = np.cumsum([0, *sizes]).tolist()
    for shard, (start, end) in enumerate(zip(ends, ends[1:])):
        with tf.io.TFRecordWriter(str(folder / f"part-{shard:03}"), kinds[shard % len(kinds)]) as writer:
            for number in range(start, end):
                writer.write(encode(number))
    return str(folder / "part-*")


def parse(records):
    return tf.io.parse_example(records, FEATURES)


def dataset(pattern, **options):
    return ShardedRecordDataset(pattern, **{"epochs": 2, "shuffle_window": 64, "progress": "none", **options})


def ids(data, rows, **options):
    """The records' numbers, with a row for each batch."""
    return np.array([batch["id"] for batch in data.iter_batches(rows, parse=parse, **options)]).reshape(-1, rows)

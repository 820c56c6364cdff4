"""ShardedRecordDataset against a tuned `interleave` and `shuffle` pipeline. Run it on TensorFlow 2, on Linux.

Each measurement is made in a new process. The files are in the page cache. Exits 1 if a target is missed.
"""

import argparse
import glob
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from tests.support import loopback

from . import ratios

RECORDS, SHARDS, ROWS, PAYLOAD = 2_000_000, 64, 256, 800
PEERS = {"stock": -1, "serial": None}  # The `num_parallel_calls` of `interleave`; -1 is AUTOTUNE.
LATE = RECORDS // ROWS * 95 // 100


def mixing(batches, shard_size):
    """How well the records' numbers, with a row for each batch, are shuffled. Higher is better."""
    steps = np.full(batches.max() + 1, -1)
    steps[batches] = np.arange(len(batches))[:, None]
    gaps = np.abs(np.diff(steps))[(steps[1:] >= 0) & (steps[:-1] >= 0)]
    return {
        "shards in a batch": np.mean([len(np.unique(batch // shard_size)) for batch in batches]),
        "median steps between neighbours": np.median(gaps),
        "neighbours for each pair that shares a batch": 1 / np.mean(gaps == 0),
    }


def write(folder, records, kind):
    import tensorflow as tf

    example, random = tf.train.Example(), np.random.RandomState(0)
    number, payload = example.features.feature["id"].int64_list.value, example.features.feature["x"].bytes_list.value
    payloads = [random.randint(16, size=PAYLOAD, dtype=np.uint8).tobytes() for _ in range(1000)]
    os.mkdir(folder)
    for shard, numbers in enumerate(np.split(np.arange(records), SHARDS)):
        with tf.io.TFRecordWriter(f"{folder}/{shard:03}", tf.io.TFRecordOptions(kind, compression_level=1)) as writer:
            for one in numbers.tolist():
                number[:], payload[:] = [one], [payloads[one % 1000]]
                writer.write(example.SerializeToString())


def parser():
    import tensorflow as tf

    features = {"id": tf.io.FixedLenFeature([], tf.int64), "x": tf.io.FixedLenFeature([], tf.string)}
    return lambda records: tf.io.parse_example(records, features)


def scan_cost(root):
    """The CPU time of a scan of many small files, over that of reading them with tf.data."""
    import tensorflow as tf

    from robust_tpu import ShardedRecordDataset

    def cpu_seconds(read, pattern):
        read(f"{root}/small0/*")  # So that imports and tracing are not counted.
        began = time.process_time()
        read(pattern)
        return time.process_time() - began

    for folder in range(17):
        write(f"{root}/small{folder}", (92 + folder) * SHARDS, "")
    pattern = f"{root}/small*/*"
    ours = cpu_seconds(lambda files: ShardedRecordDataset(files, epochs=1, progress="none"), pattern)
    stock = cpu_seconds(lambda files: list(tf.data.TFRecordDataset(glob.glob(files)).batch(ROWS)), pattern)
    print(f"CPU for a small file: ours {ours / 16 / SHARDS * 1000:.2f} ms, tf.data {stock / 17 / SHARDS * 1000:.2f} ms")
    return (ours / 16) / (stock / 17)


def measure(reader, folder, start):
    import tensorflow as tf

    from robust_tpu import ShardedRecordDataset

    def stock():
        kind = "GZIP" if folder.endswith("gzip") else ""
        records = tf.data.Dataset.list_files(f"{folder}/*", seed=0).interleave(
            lambda path: tf.data.TFRecordDataset(path, kind), 16, num_parallel_calls=PEERS[reader]
        )
        batches = records.shuffle(10_000, seed=0).batch(ROWS, drop_remainder=True).skip(start)
        return batches.map(parser(), tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)

    def ours():
        data = ShardedRecordDataset(
            f"{folder}/*", epochs=1, shuffle="wide" if reader == "wide" else True, progress="none"
        )
        return data and reader != "scan" and data.as_tf_dataset(ROWS, parse=parser(), start_step=start)

    began = time.perf_counter()
    data = stock() if reader in PEERS else ours()
    batches = iter(data or [])
    numbers = [batch["id"].numpy() for batch in itertools.islice(batches, 1 if start else None)]
    figures = {"seconds": time.perf_counter() - began, "peak MiB": ratios.peak_mib()}
    return {**figures, **mixing(np.array(numbers), RECORDS // SHARDS)} if len(numbers) > 1 else figures


def in_child(reader, folder, start=0, rounds=1):
    command = [sys.executable, "-m", __spec__.name, "--child", reader, folder, str(start)]
    runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(rounds)]
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    print(f"{reader:7}{os.path.basename(folder):7}from step {start:<5}", {k: round(v, 2) for k, v in medians.items()})
    return medians


def targets(root, rounds):
    yield "the scan's CPU time for small files, ours / tf.data", scan_cost(root), "<=", 10
    for name, kind in (("plain", ""), ("gzip", "GZIP")):
        folder = f"{root}/{name}"
        write(folder, RECORDS, kind)
        in_child("scan", folder)
        stock, serial, ours, skipping, _, resuming = (
            in_child(reader, folder, start, rounds) for start in (0, LATE) for reader in (*PEERS, "ours")
        )
        yield f"{name}: an epoch, stock / ours", stock["seconds"] / ours["seconds"], ">=", 1
        yield f"{name}: an epoch, serial / ours", serial["seconds"] / ours["seconds"], ">=", 1
        yield f"{name}: resuming at 95%, skip / ours", skipping["seconds"] / resuming["seconds"], ">=", 10
    wide, plain = (in_child(reader, f"{root}/plain", 0, rounds) for reader in ("wide", "stock"))
    yield "plain: an epoch, stock / wide", plain["seconds"] / wide["seconds"], ">=", 1
    for name in list(ours)[2:]:
        yield f"{name}, ours / stock", ours[name] / stock[name], ">=", 1
    write(f"{root}/tenth", RECORDS // 10, "GZIP")
    in_child("scan", f"{root}/tenth")
    yield "peak memory, all / a tenth", ours["peak MiB"] / in_child("ours", f"{root}/tenth")["peak MiB"], "<=", 1.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="report the median of so many (default: 3)")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.confine()
    if args.child:
        print(json.dumps(measure(args.child[0], args.child[1], int(args.child[2]))))
        return 0
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(ROBUST_TPU_CACHE=f"{root}/cache", TF_CPP_MIN_LOG_LEVEL="3")
        return 0 if ratios.report(list(targets(root, args.rounds))) else 1


if __name__ == "__main__":
    sys.exit(main())

"""`robust-tpu prepare` against stock TFDS. Each time is that of a complete command, with its imports.

    python -m benchmarks.prepare                # About 10 minutes, 7 of them stock TFDS waiting for the bucket.
    python -m benchmarks.prepare --skip-stock   # Without that route.

One dataset goes into a loopback bucket at 30 ms a request, and eight small ones onto a disk. Needs the estimator stack,
which has TensorFlow's gs:// plugin.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

from tests.prepare.origin import Origin
from tests.support import loopback
from tests.support.bucket import Bucket

from . import prepare_movies, ratios

LATENCY, REPORT_EVERY = 0.03, 2.0
DATASETS = "benchmarks.prepare_datasets"
Result = namedtuple("Result", "seconds requests silence shards")


def serve(origin, name, reviews):
    archive = prepare_movies.make_archive(reviews)
    return name, origin.serve(f"{name}.tar.gz", archive), len(archive), hashlib.sha256(archive).hexdigest()


def command(route, data_dir, folder, names):
    if route.startswith("stock"):
        return ["-m", DATASETS, data_dir, f"{folder}/downloads" if "download_dir" in route else "", *names]
    flags = ["--module-import", DATASETS, "--data-dir", data_dir, "--report-every", str(REPORT_EVERY)]
    return ["-m", "robust_tpu", *route.split(), *names, *flags]


def measure(route, in_bucket, sources):
    with Bucket(LATENCY) as bucket, tempfile.TemporaryDirectory() as folder:
        data_dir = bucket.url("tfds") if in_bucket else f"{folder}/tfds"
        words = command(route, data_dir, folder, [name for name, *_ in sources])
        env = dict(bucket.tensorflow_env(), TMPDIR=folder, ROBUST_TPU_CACHE=f"{folder}/cache", PYTHONUNBUFFERED="1")
        env["BENCHMARK_DATASETS"] = json.dumps(sources)
        began = time.monotonic()
        with subprocess.Popen(
            [sys.executable, *words], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as run:
            chunks = [(time.monotonic(), chunk) for chunk in iter(lambda: os.read(run.stdout.fileno(), 65536), b"")]
        times = [began, *(at for at, _ in chunks), time.monotonic()]
        on_disk = {str(file): file.read_bytes() for file in Path(folder, "tfds").rglob("*.tfrecord-*")}
    if run.returncode:
        sys.exit(f"{route} failed:\n{b''.join(chunk for _, chunk in chunks).decode(errors='replace')[-4000:]}")
    files = {**bucket.objects, **on_disk}
    shards = {Path(name).name: examples(content) for name, content in files.items() if re.search("tfrecord-", name)}
    silence = max(later - earlier for earlier, later in zip(times, times[1:]))
    return Result(times[-1] - began, len(bucket.requests), silence, shards)


def examples(shard):
    """A shard's examples in order. They are parsed, since the order of their features on disk is arbitrary."""
    import tensorflow as tf

    with tempfile.NamedTemporaryFile() as file:
        file.write(shard)
        file.flush()
        return [
            tf.train.Example.FromString(record) for record in tf.data.TFRecordDataset(file.name).as_numpy_iterator()
        ]


def compare(routes, in_bucket, sources, runs):
    """Run the routes in turn, and return each one's run of median time."""
    rounds = [[measure(route, in_bucket, sources) for route in routes] for _ in range(runs)]
    results = [sorted(own, key=lambda result: result.seconds)[runs // 2] for own in zip(*rounds)]
    for route, result in zip(routes, results):
        print(
            f"{'bucket' if in_bucket else 'disk':6} {route:26} {result.seconds:6.1f} s {result.requests:6,} requests, "
            f"longest silence {result.silence:5.1f} s",
            flush=True,
        )
    if not results[0].shards or any(result.shards != results[0].shards for result in results):
        sys.exit("The routes gave different examples.")
    return results


def main(skip_stock, runs):
    with Origin() as origin:
        movies, small = [serve(origin, "movies", 2000)], [serve(origin, f"small{n}", 100 + n) for n in range(8)]
        on_disk, ours_on_disk, _ = compare(["stock", "prepare", "prepare --jobs 2"], False, small, runs)
        by_hand, ours = compare(["stock, local download_dir", "prepare"], True, movies, runs)
        targets = [
            ("Eight on a disk: our time / stock's", ours_on_disk.seconds / on_disk.seconds, "<=", 1),
            ("Bucket: our time / stock's with a local download_dir", ours.seconds / by_hand.seconds, "<=", 1.3),
            ("Bucket: our requests", ours.requests, "<=", 100),
        ]
        if not skip_stock:
            (stock,) = compare(["stock"], True, movies, 1)
            targets.append(("Bucket: stock's time / ours", stock.seconds / ours.seconds, ">=", 30))
    return ratios.report(targets)


if __name__ == "__main__":
    loopback.confine()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip-stock", action="store_true", help="leave out stock TFDS into the bucket")
    parser.add_argument("--runs", type=int, default=3, help="runs of each quick route (default: 3)")
    args = parser.parse_args()
    sys.exit(not main(args.skip_stock, args.runs))

"""prepare_tfds against stock TFDS, on `movie_rationales`, into a loopback bucket at 30 ms a request and onto disk.

    python -m benchmarks.prepare                # About 10 minutes, 7 of them stock TFDS waiting for the bucket.
    python -m benchmarks.prepare --skip-stock   # Without that route, and so without the speed target.

Needs the estimator stack, which has TensorFlow's gs:// plugin. Each route runs in a new process that has imported
TensorFlow and TFDS before the clock starts, so only prepare_tfds pays for a start-up: that of its build process.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import namedtuple

from tests.support import loopback
from tests.support.bucket import Bucket

from . import prepare_movies

LATENCY = 0.03
REPORT_EVERY = 2.0
Result = namedtuple("Result", "seconds start_up requests silence output digest")


def build(route, data_dir, *source):
    """One route, in its own process. Prints its times and a digest of the examples."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    import robust_tpu

    movies, events = prepare_movies.builder_class(*source), []
    if route != "prepare_tfds":
        prepare_movies.allow_folder_renames()
        tf.io.gfile.makedirs(f"{data_dir}/{movies.name}")  # TFDS 4.9.7 cannot start without it.
    began = time.time()
    if route == "prepare_tfds":
        robust_tpu.prepare_tfds(movies, data_dir=data_dir, report_every=REPORT_EVERY, on_progress=events.append)
    else:
        download_dir = tempfile.mkdtemp() if route == "local download_dir" else None
        movies(data_dir=data_dir).download_and_prepare(download_dir=download_dir)
    ended, digest = time.time(), hashlib.sha256()
    for split, examples in sorted(tfds.load(movies.name, data_dir=data_dir, download=False).items()):
        for example in tfds.as_numpy(examples):
            digest.update(repr((str(split), example["review"], example["label"], list(example["evidences"]))).encode())
    starts = [event.elapsed for event in events if event.phase == "start" and event.finished]
    start_up = starts[-1] if starts else 0.0  # The last is that of the build process.
    print("\n" + json.dumps([began, ended, start_up, digest.hexdigest()]))


def measure(route, in_bucket, source):
    with Bucket(LATENCY) as bucket, tempfile.TemporaryDirectory() as folder:
        data_dir = bucket.url("tfds") if in_bucket else f"{folder}/tfds"
        env = dict(bucket.tensorflow_env(), TMPDIR=folder, ROBUST_TPU_CACHE=f"{folder}/cache", PYTHONUNBUFFERED="1")
        command = [sys.executable, "-m", __spec__.name, "--build", route, data_dir, *map(str, source)]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            chunks = [(time.time(), chunk) for chunk in iter(lambda: os.read(process.stdout.fileno(), 65536), b"")]
    output = b"".join(chunk for _, chunk in chunks).decode(errors="replace")
    if process.returncode:
        sys.exit(f"{route} failed:\n{output[-4000:]}")
    began, ended, start_up, digest = json.loads(output.splitlines()[-1])
    times = [began, *(at for at, _ in chunks if began < at < ended), ended]
    silence = max(later - earlier for earlier, later in zip(times, times[1:]))
    requests = sum(began <= request.time <= ended for request in bucket.requests)
    printed = sum(len(chunk) for at, chunk in chunks if began < at < ended)
    return Result(ended - began, start_up, requests, silence, printed, digest)


def report(route, in_bucket, source, runs):
    """Print and return the run of median time."""
    result = sorted(measure(route, in_bucket, source) for _ in range(runs))[runs // 2]
    print(
        f"{'bucket' if in_bucket else 'disk':6} {route:18} {result.seconds:6.1f} s (start-up {result.start_up:.1f} s) "
        f"{result.requests:6,} requests, longest silence {result.silence:5.1f} s, {result.output:9,} bytes of output",
        flush=True,
    )
    return result


def compare(skip_stock, runs):
    with prepare_movies.served() as source:
        stock = None if skip_stock else report("stock", True, source, 1)
        by_hand = report("local download_dir", True, source, runs)
        ours = report("prepare_tfds", True, source, runs)
        stock_disk = report("stock", False, source, runs)
        ours_disk = report("prepare_tfds", False, source, runs)
    overhead = (ours_disk.seconds - ours_disk.start_up) / stock_disk.seconds - 1
    digests = {result.digest for result in (stock, by_hand, ours, stock_disk, ours_disk) if result}
    targets = {
        "the same examples by every route": len(digests) == 1,
        f"{ours.requests} requests (target: under 100)": ours.requests < 100,
        f"{ours.silence:.1f} s of silence (target: at most {REPORT_EVERY} s)": ours.silence <= REPORT_EVERY,
        f"{overhead:+.0%} on disk, start-up aside (target: under +10%)": overhead < 0.1,
    }
    if stock:
        speed = stock.seconds / ours.seconds
        targets[f"{speed:.0f} times stock's speed (target: at least 30)"] = speed >= 30
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return all(targets.values())


if __name__ == "__main__":
    loopback.confine()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip-stock", action="store_true", help="leave out stock TFDS into the bucket")
    parser.add_argument("--runs", type=int, default=3, help="runs of each quick route (default: 3)")
    parser.add_argument("--build", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.exit(build(*args.build) if args.build else not compare(args.skip_stock, args.runs))

"""One host of 16 that streams its share from the Cloud Storage emulator, with 30 ms for each request.

The host is a new process each time, and shares the cores with the emulator. Both it and the plain download are timed
from before their first request. Exits 1 if a target is missed.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.pool import ThreadPool

import numpy as np

from robust_tpu import ShardedLMDataset, Tokenizer
from tests.support import loopback
from tests.support.bucket import Bucket

from . import ratios

HOSTS, ROWS, LENGTH, LATENCY, LIMIT = 16, 32, 2048, 0.03, 256 << 20
FILES, DOCUMENTS, ID_BYTES = 320, 2500, 2
RANGE_BYTES, THREADS = 4 << 20, 16  # Of the plain download.
IDS = np.random.RandomState(0).randint(1, 32_000, 1 << 20, np.int32)


class CountingBucket(Bucket):
    sent = 0

    def __init__(self):
        super().__init__()
        self._describe = functools.lru_cache(maxsize=None)(self._describe)  # A listing would hash every object.

    def _read(self, name, call):
        reply = super()._read(name, call)
        self.sent += len(reply.body)
        return reply


def corpus(url, **options):
    """A document is a number, which stands for 1,000 ids on average of a vocabulary of 32,000."""
    tokenizer = Tokenizer(lambda text: IDS[int(text) :][: 1 + int(text) % 1999], eos=0, name="slices")
    tokenizer._backend.size = 32_000
    options = {"epochs": 1, "shuffle_on_load": True, "cache_limit": LIMIT, "progress": "none", **options}
    return ShardedLMDataset(f"{url}/text/*", tokenizer, index_dir=f"{url}/index", **options)


def stream(url):
    began = time.perf_counter()
    data = corpus(url, host_index=5, host_count=HOSTS)
    batches = data.iter_batches(ROWS, LENGTH)
    next(batches)
    first = time.perf_counter() - began
    tokens = (1 + sum(1 for _ in batches)) * ROWS * LENGTH
    return {"first batch": first, "seconds": time.perf_counter() - began, "share": tokens * ID_BYTES}


def download(url):
    """A sixteenth of the ids, in large ranges on many threads."""
    import fsspec

    began = time.perf_counter()
    fs = fsspec.filesystem("gs")
    listing = fs.ls(f"{url}/index/corpus-v1", detail=True)
    sizes = {info["name"]: info["size"] for info in listing if info["name"].endswith(".ids")}
    mine = sorted(sizes)[::HOSTS]
    ranges = [(name, at, at + RANGE_BYTES) for name in mine for at in range(0, sizes[name], RANGE_BYTES)]
    with ThreadPool(THREADS) as pool:
        share = sum(pool.starmap(lambda name, start, end: len(fs.cat_file(name, start=start, end=end)), ranges))
    return {"seconds": time.perf_counter() - began, "share": share}


def in_child(bucket, job, folder, rounds):
    runs = []
    for _ in range(rounds):
        bucket.sent, bucket.requests = 0, []
        command = [sys.executable, "-m", __spec__.name, "--child", job, bucket.url(folder)]
        runs.append({**json.loads(subprocess.check_output(command)), "read": bucket.sent})
        runs[-1]["requests"] = len(bucket.requests)
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    print(f"{job:9}{folder:6}", {name: round(value, 2) for name, value in medians.items()})
    return medians


def targets(bucket, rounds):
    random = np.random.RandomState(1)
    for folder, files in (("tenth", FILES // 10), ("all", FILES)):
        for number in range(files):
            documents = random.randint(len(IDS) - 2000, size=DOCUMENTS)
            bucket.objects[f"{folder}/text/{number:03}"] = "\n".join(map(str, documents)).encode()
        print(f"{folder}: {corpus(bucket.url(folder)).num_tokens:,} tokens")
    bucket.latency = LATENCY
    tenth, ours = (in_child(bucket, "stream", folder, rounds) for folder in ("tenth", "all"))
    plain = in_child(bucket, "download", "all", rounds)
    rate = ours["share"] / ours["seconds"] / (plain["share"] / plain["seconds"])
    yield "bytes read / its share", ours["read"] / ours["share"], "<=", 1.5
    yield "rate, streaming / downloading", rate, ">=", 0.25
    yield "time to the first batch, all / a tenth", ours["first batch"] / tenth["first batch"], "<=", 1.5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="report the median of so many (default: 5)")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.confine()
    if args.child:
        import gcsfs  # noqa: F401 - before the clock starts

        figures = {"stream": stream, "download": download}[args.child[0]](args.child[1])
        print(json.dumps({**figures, "peak MiB": ratios.peak_mib()}))
        return 0
    with CountingBucket() as bucket, tempfile.TemporaryDirectory() as cache:
        os.environ.update(bucket.gcsfs_env(), ROBUST_TPU_CACHE=cache)
        return 0 if ratios.report(list(targets(bucket, args.rounds))) else 1


if __name__ == "__main__":
    sys.exit(main())

"""A Mixture against its sources, read one after another for the same numbers of rows. Run it on TensorFlow 2.

The files are in the page cache. Exits 1 if a target is missed.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time

from robust_tpu import Mixture, ShardedLMDataset, ShardedRecordDataset, Tokenizer
from tests.support import loopback

from . import ratios, records
from .streaming import IDS

WEIGHTS = [5, 3, 2]
TEXT_STEPS, RECORD_STEPS = 3000, 4000


def text_sources(root):
    tokenizer = Tokenizer(lambda text: IDS[int(text) :][: 1 + int(text) % 1999], eos=0, name="slices")
    tokenizer._backend.size = 32_000
    for number in range(len(WEIGHTS)):
        with open(f"{root}/{number}.txt", "w") as file:
            file.writelines(f"{start}\n" for start in range(number, 1_000_000, 25))
        yield ShardedLMDataset(file.name, tokenizer, shuffle_on_load=True, epochs=9, progress="none")


def record_sources(root):
    for number in range(len(WEIGHTS)):
        records.write(f"{root}/{number}", 256_000, "")
        yield ShardedRecordDataset(f"{root}/{number}/*", epochs=9, progress="none")


def seconds(batches_of, data, steps):
    """From the first batch on, so that TensorFlow's tracing is not counted."""
    batches = itertools.islice(batches_of(data), steps)
    next(batches)
    began = time.perf_counter()
    assert sum(1 for _ in batches) == steps - 1
    return time.perf_counter() - began


def speed(sources, steps, batches_of, rounds):
    results = []
    for _ in range(rounds):
        alone = sum(seconds(batches_of, one, steps * weight // sum(WEIGHTS)) for one, weight in zip(sources, WEIGHTS))
        mixed = seconds(batches_of, Mixture(sources, WEIGHTS, steps=steps, progress="none"), steps)
        print(f"sources {alone:.2f} s, mixture {mixed:.2f} s")
        results.append(alone / mixed)
    return statistics.median(results)


def targets(root, rounds):
    texts = list(text_sources(root))
    for rows, length in ((32, 2048), (8, 128)):
        steps = TEXT_STEPS if rows > 8 else 20 * TEXT_STEPS
        ratio = speed(texts, steps, lambda data, shape=(rows, length): data.iter_batches(*shape), rounds)
        yield f"text, {rows} x {length}: speed, mixture / sources", ratio, ">=", 0.8
    sources = list(record_sources(root))
    ratio = speed(sources, RECORD_STEPS, lambda data: data.iter_batches(records.ROWS, parse=records.parser()), rounds)
    yield "records: speed, mixture / sources", ratio, ">=", 0.8


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="report the median of so many (default: 7)")
    args = parser.parse_args()
    loopback.confine()
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(ROBUST_TPU_CACHE=f"{root}/cache", TF_CPP_MIN_LOG_LEVEL="3")
        return 0 if ratios.report(list(targets(root, args.rounds))) else 1


if __name__ == "__main__":
    sys.exit(main())

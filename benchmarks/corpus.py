"""ShardedLMDataset against bilm's LMDataset and a tf.data text pipeline. Run it on the estimator stack, on Linux.

Every measurement is one epoch in a new process with an empty index cache. The clock starts after the imports, so it
covers loading the vocabulary and scanning the corpus. Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterator

from tests.support import loopback

from . import ratios

ROWS, STEPS, CHARACTERS = 384, 20, 50
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
RUNS = {  # The name of each row: its reader and its corpus.
    "bilm": ("bilm", "one"),
    "tf.data": ("tf.data", "one"),
    "robust_tpu": ("robust_tpu", "one"),
    "robust_tpu, 10x in 1 file": ("robust_tpu", "big"),
    "robust_tpu, 10x in 100 files": ("robust_tpu", "many"),
    "tf.data, word ids only": ("tf.data words", "one"),
    "robust_tpu, word ids only": ("robust_tpu words", "one"),
    "robust_tpu, Cyrillic": ("robust_tpu", "cyrillic/one"),
    "robust_tpu, Devanagari": ("robust_tpu", "devanagari/one"),
}

Reader = Callable[[str, str], Iterator[Any]]
Figures = Dict[str, float]


def robust_tpu_reader(characters: bool = True) -> Reader:
    from robust_tpu import ShardedLMDataset, UnicodeCharsVocabulary, Vocabulary

    def read(pattern: str, vocab_file: str) -> Iterator[Any]:
        vocab = UnicodeCharsVocabulary(vocab_file, CHARACTERS) if characters else Vocabulary(vocab_file)
        data = ShardedLMDataset(pattern, vocab, shuffle_on_load=True, epochs=1, progress="none")
        return data.iter_batches(ROWS, STEPS)

    return read


def bilm_reader() -> Reader:
    # Importing the package would load TensorFlow, and count its memory against bilm.
    bilm = runpy.run_path(str(Path(importlib.util.find_spec("bilm").origin).with_name("data.py")))

    def read(pattern: str, vocab_file: str) -> Iterator[Any]:
        vocab = bilm["UnicodeCharsVocabulary"](vocab_file, CHARACTERS)
        data = bilm["LMDataset"](pattern, vocab, shuffle_on_load=True)
        # Stop before it loads the shard again, as the other readers make one pass too.
        tokens = sum(len(ids) - 1 for ids, _ in data._ids)
        return itertools.islice(data.iter_batches(ROWS, STEPS), tokens // (ROWS * STEPS) - 2)

    return read


def tf_data_reader(characters: bool = True) -> Reader:
    """It has less to do than the others: no targets, and rows that do not continue in the next batch."""
    import tensorflow as tf

    def spell(words: Any) -> Any:
        room = CHARACTERS - 2
        lengths = tf.minimum(tf.strings.length(words), room)
        letters = tf.cast(tf.io.decode_raw(words, tf.uint8, fixed_length=room), tf.int32)
        frames = [[258] + [0] * length + [259] + [260] * (room - length) for length in range(room + 1)]
        return tf.gather(frames, lengths) + tf.pad(letters, [[0, 0], [1, 1]])

    def read(pattern: str, vocab_file: str) -> Iterator[Any]:
        index = tf.lookup.TextFileIndex
        entries = tf.lookup.TextFileInitializer(vocab_file, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER)
        table = tf.lookup.StaticHashTable(entries, 2)

        def encode(words: Any) -> Any:
            ids = tf.reshape(table.lookup(words), [ROWS, STEPS])
            return (ids, tf.reshape(spell(words), [ROWS, STEPS, CHARACTERS])) if characters else ids

        lines = tf.data.TextLineDataset(tf.io.gfile.glob(pattern)).shuffle(10_000).batch(1024)
        words = lines.map(lambda some: tf.strings.split(some + " </S>").values, tf.data.AUTOTUNE)
        batches = words.rebatch(ROWS * STEPS, drop_remainder=True).map(encode, tf.data.AUTOTUNE)
        return iter(batches.prefetch(tf.data.AUTOTUNE))

    return read


READERS = {
    "bilm": bilm_reader,
    "robust_tpu": robust_tpu_reader,
    "robust_tpu words": lambda: robust_tpu_reader(characters=False),
    "tf.data": tf_data_reader,
    "tf.data words": lambda: tf_data_reader(characters=False),
}


def measure(reader: str, folder: Path, corpus: str, clock: Callable[[], float]) -> Figures:
    read = READERS[reader]()
    start = clock()
    times = [clock() for _ in read(str(folder / corpus / "*"), str((folder / corpus).with_name("vocab.txt")))]
    return {
        "tokens/s": len(times) * ROWS * STEPS / (times[-1] - start),
        "first batch": times[0] - start,
        "longest wait": max(later - earlier for earlier, later in zip(times, times[1:])),
        "peak": ratios.peak_mib(),
    }


def measure_in_child(reader: str, folder: Path, corpus: str, clock: str) -> Figures:
    command = [sys.executable, "-m", __spec__.name, "--clock", clock, "--child", reader, str(folder), corpus]
    with tempfile.TemporaryDirectory() as cache:
        env = dict(os.environ, ROBUST_TPU_CACHE=cache, TF_CPP_MIN_LOG_LEVEL="3", PYTHONUTF8="1")
        return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def targets(results: dict[str, Figures]) -> Iterator[tuple[str, float, str, float]]:
    bilm, tf_data, ours, big, many, *_, cyrillic, devanagari = (results[name] for name in RUNS)
    bilms_batch = ROWS * STEPS / bilm["tokens/s"]
    yield "tokens/s, ours / bilm", ours["tokens/s"] / bilm["tokens/s"], ">=", 15
    yield "tokens/s, ours / tf.data", ours["tokens/s"] / tf_data["tokens/s"], ">=", 1
    yield "first batch, bilm / ours", bilm["first batch"] / ours["first batch"], ">=", 15
    yield "longest wait in 100 files / bilm's mean batch", many["longest wait"] / bilms_batch, "<=", 1
    yield "peak memory, ours / bilm", ours["peak"] / bilm["peak"], "<=", 0.2
    yield "peak memory, 10x in 1 file / 1x", big["peak"] / ours["peak"], "<=", 1.1
    yield "peak memory, 10x in 100 files / 1x", many["peak"] / ours["peak"], "<=", 1.1
    yield "tokens/s, Cyrillic / English", cyrillic["tokens/s"] / ours["tokens/s"], ">=", 0.5
    yield "tokens/s, Devanagari / English", devanagari["tokens/s"] / ours["tokens/s"], ">=", 0.5


def report(results: dict[str, Figures]) -> bool:
    print(f"{'':30}{'M tokens/s':>12}{'first batch':>14}{'longest wait':>15}{'peak memory':>14}")
    for name, row in results.items():
        times = f"{row['first batch']:12.2f} s{row['longest wait'] * 1000:12.0f} ms"
        print(f"{name:30}{row['tokens/s'] / 1e6:12.2f}{times}{row['peak']:10.0f} MiB")
    print()
    return ratios.report(targets(results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="report the median of so many (default: 3)")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine (default: wall)")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.confine()
    if args.child:
        reader, folder, corpus = args.child
        print(json.dumps(measure(reader, Path(folder), corpus, CLOCKS[args.clock])))
        return 0

    from . import corpus_data

    with tempfile.TemporaryDirectory() as folder:
        corpus_data.write(Path(folder))
        rounds = [
            {
                name: measure_in_child(reader, Path(folder), corpus, args.clock)
                for name, (reader, corpus) in RUNS.items()
            }
            for _ in range(args.rounds)
        ]
    medians = {
        name: {figure: statistics.median(one[name][figure] for one in rounds) for figure in figures}
        for name, figures in rounds[0].items()
    }
    return 0 if report(medians) else 1


if __name__ == "__main__":
    sys.exit(main())

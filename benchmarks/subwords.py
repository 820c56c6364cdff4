"""ShardedLMDataset with a Tokenizer, against tokenizing in a pipeline and against the tokenizer's library alone.

The pipeline is grain's on the current stack, and tf.data's with SentencePiece on the estimator stack. Each measurement
is made in a new process, and begins after the imports. Exits 1 if a target is missed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sentencepiece
import tokenizers

from robust_tpu import ShardedLMDataset, Tokenizer
from tests.support import loopback

from . import corpus_data, ratios

DOCUMENTS, FILES, PIECES, AT_ONCE, ROWS, LENGTH = 30_000, 16, 16_000, 1000, 256, 1024
HAS_GRAIN = importlib.util.find_spec("grain") and not importlib.util.find_spec("tensorflow_text")


def write(folder):
    texts = corpus_data.documents(DOCUMENTS)
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    (folder / "one.jsonl").write_text("".join(lines))
    for number in range(FILES):
        (folder / f"many-{number}.jsonl").write_text("".join(lines[number::FILES]))
    sample = "".join(texts[:1500]).splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sample), model_prefix=folder / "sp", vocab_size=PIECES, minloglevel=2
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "sp.model"))
    vocabulary = [(model.id_to_piece(number), model.get_score(number)) for number in range(PIECES)]
    description = {
        "version": "1.0",
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocabulary},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))


def batch_encoder(model):
    """The library's fastest way from some texts to their ids, on all cores."""
    if model.suffix == ".model":
        processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
        return getattr(processor, "encode_as_numpy", processor.encode)
    tokenizer = tokenizers.Tokenizer.from_file(str(model))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return lambda texts: [encoding.ids for encoding in encode(texts, add_special_tokens=False)]


def texts_in(folder):
    return [json.loads(line)["text"] for line in (folder / "one.jsonl").read_text().splitlines()]


def library(model):
    texts, encode = texts_in(model.parent), batch_encoder(model)
    return lambda: sum(sum(map(len, encode(texts[at : at + AT_ONCE]))) for at in range(0, DOCUMENTS, AT_ONCE))


def pipeline(model):
    """It has less to do than we have: its texts are in memory, and it does not pack the ids into rows."""
    texts = texts_in(model.parent)
    if HAS_GRAIN:
        import grain

        groups = grain.MapDataset.source(texts).shuffle(seed=0).batch(AT_ONCE, batch_fn=list).map(batch_encoder(model))
        return lambda: sum(sum(map(len, ids)) for ids in groups.to_iter_dataset(grain.ReadOptions(2, 2)))
    import tensorflow as tf
    import tensorflow_text

    tokenize = tensorflow_text.SentencepieceTokenizer(model.read_bytes()).tokenize
    groups = tf.data.Dataset.from_tensor_slices(texts).shuffle(10_000).batch(100)
    groups = groups.map(lambda some: tokenize(some).values, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return lambda: sum(len(ids) for ids in groups)


def opened(model, files="many-*"):
    return ShardedLMDataset(model.parent / files, Tokenizer(model), shuffle_on_load=True, epochs=1, progress="none")


def cached(model):
    opened(model)
    return lambda: sum(batch["token_ids"].size for batch in opened(model).iter_batches(ROWS, LENGTH))


WAYS = {  # Each prepares, and returns the work to be timed, which returns its count of tokens.
    "the library alone": library,
    f"first scan, {FILES} files": lambda model: lambda: opened(model).num_tokens,
    "first scan, 1 file": lambda model: lambda: opened(model, "one.jsonl").num_tokens,
    "pipeline": pipeline,
    "cached batches": cached,
}


def measure_in_child(way, model):
    with tempfile.TemporaryDirectory() as cache:
        env = dict(os.environ, ROBUST_TPU_CACHE=cache, TF_CPP_MIN_LOG_LEVEL="3")
        return float(subprocess.check_output([sys.executable, "-m", __spec__.name, "--child", way, model], env=env))


def targets(model, rounds):
    ways = [way for way in WAYS if way != "pipeline" or HAS_GRAIN or model.suffix == ".model"]
    runs = [[measure_in_child(way, model) for way in ways] for _ in range(rounds)]
    speeds = dict(zip(ways, map(statistics.median, zip(*runs))))
    for way, speed in speeds.items():
        print(f"{model.name:16}{way:24}{speed / 1e6:8.2f} M tokens/s", flush=True)
        if way.startswith("first scan"):
            yield f"{model.name}: {way}, time / the library's", speeds["the library alone"] / speed, "<=", 1.3
    if "pipeline" in speeds:
        yield f"{model.name}: cached batches / pipeline", speeds["cached batches"] / speeds["pipeline"], ">=", 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="report the median of so many (default: 3)")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.confine()
    if args.child:
        work, began = WAYS[args.child[0]](Path(args.child[1])), time.perf_counter()
        print(work() / (time.perf_counter() - began))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        found = [one for name in ("sp.model", "tokenizer.json") for one in targets(Path(folder, name), args.rounds)]
    return 0 if ratios.report(found) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Records and subwords keep their order, their fingerprints and their indexes: resumed jobs depend on them."""

import hashlib
import json
import os
import shutil
import zlib

import numpy as np
import pytest

import robust_tpu

from .releases import SECOND

WRITTEN_AT = 1_700_000_000  # An index in `index_dir` is for a file's size and time, and git keeps no times.
# The files, the rows of a host, and the options. The number of files decides at how many places an epoch is read.
RECORDS = {
    "two hosts": ("few-*", 2, {"epochs": 3, "seed": 5, "host_count": 2, "shuffle_window": 16}),
    "padded": ("many-0[01]?", 16, {"epochs": 2, "seed": 2**40, "pad_last_batch": True}),
    "70 files": ("many-0[0-6]?", 2, {"epochs": 2, "host_index": 5, "host_count": 17}),
    "260 files": ("many-*", 1, {"epochs": 2, "host_index": 37, "host_count": 64}),
    "long file": ("long", 64, {"epochs": 1, "shuffle_window": 64}),
}
SUBWORDS = {
    "function": {"epochs": 3, "seed": 5, "host_count": 2, "shuffle_on_load": True},
    "sentencepiece": {"epochs": 4, "seed": 2**40, "pad_last_batch": True, "segments": True},
    "tokenizers": {"epochs": 2, "host_count": 3, "shuffle_on_load": True, "bidirectional": True},
}


def write_records(folder):
    """Add the files that are too long or too many to store. A record is its number."""
    import tensorflow as tf

    files = {f"many-{file:03}": range(10 * file, 10 * file + 1 + file % 4) for file in range(260)}
    for name, numbers in {**files, "long": range(1100)}.items():
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for number in numbers:
                writer.write(b"%d" % number)


def set_times(folder):
    for file in folder.iterdir():
        os.utime(file, (WRITTEN_AT, WRITTEN_AT))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """A folder with `data`, and the `index` of some of it."""
    folder = SECOND.copy("records", tmp_path_factory.mktemp("released") / "records")
    write_records(folder / "data")
    set_times(folder / "data")
    return folder


@pytest.fixture
def subwords(tmp_path):
    folder = SECOND.copy("subwords", tmp_path / "subwords")
    set_times(folder / "data")
    return folder


def record_hosts(folder, case, **more):
    """The dataset of each host, or of the one that the case names."""
    pattern, _, options = RECORDS[case]
    hosts = [options["host_index"]] if "host_index" in options else range(options.get("host_count", 1))
    return [
        robust_tpu.ShardedRecordDataset(folder / "data" / pattern, **{**options, "host_index": host}, **more)
        for host in hosts
    ]


def record_batches(data, case, **resume):
    """Each batch as a line of numbers, with "-" for padding."""
    lines = []
    for batch in data.iter_batches(RECORDS[case][1], **resume):
        rows, weights = batch if isinstance(batch, tuple) else (batch, np.ones(len(batch)))
        lines.append(" ".join(row.decode() if weight else "-" for row, weight in zip(rows, weights)))
    return lines


def tokenizer(folder, case):
    if case == "function":
        return robust_tpu.Tokenizer(lambda text: list(text.encode()), eos=70_000, name="bytes")
    if case == "sentencepiece":
        return robust_tpu.Tokenizer(folder / "sp.model")
    return robust_tpu.Tokenizer(folder / "tokenizer.json", add_special_tokens=True)


def subword_hosts(folder, case, **more):
    vocab, options = tokenizer(folder, case), SUBWORDS[case]
    return [
        robust_tpu.ShardedLMDataset(folder / "data/*", vocab, host_index=host, **options, **more)
        for host in range(options.get("host_count", 1))
    ]


def subword_batches(data, keys, **resume):
    """A checksum of each batch's arrays."""
    batches = data.iter_batches(2, 48, **resume)
    return [f"{zlib.crc32(json.dumps([batch[key].tolist() for key in keys]).encode()):08x}" for batch in batches]


def files_in(folder):
    """A scan would add an index, or replace one."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def put_in_cache(samples, file, *key):
    """A host's own cache goes by a file's path and inode, so file the sample as the release would have done here."""
    cache = samples.parents[1] / "own-cache"
    (index,) = samples.glob("*.index")
    _, header, body = index.read_bytes().split(b"\n", 2)
    stat = file.stat()
    header = {**json.loads(header), "stamp": f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"}
    content = json.dumps(header).encode() + b"\n" + body
    name = hashlib.sha256(json.dumps([str(file), *key]).encode()).hexdigest()[:32]
    (cache / samples.name).mkdir(parents=True)
    for sample in samples.iterdir():
        shutil.copy(sample, cache / samples.name / f"{name}{sample.suffix}")
    (cache / samples.name / f"{name}.index").write_bytes(b"%d\n" % zlib.crc32(content) + content)
    return cache


@pytest.mark.parametrize("case", ["two hosts", "padded", "70 files", "260 files"])
def test_records_keep_their_order_and_fingerprint(records, case):
    old = SECOND.json("records/order.json")[case]
    hosts = record_hosts(records, case, index_dir=records / "new-index")  # The cases share their scans.
    assert [record_batches(data, case, fingerprint=old["fingerprint"]) for data in hosts] == old["hosts"]
    assert json.loads(hosts[0].fingerprint(RECORDS[case][1])) == json.loads(old["fingerprint"])


@pytest.mark.parametrize(("case", "step"), [("two hosts", 13), ("long file", 2)])
def test_records_resume_from_a_released_index_dir(records, case, step):
    old, before = SECOND.json("records/order.json")[case], files_in(records / "index")
    data = record_hosts(records, case, index_dir=records / "index")[-1]
    assert record_batches(data, case, start_step=step, fingerprint=old["fingerprint"]) == old["hosts"][-1][step:]
    assert files_in(records / "index") == before


def test_records_are_not_scanned_again_with_a_released_cache(records, monkeypatch):
    cache = put_in_cache(records / "cache/records-v1", records / "data/long")
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(cache))
    old, before = SECOND.json("records/order.json")["long file"], files_in(cache)
    (data,) = record_hosts(records, "long file")
    assert json.loads(data.fingerprint(64)) == json.loads(old["fingerprint"])
    assert files_in(cache) == before


@pytest.mark.parametrize("case", SUBWORDS)
def test_subwords_keep_their_order_and_fingerprint(subwords, case):
    old, hosts = SECOND.json("subwords/order.json")[case], subword_hosts(subwords, case)
    assert next(hosts[0].iter_batches(2, 48))["token_ids"][0].tolist() == old["first row"]
    assert [subword_batches(data, old["keys"], fingerprint=old["fingerprint"]) for data in hosts] == old["hosts"]
    assert json.loads(hosts[0].fingerprint(2, 48)) == json.loads(old["fingerprint"])


@pytest.mark.parametrize("case", SUBWORDS)
def test_subwords_resume_from_a_released_index_dir(subwords, case):
    old, before = SECOND.json("subwords/order.json")[case], files_in(subwords / "index")
    data = subword_hosts(subwords, case, index_dir=subwords / "index")[-1]
    assert subword_batches(data, old["keys"], start_step=9, fingerprint=old["fingerprint"]) == old["hosts"][-1][9:]
    assert files_in(subwords / "index") == before


def test_subwords_are_not_tokenized_again_with_a_released_cache(subwords, monkeypatch):
    file = subwords / "data/shard-1.jsonl"
    cache = put_in_cache(subwords / "cache/corpus-v1", file, None, "text", "named bytes")
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(cache))
    unused = robust_tpu.Tokenizer(lambda text: [0], eos=70_000, name="bytes")
    documents = [ids.tolist() for ids, _ in robust_tpu.ShardedLMDataset(file, unused, test=True).get_sentence()]
    assert documents == [[*line["text"].encode(), 70_000] for line in SECOND.lines("subwords/data/shard-1.jsonl")]

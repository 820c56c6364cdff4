"""The scan, its cache, and `robust-tpu check --records`."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from robust_tpu import CorpusError
from robust_tpu.cli import main
from robust_tpu.datafiles import tfrecord
from tests.support.bucket import Bucket
from tests.support.processes import python

from .samples import dataset, example, ids, write


def offset_of(number):
    return sum(len(example(earlier)) + 16 for earlier in range(number))


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


FAULTS = {
    "empty": ("", lambda content: b"", "it is empty: it ends at offset 0"),
    "cut": ("", lambda content: content[:-3], f"offset {offset_of(1499)}, after 1499 good ones, is truncated"),
    "cut after a header": (
        "",
        lambda content: content[: offset_of(1024) + 12],
        f"offset {offset_of(1024)}, .* truncated",
    ),
    "a flipped bit": ("", lambda c: flipped(c, offset_of(1100) + 20), f"offset {offset_of(1100)}, .* corrupt"),
    "text": ("", lambda content: b"not a record, but some text\n", "offset 0, .* not a TFRecord"),
    "a pointer": ("", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
    "a packed WARC": ("", lambda _: gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo\r\n"), "it is a WARC file"),
    "cut gzip": ("GZIP", lambda content: content[: len(content) // 2], r"offset \d+ of the unpacked data"),
    "gzip with no end": ("GZIP", lambda content: content[:-4], "after 1500 good ones, is truncated"),
    "cut zlib": ("ZLIB", lambda content: content[:-40], r"offset \d+ of the unpacked data"),
}


@pytest.mark.parametrize("small_file", [0, 1 << 23])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_shard_is_named_with_its_offset_or_skipped(tmp_path, caplog, monkeypatch, fault, small_file):
    monkeypatch.setattr("robust_tpu.datafiles.tfrecord._SMALL_FILE_BYTES", small_file)
    kind, spoil, message = FAULTS[fault]
    pattern, bad = write(tmp_path, [1500, 20, 20], [kind]), tmp_path / "part-000"
    bad.write_bytes(spoil(bad.read_bytes()))
    with pytest.raises(CorpusError, match=f"(?s)part-000: .*{message}.*skip_bad_shards"):
        dataset(pattern)
    data = dataset(pattern, skip_bad_shards=True)
    assert (data.num_records, len(data.shards), "Skipping a bad shard" in caplog.text) == (40, 2, True)
    with pytest.raises(CorpusError, match="part-000"):
        dataset(bad, skip_bad_shards=True)


def test_small_and_large_files_are_scanned_alike(tmp_path, monkeypatch):
    write(tmp_path, [2048, 2500], encode=lambda number: example(number) + bytes(number % 3))
    paths = [str(path) for path in sorted(tmp_path.iterdir())]
    as_small = [tfrecord.scan(path, "") for path in paths]
    monkeypatch.setattr("robust_tpu.datafiles.tfrecord._SMALL_FILE_BYTES", 0)
    assert [tfrecord.scan(path, "") for path in paths] == as_small


def test_gaps_and_copies_are_named_and_markers_are_ignored(tmp_path, caplog, capsys):
    write(tmp_path, [5, 5, 5])
    for number, name in enumerate(["00000", "00001", "00004"]):
        (tmp_path / f"part-{number:03}").rename(tmp_path / f"train-{name}-of-00006")
    shutil.copy(tmp_path / "train-00001-of-00006", tmp_path / "train-00002-of-00006")
    (tmp_path / "_SUCCESS").touch()
    assert dataset(tmp_path / "*").num_records == 20
    assert "2 of the 6 shards are missing: 00003, 00005" in caplog.text
    assert f"has the same content as {tmp_path}/train-00002-of-00006" in caplog.text
    assert main(["check", "--json", "--records", f"{tmp_path}/*"]) == 0
    codes = [problem["code"] for problem in json.loads(capsys.readouterr().out)["problems"]]
    assert codes == ["missing-shard", "duplicate-shard"]
    with pytest.raises(CorpusError, match=r"matches no data, only .*_SUCCESS"):
        dataset(tmp_path / "_*")


def test_the_scan_is_cached_and_shared_and_repeated_after_a_change(tmp_path, capsys, monkeypatch):
    def scans(folder, **options):
        assert dataset(folder / "**", progress="json", **options).num_records
        return '"phase": "scanning"' in capsys.readouterr().err

    first, moved = tmp_path / "first", tmp_path / "on another host"
    write(first, [10, 20])
    assert [scans(first), scans(first), scans(first, index_dir=first / "index")] == [True, False, True]
    shutil.copytree(first, moved)
    monkeypatch.setenv("ROBUST_TPU_CACHE", str(tmp_path / "empty cache"))
    assert not scans(moved, index_dir=moved / "index")
    write(moved, [11])
    assert scans(moved, index_dir=moved / "index")


def test_a_shard_that_shrinks_after_the_scan_is_named(tmp_path):
    data = dataset(write(tmp_path, [50, 50]))
    os.truncate(tmp_path / "part-000", offset_of(49))
    with pytest.raises(tf.errors.OpError, match="part-000 has fewer records than when it was scanned"):
        ids(data, 10)


def test_the_command_shows_the_first_record_and_the_faults(tmp_path, capsys):
    pattern = write(tmp_path, [3, 4], ["GZIP"], encode=lambda number: example(number + 5))
    assert main(["check", "--records", pattern, "--progress", "none"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "7 records in 2 files; compression: GZIP",
        f"The first record of {tmp_path}/part-000 has {len(example(5))} bytes:",
        "  id    int64  length 1",
        "  text  bytes  length 1, 5 bytes",
        "0 errors, 0 warnings",
    ]
    (tmp_path / "part-002").touch()
    assert main(["check", "--json", "--records", *map(str, tmp_path.iterdir())]) == 65
    result = json.loads(capsys.readouterr().out)
    assert ([problem["code"] for problem in result["problems"]], result["records"]["records"]) == (["empty-file"], 7)
    assert main(["check", "--records", f"{pattern}.typo"]) == 65
    assert "[no-files]" in capsys.readouterr().out


def test_the_command_shows_any_record_as_text(tmp_path, capsys):
    sequence = tf.train.SequenceExample()
    for _ in range(3):
        sequence.feature_lists.feature_list["\x1b[2Jframes"].feature.add().float_list.value.append(1)
    for record, shown in ((sequence.SerializeToString(), "[2Jframes[]  float  length 3"), (b"\xff", "not a tf.train")):
        assert main(["check", "--records", write(tmp_path, [1], encode=lambda _, record=record: record)]) == 0
        out = capsys.readouterr().out
        assert shown in out and "\x1b" not in out


@pytest.mark.stacks("estimator")
def test_a_bucket_gives_the_local_batches(tmp_path):
    data = dataset(write(tmp_path, [40, 50], ["", "GZIP"]))
    script = "import sys; from tests.records.samples import *; print(ids(dataset(sys.argv[1]), 10).tolist())"
    with Bucket() as bucket:
        bucket.objects.update({f"d/{Path(path).name}": Path(path).read_bytes() for path in data.shards})
        bucket.objects.update({"d/.hidden": b"?", "d/folder/file": b"?"})
        result = python("-c", script, bucket.url("d/*"), env=bucket.tensorflow_env())
    assert result.stdout == f"{ids(data, 10).tolist()}\n", result.stderr

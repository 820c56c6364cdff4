"""Splits that the real TFDS has prepared."""

import os
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

from robust_tpu import ConfigError, CorpusError, ShardedRecordDataset
from tests.prepare.builders import toy

pytestmark = pytest.mark.stacks("estimator", "current")


@pytest.fixture
def builder(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    builder = toy()(data_dir=tmp_path)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=4, try_download_gcs=False))
    return builder


def texts(data, builder):
    batches = data.iter_batches(3, parse=builder.info.features.deserialize_example)
    return [text for batch in batches for text in batch["text"][batch["weights"] > 0]]


@pytest.mark.parametrize("split", ["train", "train[15%:33]+test", "all"])
def test_a_split_has_the_examples_that_tfds_reads_and_needs_no_scan(builder, tmp_path, capsys, split):
    stock = builder.as_dataset(split, read_config=tfds.ReadConfig(interleave_cycle_length=1))
    expected = sorted(example["text"] for example in stock.as_numpy_iterator())
    for dataset, options in ((builder, {"shuffle": False}), ("toy", {"data_dir": tmp_path})):
        data = ShardedRecordDataset.from_tfds(dataset, split, epochs=1, pad_last_batch=True, progress="json", **options)
        assert (sorted(texts(data, builder)), data.num_records) == (expected, len(expected))
    assert "scanning" not in capsys.readouterr().err


def test_the_wide_order_scans_a_few_files_and_gives_the_same_examples(builder, capsys):
    options = {"epochs": 1, "pad_last_batch": True, "progress": "json"}
    wide = ShardedRecordDataset.from_tfds(builder, "train[15%:]", shuffle="wide", **options)
    assert "scanning" in capsys.readouterr().err
    first = ShardedRecordDataset.from_tfds(builder, "train[15%:]", **options)
    assert sorted(texts(wide, builder)) == sorted(texts(first, builder))


def test_a_truncated_shard_is_named_and_a_corrupt_one_on_request(builder):
    first, second = sorted(Path(builder.data_dir).glob("*train*"))[:2]
    second.write_bytes(second.read_bytes().replace(b"text", b"next"))
    with pytest.raises(CorpusError, match=f"{second.name}: the record at offset 0"):
        ShardedRecordDataset.from_tfds(builder, "train", epochs=1, scan=True)
    os.truncate(first, 16 + int.from_bytes(first.read_bytes()[:8], "little"))
    with pytest.raises(CorpusError, match=f"{first.name}: it has 1 records, and TFDS recorded 10"):
        ShardedRecordDataset.from_tfds(builder, "train", epochs=1)
    assert ShardedRecordDataset.from_tfds(builder, "train", epochs=1, skip_bad_shards=True).num_records == 20


def test_a_scan_names_a_shard_that_is_a_copy_of_another(builder, caplog):
    files = sorted(Path(builder.data_dir).glob("*train*"))
    lengths = builder.info.splits["train"].shard_lengths
    first, second = [file for file, length in zip(files, lengths) if length == sorted(lengths)[1]][:2]
    second.write_bytes(first.read_bytes())
    ShardedRecordDataset.from_tfds(builder, "train", epochs=1, scan=True, progress="none")
    assert f"has the same content as {second}" in caplog.text


def test_a_wrong_split_and_unprepared_data_are_named(builder, tmp_path):
    with pytest.raises(ConfigError, match=r"split='dev'.*The splits are t"):
        ShardedRecordDataset.from_tfds(builder, "dev", epochs=1)
    with pytest.raises(CorpusError, match=r"mnist.* holds no prepared dataset"):
        ShardedRecordDataset.from_tfds("mnist", "train", epochs=1, data_dir=tmp_path)

"""TFDS's own c4 and nsynth builders, on made-up downloads."""

import gzip
import io
import tarfile

import pytest
import tensorflow as tf
from tensorflow_datasets.datasets.nsynth import nsynth_dataset_builder as nsynth
from tensorflow_datasets.text import c4

pytestmark = pytest.mark.stacks("estimator")


def sizes(builder):
    return {str(name): split.num_examples for name, split in builder.info.splits.items()}


def test_c4(prepare, origin, monkeypatch):
    pages = [
        f"WARC/1.0\nWARC-Date: 2019-04-18\nWARC-Target-URI: http://example.invalid/{number}\n"
        f"This is page {number}, and all that it says is written in the English language.\n"
        for number in range(370, 380)
    ]
    origin.serve("pages.wet.gz", gzip.compress("".join(pages).encode()))
    monkeypatch.setattr(c4, "_WET_PATH_URL", origin.serve("wet.paths", b"pages.wet.gz"))
    monkeypatch.setattr(c4, "_DOWNLOAD_HOST", origin.url("").rstrip("/"))
    assert sizes(prepare("c4/en.noclean")) == {"train": 9, "validation": 1}


def test_nsynth(prepare, origin, monkeypatch, tmp_path):
    note = tf.train.Example()
    texts = {"note": "a", "instrument": "b", "instrument_family": "bass", "instrument_source": "acoustic"}
    for name, text in texts.items():
        note.features.feature[f"{name}_str"].bytes_list.value.append(text.encode())
    for name, count in {"pitch": 1, "velocity": 1, "qualities": 10}.items():
        note.features.feature[name].int64_list.value.extend([1] * count)
    note.features.feature["audio"].float_list.value.extend([0.0] * 64000)
    with tf.io.TFRecordWriter(str(tmp_path / "notes")) as writer:
        writer.write(note.SerializeToString())
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(tmp_path / "notes", "notes.tfrecord")
    for split in ("train", "valid", "test"):
        origin.serve(f"{split}.tfrecord.tar", archive.getvalue())
    origin.serve("instrument_labels.txt", "\n".join(["b", *map(str, range(1005))]).encode())
    monkeypatch.setattr(nsynth, "_BASE_DOWNLOAD_PATH", origin.url(""))
    assert sizes(prepare("nsynth/full")) == {"train": 1, "valid": 1, "test": 1}

"""Turns the text shards in a folder into Model Garden's records, and saves an encoder to fine-tune."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import yaml
from official.nlp.configs import encoders


def example(tokens):
    ones = np.ones_like(tokens)
    columns = {"input_ids": tokens, "input_mask": ones, "segment_ids": 0 * ones, "label_ids": tokens % 2}
    features = {name: tf.train.Feature(int64_list=tf.train.Int64List(value=ids)) for name, ids in columns.items()}
    return tf.train.Example(features=tf.train.Features(feature=features))


def convert(source, target):
    with tf.io.TFRecordWriter(str(target)) as writer:
        for tokens in np.loadtxt(source, dtype="int64"):
            writer.write(example(tokens).SerializeToString())


def save_encoder(config_file, prefix):
    config = encoders.EncoderConfig(yaml.safe_load(config_file.read_text())["task"]["model"]["encoder"])
    tf.train.Checkpoint(encoder=encoders.build_encoder(config)).write(str(prefix))


def main(data, config_file):
    convert(data / "shard-000.txt", data / "validation.tfrecord")
    for shard in sorted(data.glob("shard-*.txt")):
        convert(shard, shard.with_suffix(".tfrecord"))
        shard.unlink()
    save_encoder(config_file, data / "encoder")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Trains a tiny GPT-2 from KerasHub on a tf.data pipeline. BackupAndRestore resumes it."""

import sys

import keras
import keras_hub
import tensorflow as tf


def parse(line):
    tokens = tf.strings.to_number(tf.strings.split(line), tf.int32)
    tokens = tf.ensure_shape(tokens, [64])
    return {"token_ids": tokens[:-1], "padding_mask": tokens[:-1] > 0}, tokens[1:]


def main(data, model_dir, learning_rate):
    keras.utils.set_random_seed(0)
    lines = tf.data.TextLineDataset(sorted(tf.io.gfile.glob(f"{data}/shard-*.txt")))
    dataset = lines.repeat().map(parse).batch(8, drop_remainder=True).prefetch(2)
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=256, num_layers=1, num_heads=2, hidden_dim=64, intermediate_dim=128, max_sequence_length=64
    )
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(optimizer=keras.optimizers.AdamW(float(learning_rate)), steps_per_execution=5)
    callbacks = [
        keras.callbacks.BackupAndRestore(f"{model_dir}/backup", double_checkpoint=True),
        keras.callbacks.TensorBoard(f"{model_dir}/logs"),
    ]
    model.fit(dataset, epochs=6, steps_per_epoch=100, callbacks=callbacks)
    model.save_weights(f"{model_dir}/final.weights.h5")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Checks the steps of Model Garden's tasks, as its own experiments configure them."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
from official.common import registry_imports  # noqa: F401
from official.core import exp_factory, task_factory

import robust_tpu

ROWS = 8


def spec(*shape, dtype=tf.float32):
    return tf.TensorSpec([ROWS, *shape], dtype)


def bert(config):
    config.model.encoder.bert.num_layers = 2
    tokens = dict.fromkeys(["input_word_ids", "input_mask", "input_type_ids"], spec(128, dtype=tf.int32))
    masked = dict.fromkeys(["masked_lm_positions", "masked_lm_ids"], spec(20, dtype=tf.int32))
    return {**tokens, **masked, "masked_lm_weights": spec(20), "next_sentence_labels": spec(1, dtype=tf.int32)}


def resnet(config):
    return spec(224, 224, 3), spec(dtype=tf.int32)


def segmentation(config):
    config.model.input_size = [128, 128, 3]
    masks = {"masks": spec(128, 128, 1), "valid_masks": spec(128, 128, 1, dtype=tf.bool), "image_info": spec(4, 2)}
    return spec(128, 128, 3), masks


def from_its_reader(config):
    """The batch that the task's own input pipeline would give."""
    config.model.input_size = [256, 256, 3]
    config.train_data.override({"input_path": __file__, "global_batch_size": ROWS, "dtype": "float32"})
    return task_factory.get_task(config).build_inputs(config.train_data).element_spec


EXPERIMENTS = {
    "bert/pretraining": bert,
    "resnet_imagenet": resnet,
    "seg_deeplabv3plus_pascal": segmentation,
    "retinanet_resnetfpn_coco": from_its_reader,
    "maskrcnn_resnetfpn_coco": from_its_reader,
}
for name, make_batch in EXPERIMENTS.items():
    experiment = exp_factory.get_exp_config(name)
    batch = make_batch(experiment.task)
    if name.startswith("bert"):  # Its command line gives these.
        schedule = {
            "learning_rate": {"polynomial": {"decay_steps": 100}},
            "warmup": {"polynomial": {"warmup_steps": 9}},
        }
        experiment.trainer.optimizer_config.override(schedule)
    task = task_factory.get_task(experiment.task)
    model, optimizer = task.build_model(), task.create_optimizer(experiment.trainer.optimizer_config)
    metrics = task.build_metrics(training=True)
    step = tf.function(lambda inputs: task.train_step(inputs, model, optimizer, metrics))  # noqa: B023
    print(f"checked {name}:", robust_tpu.check_step(step, batch, tpu_type="v3-8"))

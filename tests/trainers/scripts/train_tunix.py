"""Trains Tunix's toy transformer. PeftTrainer resumes from the latest checkpoint by itself."""

import logging
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tunix.sft import metrics_logger, peft_trainer, utils
from tunix.tests.test_common import ModelConfig, ToyTransformer


def batches(data):
    for shard in sorted(Path(data).glob("shard-*.txt")):
        for tokens in np.loadtxt(shard, dtype="int32").reshape(-1, 8, 64):
            yield peft_trainer.TrainingInput(input_tokens=tokens, input_mask=tokens > 0)


def model_input(batch):
    mask = jnp.asarray(batch.input_mask)
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": mask,
        "positions": utils.build_positions_from_mask(mask),
        "attention_mask": utils.make_causal_attn_mask(mask),
    }


def main(data, model_dir, learning_rate):
    logging.basicConfig(level=logging.INFO, force=True)
    config = peft_trainer.TrainingConfig(
        max_steps=600,
        eval_every_n_steps=600,
        checkpoint_root_directory=f"{model_dir}/checkpoints",
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=100),
        metrics_logging_options=metrics_logger.MetricsLoggerOptions(log_dir=f"{model_dir}/logs"),
    )
    model = ToyTransformer(ModelConfig(num_layers=2), rngs=nnx.Rngs(0))
    trainer = peft_trainer.PeftTrainer(model, optax.adamw(float(learning_rate)), config)
    trainer.with_gen_model_input_fn(model_input).train(batches(data))


if __name__ == "__main__":
    main(*sys.argv[1:])

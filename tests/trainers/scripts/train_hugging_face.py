"""Trains a tiny GPT-2 with Hugging Face's Trainer, from the last checkpoint if there is one."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.shards = sorted(Path(data).glob("shard-*.txt"))

    def __iter__(self):
        for shard in self.shards:
            for tokens in torch.from_numpy(np.loadtxt(shard, dtype="int64")):
                yield {"input_ids": tokens, "labels": tokens}


def main(data, model_dir, learning_rate):
    set_seed(0)
    config = GPT2Config(vocab_size=256, n_positions=64, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    arguments = TrainingArguments(
        output_dir=model_dir,
        max_steps=600,
        save_steps=100,
        logging_steps=10,
        per_device_train_batch_size=8,
        learning_rate=float(learning_rate),
        report_to="tensorboard",
    )
    checkpoint = get_last_checkpoint(model_dir) if os.path.isdir(model_dir) else None
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=Shards(data))
    trainer.train(resume_from_checkpoint=checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])

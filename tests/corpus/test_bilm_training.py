"""bilm's own training code, unmodified, as the manual and the example use it."""

import math

import pytest
import tensorflow as tf

from tests.support.docs import run_page
from tests.support.processes import ROOT, python

from .samples import write

pytestmark = pytest.mark.stacks("legacy")

OPTIONS = {
    "bidirectional": True,
    "char_cnn": {
        "activation": "relu",
        "embedding": {"dim": 4},
        "filters": [[1, 8], [2, 8]],
        "max_characters_per_token": 50,
        "n_characters": 261,
        "n_highway": 0,
    },
    "dropout": 0.0,
    "lstm": {"cell_clip": 3, "dim": 16, "n_layers": 1, "proj_clip": 3, "projection_dim": 8},
    "all_clip_norm_val": 10.0,
    "n_epochs": 10,
    "n_train_tokens": 768648884,
    "batch_size": 2,
    "unroll_steps": 3,
    "n_negative_samples_batch": 4,
}


def test_train_saves_its_last_step_and_test_finds_that_it_learned(tmp_path, monkeypatch, vocab):
    write(tmp_path / "train/0", "a b c café\n" * 40)
    write(tmp_path / "heldout/0", "a b c café\n" * 60)
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    page = run_page("docs/bilm.md", {"options": OPTIONS, "n_gpus": 2})
    tf.compat.v1.reset_default_graph()
    assert tf.train.latest_checkpoint("model") == f"model/model.ckpt-{10 * (200 // 12)}"
    assert math.isfinite(page["perplexity"]) and page["perplexity"] < vocab.size / 2


def test_the_example():
    result = python(ROOT / "examples/bilm_endless_shards.py")
    assert result.returncode == 0, result.stdout + result.stderr

"""bilm's own training code, unmodified, as the manual and the example use it."""

import math
import sys

import psutil
import pytest
import tensorflow as tf

from tests.supervise.harness import read_log, run_command
from tests.support.docs import run_page
from tests.support.processes import ROOT, python, started, wait_until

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


def test_the_resuming_example_goes_on_after_kill_9(tmp_path, vocab):
    write(tmp_path / "train", "a b c café\n" * 400)
    script = [sys.executable, "-u", ROOT / "examples/bilm_resume.py", "train", "vocab.txt", "model"]
    with open(tmp_path / "log", "w") as log, started(
        *run_command("model"), *script, cwd=tmp_path, stdout=log, stderr=log
    ) as run:
        wait_until(lambda: "Batch 1300," in (tmp_path / "log").read_text() or run.poll() is not None, timeout=200)
        family = psutil.Process(run.pid).children(recursive=True)
        next(child for child in family if child.cmdline()[1:2] == ["-u"]).kill()
        assert run.wait(200) == 0, (tmp_path / "log").read_text()
    assert [attempt["to_step"] for attempt in read_log(tmp_path / "model")] == [1250, 2500]
    assert "Training for 1 epochs and 1250 batches" in (tmp_path / "log").read_text()

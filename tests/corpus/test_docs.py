"""The manual's code runs."""

import pytest
import tensorflow as tf

from tests.support.docs import run_page

from .samples import write
from .test_estimator import Recorder, estimator

pytestmark = pytest.mark.stacks("estimator")


def test_the_corpus_page(tmp_path, monkeypatch):
    write(tmp_path / "train/0", "the cat sat\n" * 800)
    write(tmp_path / "heldout/0", "the cat\n")
    monkeypatch.chdir(tmp_path)
    batches, model = [], estimator(tmp_path, Recorder())
    names = {"train_step": batches.append, "estimator": model, "strategy": tf.distribute.get_strategy()}
    page = run_page("docs/corpus.md", names)
    assert [len(batch["token_ids"]) for batch in batches] == [16] * 20 + [8] * 10
    assert model.get_variable_value("global_step") == len(list(page["distributed"])) == 20

"""The manual's code runs."""

import pytest
import tensorflow as tf

from tests.records import samples
from tests.support.docs import run_page

from .samples import write
from .subword_models import DOCUMENTS, json_lines, saved
from .test_estimator import Recorder, estimator

pytestmark = pytest.mark.stacks("estimator")


def test_the_corpus_page(tmp_path, monkeypatch):
    write(tmp_path / "train/0", "the cat sat\n" * 800)
    write(tmp_path / "heldout/0", "the cat\n")
    write(tmp_path / "documents/0.jsonl", json_lines(DOCUMENTS[:50]))
    saved("sentencepiece", tmp_path)
    inputs = {name: tf.keras.Input([20], name=name) for name in ("token_ids", "segment_ids", "positions")}
    bigrams = tf.keras.Model(inputs, tf.keras.layers.Embedding(60, 60)(inputs["token_ids"]))
    bigrams.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    monkeypatch.chdir(tmp_path)
    batches, model = [], estimator(tmp_path, Recorder())
    names = {"train_step": batches.append, "estimator": model, "strategy": tf.distribute.get_strategy()}
    page = run_page("docs/corpus.md", {**names, "keras": tf.keras, "model": bigrams})
    assert bigrams.optimizer.iterations == page["documents"].num_batches(16, 20)
    assert [len(batch["token_ids"]) for batch in batches] == [16] * 20 + [8] * 10
    assert model.get_variable_value("global_step") == len(list(page["distributed"])) == 20


def test_the_records_page(tmp_path, monkeypatch):
    for folder in ("train", "eval"):
        samples.write(tmp_path / folder, [70, 33, 100])
    monkeypatch.chdir(tmp_path)
    batches, model = [], estimator(tmp_path, Recorder())
    names = {"train_step": batches.append, "estimator": model, "strategy": tf.distribute.get_strategy()}
    page = run_page("docs/records.md", names)
    assert len(batches) == model.get_variable_value("global_step") == len(list(page["distributed"])) == 24


def test_the_mixture_page(tmp_path, monkeypatch):
    write(tmp_path / "web/0.jsonl", json_lines(DOCUMENTS))
    write(tmp_path / "books/0.jsonl", json_lines(DOCUMENTS[:50]))
    saved("sentencepiece", tmp_path)
    monkeypatch.chdir(tmp_path)
    batches = []
    run_page("docs/mixture.md", {"train_step": batches.append})
    assert [len(batch["token_ids"]) for batch in batches] == [16] * 40 + [8] * 20

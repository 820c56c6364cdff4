"""The manual's code runs."""

import pytest
import tensorflow as tf

import robust_tpu
from tests.records import samples
from tests.support.docs import run_page

from .samples import write
from .subword_models import DOCUMENTS, json_lines, saved
from .test_estimator import Recorder, estimator

pytestmark = pytest.mark.stacks("estimator")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokenizer(tmp_path):
    """The tokenizer and the corpus that the pages on text assume."""
    write(tmp_path / "train/0.jsonl", json_lines(DOCUMENTS[:50]))
    saved("sentencepiece", tmp_path)
    return robust_tpu.Tokenizer("sp.model")


def feeds_records(block):
    return "records.input_fn" in block


def test_the_corpus_page(tmp_path, tokenizer):
    write(tmp_path / "heldout/0.jsonl", json_lines(DOCUMENTS[50:52]))
    write(tmp_path / "words/0", "the cat sat\n" * 800)
    batches = []
    page = run_page("docs/corpus.md", {"train_step": batches.append})
    steps = page["data"].num_batches(16, 20)
    assert steps > 10
    assert [len(batch["token_ids"]) for batch in batches] == [16] * steps + [8] * (steps - 10)
    assert page["words"].num_batches(16, 20) == 20


def test_the_page_on_large_corpora(tokenizer):
    streamed = run_page("docs/large-corpora.md", {"robust_tpu": robust_tpu, "tokenizer": tokenizer})["streamed"]
    assert len(list(streamed.iter_batches(16, 20))) == streamed.num_batches(16, 20)


def test_the_feeding_page_with_text(tmp_path, tokenizer):
    data = robust_tpu.ShardedLMDataset("train/*.jsonl", tokenizer, shuffle_on_load=True, epochs=2, segments=True)
    inputs = {name: tf.keras.Input([20], name=name) for name in ("token_ids", "segment_ids", "positions")}
    bigrams = tf.keras.Model(inputs, tf.keras.layers.Embedding(60, 60)(inputs["token_ids"]))
    bigrams.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    names = {
        "data": data,
        "keras": tf.keras,
        "model": bigrams,
        "estimator": estimator(tmp_path, Recorder()),
        "strategy": tf.distribute.get_strategy(),
    }
    page = run_page("docs/feeding.md", names, keep=lambda block: not feeds_records(block))
    steps = data.num_batches(16, 20)
    assert bigrams.optimizer.iterations == steps
    assert page["estimator"].get_variable_value("global_step") == steps
    assert len(list(page["distributed"])) == steps


def test_the_records_page_and_the_feeding_page_with_records(tmp_path):
    for folder in ("train", "eval"):
        samples.write(tmp_path / folder, [70, 33, 100])
    batches = []
    names = {"train_step": batches.append, "estimator": estimator(tmp_path, Recorder())}
    run_page("docs/records.md", names)
    run_page("docs/feeding.md", names, keep=feeds_records)
    assert len(batches) == names["estimator"].get_variable_value("global_step") == 24

    def per_worker(context):
        batch_size = context.get_per_replica_batch_size(16)
        return names["records"].as_tf_dataset(batch_size, parse=names["parse"], input_context=context)

    assert len(list(tf.distribute.get_strategy().distribute_datasets_from_function(per_worker))) == 24


def test_the_mixture_page(tmp_path):
    write(tmp_path / "web/0.jsonl", json_lines(DOCUMENTS))
    write(tmp_path / "books/0.jsonl", json_lines(DOCUMENTS[:50]))
    saved("sentencepiece", tmp_path)
    batches = []
    run_page("docs/mixture.md", {"train_step": batches.append})
    assert [len(batch["token_ids"]) for batch in batches] == [16] * 40 + [8] * 20

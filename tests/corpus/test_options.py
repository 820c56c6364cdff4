"""Fitting bilm's options to a corpus."""

import pytest

from robust_tpu import ConfigError, CorpusError

from .samples import assert_same_batches, dataset, vocabulary, write

OPTIONS = {"batch_size": 2, "unroll_steps": 3, "n_negative_samples_batch": 4}
CHARACTERS = {"max_characters_per_token": 8, "n_characters": 261}


@pytest.fixture
def shard(tmp_path):
    return write(tmp_path / "shard", "a b c a\n" * 20)


@pytest.mark.parametrize(("n_gpus", "host_count"), [(1, 1), (3, 1), (2, 3)])
def test_bilms_own_formula_then_gives_the_number_of_batches(shard, vocab, caplog, n_gpus, host_count):
    data = dataset(shard, vocab, epochs=5, host_count=host_count)
    stock = {**OPTIONS, "n_train_tokens": 768648884, "n_epochs": 10, "char_cnn": CHARACTERS}
    fitted = data.fit_options(stock, n_gpus)
    total = fitted["n_epochs"] * int(fitted["n_train_tokens"] / (2 * 3 * n_gpus))
    assert total == len(list(data.iter_batches(2 * n_gpus, 3)))
    assert (fitted["n_tokens_vocab"], stock["n_epochs"]) == (vocab.size, 10)
    assert "options['n_train_tokens'] was 768648884" in caplog.text


def test_every_misfit_is_listed_at_once(shard, vocab):
    wrong = {
        "n_tokens_vocab": 5,
        "n_negative_samples_batch": 8192,
        "char_cnn": {"max_characters_per_token": 50, "n_characters": 262},
        "bidirectional": True,
    }
    with pytest.raises(ConfigError, match="n_negative_samples_batch=8192: more than the 8 entries") as refusal:
        dataset(shard, vocab, pad_last_batch=True).fit_options({**OPTIONS, **wrong})
    assert [problem.field for problem in refusal.value.problems] == [
        "n_tokens_vocab",
        "n_negative_samples_batch",
        "char_cnn.max_characters_per_token",
        "char_cnn.n_characters",
        "bidirectional",
        "pad_last_batch",
    ]


def test_the_full_softmax_draws_no_samples(shard, vocab):
    options = {**OPTIONS, "n_negative_samples_batch": 8192, "sample_softmax": False}
    assert dataset(shard, vocab).fit_options(options)["n_train_tokens"] == 100


def test_a_corpus_on_which_bilm_would_never_stop_is_refused(shard, vocab):
    with pytest.raises(CorpusError, match="fewer than one batch"):
        dataset(shard, vocab).fit_options({**OPTIONS, "batch_size": 128})


def test_with_a_start_step_bilm_is_given_the_batches_that_are_left(numbered):
    batches, data = list(numbered.dataset().iter_batches(20, 30)), numbered.dataset(start_step=17)
    options = data.fit_options({**OPTIONS, "batch_size": 20, "unroll_steps": 30})
    assert options["n_epochs"] * options["n_train_tokens"] / (20 * 30) == len(batches) - 17
    assert_same_batches(data.iter_batches(20, 30), batches[17:])
    with pytest.raises(CorpusError, match="differs"):
        data.fit_options(OPTIONS, fingerprint=data.fingerprint(20, 30))


@pytest.mark.parametrize("step", [1, -1])
def test_a_vocabulary_that_is_not_in_order_of_frequency_is_warned_of(tmp_path, caplog, step):
    words = [f"w{rank}" for rank in range(1, 1000)]
    shard = write(tmp_path / "zipf", "".join(f"{word}\n" * (1000 // rank) for rank, word in enumerate(words, 1)))
    dataset(shard, vocabulary(tmp_path, words[::step])).fit_options(OPTIONS)
    assert ("not in order of frequency" in caplog.text) == (step == -1)

"""Bounded, exact and resumable."""

import hashlib
import logging
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from robust_tpu import ConfigError, CorpusError
from robust_tpu.data.text import schedule, shard
from tests.support.processes import python

from .samples import BOS, EOS, Numbered, assert_same_batches, dataset, lanes, stacked, vocabulary, write


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Numbered(tmp_path_factory.mktemp("numbered"))


def sentences_of(targets):
    return [part[:-1].tolist() for part in np.split(targets, np.flatnonzero(targets == EOS) + 1)[:-1]]


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(3, 30), st.booleans(), st.booleans(), st.integers(0, 2**64 - 1))
def test_an_epoch_gives_every_token_once_less_the_tail(corpus, rows, num_steps, test, shuffle, seed):
    data = corpus.dataset(test=test, shuffle_on_load=shuffle, seed=seed)
    batches = list(data.iter_batches(rows, num_steps))
    per_epoch, tail = divmod(corpus.num_tokens, rows * num_steps)
    assert data.num_tokens == corpus.num_tokens
    assert len(batches) == data.num_batches(rows, num_steps) == 2 * per_epoch
    assert data.num_dropped_tokens(rows, num_steps) == tail
    whole = {tuple(sentence) for sentence in corpus.sentences}
    for epoch in (batches[:per_epoch], batches[per_epoch:]):
        inputs, targets = lanes(epoch, "token_ids").ravel(), lanes(epoch).ravel()
        seen = [tuple(sentence) for sentence in sentences_of(targets)]
        assert len(seen) == len(set(seen)) and whole.issuperset(seen)
        assert np.array_equal(inputs[1:], np.where(targets == EOS, BOS, targets)[:-1]), "rows must continue"


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(3, 400), st.integers(1, 3))
def test_padding_covers_every_token_in_both_directions(corpus, rows, num_steps, hosts):
    options = {"epochs": 1, "pad_last_batch": True, "bidirectional": True, "host_count": hosts}
    parts = [list(corpus.dataset(host_index=h, **options).iter_batches(rows, num_steps)) for h in range(hosts)]
    assert {len(part) for part in parts} == {-(-corpus.num_tokens // (hosts * rows * num_steps))}
    batches = [stacked(step) for step in zip(*parts)]
    weights = lanes(batches, "weights")
    assert weights.dtype == np.float32 and weights.sum() == corpus.num_tokens and weights[:, :-num_steps].all()
    assert sorted(sentences_of(lanes(batches)[weights > 0])) == corpus.sentences
    backwards = lanes(batches, "next_token_id_reverse")[lanes(batches, "weights_reverse") > 0]
    assert sorted(s[::-1] for s in sentences_of(np.where(backwards == BOS, EOS, backwards))) == corpus.sentences
    assert not lanes(batches, "tokens_characters")[weights == 0].any()


@settings(max_examples=25)
@given(st.sampled_from([1, 2, 3, 12]), st.floats(0, 1), st.booleans())
def test_resuming_is_exact_on_any_host_count(corpus, hosts, progress, padded):
    options = {"bidirectional": True, "pad_last_batch": padded}
    first = corpus.dataset(**options)
    expected = list(first.iter_batches(12, 20))
    step = round(progress * len(expected))
    resumed = [
        corpus.dataset(host_index=host, host_count=hosts, **options).iter_batches(
            12 // hosts, 20, start_step=step, fingerprint=first.fingerprint(12, 20)
        )
        for host in range(hosts)
    ]
    assert_same_batches(map(stacked, zip(*resumed)), expected[step:])


def test_reading_ahead_in_groups_equals_one_plain_pass(tmp_path):
    """Large enough for several groups of rows, several windows a row, and lines longer than a window."""
    sizes = [9000 if number % 3000 == 7 else 1 + number * number % 61 for number in range(18_000)]
    text = "".join(
        " ".join([f"{number % 997}" * (1 + number // 4000)] * size) + "\n" for number, size in enumerate(sizes)
    )
    vocab = vocabulary(tmp_path, map(str, range(997)), max_word_length=20)
    data = dataset(write(tmp_path / "shard", text), vocab, test=False, shuffle_on_load=True, epochs=1)
    ids, characters = zip(*((ids[:-1], spelled[:-1].sum(axis=1)) for ids, spelled in data.get_sentence()))
    batches = [{"ids": b["token_ids"], "sums": b["tokens_characters"].sum(axis=2)} for b in data.iter_batches(40, 20)]
    used = data.num_tokens - data.num_dropped_tokens(40, 20)
    assert np.array_equal(lanes(batches, "ids").ravel(), np.concatenate(ids)[:used])
    assert np.array_equal(lanes(batches, "sums").ravel(), np.concatenate(characters)[:used])


def test_resuming_reads_nothing_of_the_skipped_steps(tmp_path, vocab, monkeypatch):
    data = dataset(write(tmp_path / "shard", "a b c\n" * 100_000), vocab, epochs=1000)
    read, blocks = shard.TextShard.read, []
    monkeypatch.setattr(shard.TextShard, "read", lambda self, numbers: blocks.extend(numbers) or read(self, numbers))
    assert len(list(data.iter_batches(2, 5, start_step=data.num_batches(2, 5) - 3))) == 3
    assert 0 < len(blocks) <= 4


def test_a_shard_is_never_held_whole(tmp_path, vocab):
    def peak(name, lines):
        path = write(tmp_path / name, "a b c a b c a b c a\n" * lines)
        tracemalloc.start()
        try:
            next(dataset(path, vocab, shuffle_on_load=True, bidirectional=True).iter_batches(8, 20))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Python's own table of interned strings takes megabytes when it grows, but does not grow twice in a row.
    assert min(peak("large", 1_000_000), peak("large-again", 1_000_000)) < 1.2 * peak("small", 100_000)


def test_splitmix64_gives_the_published_outputs():
    outputs = schedule.splitmix64(0, np.arange(3)).tolist()
    assert outputs == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({}, "d0205870286cd752"),
        ({"seed": 2**64 - 1}, "d246addbf0648d0b"),
        ({"shuffle_on_load": False}, "fc5228ddc47c7c68"),
        ({"test": True}, "69b10146f807b440"),
        ({"pad_last_batch": True, "reverse": True}, "2888e2928e639c58"),
    ],
)
def test_the_order_is_fixed_for_good(corpus, options, digest):
    """Resumed jobs depend on it: never change these digests."""
    targets = lanes(corpus.dataset(epochs=3, **options).iter_batches(6, 7))
    assert hashlib.sha256(targets.astype("<i4").tobytes()).hexdigest()[:16] == digest


def test_the_fingerprint_is_fixed_for_good(corpus):
    assert corpus.dataset().fingerprint(6, 7) == (
        '{"version": 1, "corpus": "9007 tokens, digest 2cef2eee6e1e8490", '
        '"vocabulary": "8110 entries, max_word_length=8, digest 7a6197a837f0cd04", '
        '"order": "seed=0, test=False, shuffle_on_load=True", '
        '"directions": "forward", '
        '"batch": "6 rows x 7 steps, pad_last_batch=False"}'
    )


def test_each_epoch_and_seed_has_its_own_order(corpus):
    orders = []
    for seed in (0, 1):
        ids = [int(ids[1]) for ids, _ in corpus.dataset(seed=seed).get_sentence()]
        orders += [ids[:900], ids[900:]]
    assert len(set(map(tuple, orders))) == 4
    for order in orders:
        assert sorted(order) == [sentence[0] for sentence in corpus.sentences]
        assert 0.4 < np.mean(np.diff(order) > 0) < 0.6


def test_hosts_share_out_the_sentences(corpus):
    hosts = [corpus.dataset(epochs=1, host_index=host, host_count=2) for host in range(2)]
    assert sorted(ids[1:-1].tolist() for host in hosts for ids, _ in host.get_sentence()) == corpus.sentences


def test_the_data_ends_under_zip(tmp_path, vocab):
    path = write(tmp_path / "shard", "a b c")
    pairs = list(zip(*(dataset(path, vocab, reverse=reverse).iter_batches(1, 2) for reverse in (False, True))))
    targets = [[batch["next_token_id"].tolist() for batch in pair] for pair in pairs]
    assert targets == [[[[3, 4]], [[5, 4]]], [[[5, EOS]], [[3, BOS]]]]


def test_epochs_and_the_tail_are_reported(tmp_path, vocab, caplog):
    caplog.set_level(logging.INFO, "robust_tpu")
    data = dataset(write(tmp_path / "shard", "a b c a"), vocab, epochs=2)
    assert [data.epoch for _ in data.iter_batches(1, 2)] == [0, 0, 1, 1]
    assert "Leaving out the last 1 of 5 tokens" in caplog.text
    assert "Epoch 2 of 2: 2 batches, leaving out 1 of 5 tokens" in caplog.text


@pytest.mark.parametrize("method", ["iter_batches", "num_batches"])
def test_a_corpus_smaller_than_a_batch_is_refused_at_once(tmp_path, vocab, method):
    data = dataset(write(tmp_path / "shard", "a b c"), vocab, host_count=2)
    with pytest.raises(CorpusError, match="4 tokens, fewer than one batch of 2 rows x 3 steps"):
        getattr(data, method)(1, 3)


@pytest.mark.parametrize("part", ["corpus", "vocabulary", "order", "directions", "batch"])
def test_a_resume_on_other_data_is_refused(tmp_path, part):
    def build(changed):
        path = write(tmp_path / "shard", "b a c\n" if changed == "corpus" else "a b c\n")
        vocab = vocabulary(tmp_path, "bac" if changed == "vocabulary" else "abc")
        return dataset(path, vocab, seed=int(changed == "order"), reverse=changed == "directions")

    saved = build(None).fingerprint(1, 2)
    with pytest.raises(CorpusError, match=f"fingerprint:\n  {part}\n    saved: .*\n    current: .*\nGo back"):
        build(part).iter_batches(*((2, 1) if part == "batch" else (1, 2)), start_step=1, fingerprint=saved)


def test_a_resume_may_move_the_corpus_and_add_epochs(numbered, tmp_path):
    saved = numbered.dataset()
    step, fingerprint = saved.num_batches(4, 5), saved.fingerprint(4, 5)
    (tmp_path / "shards").rename(tmp_path / "moved")
    numbered.pattern = str(tmp_path / "moved/*")
    assert (
        len(list(numbered.dataset(epochs=3).iter_batches(4, 5, start_step=step, fingerprint=fingerprint))) == step / 2
    )


@pytest.mark.parametrize(("saved", "message"), [("abc", "not a fingerprint"), ('{"version": 2}', "format version 2")])
def test_a_foreign_fingerprint_is_refused(corpus, saved, message):
    with pytest.raises(CorpusError, match=message):
        corpus.dataset().iter_batches(2, 2, fingerprint=saved)


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("epochs", {"epochs": None}),
        ("epochs", {"epochs": 1.5}),
        ("seed", {"seed": -1}),
        ("seed", {"seed": 2**64}),
        ("host_index", {"host_index": 2, "host_count": 2}),
        ("reverse", {"reverse": True, "bidirectional": True}),
        ("encoding", {"encoding": "klingon"}),
        ("progress", {"progress": "loud"}),
    ],
)
def test_bad_arguments_are_named(corpus, field, options):
    with pytest.raises(ConfigError, match=f"{field}="):
        corpus.dataset(**options)


@pytest.mark.parametrize(("batch_size", "start_step", "field"), [(0, 0, "batch_size"), (2, 10**9, "start_step")])
def test_bad_batch_arguments_are_named_before_the_first_batch(corpus, batch_size, start_step, field):
    with pytest.raises(ConfigError, match=f"{field}="):
        corpus.dataset().iter_batches(batch_size, 2, start_step=start_step)


def test_no_tensorflow_is_imported(corpus):
    script = """
import sys, robust_tpu
data = robust_tpu.ShardedLMDataset(sys.argv[1], robust_tpu.UnicodeCharsVocabulary(sys.argv[2], 8), epochs=1)
print(len(list(data.iter_batches(8, 20))), "tensorflow" in sys.modules)
"""
    result = python("-c", script, corpus.pattern, corpus.folder / "vocab.txt")
    assert result.stdout.split() == [str(corpus.num_tokens // 160), "False"], result.stderr

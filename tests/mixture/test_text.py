"""Mixtures of text. A token's id tells which source it is from, and where in it."""

import itertools

import numpy as np
import pytest

from robust_tpu import (
    ConfigError,
    CorpusError,
    Mixture,
    Tokenizer,
    UnicodeCharsVocabulary,
    Vocabulary,
    write_vocabulary,
)
from robust_tpu.data.batches import Share
from tests.corpus.graphs import drain
from tests.corpus.samples import assert_same_batches, dataset, stacked, write

ROWS, LENGTH, SIZE = 12, 5, 100_000
NUMBERS = Tokenizer(lambda text: [int(word) for word in text.split()], eos=0, name="numbers")


@pytest.fixture
def source(tmp_path):
    for number, documents in enumerate([700, 100, 40]):
        ids = number * SIZE + 1 + np.arange(documents * 9).reshape(documents, 9)
        write(tmp_path / f"{number}.txt", "".join(" ".join(map(str, row)) + "\n" for row in ids))

    def make(number, **options):
        options = {"test": False, "shuffle_on_load": True, "epochs": 30, **options}
        return dataset(tmp_path / f"{number}.txt", NUMBERS, **options)

    return make


def mixture(source, weights=(5, 2, 1), steps=80, **options):
    return Mixture([source(0), source(1), source(2)], weights, steps=steps, **{"progress": "none", **options})


def test_each_row_takes_what_it_would_have_had_of_each_source_in_order(source):
    batches = list(mixture(source).iter_batches(ROWS, LENGTH))
    ids = np.array([batch["token_ids"] for batch in batches])
    owners = ids.max(axis=2) // SIZE
    assert np.bincount(owners.ravel()).tolist() == [600, 240, 120]
    for number in range(3):
        alone = np.array([batch["token_ids"] for batch in source(number).iter_batches(ROWS, LENGTH)])
        for row in range(ROWS):
            taken = ids[owners[:, row] == number, row]
            assert taken.tolist() == alone[: len(taken), row].tolist()


@pytest.mark.parametrize("batches_at_once", [1, 7, 1000])
@pytest.mark.parametrize("kind", ["segments", "words", "characters"])
def test_every_array_of_a_row_is_its_sources(source, tmp_path, monkeypatch, kind, batches_at_once):
    monkeypatch.setattr("robust_tpu.data.text.batches._TOKENS_AT_ONCE", batches_at_once * ROWS * LENGTH)
    words = tmp_path / "vocabulary"
    write_vocabulary(tmp_path / "*.txt", words, progress="none")
    if kind == "segments":
        sources = [source(number, segments=True) for number in range(3)]
    else:
        vocab = Vocabulary(words) if kind == "words" else UnicodeCharsVocabulary(words, 10)
        sources = [dataset(tmp_path / f"{number}.txt", vocab, bidirectional=True, epochs=30) for number in range(3)]
    data = Mixture(sources, [5, 2, 1], steps=80, progress="none")
    schedule = data._dataset._batches.schedule(Share(ROWS, 0, 1, LENGTH))
    mixed = list(data.iter_batches(ROWS, LENGTH))
    for number, one in enumerate(sources):
        alone = list(itertools.islice(one.iter_batches(ROWS, LENGTH), 80))
        assert alone[0].keys() == mixed[0].keys()
        keys = [key for key, array in alone[0].items() if array is not None]
        for row, key in itertools.product(range(ROWS), keys):
            steps = np.flatnonzero(schedule.fills(number, slice(None), slice(row, row + 1)))
            assert [mixed[step][key][row].tolist() for step in steps] == [
                batch[key][row].tolist() for batch in alone[: len(steps)]
            ]
            assert mixed[0][key].dtype == alone[0][key].dtype


def test_it_resumes_on_other_hosts_with_weights_that_were_added_later(source):
    saved = mixture(source, steps=40).fingerprint(ROWS, LENGTH)
    weights = {0: [5, 2, 1], 33: [0, 1, 1]}
    whole = list(mixture(source, weights).iter_batches(ROWS, LENGTH))
    assert_same_batches(whole[:33], list(mixture(source).iter_batches(ROWS, LENGTH))[:33])
    hosts = [mixture(source, weights, host_index=host, host_count=3) for host in range(3)]
    parts = [host.iter_batches(ROWS // 3, LENGTH, start_step=33, fingerprint=saved) for host in hosts]
    assert_same_batches(map(stacked, zip(*parts)), whole[33:])
    with pytest.raises(CorpusError, match="weights from step 33"):
        hosts[0].iter_batches(ROWS // 3, LENGTH, start_step=34, fingerprint=saved)


def test_a_source_may_join_after_a_checkpoint_but_not_change(source):
    saved = Mixture([source(0), source(1)], [1, 1], steps=9).fingerprint(ROWS, LENGTH)
    joined = mixture(source, {0: [1, 1, 0], 9: [1, 1, 1]})
    assert len(list(joined.iter_batches(ROWS, LENGTH, start_step=9, fingerprint=saved))) == 71
    with pytest.raises(CorpusError, match=r"(?s)source 1.*seed=0.*seed=7"):
        Mixture([source(0), source(1, seed=7)], [1, 1], steps=9).iter_batches(ROWS, LENGTH, fingerprint=saved)


def test_it_reports_the_epochs_and_names_those_that_a_source_lacks(source, capsys):
    assert mixture(source, progress="lines").num_batches(ROWS, LENGTH) == 80
    assert "2.txt: 120 rows (12.5%), 1.67 epochs" in capsys.readouterr().err

    def with_epochs(epochs):
        return Mixture([source(0), source(2, epochs=epochs)], [1, 1], steps=80).iter_batches(ROWS, LENGTH)

    with pytest.raises(ConfigError, match=r"sources\[1\].epochs=6: .*2.txt would run out.* Give it epochs=7"):
        with_epochs(6)
    assert len(list(with_epochs(7))) == 80


def test_sources_that_cannot_be_mixed_are_refused(source):
    for sources, message in [
        ([], "must be a list"),
        ([source(0), [1]], "must be a list"),
        ([source(0), source(1, segments=True)], "differ in keys"),
        ([source(0), source(1, pad_last_batch=True)], "padding"),
        ([source(0), source(1, start_step=3)], "start_step"),
        ([source(0, host_count=2), source(1, host_count=3)], "host 0 of 3"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Mixture(sources, [1, 1], steps=5)
    with pytest.raises(ConfigError, match="the limit is"):
        mixture(source, steps=10**12)
    with pytest.raises(CorpusError, match=r"sources\[2\].*fewer than one batch"):
        mixture(source).num_batches(ROWS, 50)


def test_tf_data_gives_the_same_batches(source):
    data = Mixture([source(0, segments=True), source(1, segments=True)], [1, 2], steps=20)
    batches = drain(lambda: data.as_tf_dataset(ROWS, LENGTH, start_step=3))
    assert_same_batches(batches, data.iter_batches(ROWS, LENGTH, start_step=3))


@pytest.mark.stacks("estimator", "legacy")
@pytest.mark.parametrize("exported", [False, True])
def test_an_estimator_resumes_with_new_weights_but_not_with_a_changed_past(source, tmp_path, exported):
    from tests.corpus.test_estimator import train

    def input_fn(data, name):
        if not exported:
            return data.input_fn(LENGTH)
        data.export_tfrecords(tmp_path / name, ROWS, LENGTH)
        return data.input_fn(LENGTH, tfrecords=tmp_path / name)

    first = train(tmp_path, input_fn(mixture(source, steps=13), "first"), rows=ROWS)
    later = mixture(source, {0: [5, 2, 1], 13: [1, 0, 1]}, steps=30)
    second = train(tmp_path, input_fn(later, "second"), rows=ROWS)
    assert_same_batches([*first.batches.values(), *second.batches.values()], later.iter_batches(ROWS, LENGTH))
    with pytest.raises(CorpusError, match="weights from step 13"):
        train(tmp_path, input_fn(mixture(source), "third"), rows=ROWS)

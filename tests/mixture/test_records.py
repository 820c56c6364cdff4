"""Mixtures of records. A record's id tells which source it is from."""

import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import ConfigError, Mixture
from tests.records.samples import dataset, example, ids, parse, write

pytestmark = pytest.mark.stacks("legacy", "current")

ROWS, SIZE = 12, 10_000


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.setattr("robust_tpu.data.mixture.records._FEWEST_ROWS_AT_ONCE", 3 * ROWS)

    def make(number, sizes):
        return dataset(write(tmp_path / str(number), sizes, encode=lambda n: example(number * SIZE + n)), epochs=12)

    return [make(0, [300, 200]), make(1, [100]), make(2, [30, 31])]


def test_each_row_takes_its_own_records_in_order_and_any_host_resumes(sources):
    weights = {0: [5, 2, 0], 21: [1, 0, 1], 40: [1, 1, 1]}
    data = Mixture(sources, weights, steps=83)
    whole = ids(data, ROWS)
    assert np.bincount(whole.ravel() // SIZE).tolist() == [180 + 114 + 172, 72 + 172, 114 + 172]
    for number, source in enumerate(sources):
        alone = ids(source, ROWS)
        for row, column in enumerate(whole.T):
            taken = column[column // SIZE == number]
            assert taken.tolist() == alone[: len(taken), row].tolist()
    host = Mixture(sources, weights, steps=83, host_index=1, host_count=3)
    assert ids(host, 4, start_step=37, fingerprint=data.fingerprint(ROWS)).tolist() == whole[37:, 4:8].tolist()


def test_a_group_of_steps_may_span_many_windows_and_epochs(sources, monkeypatch):
    data = Mixture(sources[1:], [1, 1], steps=100)
    in_small_groups = ids(data, ROWS).tolist()
    monkeypatch.setattr("robust_tpu.data.mixture.records._FEWEST_ROWS_AT_ONCE", 45 * ROWS)
    assert ids(data, ROWS).tolist() == in_small_groups
    assert ids(data, ROWS, start_step=17).tolist() == in_small_groups[17:]


def test_each_source_may_have_a_parse_of_its_own(sources):
    def labelled(label):
        return lambda records: (parse(records), tf.fill([tf.shape(records)[0], 2], label))

    data = Mixture(sources[:2], [1, 1], steps=9)
    batches = list(data.iter_batches(ROWS, parse=[labelled(0), labelled(1)]))
    assert [features["id"].tolist() for features, _ in batches] == ids(data, ROWS).tolist()
    assert all((features["id"] // SIZE == labels.T).all() for features, labels in batches)
    with pytest.raises(ConfigError, match=r"parse\[1\]'s result.*a row differs"):
        data.iter_batches(ROWS, parse=[labelled(0), labelled(1.0)])
    with pytest.raises(ConfigError, match="one for each of the 2 sources"):
        data.iter_batches(ROWS, parse=[parse])


@pytest.mark.stacks("estimator", "legacy")
def test_an_estimator_resumes_also_after_a_lost_session(sources, tmp_path):
    from tests.corpus.test_estimator import train

    data = Mixture(sources[1:], [2, 1], steps=30)
    recorder = train(tmp_path, data.input_fn(parse), rows=ROWS, abort_at=14)
    assert recorder.sessions == 2
    assert [batch["id"].tolist() for batch in recorder.batches.values()] == ids(data, ROWS).tolist()

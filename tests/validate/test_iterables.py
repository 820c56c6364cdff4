"""check_dataset on grain datasets and other iterables, and on hosts that do not divide the data."""

import itertools
import threading

import grain
import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import check_dataset
from tests.support.processes import python

from .outcomes import problems, summary

pytestmark = pytest.mark.stacks("current")


def check(dataset, **options):
    return summary(problems(check_dataset, dataset, **{"global_batch_size": 8, "progress": "none", **options}))


def numbers(count=64):
    return grain.MapDataset.range(count).map(lambda n: {"ids": np.full(4, n), "label": n})


def part(data, context):
    return data[context.input_pipeline_id :: context.num_input_pipelines]


def failing():
    yield np.zeros(8)
    raise KeyError("image")


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (lambda: numbers().repeat().batch(8), {"steps": 10**9}, []),
        (lambda: numbers().batch(8), {}, ["finite-input dataset?"]),
        (lambda: numbers().batch(8), {"steps": 9}, ["too-few-batches steps"]),
        (lambda: numbers().filter(lambda x: x["label"] < 40).to_iter_dataset().batch(8), {"steps": 5}, []),
        (lambda: numbers(45).batch(8), {"mode": "eval"}, ["dynamic-shape features['ids']?"]),
        (lambda: numbers().batch(4), {"steps": 2}, ["wrong-batch-size features['ids']"]),
        (lambda: [(np.zeros((8, 2)), ["a"] * 8)], {"steps": 1}, ["infeed-type labels"]),
        (lambda: (np.zeros((8, n)) for n in itertools.count(1)), {"steps": 5}, ["dynamic-shape features"]),
        (lambda: iter([]), {}, ["no-data dataset"]),
        (failing, {}, ["input-failed dataset"]),
        (lambda: iter(threading.Event().wait, None), {"timeout": 0.2}, ["input-stalled dataset"]),
    ],
)
def test_an_iterable_is_checked_as_it_is_or_from_a_function(make, options, expected):
    assert check(make, **options) == check(make(), **options) == expected


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda context: part(numbers().shuffle(seed=1), context).batch(2), []),
        (lambda context: part(numbers(), context).shuffle(seed=context.input_pipeline_id).repeat(9).batch(1), []),
        (lambda context: part(numbers().map(lambda x: x["label"] % 3), context).batch(2), []),
        (
            lambda context: part(numbers(62), context).batch(2, drop_remainder=True),
            ["too-few-batches steps", "unequal-hosts dataset"],
        ),
        (lambda context: numbers().shuffle(seed=np.random.randint(2**30)).batch(2), ["duplicate-input dataset?"]),
        (
            lambda context: part(numbers(4096).shuffle(seed=context.input_pipeline_id), context).batch(2),
            ["shuffle-before-shard dataset?"],
        ),
    ],
)
def test_the_hosts_of_a_grain_dataset_are_compared(make, expected, monkeypatch):
    # A busy machine must compare as many rows as an idle one.
    monkeypatch.setattr("robust_tpu.validate.inputs.dataset.PROBE_SECONDS", 120)
    assert check(make, host_count=4, replica_count=8, steps=8) == expected


def sharded(before, after=lambda rows: rows):
    def make(context):
        rows = before(tf.data.Dataset.range(64), context.input_pipeline_id)
        return after(rows.shard(context.num_input_pipelines, context.input_pipeline_id)).batch(4, True)

    return make


@pytest.mark.parametrize("global_seed", [None, 7])
def test_hosts_that_shuffle_differently_before_they_shard_are_noticed(global_seed):
    def found(make):
        return check(make, host_count=2, steps=8)

    tf.random.set_seed(global_seed)
    try:
        differing = ["shuffle-before-shard dataset?"]
        assert found(sharded(lambda rows, host: rows.shuffle(64))) == ([] if global_seed else differing)
        assert found(sharded(lambda rows, host: rows.shuffle(64, seed=host))) == differing
        assert found(sharded(lambda rows, host: rows.shuffle(64, seed=0))) == []
        assert found(sharded(lambda rows, host: rows, after=lambda rows: rows.shuffle(64))) == []
        assert found(lambda context: tf.data.Dataset.range(64).shuffle(64).batch(4, True)) == [
            "duplicate-input dataset?"
        ]
    finally:
        tf.random.set_seed(None)


def test_grain_needs_no_tensorflow_and_its_workers_drop_batches(tmp_path):
    script = tmp_path / "check.py"
    script.write_text("""
import sys
import grain, pytest, robust_tpu
from absl import flags

def make(context):
    rows = grain.MapDataset.range(45).to_iter_dataset()
    batches = rows.batch(context.get_per_replica_batch_size(8), drop_remainder=True)
    return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=3))

if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    with pytest.raises(robust_tpu.ConfigError, match="the input ends after 3 batch"):
        robust_tpu.check_dataset(make, global_batch_size=8, steps=5)
    assert "tensorflow" not in sys.modules
""")
    result = python(script)
    assert result.returncode == 0, result.stderr


FAILS_WITHOUT_TENSORFLOW = """
import sys
import robust_tpu

def failing():
    yield from {}["image"]

sys.modules["tensorflow"] = None  # Importing it now fails, as if it were not installed.
try:
    robust_tpu.check_dataset(failing, global_batch_size=8)
except robust_tpu.ConfigError as error:
    print(error.problems[0].code, repr(error.__cause__))
"""


def test_the_failure_of_an_iterable_is_named_without_tensorflow():
    result = python("-c", FAILS_WITHOUT_TENSORFLOW)
    assert result.stdout == "input-failed KeyError('image')\n", result.stderr

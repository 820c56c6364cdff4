"""check_dataset: eagerly in TensorFlow 2, and mostly in graphs in TensorFlow 1."""

import gc
import itertools

import numpy as np
import pytest
import tensorflow

from robust_tpu import ConfigError, check_dataset
from tests.records import samples
from tests.support import processes

from .outcomes import problems, summary
from .test_inputs import write_records

tf = tensorflow.compat.v1
Dataset = tensorflow.compat.v2.data.Dataset
eager = pytest.mark.stacks("estimator", "current")


def check(dataset, **options):
    return problems(check_dataset, dataset, **{"global_batch_size": 8, "progress": "none", **options})


def triples(count=32):
    return Dataset.range(count).map(lambda n: ({"ids": tf.fill([4], n)}, n, tf.cast(n, tf.float16)))


def sharded(count, then=lambda rows: rows):
    def make(context):
        rows = triples(count).shard(context.num_input_pipelines, context.input_pipeline_id)
        return then(rows).batch(context.get_per_replica_batch_size(8), drop_remainder=True)

    return make


def uncountable(rows):
    return rows.filter(lambda *_: True)


def endless(change):
    return lambda: Dataset.range(1, 99).repeat().map(change).batch(8, True)


def generated(source):
    return lambda: Dataset.from_generator(source, tf.int32, tf.TensorShape([])).batch(8, True)


def test_a_dataset_with_weights_passes_as_it_is_or_from_a_function():
    def make(rows=8):
        return triples().repeat().batch(rows, True)

    generated(itertools.count)()  # In TensorFlow 1, it shares the graph.
    assert check(make()) == check(make, tpu_type="v3-32", replica_count=8) == []


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (lambda: triples().repeat().batch(8, True), {"tpu_type": "tpu7x-8"}, []),
        (lambda: triples().repeat().batch(4, True), {"host_count": 2}, []),
        (lambda: triples().repeat().batch(4, True), {}, ["wrong-batch-size features['ids']"]),
        (lambda: Dataset.range(9).repeat(), {}, ["wrong-batch-size features"]),
        (lambda: Dataset.range(5).batch(8), {"mode": "eval"}, ["dynamic-shape features?"]),
        (lambda: Dataset.range(5).batch(8, True), {}, ["no-data dataset"]),
        (lambda: triples().batch(8, True), {"tpu_type": "v6e-16"}, ["indivisible-batch global_batch_size"]),
        (lambda: triples().batch(8, True), {"steps": 5}, ["too-few-batches steps"]),
        (lambda: uncountable(triples()).batch(8, True), {"steps": 4}, []),
        (lambda: triples().batch(8, True), {"mode": "eval"}, []),
        (lambda: triples().batch(8, True), {"mode": "eval", "host_count": 2}, ["not-checked dataset?"]),
        (lambda: triples().batch(8, True), {}, ["finite-input dataset?"]),
        (lambda: uncountable(triples(10**9)).batch(8, True), {}, ["finite-input dataset?"]),
        (lambda: uncountable(triples().repeat().take(40)).batch(8, True), {}, ["finite-input dataset?"]),
        (lambda: uncountable(triples()).repeat().batch(8, True), {}, []),
        (generated(itertools.count), {}, ["python-op dataset?"]),
        (generated(lambda: range(20)), {}, ["finite-input dataset?", "python-op dataset?"]),
        (endless(lambda n: tf.reshape(tf.py_function(abs, [n], tf.int64), [])), {}, ["python-op dataset?"]),
        (endless(lambda n: tf.py_func(abs, [n], tf.int64)), {"ignore": ["python-op"]}, ["dynamic-shape features"]),
        (endless(lambda n: (n, n, tf.strings.as_string(n))), {}, ["infeed-type weights"]),
        (endless(lambda n: (n, tf.SparseTensor([[0]], [n], [2]))), {}, ["bad-input-structure labels"]),
        (
            lambda: Dataset.range(99).map(tf.range).repeat().padded_batch(8, [None], None, True),
            {},
            ["dynamic-shape features"],
        ),
        pytest.param(lambda: Dataset.range(9).repeat().batch(8, True).map(lambda n: (n, n, None)), {}, [], marks=eager),
        (lambda: {"ids": np.zeros(8)}, {}, ["bad-input-structure dataset()"]),
        (
            lambda: tf.data.TFRecordDataset("/no/such/file").map(tf.strings.length).batch(8, True),
            {},
            ["no-files dataset"],
        ),
        (sharded(64, Dataset.repeat), {"host_count": 4, "replica_count": 8}, []),
        (sharded(64), {"host_count": 2, "replica_count": 8, "steps": 8}, []),
        (sharded(64), {"host_count": 2, "replica_count": 8, "steps": 9}, ["too-few-batches steps"]),
        (sharded(64, uncountable), {"host_count": 4}, ["finite-input dataset?"]),
        (sharded(63), {"host_count": 4, "steps": 7}, []),
        (sharded(10**9, uncountable), {"host_count": 2, "mode": "eval", "timeout": 5}, ["not-checked timeout?"]),
        (lambda ctx: triples().repeat().batch(4, True), {"host_count": 2}, ["duplicate-input dataset?"]),
        (lambda *, input_context=None: sharded(8, Dataset.repeat)(input_context), {"host_count": 2}, []),
        (lambda ctx: Dataset.range(99).batch(8, True), {"tpu_type": "v3-8"}, ["wrong-batch-size features"]),
        (lambda params: None, {}, ["bad-argument dataset"]),
        ("train-*", {}, ["bad-argument dataset"]),
        (triples, {"host_count": 2, "replica_count": 3}, ["bad-argument replica_count"]),
    ],
)
def test_verdicts(make, options, expected):
    assert summary(check(make, **options)) == expected


@pytest.mark.parametrize("then", [lambda rows: rows, uncountable])
def test_unequal_hosts_are_named(then):
    [problem] = check(sharded(63, then), host_count=4, mode="eval")
    assert problem.code == "unequal-hosts"
    assert "host 3 has 7 step(s) and host 0 has 8" in problem.rule


def test_a_host_without_data_is_named():
    [problem] = check(sharded(3, Dataset.repeat), host_count=4)
    assert problem.code == "no-data"
    assert problem.rule.startswith("on host 3, ")


def test_our_own_records_pass_on_every_host(tmp_path):
    records = samples.dataset(samples.write(tmp_path, [70, 33]))

    def make(context):
        return records.as_tf_dataset(context.get_per_replica_batch_size(8), parse=samples.parse, input_context=context)

    assert check(make, host_count=2, replica_count=4, steps=records.num_batches(8)) == []


def test_a_parse_mismatch_gives_the_key_and_both_sides(tmp_path):
    write_records(tmp_path / "a.tfrecord")
    spec = {"ids": tf.io.FixedLenFeature([8], tf.int64)}
    records = tf.data.TFRecordDataset(str(tmp_path / "a.tfrecord"))
    [problem] = check(records.batch(8, True).map(lambda some: tf.io.parse_example(some, spec)))
    assert f"expects 8 values, and record 0 of {tmp_path / 'a.tfrecord'} holds 4" in problem.rule


@eager
def test_eager_code_tables_and_variables_work():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
    offset = tensorflow.Variable(3)

    def make():
        count = sum(1 for _ in Dataset.range(int(offset.numpy())))
        return (
            Dataset.from_tensor_slices(["a"] * count)
            .map(lambda word: table.lookup(word) + offset)
            .repeat()
            .batch(8, True)
        )

    assert check(make) == []


def test_a_failure_keeps_its_traceback():
    with pytest.raises(ConfigError, match="input-failed") as caught:
        check_dataset(lambda: {}["vocabulary"], global_batch_size=8)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def resource_handles():
    return sum(type(one).__name__ == "EagerTensor" and one.dtype == tf.resource for one in gc.get_objects())


@eager
@pytest.mark.parametrize("options", [{"steps": 3}, {"mode": "eval"}], ids=["stopped early", "read to its end"])
def test_no_iterator_is_left_for_the_garbage_collector(no_collections, options):
    before = resource_handles()
    assert check(sharded(64, uncountable), host_count=2, **options) == []
    assert resource_handles() <= before


SPINS = """
import time, tensorflow as tf, robust_tpu
tf.compat.v1.enable_eager_execution()
robust_tpu.check_dataset(tf.data.Dataset.range(5).repeat().batch(8, True), global_batch_size=8)
dataset = tf.data.Dataset.range(5).repeat().filter(lambda _: False).batch(8)
try:
    robust_tpu.check_dataset(dataset, global_batch_size=8, timeout=3)
except robust_tpu.ConfigError as error:
    print(*(problem.code for problem in error.problems))
before = time.process_time()
time.sleep(1)
print("idle" if time.process_time() - before < 0.1 else "still spinning")
"""


def test_eagerly_a_valid_dataset_passes_and_a_spinning_one_is_named_and_stopped():
    result = processes.python("-c", SPINS)
    assert (result.returncode, result.stdout.splitlines()) == (0, ["input-stalled", "idle"]), result.stderr

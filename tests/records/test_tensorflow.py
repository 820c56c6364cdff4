"""`parse`, remote workers and distribution."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import ConfigError, CorpusError
from tests.corpus.graphs import drain
from tests.support.processes import python
from tests.support.workers import Worker

from .samples import FEATURES, dataset, ids, parse, write


@pytest.fixture
def pattern(tmp_path):
    return write(tmp_path / "data", [70, 33, 100], ["", "GZIP"])


def test_parse_may_take_a_batch_or_one_record_and_shapes_are_static(pattern):
    def one(record):
        number = tf.io.parse_single_example(record, FEATURES)["id"]
        return {"id": number, "row": tf.fill([3], number)}

    data = dataset(pattern)
    assert [batch["id"].tolist() for batch in data.iter_batches(8, parse=one)] == ids(data, 8).tolist()
    for function, expected in ((None, [[8]]), (parse, [[8]]), (one, [[8], [8, 3]])):
        shapes = tf.compat.v1.data.get_output_shapes(data.as_tf_dataset(8, parse=function))
        assert [shape.as_list() for shape in tf.nest.flatten(shapes)] == expected
    with pytest.raises(KeyError, match="typo"):
        data.as_tf_dataset(8, parse=lambda record: one(record)["typo"])


def test_weights_go_where_keras_and_estimators_look_for_them(pattern):
    data = dataset(pattern, epochs=1, shuffle=False, pad_last_batch=True)

    def last(function):
        return next(data.iter_batches(4, parse=function, start_step=50))

    assert last(lambda r: (parse(r), parse(r)["id"]))[2].tolist() == [1, 1, 1, 0]
    assert last(lambda r: (r, r, tf.fill([4, 2], 0.5)))[2].tolist() == [[0.5, 0.5]] * 3 + [[0, 0]]
    input_fn = data.input_fn(lambda r: (parse(r), r))
    assert drain(lambda: input_fn({"batch_size": 4}))[-1][0]["weights"].tolist() == [1, 1, 1, 0]
    with pytest.raises(ConfigError, match="another name"):
        last(lambda r: {"weights": r})


def test_each_replica_of_an_input_context_gets_its_own_rows(pattern):
    data = dataset(pattern, pad_last_batch=True)
    contexts = [tf.distribute.InputContext(2, host, num_replicas_in_sync=4) for host in range(2)]
    hosts = [drain(lambda c=context: data.as_tf_dataset(3, parse=parse, input_context=c)) for context in contexts]
    for key in ("id", "weights"):
        together = np.hstack([np.reshape([batch[key] for batch in host], (-1, 6)) for host in hosts])
        assert together.tolist() == [batch[key].tolist() for batch in data.iter_batches(12, parse=parse)]


def test_it_runs_on_a_worker_in_another_process(pattern, tmp_path):
    data = dataset(pattern)
    with Worker() as worker:
        config = SimpleNamespace(master=worker.target, model_dir=str(tmp_path / "model"))
        batches = drain(lambda: data.input_fn(parse)({"batch_size": 16}, "train", config), worker.target)
    assert [batch["id"].tolist() for batch in batches] == ids(data, 16).tolist()


@pytest.mark.stacks("estimator", "legacy")
def test_an_estimator_resumes_by_itself_after_a_restart_and_a_lost_session(pattern, tmp_path):
    from tests.corpus.test_estimator import train

    data = dataset(pattern)
    runs = [train(tmp_path, data.input_fn(parse), **options) for options in ({"steps": 7}, {"abort_at": 20}, {})]
    assert [run.sessions for run in runs] == [1, 2, 1]
    assert [batch["id"].tolist() for run in runs for batch in run.batches.values()] == ids(data, 16).tolist()
    with pytest.raises(CorpusError, match=r"current: version 1, seed=1"):
        train(tmp_path, dataset(pattern, seed=1).input_fn(parse))


@pytest.mark.stacks("legacy")
def test_sessions_may_close_while_the_lanes_are_being_read(tmp_path):
    script = """if True:
        import sys; from tests.records.samples import *
        iterator = dataset(sys.argv[1], epochs=20).as_tf_dataset(10, parse=parse).make_initializable_iterator()
        batch = iterator.get_next()
        for _ in range(30):
            with tf.Session() as session:
                session.run(iterator.initializer), session.run(batch)
    """
    assert python("-c", script, write(tmp_path, [50, 50])).returncode == 0

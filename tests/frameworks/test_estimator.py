"""An Estimator's progress that leads nowhere, and its causes over gRPC."""

import logging

import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import RobustTPUError, StallError, StallHook, guard
from robust_tpu.data.resume import FINGERPRINT_FILE
from tests.support.workers import Worker
from tests.watch import jobs

pytestmark = pytest.mark.stacks("estimator", "legacy")


class Until(tf.train.SessionRunHook):
    def __init__(self, condition):
        self._condition = condition

    def after_run(self, run_context, run_values):
        if self._condition():
            run_context.request_stop()


def batches(count=None):
    return lambda: tf.data.Dataset.from_tensors([1.0]).repeat(count)


@pytest.mark.parametrize("kind", ["Estimator", "TPUEstimator"])
def test_training_that_falls_short_is_reported(tmp_path, caplog, kind):
    estimator = guard(jobs.make_estimator(kind, tmp_path))

    def said(count, **steps):
        caplog.clear()
        estimator.train(lambda params: batches(count)(), **steps)
        ours = [record for record in caplog.records if record.name == "robust_tpu"]
        return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]

    with pytest.raises(RobustTPUError, match="training made no step: the input ended at step 0 of 9"):
        said(0, max_steps=9)
    assert "the input ended at step 4 of 9" in said(4, max_steps=9)[-1]
    assert not [line for line in said(None, max_steps=9) if "step" in line and "slow" not in line]
    assert "has reached max_steps=5" in said(None, max_steps=5)[-1]
    with pytest.raises(RobustTPUError, match="at step 9 of 12"):
        said(0, steps=3)
    (tmp_path / FINGERPRINT_FILE).write_text("{}")
    assert "is at the end of the data" in said(0, steps=3)[-1]


def test_an_endless_evaluation_is_announced_and_ended(tmp_path, caplog):
    estimator = guard(jobs.make_estimator("Estimator", tmp_path))
    estimator.train(batches(), max_steps=1)
    estimator.evaluate(batches(), steps=3)
    estimator.evaluate(batches(3))
    estimator.evaluate(lambda: batches()().take(3).map(tf.abs))
    estimator.evaluate(lambda: tf.data.Dataset.zip((batches()(), batches(3)())).map(tf.add))
    assert "no end" not in caplog.text
    with pytest.raises(StallError, match="evaluation has no end"):
        estimator.evaluate(lambda: batches()().filter(lambda _: True).prefetch(1), hooks=[StallHook(1, 6)])
    assert "this evaluation has no end" in caplog.text


def test_an_empty_file_is_blamed_on_the_input_and_not_on_the_cpu(tmp_path):
    (tmp_path / "empty").touch()

    def read():
        names = tf.data.Dataset.from_tensors(str(tmp_path / "empty")).repeat()
        records = names.apply(tf.data.experimental.parallel_interleave(tf.data.TFRecordDataset, 1, sloppy=True))
        lengths = records.map(lambda record: [[tf.cast(tf.strings.length(record), tf.float32)]])
        return tf.matmul(tf.data.make_one_shot_iterator(lengths.map(tf.stack)).get_next()[None], [[1.0]])[0]

    with pytest.raises(StallError, match="waiting for input"):
        jobs.train_in_session(read, [StallHook(60, 4)])


def test_over_grpc_blocked_input_is_named_and_the_wait_is_measured(caplog):
    def slow():
        return batches(-1)().enumerate().filter(lambda number, _: tf.equal(number % 3000, 0)).map(lambda _, x: x)

    def in_a_loop():
        """Reads inside a `tf.while_loop`, as a TPU host does."""
        iterator = tf.data.make_one_shot_iterator(tf.data.Dataset.range(2**62).filter(lambda number: number < 6))

        def add(n, total):
            return n + 1, total + tf.cast(iterator.get_next(), tf.float32)

        return tf.while_loop(lambda n, _: n < 2, add, [0, 0.0])[1][None]

    with Worker() as worker:
        reported = Until(lambda: "of the time waiting for input" in caplog.text)
        runs = jobs.train_in_session(slow, [StallHook(30, report_every=1), reported], steps=5000, master=worker.target)
        assert runs < 5000
        for source, master in ((jobs.blocked_queue, worker.target), (in_a_loop, worker.target), (in_a_loop, "")):
            with pytest.raises(StallError, match="likely cause: waiting for input"):
                jobs.train_in_session(source, [StallHook(2)], master=master)

"""`input_fn` under real Estimators."""

import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import ConfigError, CorpusError, check_input_fn

from .graphs import drain
from .samples import assert_same_batches, stacked

pytestmark = pytest.mark.stacks("estimator", "legacy")

v1 = tf.compat.v1
ROWS, STEPS = 16, 20


class Recorder(v1.train.SessionRunHook):
    """Keeps the batch that each global step was trained on. With `abort_at`, it loses the session there once."""

    def __init__(self, abort_at=None):
        self.batches, self.sessions, self.features = {}, 0, None
        self._abort_at = abort_at

    def after_create_session(self, session, coord):
        self.sessions += 1
        self._step = session.run(v1.train.get_global_step(session.graph))

    def before_run(self, context):
        if self._step == self._abort_at and self.sessions == 1:
            raise tf.errors.AbortedError(None, None, "the worker was restarted")
        return v1.train.SessionRunArgs(self.features)

    def after_run(self, context, values):
        self.batches[self._step] = values.results
        self._step += 1


def train(folder, input_fn, *, steps=None, abort_at=None, rows=ROWS, **config):
    """Train a TPUEstimator on the CPU, and return the Recorder."""
    recorder = Recorder(abort_at)
    estimator(folder, recorder, rows, **config).train(input_fn, steps=steps, hooks=[recorder])
    return recorder


def estimator(folder, recorder, rows=ROWS, use_tpu=False, **config):
    def model_fn(features, mode, params):
        recorder.features = features
        with tf.control_dependencies(list(features.values())):
            step = v1.assign_add(v1.train.get_global_step(), 1)
        metrics = (
            (lambda weights: {"share": v1.metrics.mean(weights)}, [features["weights"]]) if mode == "eval" else None
        )
        return v1.estimator.tpu.TPUEstimatorSpec(mode, loss=tf.constant(0.0), train_op=step, eval_metrics=metrics)

    config = v1.estimator.tpu.RunConfig(model_dir=str(folder / "model"), save_checkpoints_steps=10, **config)
    return v1.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=use_tpu, eval_on_tpu=False, train_batch_size=rows, eval_batch_size=rows
    )


def test_training_resumes_at_the_checkpoint_and_ends_with_the_data(numbered, tmp_path):
    data = numbered.dataset()
    first = train(tmp_path, data.input_fn(STEPS), steps=13)
    second = train(tmp_path, numbered.dataset().input_fn(STEPS))
    assert_same_batches([*first.batches.values(), *second.batches.values()], data.iter_batches(ROWS, STEPS))
    assert not train(tmp_path, data.input_fn(STEPS)).batches


@pytest.mark.parametrize("exported", [False, True])
def test_a_session_recovered_in_process_resumes_at_the_checkpoint(numbered, tmp_path, exported):
    data = numbered.dataset()
    data.export_tfrecords(tmp_path / "records", ROWS, STEPS)
    recorder = train(tmp_path, data.input_fn(STEPS, tfrecords=tmp_path / "records" if exported else None), abort_at=25)
    assert recorder.sessions == 2
    assert_same_batches(recorder.batches.values(), data.iter_batches(ROWS, STEPS))


def test_a_resume_on_other_data_is_refused_until_first_step_says_so(numbered, tmp_path):
    train(tmp_path, numbered.dataset().input_fn(STEPS), steps=4)
    other = numbered.dataset(seed=1)
    with pytest.raises(CorpusError, match=r"(?s)saved: +seed=0.*current: seed=1.*first_step=4"):
        train(tmp_path, other.input_fn(STEPS))
    with pytest.raises(CorpusError, match="current: 8 rows"):
        train(tmp_path, numbered.dataset().input_fn(STEPS), rows=8)
    with pytest.raises(ConfigError, match=r"first_step=5.*Pass 4"):
        train(tmp_path, other.input_fn(STEPS, first_step=5))
    runs = [train(tmp_path, other.input_fn(STEPS, first_step=4), steps=steps) for steps in (3, None)]
    assert_same_batches([batch for run in runs for batch in run.batches.values()], other.iter_batches(ROWS, STEPS))
    with pytest.raises(ConfigError, match="epochs=1: the data ends at step"):
        train(tmp_path, numbered.dataset(seed=1, epochs=1).input_fn(STEPS, first_step=4))


def test_evaluation_covers_every_token_whatever_the_step(numbered, tmp_path):
    train(tmp_path, numbered.dataset().input_fn(STEPS), steps=4)
    held_out = numbered.dataset(test=True, epochs=1, pad_last_batch=True)
    input_fn = held_out.input_fn(STEPS)
    for given in (input_fn, lambda params: input_fn(params)):
        share = estimator(tmp_path, Recorder()).evaluate(given)["share"]
        assert round(share * held_out.num_batches(ROWS, STEPS) * ROWS * STEPS) == numbered.num_tokens


def test_a_plain_estimator_resumes_under_a_strategy(numbered, tmp_path):
    data, seen = numbered.dataset(), []

    def model_fn(features, mode):
        record = v1.py_func(lambda ids: seen.append(ids.copy()), [features["token_ids"]], [])
        with tf.control_dependencies([record]):
            loss = tf.identity(v1.get_variable("weight", []))
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    for _ in range(2):
        config = tf.estimator.RunConfig(
            str(tmp_path / "model"), train_distribute=v1.distribute.MirroredStrategy(["/cpu:0"])
        )
        tf.estimator.Estimator(model_fn, config=config).train(data.input_fn(STEPS, batch_size=ROWS), steps=3)
    assert np.array_equal(seen, [batch["token_ids"] for batch in data.iter_batches(ROWS, STEPS)][:6])


def test_the_batch_size_must_come_from_somewhere(numbered):
    with pytest.raises(ConfigError, match="needs a batch size"):
        numbered.dataset().input_fn(STEPS)({})


def test_it_passes_the_infeed_check(numbered):
    input_fn = numbered.dataset(bidirectional=True, pad_last_batch=True).input_fn(STEPS)
    problems = check_input_fn(input_fn, batch_size=ROWS)
    assert [problem.code for problem in problems] == ["python-op", "finite-input"]  # Both are warnings, and true.


@pytest.mark.stacks("estimator")
@pytest.mark.parametrize(
    ("pipeline", "calls", "pulls"), [("PER_HOST_V1", 2, 1), ("PER_HOST_V2", 2, 8), ("BROADCAST", 1, 1)]
)
def test_tpu_estimator_gives_each_host_and_core_its_rows(numbered, tmp_path, monkeypatch, pipeline, calls, pulls):
    """TPUEstimator's own context and batch arithmetic, told that it has two hosts of eight cores."""
    from tensorflow_estimator.python.estimator.tpu import tpu_context

    pod = tf.tpu.experimental.TPUSystemMetadata(16, 2, 8, topology=None, devices=[])
    monkeypatch.setattr(tpu_context._InternalTPUContext, "_get_tpu_system_metadata", lambda self: pod)
    kind = getattr(v1.estimator.tpu.InputPipelineConfig, pipeline)
    tpu_config = v1.estimator.tpu.TPUConfig(per_host_input_for_training=kind)
    tpu_estimator = estimator(tmp_path, Recorder(), rows=64, use_tpu=True, tpu_config=tpu_config)
    data = numbered.dataset()
    on_host = tpu_estimator._call_input_fn(data.input_fn(STEPS), "train")
    with tpu_estimator._ctx.with_mode("train") as context:
        contexts = [tpu_context.TPUContext(context, invocation_index=host, host_id=host) for host in range(calls)]
        hosts = [drain(lambda context=context: on_host(context)) for context in contexts]
    cores = [host[core::pulls] for host in hosts for core in range(pulls)]
    assert_same_batches(map(stacked, zip(*cores)), data.iter_batches(64, STEPS))

"""check_step on real TPUEstimators."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import ConfigError, check_step

from .estimators import estimator, tpu
from .outcomes import problems, summary

pytestmark = pytest.mark.stacks("estimator", "legacy")
lowers = pytest.mark.stacks("estimator")
BATCH = ({"x": tf.TensorSpec([128, 16])}, tf.TensorSpec([128], tf.int32))


def model(change=lambda hidden: hidden, **spec):
    def model_fn(features, labels, mode, params):
        assert params["batch_size"] == features["x"].shape[0] == 16
        hidden = tf.layers.batch_normalization(tf.layers.dense(features["x"], 8), training=True)
        loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dropout(change(hidden), training=True))
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.AdamOptimizer())
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            train_op = optimizer.minimize(loss, tf.train.get_global_step())
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op, **spec)

    return model_fn


def in_python(hidden):
    return hidden + tf.reshape(tf.py_func(lambda: 1 / 0, [], tf.float32), [])


def huge(hidden):
    return hidden + tf.gather(tf.get_variable("table", [2**28, 8]), tf.zeros([16], tf.int32))


@lowers
def test_a_sound_model_passes_and_its_folder_is_untouched(tmp_path):
    host_call = (lambda value: tf.py_func(print, [value], []), [np.zeros(1)])
    report = check_step(estimator(model(host_call=host_call), model_dir=str(tmp_path)), BATCH, tpu_type="v3-8")
    weights, statistics, powers_and_step, inputs = 16 * 8 + 3 * 8, 2 * 8, 4, 16 * 17
    assert (report, report.min_bytes) == ([], 4 * (3 * weights + statistics + powers_and_step + inputs))
    assert "lowered for XLA" in str(report) and "Not checked: activations" in str(report)
    assert list(tmp_path.iterdir()) == []


@lowers
def test_an_op_that_cannot_be_compiled_is_refused_with_its_line():
    with pytest.raises(ConfigError, match=r"op='PyFunc'.*test_estimator_steps.py:\d+ \(`return hidden \+ tf.resh"):
        check_step(estimator(model(in_python)), BATCH, tpu_type="v3-8")


@lowers
def test_state_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(ConfigError, match=r"at least 24.0 GiB .* one of a v3-8 has 16.0 GiB"):
        check_step(estimator(model(huge)), BATCH, tpu_type="v3-8")


@lowers
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda hidden: tf.tpu.outside_compilation(in_python, hidden), []),
        (lambda hidden: tf.tpu.cross_replica_sum(hidden), []),
        (lambda hidden: tf.cond(hidden[0, 0] > 0, lambda: hidden, lambda: -hidden), []),
        (lambda hidden: tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(8), hidden[..., None], dtype=tf.float32)[1], []),
        (lambda hidden: hidden + tf.reduce_sum(tf.range(hidden[0, 0])), ["dynamic-shape op"]),
        (lambda hidden: hidden + tf.strings.to_number(tf.as_string(hidden)), ["unsupported-op op"]),
        (lambda hidden: hidden @ hidden, ["step-failed step"]),
    ],
)
def test_verdicts(change, expected):
    assert summary(problems(check_step, estimator(model(change)), BATCH, tpu_type="v3-8")) == expected


@lowers
def test_a_mesh_tensorflow_model_cannot_be_judged(mtf):
    report = check_step(estimator(model(lambda hidden: mtf.Graph())), BATCH, tpu_type="v3-8")
    assert (summary(report), report.min_bytes) == (["not-checked step?"], None)
    assert "cannot be judged: it is a Mesh TensorFlow model" in str(report)


@pytest.mark.stacks("legacy")
def test_tensorflow_1_cannot_judge():
    assert "TensorFlow 1 cannot lower" in str(check_step(estimator(model(in_python)), BATCH, tpu_type="v3-8"))

"""check_step on tf.functions, and on Keras 3 models on TensorFlow."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from robust_tpu import ConfigError, check_step

from .outcomes import problems, summary

pytestmark = pytest.mark.stacks("estimator", "current")
ROWS = tf.TensorSpec([32, 16])


def check(function, batch=ROWS, **options):
    return summary(problems(check_step, tf.function(function), batch, tpu_type="v2-8", **options))


def through_text(rows):
    return tf.strings.to_number(tf.strings.as_string(rows))


def in_a_loop(rows):
    for _ in tf.range(3):
        rows += tf.reshape(tf.py_function(lambda: 1 / 0, [], tf.float32), [])
    return rows


def test_a_sound_step_passes_and_changes_nothing():
    weights = tf.Variable(tf.ones([16, 4]))

    @tf.function
    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((inputs @ weights - targets) ** 2)
        weights.assign_sub(tf.compat.v1.tpu.cross_replica_sum(tape.gradient(loss, weights)))
        return loss

    report = check_step(step, (np.ones((32, 16), "float32"), np.ones((32, 4), "float32")), tpu_type="v2-8")
    assert (report, report.min_bytes, weights.numpy().sum()) == ([], 4 * (16 * 4 + 4 * 20), 64)
    assert "lowered for XLA" in str(report) and "fit" not in str(report)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rows: tf.reduce_sum(tf.boolean_mask(rows, rows > 0)), []),
        (lambda rows: tf.compat.v1.tpu.outside_compilation(through_text, rows), []),
        (lambda rows: (tf.debugging.assert_positive(rows), rows)[1], []),
        (lambda rows: (tf.print(rows), rows)[1], ["host-op op?"]),
        (through_text, ["unsupported-op op"]),
        (in_a_loop, ["unsupported-op op"]),
        (
            lambda rows: tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(rows), rows, False, True),
            ["unsupported-op op"],
        ),
        (lambda rows: tf.signal.fft(tf.cast(rows, tf.complex128)), ["unsupported-dtype dtype"]),
        (lambda rows: tf.range(rows[0, 0]), ["dynamic-shape op"]),
        (lambda rows: rows @ rows, ["step-failed step"]),
    ],
)
def test_verdicts(function, expected):
    assert check(function) == expected


def test_a_refusal_has_the_line_and_the_replacement_and_soft_placement_makes_it_a_warning(monkeypatch):
    with pytest.raises(
        ConfigError, match=r"test_tf_steps.py:\d+ \(`return tf.strings.to_n.* Turn strings into numbers"
    ):
        check_step(tf.function(through_text), ROWS, tpu_type="v2-8")
    from tensorflow.python.eager import context

    monkeypatch.setattr(context.context(), "_soft_device_placement", None)  # So that it is put back.
    tf.config.set_soft_device_placement(True)
    assert check(through_text) == ["host-op op?"]


def test_the_batch_must_be_static_divisible_and_fit():
    assert check(tf.abs, tf.TensorSpec([None, 16])) == ["dynamic-shape batch"]
    assert check(lambda rows: rows, tf.TensorSpec([30, 16])) == ["indivisible-batch batch"]
    with pytest.raises(ConfigError, match=r"16.0 GiB of inputs\), and one of a v2-8 has 8.0 GiB"):
        check_step(tf.function(lambda rows: tf.reduce_sum(rows)), tf.TensorSpec([2**19, 2**16]), tpu_type="v2-8")


def test_a_step_that_hangs_while_it_is_traced_is_given_up_on():
    assert check(lambda rows: threading.Event().wait(), timeout=0.5) == ["not-checked step?"]

"""Tiny real training jobs, and the ways to make them hang."""

import time

import tensorflow.compat.v1 as tf


def ones(count=None):
    return tf.data.Dataset.from_tensors([1.0]).repeat(count)


def blocked_queue(after=3):
    """A batch from a queue that runs dry."""
    queue = tf.FIFOQueue(after + 1, tf.float32, shapes=[[1]])
    tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, queue.enqueue_many([tf.ones([after, 1])]))
    return queue.dequeue()


def spinning(after=3):
    return ones(after).concatenate(ones().filter(lambda x: x[0] < 0))


def generated(pause):
    """A dataset that calls `pause(n)` in Python before its nth batch."""

    def generate():
        for number in range(10**9):
            pause(number)
            yield [1.0]

    return tf.data.Dataset.from_generator(generate, tf.float32, tf.TensorShape([1]))


def blocked_generator(after=3):
    return generated(lambda number: time.sleep(3600 if number == after else 0))


def next_batch(source):
    return source if tf.is_tensor(source) else tf.data.make_one_shot_iterator(source).get_next()


def model(batch, increment=1):
    """Returns the loss and a train op that adds `increment` to the global step."""
    loss = tf.reduce_sum(tf.get_variable("weight", [], initializer=tf.ones_initializer()) * batch)
    with tf.control_dependencies([loss]):
        return loss, tf.group(tf.assign_add(tf.train.get_or_create_global_step(), increment))


def train_in_session(make_input, hooks, steps=10, increment=1, **session_options):
    """Train under a MonitoredTrainingSession. Returns the number of runs."""
    with tf.Graph().as_default():
        _, train_op = model(next_batch(make_input()), increment() if callable(increment) else increment)
        hooks = [*hooks, tf.train.StopAtStepHook(last_step=steps)]
        runs = 0
        with tf.train.MonitoredTrainingSession(hooks=hooks, **session_options) as session:
            while not session.should_stop():
                session.run(train_op)
                runs += 1
        return runs


def make_estimator(kind, model_dir, increment=1, in_model_fn=lambda: None, tpu_config=None, **config):
    """An "Estimator", a "TPUEstimator" on the CPU, or one with "use_tpu", which needs `fake_tpu`."""
    tpu = tf.estimator.tpu
    make_spec = tf.estimator.EstimatorSpec if kind == "Estimator" else tpu.TPUEstimatorSpec

    def model_fn(features, mode, params):
        in_model_fn()
        loss, train_op = model(features, increment)
        metrics = {} if kind == "Estimator" else {"eval_metrics": (lambda x: {"mean": tf.metrics.mean(x)}, [features])}
        return make_spec(mode, loss=loss, train_op=train_op, predictions={"output": features * 2}, **metrics)

    if kind == "Estimator":
        return tf.estimator.Estimator(model_fn, config=tf.estimator.RunConfig(str(model_dir), **config))
    run_config = tpu.RunConfig(tpu_config or tpu.TPUConfig(), model_dir=str(model_dir), **config)
    sizes = {"train_batch_size": 1, "eval_batch_size": 1, "predict_batch_size": 1}
    return tpu.TPUEstimator(model_fn, config=run_config, use_tpu=kind == "use_tpu", **sizes)


class After(tf.train.SessionRunHook):
    """Calls `action()` after the runs that `when(run number)` picks; by default only the third."""

    def __init__(self, action, when=lambda run: run == 3):
        self._action, self._when, self._runs = action, when, 0

    def after_run(self, run_context, run_values):
        self._runs += 1
        if self._when(self._runs):
            self._action()


def reset_session():
    """What TPUEstimator's hooks do on a preemption notice."""
    if not hasattr(tf, "estimator"):  # The class left with TPUEstimator. It was this with a fixed message.
        raise tf.errors.AbortedError(None, None, "Resetting session loop due to worker shutdown.")
    from tensorflow.python.tpu.session_support import CoordinatorResetError

    raise CoordinatorResetError()

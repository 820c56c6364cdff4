"""StallHook and guard on Estimator and TPUEstimator, the latter also on a stood-in TPU."""

import contextlib
import gc
import os
import signal
import socket
import threading
import time

import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import ConfigError, StallError, StallHook, guard
from robust_tpu.watch import monitor
from tests.support.fake_tpu import fake_tpu
from tests.support.workers import Worker

from . import jobs

pytestmark = pytest.mark.stacks("estimator", "legacy")

TIMEOUT = 1.0
SLOW = 1.6
KINDS = ["Estimator", "TPUEstimator", "use_tpu"]
# What the validator says of a TPU job with no TPU.
NO_TPU = ("no-tpu",)


@pytest.fixture(autouse=True)
def tpu():
    with contextlib.ExitStack() as stand_ins:
        stand_ins.enter_context(fake_tpu())
        yield stand_ins


@pytest.fixture(params=["hook", "guard"])
def protect(request):
    """Protects an estimator, and returns the hooks to pass."""

    def protect(estimator, step_timeout=TIMEOUT):
        if request.param == "hook":
            return [StallHook(step_timeout, 60)]
        guard(estimator, step_timeout, 60, ignore=NO_TPU)
        return []

    return protect


def ones(params):
    return jobs.ones()


def one_core(iterations=2):
    return tf.estimator.tpu.TPUConfig(iterations_per_loop=iterations)


def call(estimator, method, make_input, hooks, steps=10):
    def input_fn(params):
        return make_input()

    if method == "predict":
        return list(estimator.predict(input_fn, hooks=hooks))
    return getattr(estimator, method)(input_fn, hooks=hooks, steps=steps)


@pytest.mark.parametrize("method", ["train", "evaluate", "predict"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.stacks("estimator")
def test_an_input_that_stops_raises_in_every_mode(tmp_path, protect, block, kind, method):
    estimator = jobs.make_estimator(kind, tmp_path)
    estimator.train(ones, steps=2)
    hooks = protect(estimator)
    with pytest.raises(StallError) as stall:
        call(estimator, method, lambda: jobs.generated(lambda number: number == 6 and block()), hooks)
    assert stall.value.report.cause == "waiting for input"
    assert stall.value.report.deadline_seconds < 10
    assert stall.value.report.last_checkpoint == str(tmp_path / "model.ckpt-2")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_job_gives_the_stock_results(tmp_path, protect, kind):
    estimator = jobs.make_estimator(kind, tmp_path)
    hooks = protect(estimator, 60)
    call(estimator, "train", jobs.ones, hooks)
    assert call(estimator, "evaluate", jobs.ones, hooks).items() >= {"loss": 1.0, "global_step": 10}.items()
    assert call(estimator, "predict", lambda: jobs.ones(3), hooks) == [{"output": 2.0}] * 3


def test_a_tpu_loop_longer_than_the_deadline_is_no_stall(tmp_path, protect):
    estimator = jobs.make_estimator("use_tpu", tmp_path, tpu_config=one_core(iterations=8))
    slow = lambda: jobs.generated(lambda _: time.sleep(SLOW / 8))  # noqa: E731
    hooks = protect(estimator)
    call(estimator, "train", slow, hooks, steps=16)
    assert call(estimator, "evaluate", slow, hooks, steps=16)["global_step"] == 16


def test_a_worker_that_freezes_under_a_tpu_job_raises(tmp_path, protect):
    with Worker() as worker:
        estimator = jobs.make_estimator(
            "use_tpu", tmp_path, master=worker.target, tpu_config=tf.estimator.tpu.TPUConfig(2, tpu_job_name="worker")
        )
        with pytest.raises(StallError, match="worker not answering"):
            call(estimator, "train", jobs.ones, [*protect(estimator), jobs.After(worker.freeze)], steps=100)


def test_a_tpu_that_never_initializes_raises(tmp_path):
    estimator = jobs.make_estimator("use_tpu", tmp_path)
    with fake_tpu(initialize=lambda: tf.FIFOQueue(1, tf.int32).dequeue()), pytest.raises(
        StallError, match="first step"
    ):
        estimator.train(ones, [StallHook(60, 5)], steps=2)


def test_an_infeed_error_is_raised_as_itself(tmp_path, protect):
    def unparsable():
        return tf.data.Dataset.from_tensors(["one"]).repeat().map(tf.strings.to_number)

    estimator = jobs.make_estimator("use_tpu", tmp_path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="could not correctly convert"):
        call(estimator, "train", unparsable, protect(estimator, 60))


def test_a_slow_consumer_of_predictions_is_no_stall(tmp_path, protect):
    estimator = jobs.make_estimator("TPUEstimator", tmp_path)
    hooks = protect(estimator)
    predictions = estimator.predict(lambda params: jobs.ones(3), hooks=hooks)
    assert [next(predictions), next(predictions)] == [{"output": 2.0}] * 2
    time.sleep(SLOW)
    assert len(list(predictions)) == 1


def test_nothing_stays_armed_when_predictions_are_dropped(tmp_path, protect):
    estimator = jobs.make_estimator("Estimator", tmp_path)
    hooks = protect(estimator)
    predictions = estimator.predict(ones, hooks=hooks)
    next(predictions)
    assert monitor.running
    del predictions
    gc.collect()
    assert not monitor.running


def test_a_long_evaluation_between_steps_is_no_stall(tmp_path, protect):
    estimator = jobs.make_estimator("Estimator", tmp_path, save_checkpoints_steps=3)
    hooks = protect(estimator)
    evaluation = tf.estimator.EvalSpec(
        lambda: jobs.generated(lambda _: time.sleep(SLOW / 8)), steps=8, hooks=hooks, throttle_secs=0
    )
    metrics, _ = tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(ones, 5, hooks), evaluation)
    assert metrics["global_step"] == 5


def test_guard_covers_a_blocked_input_fn(tmp_path, block):
    def input_fn():
        block()

    with pytest.raises(StallError, match="waiting for input"):
        guard(jobs.make_estimator("Estimator", tmp_path), 60, TIMEOUT).train(input_fn)


def test_guard_covers_a_blocked_model_fn(tmp_path, block):
    with pytest.raises(StallError, match="blocked in model_fn"):
        guard(jobs.make_estimator("TPUEstimator", tmp_path, in_model_fn=block), 60, 3).train(ones, steps=1)


def test_guard_covers_a_hook_that_is_blocked_in_native_code(tmp_path):
    with tf.Graph().as_default():
        dequeue, other_session = tf.FIFOQueue(1, tf.int32).dequeue(), tf.Session()
    estimator = guard(jobs.make_estimator("Estimator", tmp_path), TIMEOUT, 60)
    with pytest.raises(StallError, match="blocked in a hook"):
        estimator.train(ones, [jobs.After(lambda: other_session.run(dequeue))])
    other_session.close()


@pytest.mark.parametrize("kind", ["TPUEstimator", "use_tpu"])
def test_guard_names_a_master_that_never_answers(tmp_path, tpu, kind):
    tpu.close()  # The real search for the TPU, which holds the GIL.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        master = f"grpc://127.0.0.1:{listener.getsockname()[1]}"
        estimator = guard(jobs.make_estimator(kind, tmp_path, master=master), 60, 3, ignore=NO_TPU)
        with pytest.raises(StallError, match=f"(?s)same network.*{master}"):
            estimator.train(ones, steps=1)


def test_guard_validates_and_can_require_a_device(tmp_path):
    misnamed = tf.estimator.tpu.TPUConfig(tpu_job_name="my tpu job ")
    with pytest.raises(ConfigError, match="tpu_job_name"):
        guard(jobs.make_estimator("use_tpu", tmp_path, tpu_config=misnamed), ignore=NO_TPU)
    with pytest.raises(ConfigError, match="no GPU"):
        guard(jobs.make_estimator("TPUEstimator", tmp_path), require_device="GPU").train(ones, steps=1)
    with pytest.raises(ConfigError, match="use Watchdog"):
        guard(object())


def test_ctrl_c_ends_a_guarded_call_and_its_training(tmp_path):
    runs = []
    count = jobs.After(lambda: runs.append(time.sleep(0.01)), when=bool)
    interrupt = jobs.After(lambda: os.kill(os.getpid(), signal.SIGINT))
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        guard(jobs.make_estimator("Estimator", tmp_path)).train(ones, [count, interrupt])
    for thread in set(threading.enumerate()) - threads:
        if thread.name == "robust_tpu call":
            thread.join(30)
            assert not thread.is_alive()
    assert len(runs) >= 3


def test_hooks_under_guard_can_set_signal_handlers(tmp_path):
    def handler(*_):
        pass

    before = signal.getsignal(signal.SIGUSR1)
    install = jobs.After(lambda: signal.signal(signal.SIGUSR1, handler))
    guard(jobs.make_estimator("Estimator", tmp_path)).train(ones, [install], steps=4)
    assert signal.signal(signal.SIGUSR1, before) is handler


def test_a_users_own_hook_overrides_the_timeouts_of_guard(tmp_path):
    estimator = guard(jobs.make_estimator("Estimator", tmp_path))
    with pytest.raises(StallError, match=r"deadline 1\.0 s"):
        estimator.train(lambda: jobs.spinning(), [StallHook(TIMEOUT)])

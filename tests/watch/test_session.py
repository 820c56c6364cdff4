"""StallHook on a MonitoredTrainingSession, which every stack has."""

import contextlib
import glob
import json
import logging
import threading
import time
from types import SimpleNamespace

import pytest
import tensorflow.compat.v1 as tf

from robust_tpu import ConfigError, RequireDeviceHook, StallError, StallHook
from robust_tpu.watch import monitor
from tests.support.workers import Worker

from . import jobs

pytestmark = pytest.mark.stacks("estimator", "legacy")

TIMEOUT = 1.0
SLOW = 1.6


def hook(**options):
    return StallHook(TIMEOUT, 60, **options)


def test_the_report_is_short_on_screen_and_whole_in_the_model_folder(tmp_path, caplog):
    with pytest.raises(StallError) as stall:
        jobs.train_in_session(jobs.blocked_queue, [hook()], checkpoint_dir=str(tmp_path))
    report = stall.value.report
    assert (report.phase, report.cause, report.last_step) == ("step", "waiting for input", 3)
    assert report.last_checkpoint == str(tmp_path / "model.ckpt-0")
    assert 0 < report.usual_step_seconds < TIMEOUT < time.time() - report.last_step_at
    assert len(str(stall.value).splitlines()) <= 14
    assert "session.run(train_op)" in str(stall.value)
    (path,) = tmp_path.glob("stall-*.json")
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["advice"], saved["stacks"]) == (1, report.advice, report.stacks)
    assert "StallError at 1.0 s" in caplog.text


def test_a_pipeline_that_never_yields_stalls_in_the_first_step_not_the_checkpoint(tmp_path):
    with pytest.raises(StallError) as stall:
        jobs.train_in_session(lambda: jobs.spinning(after=0), [StallHook(60, 3)], checkpoint_dir=str(tmp_path))
    assert (stall.value.report.phase, stall.value.report.cause) == ("first step", "waiting for input")


def test_a_step_that_stands_still_raises_after_many_runs_whatever_the_timeout():
    with pytest.raises(StallError, match="step not advancing"):
        jobs.train_in_session(jobs.ones, [StallHook(3600)], increment=0)


def test_a_long_computation_on_the_cpu_is_named_as_such():
    def long_computation():
        square = tf.ones([50, 50])
        _, product = tf.while_loop(lambda n, _: n < 2**30, lambda n, m: (n + 1, tf.matmul(m, square) / 50), [0, square])
        return product[0, :1]

    with pytest.raises(StallError, match="running on the CPU"):
        jobs.train_in_session(long_computation, [StallHook(60, 3)])


def test_session_creation_that_always_fails_is_not_retried_for_ever():
    class Unavailable(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            raise tf.errors.UnavailableError(None, None, "no route to the worker")

    with pytest.raises(StallError, match="no route to the worker"):
        jobs.train_in_session(jobs.ones, [StallHook(60, 2), Unavailable()])


def test_another_hook_that_blocks_in_python_is_interrupted(block):
    with pytest.raises(StallError, match="blocked in a hook"):
        jobs.train_in_session(jobs.ones, [hook(), jobs.After(block)])


def test_a_session_on_another_thread_raises_there():
    errors = []

    def train():
        try:
            jobs.train_in_session(jobs.blocked_queue, [hook()])
        except StallError as error:
            errors.append(error)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join(60)
    assert [error.report.last_step for error in errors] == [3]


def test_one_hook_serves_again_after_a_stall_an_error_and_a_success():
    shared = hook()
    with pytest.raises(StallError):
        jobs.train_in_session(jobs.blocked_queue, [shared])
    with pytest.raises(ZeroDivisionError):
        jobs.train_in_session(jobs.ones, [shared, jobs.After(lambda: 1 / 0)])
    assert not monitor.running
    assert jobs.train_in_session(jobs.ones, [shared]) == 10
    with pytest.raises(StallError):
        jobs.train_in_session(jobs.blocked_queue, [shared])


@pytest.mark.parametrize("method", ["begin", "after_create_session", "end"])
def test_nothing_stays_armed_when_another_hook_fails(method):
    failing = tf.train.SessionRunHook()
    setattr(failing, method, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jobs.train_in_session(jobs.ones, [hook(), failing])
    assert not monitor.running


def test_the_end_of_the_input_ends_training_as_usual():
    assert jobs.train_in_session(lambda: jobs.ones(4), [hook()]) == 4


def test_a_slow_first_step_is_no_stall():
    assert jobs.train_in_session(lambda: jobs.generated(lambda n: time.sleep(SLOW * (n == 0))), [hook()]) == 10


def test_steps_that_slow_down_gradually_stretch_the_deadline():
    pauses = [0, 0, 0.7, SLOW, 0, 0, SLOW]
    assert jobs.train_in_session(lambda: jobs.generated(lambda n: time.sleep(pauses[n])), [hook()], steps=7) == 7


def test_a_slow_checkpoint_is_no_stall(tmp_path):
    class SlowSave(tf.train.CheckpointSaverListener):
        def before_save(self, session, step):
            time.sleep(SLOW * (step == 5))

    with tf.Graph().as_default():
        _, train_op = jobs.model(1.0)
        saver = tf.train.CheckpointSaverHook(
            str(tmp_path), save_steps=5, saver=tf.train.Saver(), listeners=[SlowSave()]
        )
        with tf.train.MonitoredTrainingSession(hooks=[saver, hook()]) as session:
            for _ in range(7):
                session.run(train_op)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-7")


def test_skipped_updates_are_no_stall():
    def increment():
        runs = tf.assign_add(tf.get_variable("runs", [], tf.int64, tf.zeros_initializer()), 1)
        return tf.cast(runs % 4 < 1, tf.int64)

    pause = jobs.After(lambda: time.sleep(0.05), when=bool)
    assert jobs.train_in_session(jobs.ones, [hook(), pause], increment=increment) >= 40


def test_the_callers_own_time_and_validation_runs_are_no_stall():
    with tf.Graph().as_default():
        loss, train_op = jobs.model(1.0)
        with tf.train.MonitoredTrainingSession(hooks=[hook(), jobs.After(lambda: time.sleep(0.1), bool)]) as session:
            session.run(train_op)
            session.run(train_op)
            time.sleep(SLOW)
            losses = [session.run(loss) for _ in range(16)]
            session.run(train_op)
    assert losses == [1.0] * 16


def test_a_session_that_works_after_several_resets_may_redo_its_lost_steps():
    resets = jobs.After(jobs.reset_session, when=lambda run: run in (20, 21, 22, 23))
    slow_after = jobs.After(lambda: time.sleep(0.2), when=lambda run: run > 20)
    assert jobs.train_in_session(jobs.ones, [StallHook(3, 60), resets, slow_after], steps=22) > 40


def test_a_worker_that_restarts_in_time_is_no_stall(tmp_path):
    with Worker() as worker:
        restart = threading.Thread(target=worker.start)

        def preempt():
            worker.kill()
            restart.start()
            jobs.reset_session()

        options = {"master": worker.target, "checkpoint_dir": str(tmp_path), "save_checkpoint_steps": 1}
        jobs.train_in_session(jobs.ones, [StallHook(120, 120), jobs.After(preempt)], **options)
        restart.join()
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-10")


@pytest.mark.parametrize("starved", [True, False])
def test_a_slow_steady_run_says_so_with_its_wait_for_input(tmp_path, caplog, starved):
    def slow_input():
        return jobs.generated(lambda _: time.sleep(0.4))

    def slow_model():
        return jobs.next_batch(jobs.ones()) + tf.cast(
            tf.py_func(lambda: time.sleep(0.4) or 0.0, [], tf.double), "float"
        )

    watcher = StallHook(3, 60, report_every=1)
    with caplog.at_level(logging.WARNING, "robust_tpu"):
        jobs.train_in_session(slow_input if starved else slow_model, [watcher], steps=7, checkpoint_dir=str(tmp_path))
    assert "slow, not stuck" in caplog.text
    assert "of the time waiting for input" in caplog.text
    last_share = scalars(tmp_path, "robust_tpu/input_wait_share")[-1]
    if starved:
        assert last_share > 0.7
    else:
        assert last_share < 0.3


def scalars(model_dir, tag):
    values = []
    for path in glob.glob(f"{model_dir}/events*"):
        for event in tf.train.summary_iterator(path):
            values += [value.simple_value for value in event.summary.value if value.tag == tag]
    return values


@pytest.mark.parametrize("device", ["GPU", "tpu"])
def test_a_missing_device_is_refused_before_the_first_step(device):
    steps = jobs.After(pytest.fail, when=bool)
    with pytest.raises(ConfigError, match=rf"no {device.upper()}.*device:CPU:0"):
        jobs.train_in_session(jobs.ones, [RequireDeviceHook(device), steps])


@pytest.mark.parametrize(
    ("device", "placed_on", "accepted"),
    [
        ("GPU", "", True),
        ("GPU", "/gpu:0", True),
        ("GPU", "/cpu:0", False),
        ("TPU", "/device:TPU:0", True),
        ("TPU", "", False),
    ],
)
def test_a_device_that_is_there_must_be_used(device, placed_on, accepted):
    class SessionWithDevice:
        graph = tf.Graph()

        def list_devices(self):
            return [SimpleNamespace(name=f"/device:{kind}:0", device_type=kind) for kind in ("CPU", device)]

    with SessionWithDevice.graph.as_default(), tf.device(placed_on):
        tf.matmul([[1.0]], [[1.0]])
    with contextlib.nullcontext() if accepted else pytest.raises(ConfigError, match="does not use"):
        RequireDeviceHook(device).after_create_session(SessionWithDevice(), None)

"""`beat`, and the deadlines of a script that sets up no watchdog."""

import pytest

import robust_tpu
from robust_tpu.watch import monitor
from tests.support import docs

from . import scripts

pytestmark = pytest.mark.stacks("legacy", "current")


def test_beat_does_nothing_when_nothing_watches(caplog):
    robust_tpu.beat(object(), loss=float("nan"))
    assert (monitor.running, caplog.text) == ({}, "")


def test_the_manuals_loop(job):
    (block,) = docs.code_blocks("docs/frameworks.md")
    result = job.run(job.python("train_steps, train_step = 5, float\n" + block))
    assert (result.returncode, job.logged("last_step")) == (0, [4])


def test_beat_reaches_a_watchdog():
    with pytest.raises(robust_tpu.StallError, match="last step: 7"), robust_tpu.Watchdog(0.5):
        while True:
            robust_tpu.beat(7)


def test_a_hang_in_the_loop_is_named_and_slow_work_is_left_alone(tmp_path):
    code = """
        def train(at_step_5):
            for step in range(9):
                beat(next(numbers))
                if step == 5:
                    at_step_5()
            time.sleep(2)
        def batches():
            yield hang()
        def save_state():
            time.sleep(2)
        def run_eval():
            time.sleep(2)
        def stand_still():
            while True:
                beat(5)
                time.sleep(0.01)
        numbers = itertools.count()
        for fault in (hang, lambda: next(batches()), queue.Queue().get, stand_still, save_state, run_eval):
            outcome(train, fault)
        deadlines(1, 2)
        outcome(hang)
    """
    expected = ["unknown in step", "input in step", "input in step", "step-stuck in step", "returned", "returned"]
    assert scripts.run(tmp_path, code).outcomes == [*expected, "unknown in script"]


def test_calls_after_a_repeated_step_number_count_in_another_loop(tmp_path):
    code = """
        from robust_tpu.watch.implicit import watchdog
        for micro_batch in range(8):
            beat(micro_batch // 4)
        for _ in range(25):
            watchdog.called()
            time.sleep(0.1)
    """
    assert scripts.run(tmp_path, code).returncode == 0


def test_steps_that_were_always_slower_than_the_timeout_stretch_it(tmp_path):
    result = scripts.run(tmp_path, "for step in range(5): time.sleep(1); beat(step)", "step_timeout=0.6")
    assert result.returncode == 0, result.stderr


def test_a_thread_may_train_and_a_worker_process_may_idle(tmp_path):
    code = """
        import multiprocessing
        from robust_tpu.watch.implicit import watchdog
        def load():
            for number in range(5):
                watchdog.called()
                time.sleep(2 if number == 4 else 0)
        def train():
            for step in range(30):
                beat(step)
                time.sleep(0.1)
        worker = multiprocessing.get_context("fork").Process(target=load)
        worker.start()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        worker.join()
        time.sleep(1.5)
        sys.exit(worker.exitcode)
    """
    result = scripts.run(tmp_path, code, "step_timeout=1")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("loss", ["float('nan')", "np.array([1, np.nan], 'float16')"])
def test_a_last_loss_of_nan_is_a_warning_or_on_request_an_error(tmp_path, loss):
    code = f"for step in range(4): beat(step, loss={loss} if step == 3 else np.float32(1))"
    warned = scripts.run(tmp_path, code)
    stopped = scripts.run(tmp_path, code, "stop_on_nan=True")
    assert (warned.returncode, warned.stderr.count("the loss is NaN at step 3")) == (0, 1)
    assert (stopped.returncode, stopped.stderr.count("TrainingError: the loss is NaN at step 3")) == (65, 1)


def test_a_loss_that_is_not_ready_holds_up_no_step(tmp_path):
    code = """
        class Pending:
            def __array__(self, *_, **__):
                done.wait()
                return np.array(np.nan)
        done = threading.Event()
        for step in range(100):
            beat(step, loss=Pending())
        done.set()
    """
    assert scripts.run(tmp_path, code, "step_timeout=9, stop_on_nan=True").returncode == 65


def test_the_supervisor_does_not_restart_after_nan_and_tells_of_checks_not_made(job):
    result = job.run(job.python("robust_tpu.beat(4, loss=float('nan'))"), "--stop-on-nan")
    assert (result.returncode, job.logged("outcome"), job.logged("last_step")) == (65, ["bad data"], [4])
    result = job.run(job.python("robust_tpu.beat(4)"), "--stop-on-nan", "--require-device", "TPU")
    assert (result.returncode, result.stderr.count("was not checked")) == (0, 2)


def test_after_its_loop_a_supervised_script_lives_by_its_files(job):
    script = """
        for step in range(9):
            robust_tpu.beat(step)
        for number in range(12):
            time.sleep(0.5)
            (model / f"predictions-{number}").touch()
    """
    result = job.run(job.python(script), "--step-timeout", 1, "--startup-timeout", 4, "--max-restarts", 0)
    assert (result.returncode, job.logged("last_step")) == (0, [8]), result.stderr


@pytest.mark.parametrize("library", ["jax", "keras", "tensorflow", "torch"])
def test_a_library_whose_hook_point_has_moved_gets_one_warning_and_no_deadline(tmp_path, library):
    (tmp_path / f"{library}.py").write_text("__version__ = '99.0'")
    result = scripts.run(tmp_path, f"import {library}; beat(); time.sleep(5)", "step_timeout=1, startup_timeout=4")
    assert (result.returncode, len(result.stderr.splitlines())) == (0, 1), result.stderr
    assert f"cannot instrument this version of {library}" in result.stderr

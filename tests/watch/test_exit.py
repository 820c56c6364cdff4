"""What is done after the script's last line, when Python 3.12 starts no more threads."""

import json
import textwrap

import pytest

from robust_tpu.base.stacks import Frame
from robust_tpu.watch import diagnosis
from tests.frameworks import scripts
from tests.support import processes

pytestmark = pytest.mark.stacks("estimator", "current")
# As Python 3.12.1 does, from just before it waits for the script's threads.
REFUSE_THREADS = """
import _thread
from robust_tpu.base import threads
from robust_tpu.base.patches import at_script_end
def refuse(*_):
    raise RuntimeError("can't create new thread at interpreter shutdown")
def refuse_threads_at_the_end():
    at_script_end(lambda: setattr(threading.Thread, "start", refuse))
    at_script_end(lambda: setattr(_thread, "start_new_thread", refuse))
def save_checkpoint(seconds):
    with open("checkpoint", "wb") as file:
        is_open.set()
        time.sleep(seconds)
        file.write(b"weights")
def save_in_background(seconds):
    threading.Thread(target=save_checkpoint, args=[seconds], daemon=True).start()
    is_open.wait()
is_open = threading.Event()
"""


def run(folder, code, options=""):
    return scripts.run(folder, f"{REFUSE_THREADS}{textwrap.dedent(code)}\nrefuse_threads_at_the_end()", options)


def test_a_healthy_run_finishes_its_save_and_its_status_in_silence(tmp_path):
    code = "beat(1, loss=np.float32(1)); time.sleep(0.1); beat(2, loss=np.float32(1)); save_in_background(0.5)"
    result = run(tmp_path, code, "model_dir='model'")
    assert (result.returncode, result.stderr, (tmp_path / "checkpoint").read_text()) == (0, "", "weights")
    (status,) = tmp_path.glob("model/*/run-*.json")
    assert json.loads(status.read_text())["outcome"] == "finished"


def test_the_last_loss_is_checked(tmp_path):
    code = "beat(1, loss=np.float32(1)); time.sleep(0.1); beat(2, loss=np.float32('nan'))"
    result = run(tmp_path, code, "stop_on_nan=True")
    assert (result.returncode, "the loss is NaN at step 2" in result.stderr) == (65, True), result.stderr


def test_a_last_save_that_hangs_is_reported(tmp_path):
    result = run(tmp_path, "beat(1); save_in_background(3600); deadlines(0.5, 0.5)", "model_dir='model'")
    assert (result.returncode, "new thread" in result.stderr) == (75, False), result.stderr
    (report,) = tmp_path.glob("model/stall-*.json")
    assert json.loads(report.read_text())["code"] == "checkpoint"


def test_a_thread_may_begin_to_train_after_the_last_line(tmp_path):
    code = """
        def train():
            threading.main_thread().join()
            with robust_tpu.Watchdog() as watchdog:
                outcome(watchdog.call, watchdog.beat, 1)
        threads.reserve()  # As `guard_all` does on Python 3.12.
        threading.Thread(target=train).start()
    """
    result = run(tmp_path, code)
    assert (result.outcomes, result.stderr) == (["returned"], "")


@pytest.mark.parametrize(("caller", "is_saving"), [("_run_loop", False), ("run_until_complete", True)])
def test_an_idle_event_loop_of_orbaxs_is_no_save(caller, is_saving):
    stack = [Frame("orbax/checkpoint/_src/asyncio_utils.py", 1, caller)]
    stack += [Frame("asyncio/base_events.py", 1, function) for function in ("run_forever", "_run_once", "select")]
    assert diagnosis.is_saving(stack) == is_saving


def test_a_watchdog_starts_while_another_thread_is_importing_asyncio():
    script = """
import sys, types, robust_tpu
sys.modules["asyncio"] = types.ModuleType("asyncio")
with robust_tpu.Watchdog() as watchdog:
    watchdog.beat(1)
"""
    assert processes.python("-c", script).stderr == ""

"""Is it alive, and is a restart worth it? Real supervised runs of scripts without TensorFlow."""

import os
import resource
import signal
import sys

import pytest

from tests.support import processes

from .harness import run_command
from .test_restarts import shell

pytestmark = pytest.mark.stacks("estimator", "current")

ONE_STACK = pytest.mark.stacks("estimator")  # For rules that do not depend on the version of Python.

ONCE = ("--max-restarts", 0)
QUICK = ("--startup-timeout", "3s", "--checkpoint-timeout", "1.5s", "--grace", 1)
RESUME = "start = max([int(path.name[5:]) for path in model.glob('step-*')], default=0)\n"
TRAIN = f"""{RESUME}
def train(steps, fault=lambda: None):
    with robust_tpu.Watchdog() as watchdog:
        for step in range(start + 1, start + steps + 1):
            watchdog.beat(step)
            step % 5 or save(step)
        fault()
"""
THREAD = "import threading; threading.Thread(target=hang, name='metrics').start()\n"
NATIVE = "import atexit, ctypes; lock = ctypes.create_string_buffer(64); wait = ctypes.{}(None).pthread_mutex_lock\n"
NATIVE += "wait(lock); atexit.register(wait, lock)\n"


@ONE_STACK
def test_a_job_that_rewrites_one_file_in_a_subfolder_lives_and_one_that_only_logs_does_not(job):
    script = """
        (model / "a/b").mkdir(parents=True, exist_ok=True)
        for _ in range(12):
            (model / "a/b/efficientnet_b0").write_bytes(b"1")
            time.sleep(0.3)
        mark("trained")
        while True:
            print("retrying", file=open(model / "output", "a"), flush=True)
            time.sleep(0.1)
    """
    assert job.run(job.python(script), *QUICK, *ONCE).returncode == 75
    assert (job.folder / "trained").exists()


@ONE_STACK
def test_no_file_written_during_startup_cuts_it_short(job):
    script = "(model / 'pretrained.ckpt').touch(); time.sleep(1.5)"
    assert job.run(job.python(script), "--checkpoint-timeout", 0.3, *ONCE).returncode == 0


@ONE_STACK
def test_a_verdict_rests_on_a_fresh_look_however_rarely_the_folder_is_polled(job):
    slow_polls = (
        "from robust_tpu.supervise import poller; poller.Poller._poll = lambda _: None; import robust_tpu.__main__"
    )
    words = [sys.executable, "-c", slow_polls, *run_command(job.model_dir, *QUICK, *ONCE)[3:]]
    script = "for step in range(1, 13): save(step); time.sleep(0.4)"
    assert processes.run(*words, *job.python(script)).returncode == 0


def test_a_script_that_replaces_itself_is_not_frozen(job):
    script = """
        with robust_tpu.Watchdog(0.5) as watchdog:
            watchdog.beat(1)
            os.execvp("sh", ["sh", "-c", f"for n in $(seq 1 14); do touch {model}/step-$n; sleep 0.5; done"])
    """
    assert job.run(job.python(script), *QUICK, *ONCE).returncode == 0


DETERMINISTIC = {
    "at step 7": "train(7 - start, lambda: 1 / 0)",
    "after 11 steps": "train(12, lambda: 1 / 0)",
    "after 10 steps": "save(start + 10); 1 / 0",
    "after training had finished": "train(5 * attempt); 1 / 0",
    "with no sign of a higher step": "(model / 'last.keras').write_text('x' * attempt); 1 / 0",
}


@pytest.mark.parametrize("evidence", DETERMINISTIC)
@ONE_STACK
def test_a_deterministic_error_stops_the_run_although_checkpoints_appear(job, evidence):
    result = job.run(job.python(TRAIN + DETERMINISTIC[evidence]))
    assert (result.returncode, job.logged("error_kind")) == (1, ["unclassified"] * (3 if "no sign" in evidence else 2))
    assert f"Giving up: the same error came again {evidence}" in result.stderr


RECURRING = {
    "unclassified, with heartbeats": "train(4 + attempt, lambda: 1 / (attempt == 5))",
    "unclassified, by epochs": "(model / f'epoch_{attempt}.keras').write_text('x'); 1 / (attempt == 5)",
    "transient": "train(5)\nif attempt < 5: raise ConnectionResetError",
    "bare exit code": "(model / 'resnet50.keras').write_text('x'); sys.exit(attempt < 5)",
}


@pytest.mark.parametrize("error", RECURRING)
@ONE_STACK
def test_a_recurring_error_is_outlasted_while_the_job_advances(job, error):
    assert job.run(job.python(TRAIN + RECURRING[error])).returncode == 0
    assert job.logged("outcome") == ["failed"] * 4 + ["finished"]


@ONE_STACK
def test_rewriting_the_settings_is_no_advance(job):
    job.run(job.python("(model / 'checkpoint_config.json').write_text(str(attempt)); sys.exit(1)"))
    assert job.logged("advanced") == [False] * 3


@pytest.mark.parametrize(
    ("script", "attempts"),
    [
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])", 1),
        ("from absl import app; sys.argv.append('--lr'); app.run(print)", 1),
        ("os.execv(sys.executable, ['python', 'no_such_script.py'])", 2),
    ],
)
def test_a_usage_error_is_not_tried_three_times(job, script, attempts):
    assert job.run(job.python(script)).returncode in (1, 2)
    assert len(job.logged("cause")) == attempts
    assert attempts == 2 or "lr" in job.logged("cause")[0]


@pytest.mark.parametrize("beats", [True, False])
@ONE_STACK
def test_an_attempt_that_does_not_resume_is_warned_of_and_gains_nothing(job, beats):
    script = f"""
        with robust_tpu.Watchdog() as watchdog:
            for step in range(1, 31 if attempt == 1 else 11):
                {beats} and watchdog.beat(step)
                step % 10 or save(step)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    result = job.run(job.python(script))
    assert job.logged("steps_gained") == [30, 0, 0, 0]
    assert "did not resume: it saved step-10 after step-30" in result.stderr
    assert ("did not resume: it began at step 1" in result.stderr) == beats


NOTICE = """
def save_and_exit(*_):
    save(3)
    sys.exit(0)
signal.signal(signal.SIGTERM, save_and_exit)
assert signal.getsignal(signal.SIGTERM) is save_and_exit
mark("up")
attempt == 1 and await_signal()
"""


@pytest.mark.parametrize(("flags", "code", "then"), [((), 0, ["finished"]), (ONCE, 143, [])])
def test_a_trainer_that_saves_and_exits_with_0_on_term_was_preempted(job, flags, code, then):
    with job.started(shell('"$@"; true', job.python(NOTICE)), *flags) as run:
        os.kill(job.wait_for("up"), signal.SIGTERM)
        assert run.wait(60) == code
    assert job.logged("outcome") == ["preempted", *then]


def test_a_run_that_is_ended_by_term_is_no_success(job):
    with job.started(job.python(NOTICE)) as run:
        job.wait_for("up")
        run.terminate()
        assert run.wait(60) == 143


def test_term_for_a_helper_after_the_trainer_has_finished_is_no_preemption(job):
    wait = f"until test -e {job.folder}/up; do sleep 0.05; done"
    assert job.run(shell(f'"$@" & {wait}; "$@"; kill $!; wait', job.python(NOTICE))).returncode == 0
    assert job.logged("outcome") == ["finished"]


@pytest.mark.parametrize(
    ("script", "code", "holder"),
    [
        (THREAD, 0, "thread 'metrics'"),
        (THREAD + "raise SystemExit(0)", 0, "thread 'metrics'"),
        (THREAD + "raise SystemExit(3)", 3, "thread 'metrics'"),
        ("import atexit; atexit.register(hang); 1 / 0", 1, "an exit handler"),
        (NATIVE.format("CDLL") + "sys.exit()", 0, "an exit handler"),
        (NATIVE.format("CDLL") + "raise SystemExit(3)", 75, "an exit handler"),
        (NATIVE.format("PyDLL"), 0, "an exit handler"),
    ],
    ids=["thread", "SystemExit(0)", "SystemExit(3)", "error", "native", "native, status unknown", "GIL"],
)
def test_a_script_that_has_ended_but_lingers_is_ended_with_its_own_status(job, script, code, holder):
    assert job.run(job.python(f"save(5)\n{script}"), "--grace", 0.5, *ONCE).returncode == code
    assert f"the script ended, but {holder} kept the process alive" in job.logged("cause")[0]


def test_the_shell_around_a_lingering_script_goes_on(job):
    result = job.run(shell('"$@" && echo exported', job.python(THREAD)), "--grace", 0.5)
    assert (result.returncode, result.stdout) == (0, "exported\n")


@pytest.mark.parametrize(("then", "code"), [("pass", 0), ("hang()", 75)])
def test_a_thread_that_does_the_training_is_judged_like_any_trainer(job, then, code):
    script = f"""
        import threading
        def train():
            busy_until = time.monotonic() + 1.5
            while time.monotonic() < busy_until:
                pass
            for step in (1, 2, 3):
                save(step)
                time.sleep(1)
            {then}
        threading.Thread(target=train).start()
    """
    assert job.run(job.python(script), "--grace", 0.5, "--checkpoint-timeout", 2, *ONCE).returncode == code
    assert job.logged("to_step") == [3]


@pytest.mark.parametrize(("line", "code"), [('"$@" | cat', 1), ('"$@" || true', 0)])
@ONE_STACK
def test_a_pipeline_hides_no_failure_but_a_shell_may_excuse_one(job, line, code):
    assert job.run(shell(line, job.python("1 / 0")), *ONCE).returncode == code


@ONE_STACK
def test_numbers_that_the_heartbeats_contradict_are_not_steps(job):
    script = """
        with robust_tpu.Watchdog() as watchdog:
            for epoch in (1, 2):
                watchdog.beat(100 * epoch)
                (model / f"ckpt-{epoch}.pt").touch()
    """
    job.run(job.python(script))
    assert (job.logged("advanced"), job.logged("steps_gained")) == ([True], [None])


@ONE_STACK
def test_a_full_temporary_folder_is_named(job):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))

    result = job.run(["true"], preexec_fn=limit_file_size, env=dict(os.environ, PYTHONDONTWRITEBYTECODE="1"))
    assert (result.returncode, "TMPDIR" in result.stderr, "Traceback" in result.stderr) == (78, True, False)

"""Ending a command that is stuck, and leaving alone one that is only slow."""

import json
import sys

import pytest

from .test_restarts import shell

pytestmark = pytest.mark.stacks("estimator")

ONCE = ("--max-restarts", 0)
WATCHED = """
import ctypes, threading
def stuck():
    {}
def train():
    with robust_tpu.Watchdog(step_timeout=1, grace=None) as watchdog:
        watchdog.beat(1)
        time.sleep(0.5)
        stuck()
{}
"""
HOLD_GIL = "ctypes.PyDLL(None).sleep(3600); hang()"
# From outside, so that the thread stands still while its stack is read.
STOP = "subprocess.Popen(['sh', '-c', f'sleep 0.1; kill -STOP {os.getpid()}']); hang()"
FORKED = "import multiprocessing; multiprocessing.get_context('fork').Process(target=train).start()"


def test_a_stall_error_ends_the_child_although_a_thread_is_stuck(job):
    result = job.run(job.python(WATCHED.format("threading.Thread(target=hang).start(); hang()", "train()")), *ONCE)
    assert (result.returncode, job.logged("outcome")) == (75, ["stalled"])
    assert "StallError" in result.stderr
    assert "Ending the command" not in result.stderr


@pytest.mark.parametrize(
    ("fault", "start"),
    [(HOLD_GIL, "train()"), (STOP, "train()"), (HOLD_GIL, FORKED)],
    ids=["GIL", "SIGSTOP", "forked"],
)
def test_a_child_that_cannot_help_itself_is_ended_with_its_stacks(job, fault, start):
    result = job.run(job.python(WATCHED.format(fault, start)), *ONCE)
    assert result.returncode == 75
    assert job.logged("cause") == ["frozen or holding the GIL, in phase 'step'"]
    assert " in stuck\n" in result.stderr.partition("Stacks of process")[2]


STALLS = {
    "raised": (WATCHED.format("hang()", "train()"), "unknown"),
    "in a folder of its own": ("with robust_tpu.Watchdog(1, 0.3, model_dir=here / 'own'): hang()", "unknown"),
    "last resort": ("with robust_tpu.Watchdog(1, 0.3, grace=0.3): sum(range(10**15))", "native-code"),
    "not by a watchdog": ("raise robust_tpu.StallError(robust_tpu.StallReport('x', 2, 1, code='builder'))", "builder"),
    "found by the supervisor": ("save(1); hang()", "no-progress"),
    "exit code": ("sys.exit(75)", "unknown"),
}


@pytest.mark.parametrize("stall", STALLS)
def test_every_stall_leaves_one_report_in_the_model_folder(job, stall):
    script, code = STALLS[stall]
    result = job.run(job.python(script), "--checkpoint-timeout", 0.5, *ONCE)
    reports = [json.loads(path.read_text()) for path in job.model_dir.glob("stall-*.json")]
    assert (result.returncode, [report["code"] for report in reports]) == (75, [code]), result.stderr


def test_a_script_that_swallows_the_stall_of_one_watchdog_after_another_is_ended(job):
    script = """
        while True:
            try:
                with robust_tpu.Watchdog(0.2, grace=None) as watchdog:
                    watchdog.beat(3)
                    hang()
            except robust_tpu.StallError:
                pass
    """
    assert job.run(job.python(script), *ONCE).returncode == 75
    assert "stalls in a row were caught" in job.logged("cause")[0]


def test_stacks_come_first_then_term_then_kill(job):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: print("got TERM", file=sys.stderr))
        save(1)
        hang()
    """
    result = job.run(job.python(script), "--checkpoint-timeout", 0.5, "--grace", 2, *ONCE)
    assert result.returncode == 75
    assert result.stderr.index("in hang") < result.stderr.index("got TERM") < result.stderr.index("Killing")


def test_any_other_command_is_followed_by_its_checkpoints(job):
    job.model_dir.mkdir()
    script = 'cd "$1"; test -e ckpt-8 && exit; for n in 1 2 3 4 5 6 7 8; do touch ckpt-$n; sleep 0.5; done; sleep 3600'
    result = job.run(shell(script, [job.model_dir]), "--step-timeout", 1)
    assert result.returncode == 0
    assert (job.logged("outcome"), job.logged("to_step")) == (["stalled", "finished"], [8, 8])
    assert result.stderr.count("only its files are watched") == 1


def test_a_command_that_never_saves_is_given_up(job):
    result = job.run(["sleep", 3600], "--startup-timeout", 0.3)
    assert (result.returncode, job.logged("outcome")) == (75, ["stalled"] * 3)


def test_saving_step_zero_does_not_cut_the_startup_short(job):
    assert job.run(job.python("save(0); time.sleep(1.5)"), "--checkpoint-timeout", 0.3, *ONCE).returncode == 0


def test_heartbeats_and_data_preparation_keep_a_job_without_checkpoints_alive(job):
    script = """
        from robust_tpu.base.progress import Reporter
        with Reporter("corpus", style="none") as reporter:
            for _ in reporter.meter.count("scan", "files").each(range(40)):
                time.sleep(0.1)
        with robust_tpu.Watchdog() as watchdog:
            time.sleep(4)
    """
    assert job.run(job.python(script), "--startup-timeout", 3, *ONCE).returncode == 0


def test_the_time_after_the_last_checkpoint_is_counted_as_lost(job):
    script = """
        with robust_tpu.Watchdog() as watchdog:
            for step in range(1, 21):
                time.sleep(0.05)
                watchdog.beat(step)
            save(20)
            time.sleep(2)
    """
    job.run(job.python(script))
    assert job.logged("last_step") == [20]
    assert job.logged("kept_seconds")[0] > 0.3
    assert job.logged("lost_seconds")[0] > 1


def test_a_python_without_the_library_is_watched_but_cannot_be_checked(job):
    (job.folder / "robust_tpu.py").write_text("raise ImportError('not installed')")
    command = shell(f'PYTHONPATH="${{PYTHONPATH%%:*}}:{job.folder}" exec "$@"', [sys.executable, "-c", "print('ran')"])
    watched = job.run(command, cwd=job.folder.parent)
    assert (watched.returncode, watched.stdout) == (0, "ran\n")
    assert "cannot import robust_tpu (not installed)" in watched.stderr
    assert job.run(command, "--require-device", "gpu", cwd=job.folder.parent).returncode == 78


def test_a_check_that_never_ran_is_not_passed_in_silence(job):
    result = job.run(job.python("save(1)"), "--require-device", "GPU")
    assert "--require-device was not checked" in result.stderr

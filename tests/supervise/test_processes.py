"""Signals reach the command, and no process is left behind."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from robust_tpu.base.process_tree import is_alive
from tests.support.processes import wait_until

from .test_restarts import shell

pytestmark = pytest.mark.stacks("estimator", "legacy")

# A daemon: in a session of its own, deaf to TERM, and with its parent gone.
DAEMON = """
daemon = "trap '' TERM; sleep 3600 >/dev/null 2>&1 & echo $!"
mark("daemon", int(subprocess.check_output(["sh", "-c", daemon], start_new_session=True)))
mark("up")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_is_forwarded_once_and_ends_the_run(job, number):
    script = f"""
        signal.signal({int(number)}, lambda *_: (print("saving"), time.sleep(0.3), save(9), sys.exit(3)))
        mark("up")
        await_signal()
    """
    with job.started(job.python(script)) as run:
        job.wait_for("up")
        os.killpg(run.pid, number)  # As a terminal does.
        assert (run.communicate(timeout=60)[0], run.returncode) == ("saving\n", 3)
    assert (job.logged("outcome"), job.logged("to_step")) == (["interrupted"], [9])


def test_a_trainer_may_finish_saving_after_its_shell_has_died(job):
    script = (
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), save(9), sys.exit())); mark('up'); await_signal()"
    )
    with job.started(shell('"$@"; true', job.python(script))) as run:
        job.wait_for("up")
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM
    assert job.logged("to_step") == [9]


def test_a_process_in_another_session_gets_term_too(job):
    script = """
        if attempt == 1:
            subprocess.call([sys.executable, __file__], start_new_session=True)
        signal.signal(signal.SIGTERM, lambda *_: (save(9), sys.exit()))
        mark("up")
        await_signal()
    """
    with job.started(job.python(script), "--grace", 3600) as run:
        job.wait_for("up")
        run.terminate()
        run.wait(60)
    assert job.logged("to_step") == [9]


def test_a_second_signal_kills_a_command_that_ignores_the_first(job):
    with job.started(
        job.python("signal.signal(2, lambda *_: mark('heard')); mark('up'); await_signal()"), "--grace", 3600
    ) as run:
        job.wait_for("up")
        run.send_signal(signal.SIGINT)
        job.wait_for("heard")
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 128 + signal.SIGKILL


def test_a_repeated_term_leaves_the_grace_period(job):
    script = (
        "signal.signal(15, lambda *_: (mark('heard'), time.sleep(2), save(9), sys.exit())); mark('up'); await_signal()"
    )
    with job.started(job.python(script), "--grace", 3600, "--give-up-code", 42) as run:
        job.wait_for("up")
        run.terminate()
        job.wait_for("heard")
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM
    assert job.logged("to_step") == [9]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_signal_to_every_process_kills_no_helper(job, number):
    script = f"""
        signal.signal({int(number)}, lambda *_: mark("heard"))
        robust_tpu.beat(1)
        mark("up")
        while not (here / "enough").exists():
            time.sleep(0.1)
    """
    with job.started(job.python(script), "--max-restarts", 0) as run:
        job.wait_for("up")
        everyone = [*psutil.Process(run.pid).children(recursive=True), psutil.Process(run.pid)]
        for process in everyone:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        job.wait_for("heard")
        (job.folder / "enough").touch()
        assert run.wait(60) == 0


def test_a_user_signal_is_passed_on_and_the_run_goes_on(job):
    script = "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1)); mark('up'); attempt == 1 and await_signal()"
    with job.started(job.python(script)) as run:
        job.wait_for("up")
        run.send_signal(signal.SIGUSR1)
        assert run.wait(60) == 0
    assert job.logged("outcome") == ["failed", "finished"]


def test_a_signal_ends_the_wait_between_attempts(job):
    with job.started(["false"], "--backoff", 3600) as run:
        next(line for line in run.stderr if "Restarting in" in line)
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM


def test_ctrl_z_suspends_the_command_and_uses_up_no_deadline(job):
    script = "save(1); mark('up')\nwhile not (here / 'go').exists(): time.sleep(0.01)"
    with job.started(job.python(script), "--checkpoint-timeout", 4) as run:
        child = psutil.Process(job.wait_for("up"))
        time.sleep(0.5)
        run.send_signal(signal.SIGTSTP)
        wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
        time.sleep(4.5)
        run.send_signal(signal.SIGCONT)
        time.sleep(0.3)
        (job.folder / "go").touch()
        assert run.wait(60) == 0
    assert job.logged("outcome") == ["finished"]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), signal.SIGKILL)", "save(1); hang()"])
def test_no_descendant_outlives_an_attempt(job, ending):
    job.run(job.python(DAEMON + ending), "--checkpoint-timeout", 0.3, "--grace", 0.3, "--max-restarts", 0)
    assert not is_alive(job.wait_for("daemon"))


def test_nothing_is_left_when_the_supervisor_is_killed(job):
    scratch = job.folder / "tmp"
    scratch.mkdir()
    with job.started(job.python(DAEMON + "hang()"), env=dict(os.environ, TMPDIR=str(scratch))) as run:
        os.kill(job.wait_for("up"), signal.SIGSTOP)
        pids = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        assert job.wait_for("daemon") in pids
        assert list(scratch.iterdir())
        os.killpg(run.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
    assert not list(scratch.iterdir())


def test_the_command_dies_with_its_keeper_and_is_restarted(job):
    with job.started(job.python("mark('up'); attempt == 1 and hang()")) as run:
        child = psutil.Process(job.wait_for("up"))
        child.parent().kill()
        assert run.wait(60) == 0
    assert not is_alive(child.pid)
    assert job.logged("outcome") == ["failed", "finished"]


def test_what_the_users_command_starts_lasts_until_the_run_ends(job):
    helper = job.folder / "helper"
    script = "attempt == 1 and sys.exit(1); os.kill(int((here / 'helper').read_text()), 0)"
    result = job.run(job.python(script), "--before-restart", f"sh -c 'sleep 3600 & echo $! > {helper}'")
    assert (result.returncode, len(job.logged("outcome"))) == (0, 2)
    assert not is_alive(int(helper.read_text()))

"""When exit code 0 means that the job is done. Real supervised runs of scripts without a framework."""

import json
import shlex

import pytest

from .test_verdicts import ONCE, RESUME

pytestmark = pytest.mark.stacks("estimator", "legacy")

STOPS_EARLY = f"""{RESUME}
for step in range(start + 1, {{}} + 1):
    robust_tpu.beat(step)
    step % 10 or save(step)
"""


def test_an_exit_short_of_the_step_is_restarted_until_the_step_is_reached(job):
    assert job.run(job.python(STOPS_EARLY.format("start + 20")), "--until-step", 60).returncode == 0
    assert job.logged("cause")[0] == "exit code 0 at step 20, short of --until-step 60"
    assert job.logged("outcome") == ["failed", "failed", "finished"]


def test_a_job_that_never_reaches_the_step_never_ends_in_0(job):
    assert job.run(job.python(STOPS_EARLY.format(25)), "--until-step", 60).returncode == 1
    assert job.logged("last_step") == [25] * 3


def test_a_finished_job_in_a_subfolder_is_still_finished_when_it_is_run_again(job):
    script = "(model / 'run').mkdir(exist_ok=True); model /= 'run'\n" + STOPS_EARLY.format(60)
    assert [job.run(job.python(script), "--until-step", 60).returncode for _ in range(2)] == [0, 0]


def test_a_step_that_cannot_be_checked_is_said_to_be_so(job):
    result = job.run(job.python("(model / 'last.keras').write_text('x')"), "--until-step", 60)
    assert (result.returncode, "no step is known" in result.stderr) == (78, True)


def test_a_stall_that_the_script_survives_is_logged_and_sent(job):
    script = """
        with robust_tpu.Watchdog(0.3) as watchdog:
            watchdog.beat(1)
            try:
                hang()
            except robust_tpu.StallError:
                watchdog.beat(2)
    """
    file = job.folder / "events"
    assert job.run(job.python(script), "--on-event", f"sh -c {shlex.quote(f'cat >> {file}')}").returncode == 0
    sent = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(one["event"], one["survived"], one["last_step"]) for one in sent] == [
        ("stall", True, 1),
        ("finish", False, 2),
    ]
    assert job.logged("stalls_survived") == [1]


SLOW_SAVE = """
import atexit, threading
def save_weights():
    with open(here / "weights", "wb") as file:
        mark("saving")
        time.sleep(3)
        file.write(b"complete")
robust_tpu.beat(1)
"""
ON_A_DAEMON = """
threading.Thread(target=save_weights, daemon=True).start()
while not (here / "saving").exists():
    time.sleep(0.01)
"""


AT_EXIT = SLOW_SAVE + "atexit.register(save_weights)"
SAVES = {
    "exit handler": AT_EXIT,
    "daemon": SLOW_SAVE + ON_A_DAEMON,
    "any name, in the model folder": AT_EXIT.replace("save_weights", "finish").replace('here / "w', 'model / "w'),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_save_that_outlasts_the_grace_period_is_not_cut_off(job, save):
    assert job.run(job.python(SAVES[save]), "--grace", 0.3, *ONCE).returncode == 0
    assert [file.read_bytes() for file in job.folder.rglob("weights")] == [b"complete"]


def test_a_daemon_that_only_sleeps_between_saves_is_not_waited_for(job):
    script = "import threading\ndef save_often(): hang()\nthreading.Thread(target=save_often, daemon=True).start()"
    assert job.run(job.python(f"{script}\nrobust_tpu.beat(1)"), "--startup-timeout", 60, *ONCE).returncode == 0


@pytest.mark.parametrize(("given", "timeouts"), [("stop_on_nan=True", "7.0 70.0"), ("step_timeout=600", "600.0 70.0")])
def test_guard_all_changes_only_the_options_that_it_is_given(job, given, timeouts):
    script = f"""
        from robust_tpu.watch import requested
        robust_tpu.guard_all({given})
        print(requested.options.step_timeout, requested.options.startup_timeout)
    """
    assert job.run(job.python(script), "--step-timeout", 7, "--startup-timeout", 70).stdout == f"{timeouts}\n"

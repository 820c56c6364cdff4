"""Real training programs, unmodified, under `robust-tpu run`: each program in each case."""

import contextlib
import math
import signal
import time

import pytest

from .harness import RUN_SECONDS, STARTUP_TIMEOUT, BlockedShard, Job
from .programs import BLOCKED_STEP, PROGRAMS, STEPS, STEPS_PER_CHECKPOINT

pytestmark = pytest.mark.timeout(3 * RUN_SECONDS)

NOTICE_SECONDS = STARTUP_TIMEOUT // 2  # Ample for the step's deadline, and too short for the long one.
STEP_TOLERANCE = 50  # Model Garden tells its step only this often.


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda program: program.name)
def program(request):
    assert request.param.python.exists(), "The environment is missing: run `make test-trainers`."
    return request.param


@pytest.fixture(scope="module")
def data(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    program.prepare(folder)
    return folder


@pytest.fixture
def job(program, data, tmp_path):
    return Job(program, data, tmp_path)


def assert_trained_to_the_end(job):
    """By the program's own account."""
    last = job.losses()[-1]
    assert last.steps_done == job.program.trials * STEPS
    assert math.isfinite(last.value)


def assert_resumed(job, fault_time):
    """It went on from a checkpoint: it had steps left to make, and did not make the first ones again."""
    later = [loss.steps_done for loss in job.losses() if loss.time > fault_time]
    assert later, "the fault came after the last step"
    assert min(later) > STEPS_PER_CHECKPOINT + 1
    assert_trained_to_the_end(job)


def assert_near_blocked_step(step):
    assert step == pytest.approx(BLOCKED_STEP, abs=STEP_TOLERANCE)


def assert_steps_around_the_fault(job):
    """The signal comes after the second checkpoint, and the next attempt starts near it."""
    ended, finished = job.attempts()
    assert 2 * STEPS_PER_CHECKPOINT <= ended["last_step"] < STEPS
    assert finished["last_step"] == job.program.last_step
    if job.program.trials == 1:
        assert abs(ended["last_step"] - finished["first_step"]) <= 2 * STEPS_PER_CHECKPOINT


def healthy(job):
    alone = Job(job.program, job.data, job.folder / "alone")
    with alone.started():
        assert alone.wait() == 0
    assert_trained_to_the_end(alone)
    with job.supervised():
        assert job.wait() == 0
    assert [loss[:2] for loss in job.losses()] == [loss[:2] for loss in alone.losses()]
    assert job.outcomes() == ["finished"]
    assert job.events() == ["finish"]
    assert job.attempts()[0]["last_step"] == job.program.last_step
    status = job.status()
    assert (status["state"], status["step"]) == ("finished", job.program.last_step)
    assert status["advice"] == []


def blocked_input(job):
    if job.program.trials > 1:
        blocked_trial(job)
    else:
        blocked_attempt(job)


def blocked_attempt(job):
    with job.supervised("--before-restart", BlockedShard(job).restore_command()):
        job.wait_for_output(job.program.midway)
        job.wait_until(job.attempts, "an end to the blocked attempt", NOTICE_SECONDS)
        end_time = time.time()
        assert job.wait() == 0
    assert job.outcomes() == ["stalled", "finished"]
    assert_resumed(job, end_time)
    assert job.events() == ["stall", "restart", "finish"]
    assert job.stall_reports()
    stalled, finished = job.attempts()
    assert "waiting for input" in stalled["cause"]
    assert_near_blocked_step(stalled["last_step"])
    assert finished["last_step"] == job.program.last_step


def blocked_trial(job):
    """A tuner catches the error of its second trial and goes on, so there is nothing to restart."""
    with job.supervised():
        job.wait_for_output("Trial 1 Complete")
        with contextlib.closing(BlockedShard(job)) as shard:
            job.wait_until(shard.hold_reader, "a read of the blocked shard")
            job.wait_until(job.stall_reports, "a stall report", NOTICE_SECONDS)
            assert job.wait() == 0
    assert_trained_to_the_end(job)
    assert job.outcomes() == ["finished"]
    (report,) = job.stall_reports()
    assert "waiting for input" in report["cause"]
    assert_near_blocked_step(report["last_step"])
    assert job.events() == ["stall", "finish"]


def killed(job):
    with job.supervised():
        fault_time = job.signal_midway(signal.SIGKILL)
        assert job.wait() == 0
    assert job.outcomes() == ["failed", "finished"]
    assert "killed by SIGKILL" in job.attempts()[0]["cause"]
    assert_steps_around_the_fault(job)
    assert_resumed(job, fault_time)


def frozen(job):
    with job.supervised():
        fault_time = job.signal_midway(signal.SIGSTOP)
        job.wait_until(job.attempts, "an end to the frozen attempt", NOTICE_SECONDS)
        assert job.wait() == 0
    assert job.outcomes() == ["stalled", "finished"]
    assert_resumed(job, fault_time)
    assert "frozen" in job.attempts()[0]["cause"]
    assert_steps_around_the_fault(job)


def nan_loss(job):
    job.learning_rate = "1.0e+30"
    with job.supervised("--stop-on-nan"):
        exit_code = job.wait()
    assert (exit_code, job.outcomes()) == (65, ["bad data"])
    assert "NaN" in job.attempts()[0]["cause"]


def notice(job):
    """With every flag for losing less time. A program that offers no step for a save is told so."""
    with job.supervised("--save-every", "auto", "--save-on-notice", "--rollback-on-nan", "--step-timeout", "auto"):
        fault_time = job.signal_midway(signal.SIGTERM)
        assert job.wait() == 0
    assert job.outcomes() == ["preempted", "finished"]
    assert_resumed(job, fault_time)
    saved = job.attempts()[0]["saved_on_notice"]
    if job.program.saves_at_any_step:
        assert 2 * STEPS_PER_CHECKPOINT < saved <= job.attempts()[1]["first_step"]
    else:
        assert "cannot be honoured" in job.printed()


@pytest.mark.parametrize("case", [healthy, blocked_input, killed, frozen, nan_loss, notice])
def test_program(job, case):
    case(job)

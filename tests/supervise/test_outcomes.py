"""What an exit code means, given what the processes reported."""

import pytest

from robust_tpu.base.messages import ErrorKind, Failure
from robust_tpu.supervise import attempt_records
from tests.simulator.attempt import VirtualAttempt
from tests.simulator.world import ERRORS, STALL


def trained_to(step):
    return VirtualAttempt().beat(phase="step", seconds_left=100, first_step=0, step=step)


def caught_a_stall(**fields):
    return trained_to(30).beat(stall=STALL.error, cause=STALL.cause, stalls=1, **fields).beat(stall=None)


@pytest.mark.parametrize(
    ("code", "outcome", "exit_code"),
    [
        (0, "finished", 0),
        (3, "failed", 3),
        (-9, "failed", 137),
        (-15, "preempted", 143),
        (65, "bad data", 65),
        (75, "stalled", 75),
        (78, "bad config", 78),
    ],
)
def test_a_bare_exit_code(code, outcome, exit_code):
    ending = trained_to(5).exit(code).ending
    assert (ending.outcome, ending.exit_code) == (outcome, exit_code)


@pytest.mark.parametrize("code", [0, 1])
def test_an_exit_after_a_stall_of_the_automatic_watch_is_that_stall(code):
    attempt = caught_a_stall(setback=STALL).beat(held_by="an exit handler", status=code).exit(code)
    assert attempt.ending[:3] == ("stalled", STALL.error, 75)
    assert attempt.record().stalls_survived == 0


def test_a_stall_that_training_has_outlived_is_only_recorded():
    attempt = caught_a_stall(setback=STALL).beat(setback=None)
    assert [stall.step for stall in attempt_records.survived_stalls(attempt.state)] == [30]
    assert (attempt.exit(0).ending.outcome, attempt.record().stalls_survived) == ("finished", 1)


def test_a_script_that_handles_the_stall_of_its_own_watchdog_keeps_its_exit_code():
    attempt = caught_a_stall().exit(0)
    assert (attempt.ending.outcome, attempt.record().stalls_survived) == ("finished", 1)


@pytest.mark.parametrize(
    ("setback", "outcome", "code"),
    [(ERRORS["bug"], "failed", 1), (Failure("BadZipFile", ErrorKind.BAD_DATA, exit_code=65), "bad data", 65)],
)
def test_the_error_of_a_dead_training_thread_is_the_attempts(setback, outcome, code):
    assert trained_to(9).beat(setback=setback).exit(0).ending[:3] == (outcome, setback.error, code)


@pytest.mark.parametrize(("later_step", "outcome"), [(None, "stalled"), (60, "finished")], ids=["export", "rerun"])
def test_a_shell_script_makes_a_setback_good_only_by_training_past_it(later_step, outcome):
    assert caught_a_stall(setback=STALL).beat(pid=2, step=later_step).exit(0).ending.outcome == outcome


def test_a_last_save_that_is_not_complete_is_a_failure():
    assert trained_to(9).beat(unsaved="the save failed").exit(0).ending[:3] == ("failed", "the save failed", 1)
    assert trained_to(9).beat(unsaved="the save never finished").beat(unsaved=None).exit(0).ending.exit_code == 0


def test_a_kill_in_the_middle_of_a_save_is_a_kill():
    assert trained_to(9).beat(unsaved="the save never finished").exit(-9).ending.cause == "killed by SIGKILL"

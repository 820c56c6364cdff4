import math

from robust_tpu.supervise.deadlines import Deadlines, Timeouts
from robust_tpu.supervise.link import Status


def deadlines():
    return Deadlines(Timeouts(step=100, startup=1000, checkpoint=300, grace=30))


def falls_due(watched, at):
    """The fault that appears at that time, and no sooner."""
    assert watched.overdue(at - 1) is None
    fault = watched.overdue(at + 1)
    assert fault is not None
    return fault


def test_the_first_checkpoint_has_the_startup_timeout():
    assert "no heartbeat and no new checkpoint" in falls_due(deadlines(), 1000)


def test_later_checkpoints_have_their_own_timeout():
    watched = deadlines()
    watched.see_checkpoint(900)
    falls_due(watched, 1200)


def test_that_timeout_grows_with_the_intervals_seen():
    watched = deadlines()
    watched.see_checkpoint(100)
    watched.see_checkpoint(350)
    falls_due(watched, 350 + 3 * 250)


def test_a_job_with_heartbeats_needs_no_checkpoints():
    watched = deadlines()
    watched.hear(Status(1, "step", 100, activity=1), 10**6)
    assert "frozen" in falls_due(watched, 10**6 + 100)


def test_silence_is_allowed_for_as_long_as_the_watchdog_would_wait():
    watched = deadlines()
    watched.hear(Status(1, "checkpoint", 700, activity=1), 0)
    assert "'checkpoint'" in falls_due(watched, 700)


def test_a_process_that_freezes_while_time_does_not_count_is_still_ended():
    watched = deadlines()
    watched.hear(Status(1, "the caller's own code", math.inf, activity=1), 0)
    falls_due(watched, 1000)


def test_a_watchdog_gets_the_grace_period_to_raise_its_own_error():
    watched = deadlines()
    watched.hear(Status(1, "step", -29, activity=1), 0)
    assert watched.overdue(0) is None
    watched.hear(Status(1, "step", -31, activity=2), 2)
    assert "no error can be raised" in watched.overdue(2)


def test_preparing_data_is_progress():
    watched = deadlines()
    watched.hear(Status(1, activity=1), 900)
    falls_due(watched, 1900)


def test_between_guarded_calls_a_job_has_the_startup_timeout_again():
    watched = deadlines()
    watched.hear(Status(1, "step", 100, activity=1), 50)
    watched.hear(Status(1, activity=2), 60)
    watched.see_checkpoint(61)
    falls_due(watched, 1061)


def test_a_process_that_has_ended_is_not_frozen():
    watched = deadlines()
    watched.hear(Status(1, "step", 100, activity=1), 0)
    watched.forget_ended(lambda pid: False)
    falls_due(watched, 1000)


def test_a_process_must_exit_after_an_uncaught_error():
    ours, other = deadlines(), deadlines()
    ours.hear(Status(1, error="CorpusError: x", exit_code=65), 10)
    other.hear(Status(1, error="KeyError: x"), 10)
    assert falls_due(ours, 40) == "the process did not exit after CorpusError: x"
    falls_due(other, 110)


def test_threads_that_go_on_saving_after_an_error_are_left_to_it():
    watched = deadlines()
    watched.hear(Status(1, error="KeyError: x"), 10)
    watched.see_checkpoint(100)
    falls_due(watched, 200)

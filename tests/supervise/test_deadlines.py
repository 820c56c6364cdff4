import math

from robust_tpu.base.heartbeat import Heartbeat
from robust_tpu.supervise.deadlines import Deadlines
from robust_tpu.supervise.settings import RunSettings
from robust_tpu.watch.options import Options


class Watched(Deadlines):
    def __init__(self):
        self.now = 0
        super().__init__(RunSettings([], Options(100, 1000), checkpoint_timeout=300), lambda: self.now)

    def at(self, now):
        self.now = now
        return self


def falls_due(watched, at):
    """The fault that appears at that time, and no sooner."""
    assert watched.at(at - 1).overdue() is None
    return watched.at(at + 1).overdue().text


def test_the_first_checkpoint_has_the_startup_timeout():
    assert "no heartbeat and no new checkpoint" in falls_due(Watched(), 1000)


def test_later_checkpoints_have_their_own_timeout():
    watched = Watched()
    watched.at(900).on_file_change(is_training=True)
    falls_due(watched, 1200)


def test_that_timeout_grows_with_the_intervals_seen():
    watched = Watched()
    watched.at(100).on_file_change(is_training=True)
    watched.at(350).on_file_change(is_training=True)
    falls_due(watched, 350 + 3 * 250)


def test_a_job_with_heartbeats_needs_no_checkpoints():
    watched = Watched()
    watched.at(10**6).on_heartbeat(Heartbeat(1, "step", 100, activity=1))
    assert "frozen" in falls_due(watched, 10**6 + 100)


def test_silence_is_allowed_for_as_long_as_the_watchdog_would_wait():
    watched = Watched()
    watched.at(0).on_heartbeat(Heartbeat(1, "checkpoint", 700, activity=1))
    assert "'checkpoint'" in falls_due(watched, 700)


def test_a_process_that_freezes_while_time_does_not_count_is_still_ended():
    watched = Watched()
    watched.at(0).on_heartbeat(Heartbeat(1, "the caller's own code", math.inf, activity=1))
    falls_due(watched, 1000)


def test_a_watchdog_gets_the_grace_period_to_raise_its_own_error():
    watched = Watched()
    watched.at(0).on_heartbeat(Heartbeat(1, "step", -29, activity=1))
    assert watched.overdue() is None
    watched.at(2).on_heartbeat(Heartbeat(1, "step", -31, activity=2))
    assert "no error can be raised" in watched.overdue().text


def test_preparing_data_is_progress():
    watched = Watched()
    watched.at(900).on_heartbeat(Heartbeat(1, activity=1))
    falls_due(watched, 1900)


def test_between_guarded_calls_a_job_has_the_startup_timeout_again():
    watched = Watched()
    watched.at(50).on_heartbeat(Heartbeat(1, "step", 100, activity=1))
    watched.at(60).on_heartbeat(Heartbeat(1, activity=2))
    watched.at(61).on_file_change(is_training=True)
    falls_due(watched, 1061)


def test_a_process_that_has_ended_is_not_frozen():
    watched = Watched()
    watched.at(0).on_heartbeat(Heartbeat(1, "step", 100, activity=1))
    watched.forget(lambda beat: False)
    falls_due(watched, 1000)


def test_a_file_from_startup_extends_it_and_never_shortens_it():
    watched = Watched()
    watched.at(10).on_file_change(is_training=False)
    assert watched.at(990).overdue() is None
    watched.on_file_change(is_training=False)
    falls_due(watched, 1290)


def test_an_evaluator_has_no_deadline_while_it_waits_but_a_trainer_beside_it_has():
    watched = Watched()
    watched.on_heartbeat(Heartbeat(1, activity=1, waiting=True))
    assert watched.at(10**6).overdue() is None
    watched.on_heartbeat(Heartbeat(2, activity=1))
    falls_due(watched, 10**6 + 1000)

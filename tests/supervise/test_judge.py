"""When the judge ends an attempt, on a virtual clock. Steps have 100 s, start-up 1000, checkpoints 300, grace 30."""

import math

import pytest

from robust_tpu.base.messages import ErrorKind, Failure
from robust_tpu.base.stacks import Frame
from robust_tpu.model_dir.event_files import Curve
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import STEP, Saved
from robust_tpu.model_dir.status import HostStatus
from robust_tpu.supervise import events, judge
from robust_tpu.supervise.hosts import Host
from tests.simulator.attempt import PID, VirtualAttempt, make_settings

SETTINGS_FILE = Change({}, "settings.json")
ENDED = {"held_by": "an exit handler", "status": 0}
SAVING = {"main": [Frame("train.py", 9, "save_checkpoint")]}
IDLE_SAVER = {"saver": [Frame("train.py", 9, "save_checkpoints"), Frame("queue.py", 1, "get")]}


def saved(step):
    return Saved(f"step-{step}", step, STEP)


def cause_at(attempt, due):
    """Why the attempt ends at that time, and no sooner."""
    assert attempt.wait(due - attempt.now).ending is None
    return attempt.wait(1).ending.cause


def is_released_at(attempt, due):
    return not attempt.wait(due - attempt.now).actions and attempt.wait(1).actions == [events.Release(PID)]


def test_the_first_checkpoint_has_the_startup_timeout():
    assert "no heartbeat and no new checkpoint" in cause_at(VirtualAttempt(), 1000)


def test_later_checkpoints_have_their_own_timeout():
    assert cause_at(VirtualAttempt().at(900).save(saved(5)), 1200)


def test_that_timeout_grows_with_the_intervals_seen():
    assert cause_at(VirtualAttempt().at(100).save(saved(5)).at(350).save(saved(10)), 350 + 3 * 250)


def test_a_file_from_startup_extends_it_and_never_shortens_it():
    attempt = VirtualAttempt().at(10).send(SETTINGS_FILE).wait(980).send(SETTINGS_FILE)
    assert cause_at(attempt, 1290)


def test_the_folder_is_listed_and_the_stacks_are_read_before_a_verdict():
    attempt = VirtualAttempt()
    state = attempt.state
    settings = attempt.settings
    assert isinstance(judge.judge(state, settings, 1001), events.ListFolder)
    state.apply(events.FolderListed(0), 1001)
    assert isinstance(judge.judge(state, settings, 1001), events.ReadStacks)
    state.apply(Change({"/#": saved(5)}, "step-5"), 1001)
    assert isinstance(judge.judge(state, settings, 1001), events.Wait)


def test_a_job_with_heartbeats_needs_no_checkpoints():
    assert "frozen" in cause_at(VirtualAttempt().at(10**6).beat(phase="step", seconds_left=100), 10**6 + 100)


def test_silence_is_allowed_for_as_long_as_the_watchdog_would_wait():
    assert "'checkpoint'" in cause_at(VirtualAttempt().beat(phase="checkpoint", seconds_left=700), 700)


def test_a_phase_with_no_timeout_has_no_deadline_but_may_not_freeze():
    attempt = VirtualAttempt()
    for now in range(0, 9000, 500):
        attempt.wait(now - attempt.now, tick=500).beat(phase="upload", seconds_left=math.inf)
    assert "frozen" in cause_at(attempt, 8500 + 1000)


def test_a_paused_watchdog_leaves_the_deadline_to_the_supervisor():
    attempt = VirtualAttempt().beat(phase="step", seconds_left=100)
    attempt.at(900).beat(active=False, paused=True, seconds_left=math.inf)
    assert "no heartbeat" in cause_at(attempt, 1000)


def test_a_watchdog_gets_the_grace_period_to_raise_its_own_error():
    attempt = VirtualAttempt().beat(phase="step", seconds_left=-29)
    assert attempt.ending is None
    assert "no error can be raised" in attempt.at(2).beat(seconds_left=-31).ending.cause


def test_preparing_data_is_progress():
    assert cause_at(VirtualAttempt().at(900).beat(), 1900)


def test_between_guarded_calls_a_job_has_the_startup_timeout_again():
    attempt = VirtualAttempt().at(50).beat(phase="step", seconds_left=100).at(60).beat(phase=None)
    assert cause_at(attempt.at(61).save(saved(5)), 1061)


def test_a_process_that_has_ended_is_not_frozen():
    attempt = VirtualAttempt().beat(phase="step", seconds_left=100).send(events.Disconnected(PID))
    assert "no heartbeat" in cause_at(attempt, 1000)


def test_an_evaluator_has_no_deadline_while_it_waits_but_a_trainer_beside_it_has():
    attempt = VirtualAttempt().beat(waiting=True).wait(10**6, tick=10**5)
    assert cause_at(attempt.beat(pid=2), 10**6 + 1000)


@pytest.mark.parametrize(("is_recent", "wait"), [(True, 30), (False, 1000)])
def test_an_evaluator_stops_waiting_once_its_trainer_has_given_up(is_recent, wait):
    attempt = VirtualAttempt().beat(waiting=True).at(5000).send(events.TrainerStatus("ValueError", is_recent))
    assert cause_at(attempt, 5000 + wait) == "the trainer has given up (ValueError)"


def test_it_finishes_its_evaluation_first_and_goes_on_if_a_trainer_returns():
    attempt = VirtualAttempt().beat(waiting=False).send(events.TrainerStatus("ValueError", True)).wait(500)
    attempt.beat(waiting=True).wait(29).send(events.TrainerStatus(None, True)).wait(10**6, tick=10**5)
    assert attempt.ending is None


def test_a_step_waits_for_a_busy_host_for_four_long_deadlines():
    attempt = VirtualAttempt().send(events.PodView(is_busy=True)).at(50).beat(phase="step", step=7)
    attempt.at(3000).beat(phase="step", step=7)
    assert [attempt.state.waits_for_a_busy_host(now) for now in (4049, 4051)] == [True, False]


def test_a_supervisor_on_the_commands_own_machine_keeps_the_deadline_while_it_writes():
    attempt = VirtualAttempt().at(900).send(HostStatus(phase="step", step=5))
    assert cause_at(attempt, 900 + 100 + 10)


def test_a_script_that_stays_busy_after_its_training_thread_died_is_ended():
    attempt = VirtualAttempt().beat(step=9, setback=Failure("ValueError", ErrorKind.UNCLASSIFIED))
    attempt.at(990).beat(phase="step", seconds_left=100)
    assert cause_at(attempt, 1000) == "ValueError"


@pytest.mark.parametrize(("stacks", "due"), [({}, 30), (IDLE_SAVER, 30), (SAVING, 1000)], ids=["stuck", "idle", "save"])
def test_a_script_that_has_ended_gets_the_grace_period_and_a_save_the_long_deadline(stacks, due):
    attempt = VirtualAttempt().beat(step=5, trained=True, **ENDED)
    attempt.stacks = stacks
    assert is_released_at(attempt, due)
    assert attempt.wait(10).ending[:3] == (
        "finished",
        "the script ended, but an exit handler kept the process alive",
        0,
    )


def test_a_save_that_outlasts_the_long_deadline_is_no_success():
    attempt = VirtualAttempt().beat(step=5, unsaved="the save of step-5 never finished", **ENDED)
    attempt.stacks = SAVING
    assert attempt.wait(1100).ending.outcome == "failed"


def test_a_thread_that_computes_after_the_script_is_judged_like_any_trainer():
    attempt = VirtualAttempt()
    attempt.cpu_share = 1
    assert "no heartbeat" in cause_at(attempt.beat(held_by="thread 'train'", status=0), 1000)
    assert attempt.actions == []


def test_only_the_lingering_process_is_killed_under_a_shell():
    attempt = VirtualAttempt().beat(pid=2, **ENDED).wait(40)
    assert (attempt.actions, attempt.ending) == ([events.Release(2), events.Kill(2)], None)


def test_an_exit_handler_may_wait_for_the_other_hosts():
    attempt = VirtualAttempt(make_settings(host=Host(1, 2))).send(events.PodView(is_running=True)).beat(**ENDED)
    assert is_released_at(attempt.wait(5000).send(events.PodView()), 5030)


def test_a_host_ends_with_its_pod_as_a_bystander():
    attempt = VirtualAttempt(make_settings(host=Host(1, 2))).beat(phase="step", seconds_left=100, step=3)
    assert attempt.send(events.PodView(has_ended=True)).ending.bystander


@pytest.mark.parametrize(("tag", "stops", "code"), [("loss", True, 65), ("loss", False, 0), ("grad_norm", True, 0)])
def test_a_logged_loss_of_nan_stops_the_job_on_request(tag, stops, code):
    attempt = VirtualAttempt(make_settings(stop_on_nan=stops))
    assert attempt.send(Change({}, None, [Curve("events", tag, 1, 9, 7)])).exit(0).ending.exit_code == code


@pytest.mark.parametrize(("last_nan_step", "code"), [(None, 0), (3, 65)])
def test_where_a_process_checks_its_own_loss_only_the_last_logged_points_count(last_nan_step, code):
    attempt = VirtualAttempt(make_settings(stop_on_nan=True)).beat(loss="Keras's loss")
    attempt.send(Change({}, None, [Curve("trial_0/events", "loss", 1, 9, 7)]))
    assert attempt.ending is None
    attempt.send(Change({}, None, [Curve("trial_1/events", "loss", 1, 9, last_nan_step)]))
    assert attempt.exit(0).ending.exit_code == code

"""Learned deadlines, stopped processes and stuck cleanup, on a virtual clock. The fixed deadlines are the defaults."""

import dataclasses
import math

import pytest

from robust_tpu.base.messages import Heartbeat, Lifecycle, Saving
from robust_tpu.base.stacks import Frame
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import STEP, Saved
from robust_tpu.supervise import events, policy, remarks
from robust_tpu.supervise.outcomes import Ending
from robust_tpu.supervise.shutdown import can_still_save
from tests.simulator import time_kept
from tests.simulator.attempt import PID, VirtualAttempt, make_settings, make_start
from tests.simulator.jobs import DAY, HOUR
from tests.simulator.world import STALL

DEADLINES = {"step": 600, "checkpoint": 1800, "compilation": 1800, "startup": 1800, "evaluation": 1800}
CRASH = Ending("failed", "exit code 1", 1)


class Trainer(VirtualAttempt):
    def __init__(self, past=(), step=0, step_timeout="auto", **flags):
        super().__init__(make_settings(step_timeout, 1800, 1800, **flags), make_start(past=past))
        self.step = self.first = step
        self.cpu_share = 1.0

    def report(self, phase, idle=0.0):
        times = {"idle": idle, "deadline": DEADLINES[phase], "seconds_left": DEADLINES[phase] - idle}
        learns = self.settings.options.learns_deadlines
        return self.beat(phase=phase, step=self.step, first_step=self.first, learns=learns, **times)

    def stay(self, phase, seconds):
        """Stay in a phase without making a step. Returns for how long, which is less if the attempt is ended."""
        began = self.now
        while self.now - began < seconds and self.ending is None:
            self.report(phase, idle=self.now - began).at(self.now + min(seconds, 1))
        return self.now - began

    def train(self, steps, seconds=1.0):
        for _ in range(steps):
            self.stay("step", seconds)
            self.step += 1
        return self.report("step")

    def checkpoint(self, seconds=1.0):
        self.stay("checkpoint", seconds)
        return self.report("step").save(Saved(f"step-{self.step}", self.step, STEP))

    def fall_silent(self, seconds, cpu_share=0.0, stopped=()):
        began = self.now
        while self.now - began < seconds and self.ending is None:
            self.at(self.now + 1).send(events.Usage(cpu_share * (self.now - began), stopped))
        return self.now - began


def about(seconds):
    return pytest.approx(seconds, abs=3)


@pytest.mark.parametrize(("steps", "seconds", "deadline"), [(40, 1, 60), (40, 30, 150), (10, 1, 599)])
def test_a_step_gets_five_times_the_longest_seen_once_enough_have_been(steps, seconds, deadline):
    assert Trainer().train(steps, seconds).stay("step", 599) == about(deadline)


@pytest.mark.parametrize("flags", [{"step_timeout": 600}, {"max_restarts": 0}])
def test_the_fixed_deadline_holds_unless_auto_is_asked_for_and_a_restart_could_follow(flags):
    assert Trainer(**flags).train(40).stay("step", 599) == 599


def test_an_evaluation_keeps_the_long_deadline():
    assert Trainer().train(40).stay("evaluation", 1700) == 1700


def test_a_save_gets_its_own_deadline_after_two():
    trainer = Trainer().train(40).checkpoint(50).train(1)
    assert trainer.train(1).checkpoint(40).train(1).stay("checkpoint", 1700) == about(250)


def test_the_journal_teaches_the_next_attempt_its_steps_and_its_startup():
    def attempt():
        trainer = Trainer()
        trainer.stay("startup", 200)
        return trainer.train(20).record(CRASH)

    assert Trainer([attempt()]).stay("startup", 1700) == 1700
    assert Trainer([attempt(), attempt()]).stay("startup", 1700) == about(600)
    assert Trainer([attempt(), attempt()]).train(2).stay("step", 599) == about(60)


def test_a_hang_teaches_nothing():
    trainer = Trainer(max_restarts=0).train(40)
    trainer.stay("step", 599)
    trainer.beat(stall="unknown", stalls=1).beat(stall=None).train(1)
    assert trainer.record(CRASH).waits["step"][1] == about(1)


def early_restart(past=(), step=0):
    trainer = Trainer(past, step).train(10).checkpoint().train(10).checkpoint().train(30).checkpoint().train(5)
    trainer.stay("step", 599)
    return trainer


def test_a_needless_restart_is_not_counted_and_the_same_wait_then_widens_the_deadline():
    first = early_restart().record()
    assert (first.outcome, first.ended_early) == ("stalled", True)
    assert policy.decide([first] * 30, max_restarts=1, backoff=2, jitter=0).restart
    second = Trainer([first], step=50).train(5)
    assert second.stay("step", 90) == 90
    assert second.train(5).checkpoint().train(5).checkpoint().stay("step", 599) == about(450)


def test_a_script_that_never_gets_past_the_point_keeps_the_fixed_deadline():
    assert early_restart([early_restart().record()]).ending is None


def test_after_three_early_restarts_one_wait_is_seen_through():
    past = []
    for start in (0, 50, 100):
        past.append(early_restart(past, start).record())
    assert [attempt.ended_early for attempt in past] == [True] * 3
    assert early_restart(past, 150).ending is None


@pytest.mark.parametrize(("cpu_share", "seconds"), [(0.0, 60), (1.0, 1000)])
def test_silence_gets_the_step_deadline_only_if_no_cpu_is_used(cpu_share, seconds):
    assert Trainer().train(40).report("compilation").fall_silent(1000, cpu_share) == about(seconds)


@pytest.mark.parametrize("phase", ["compilation", "checkpoint", None])
def test_a_stopped_process_gets_the_step_deadline_in_any_phase(phase):
    trainer = Trainer(step_timeout=600)
    if phase is not None:
        trainer.train(3).report(phase)
    assert trainer.fall_silent(1700, stopped=[PID]) == about(600)
    assert "has been stopped" in trainer.ending.cause
    assert not trainer.ending.is_early


def test_a_step_that_was_given_longer_for_its_other_work_is_no_exception():
    trainer = Trainer(step_timeout=600).train(3).beat(deadline=1800, seconds_left=1800, step_deadline=20)
    assert trainer.fall_silent(1700, stopped=[PID]) == about(20)


def test_a_script_that_offers_only_the_steps_that_it_saves_anyway_is_told_so():
    trainer = Trainer(save_every="auto").beat(saving=Saving(step=0)).train(20)
    (remark,) = remarks.during(trainer.state, trainer.settings, trainer.now)
    assert remark.text.startswith("--save-every cannot be honoured: the script passes over most steps")


def test_a_stopped_helper_beside_a_command_that_works_is_left_alone():
    assert Trainer(step_timeout=600).fall_silent(1700, cpu_share=1.0, stopped=[PID + 1]) == 1700


def stalled(cause="input"):
    return (
        Trainer(step_timeout=600).train(3).beat(stall=STALL.error, cause=cause, stalls=1).beat(stall=None, phase=None)
    )


@pytest.mark.parametrize(
    ("fields", "cpu_share", "seconds"),
    [
        ({"cleaning_up": True}, 0.0, 30),
        ({"cleaning_up": True}, 1.0, 200),
        ({"cleaning_up": False}, 0.0, 200),
        ({"failure": STALL, "phase": "checkpoint", "seconds_left": 1800}, 0.0, 30),
    ],
)
def test_idle_cleanup_after_a_stall_gets_only_the_grace(fields, cpu_share, seconds):
    assert stalled().beat(**fields).fall_silent(200, cpu_share) == about(seconds)


def test_cleanup_that_writes_files_goes_on():
    trainer = stalled().beat(cleaning_up=True)
    for _ in range(5):
        trainer.fall_silent(20)
        trainer.send(Change({}, "step-3/part"))
    assert trainer.ending is None


BARRIER = {"main": [Frame("jax/experimental/multihost_utils.py", 1, "sync_global_devices")]}
SAVING = {"main": [Frame("train.py", 1, "save_checkpoint")]}
SLEEPING = {"main": [Frame("train.py", 1, "main")]}


@pytest.mark.parametrize(
    ("handles_term", "stacks", "expected"),
    [(False, SLEEPING, False), (False, SAVING, True), (True, SLEEPING, True), (True, BARRIER, False), (None, {}, True)],
)
def test_which_hosts_can_still_save(handles_term, stacks, expected):
    beat = Heartbeat(PID, lifecycle=Lifecycle(handles_term=handles_term))
    assert can_still_save(beat, stacks, has_lost_peers=True) == expected


@pytest.mark.stacks("estimator")
def test_a_simulated_week_on_bad_spot_loses_far_less_than_a_restart_loop():
    scenario = time_kept.Scenario(preemption_every=2.4 * HOUR, save=5, step=30, length=7 * DAY)
    loop, ours = time_kept.compare(scenario, seed=0)
    assert 1 - ours < 0.6 * (1 - loop)
    undisturbed = dataclasses.replace(scenario, preemption_every=math.inf, hang_every=math.inf, crash_every=math.inf)
    assert time_kept.compare(undisturbed, seed=0)[0] == pytest.approx(1 - 5 / HOUR - 420 / (7 * DAY), abs=1e-4)

"""The core's arithmetic, on a clock that the test sets."""

import math

from hypothesis import given, strategies as st

from robust_tpu.base.deadline import AwakeClock
from robust_tpu.watch.escalation import Streak
from robust_tpu.watch.observers import AnnouncedDeadline
from robust_tpu.watch.options import Options
from robust_tpu.watch.pace import Pace
from robust_tpu.watch.timers import FIRST_STEP, Timers

MAIN, OTHER = 1, 2


class Run(Timers):
    def __init__(self, step_timeout, startup_timeout):
        self.now = 0.0
        super().__init__(Options(step_timeout, startup_timeout), lambda: self.now, [MAIN])

    def at(self, now):
        self.now = now
        return self

    def step_done(self):
        return self.beat(None, [MAIN])


@given(st.lists(st.floats(0, 1000), min_size=2))
def test_the_deadline_never_shrinks_and_leaves_room_for_the_longest_step(durations):
    run, deadlines = Run(10, 5000), [10]
    for duration in durations:
        run.at(run.now + duration).step_done()
        deadlines.append(run.read().deadline)
    assert deadlines == sorted(deadlines)
    assert deadlines[-1] >= 2.99 * max(durations[1:])


def test_start_up_does_not_stretch_the_step_deadline():
    run = Run(10, 5000)
    assert (run.at(4000).step_done(), run.read().deadline) == (None, 10)


def test_checkpoints_count_in_the_step_time_but_neither_use_up_the_deadline_nor_hide_a_stall():
    run = Run(10, 100)
    run.step_done()
    phase = run.at(6).enter("checkpoint", 100, MAIN)
    assert run.at(50).read() == ("checkpoint", 44, 100)
    run.leave(phase)
    assert run.at(55).read() == ("step", 11, 10)
    assert (run.step_done(), run.read().deadline) == (55, 33)


def test_a_tpu_loop_is_timed_whole_but_its_deadline_follows_its_feeds():
    run = Run(10, 100)
    run.expect(FIRST_STEP, 100)
    run.warmed_up()
    assert run.read().deadline == 10
    run.step_done()
    for now in range(1, 60):
        run.at(now).restart()
    assert (run.at(60).step_done(), run.read().deadline) == (60, 10)


def test_a_background_phase_with_no_deadline_holds_the_run_for_ever_only_until_steps_pass_it():
    run = Run(10, 100)
    run.enter("listen", math.inf, OTHER)
    assert run.at(1000).read().deadline == math.inf
    run.step_done()
    for now in range(1001, 1113):
        reading = run.at(now).read()
    assert reading == ("step", 11, 10)


def test_stalls_under_separate_watchdogs_are_one_streak_until_a_run_gets_further():
    streak = Streak()
    for watchdog in range(5):
        assert not streak.should_exit(grace=60)
        streak.add(watchdog, "step 7", idle=600)
        streak.end("step 7", stalled=True, finished=False)
    assert streak.should_exit(grace=60)
    streak.add(5, "step 8", idle=600)
    assert not streak.should_exit(grace=60)


def test_a_gap_in_the_clock_counts_for_little():
    times = iter([0, 0.5, 5000, 5000.25])
    clock = AwakeClock(source=lambda: next(times))
    assert [clock(), clock(), clock()] == [0.5, 1.5, 1.75]


def test_a_run_is_slow_against_its_own_best_or_when_starved():
    pace = Pace(AwakeClock())

    def period(step_seconds, waited):
        pace.add_steps(10, 10 * step_seconds)
        pace.add_input_wait(waited, out_of=1)
        return str(pace.end_period(step_timeout=600))

    assert period(0.1, 0.01) == "advancing: 100 ms a step, 1% of the time waiting for input"
    assert period(0.4, 0) == "slow, not stuck: 400 ms a step"
    assert period(0.1, 0.8) == "slow, not stuck: 100 ms a step, 80% of the time waiting for input"


def test_observers_hear_of_each_new_deadline_but_not_of_every_turn_of_a_fast_loop():
    announced = AnnouncedDeadline(math.inf)
    told = [announced.seconds for deadline in [600, math.inf] * 1000 if announced.change(deadline)]
    assert told == [600, math.inf] * 3 + [600]
    assert (announced.change(1800), announced.seconds) == (True, 1800)

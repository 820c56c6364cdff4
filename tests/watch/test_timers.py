"""The clock arithmetic, with no clock."""

import math

from hypothesis import given
from hypothesis import strategies as st

from robust_tpu.clock import AwakeClock
from robust_tpu.watch.heartbeat import DeadlineNews
from robust_tpu.watch.pace import Pace
from robust_tpu.watch.timers import FIRST_STEP, Timers


@given(st.lists(st.floats(0, 1000), min_size=2))
def test_the_deadline_never_shrinks_and_leaves_room_for_the_longest_step(durations):
    timers, now, deadlines = Timers(10, 5000, now=0), 0.0, [10]
    for duration in durations:
        now += duration
        timers.step_done(now)
        deadlines.append(timers.deadline)
    assert deadlines == sorted(deadlines)
    assert deadlines[-1] >= 2.99 * max(durations[1:])


def test_start_up_does_not_stretch_the_step_deadline():
    timers = Timers(10, 5000, now=0)
    assert (timers.step_done(4000), timers.deadline) == (None, 10)


def test_checkpoints_neither_use_up_the_deadline_nor_hide_a_stall():
    timers = Timers(10, 100, now=0)
    timers.step_done(0)
    timers.enter("checkpoint", 100, now=6)
    assert (timers.idle(50), timers.deadline) == (44, 100)
    timers.leave(now=50)
    assert (timers.idle(55), timers.deadline) == (11, 10)


def test_a_tpu_loop_is_timed_whole_but_its_deadline_follows_its_feeds():
    timers = Timers(10, 100, now=0)
    timers.expect(FIRST_STEP, 100)
    timers.warmed_up()
    assert timers.deadline == 10
    timers.step_done(0)
    for now in range(1, 60):
        timers.restart(now)
    assert (timers.step_done(60), timers.deadline) == (60, 10)


def test_a_gap_in_the_clock_counts_for_little():
    times = iter([0, 0.5, 5000, 5000.25])
    clock = AwakeClock(source=lambda: next(times))
    assert [clock(), clock(), clock()] == [0.5, 1.5, 1.75]


def test_a_run_is_slow_against_its_own_best_or_when_starved():
    pace = Pace()

    def period(step_seconds, waited):
        pace.add_steps(10, 10 * step_seconds)
        pace.add_input_wait(waited, out_of=1)
        return str(pace.end_period(step_timeout=600))

    assert period(0.1, 0.01) == "advancing: 100 ms a step, 1% of the time waiting for input"
    assert period(0.4, 0) == "slow, not stuck: 400 ms a step"
    assert period(0.1, 0.8) == "slow, not stuck: 100 ms a step, 80% of the time waiting for input"


def test_observers_hear_of_each_new_deadline_but_not_of_every_turn_of_a_fast_loop():
    news = DeadlineNews(math.inf)
    told = [news.to_tell(deadline) for deadline in [600, math.inf] * 1000]
    assert told[:2] == [600, math.inf]
    assert list(filter(None, told))[6:] == [600]
    assert news.to_tell(1800) == 1800

"""Which deadline the implicit watchdog applies, on a virtual clock.

The watchdog reads these tests' own stacks and bytecode, so the names of their functions matter, and so do their
branches. `work(FOREVER if step == 50 else 0)` is a call that every step makes, while `if step == 50: work(FOREVER)` is
a rare branch.
"""

import functools
from types import SimpleNamespace

import pytest

from robust_tpu import StallError
from robust_tpu.base import heartbeat
from robust_tpu.watch import implicit
from robust_tpu.watch.monitor import Monitor
from robust_tpu.watch.options import Options

from .virtual import FOREVER, LONG, STEP, stall_of

SLOW = 5 * STEP
numbered_or_not = pytest.mark.parametrize("numbered", [True, False])


def train(script, each_step, numbered=True, steps=60, seconds=0.03):
    for step in range(steps):
        script.call()
        script.work(seconds)
        if numbered:
            script.beat(step)
        each_step(step)


def do_nothing(*_):
    pass


def under_a_condition(function):
    """Calls `function` in every step, although the bytecode does not show that."""

    def each_step(step):
        if step >= 0:
            function(step)

    return each_step


def only_at_step_50(function):
    def each_step(step):
        if step == 50:
            function()

    return each_step


@numbered_or_not
def test_a_helper_that_every_step_calls_is_part_of_the_step(script, numbered):
    def evaluate_schedule(step):
        script.work(FOREVER if step == 50 else 0.04)

    def maybe_save_checkpoint(step):
        script.work(FOREVER if step == 50 else 0)

    assert stall_of(train, script, evaluate_schedule, numbered) == ("step", STEP)
    assert stall_of(train, script, maybe_save_checkpoint, numbered) == ("step", STEP)
    assert not script.phases.keys() & {"evaluation", "checkpoint"}


def test_a_hang_on_a_rare_branch_of_a_busy_helper_is_no_evaluation(script):
    def evaluate_schedule(step):
        script.work(0.04)
        if step == 50:
            script.work(FOREVER)

    assert stall_of(train, script, evaluate_schedule) == ("step", STEP)


@numbered_or_not
def test_work_under_a_condition_that_always_holds_becomes_part_of_the_step(script, numbered):
    def evaluate_schedule(step):
        script.work(FOREVER if step == 20 else 0.3)

    assert stall_of(train, script, under_a_condition(evaluate_schedule), numbered) == ("step", STEP)


def test_a_brief_helper_under_a_condition_is_known_by_its_calls(script):
    def evaluate_rate(step):
        script.call()
        script.work(FOREVER if step == 20 else 0)

    assert stall_of(train, script, under_a_condition(evaluate_rate)) == ("step", STEP)


@pytest.mark.parametrize("condition", [True, False])
def test_slow_work_in_every_step_stretches_the_step_deadline_whatever_its_name(script, condition):
    def evaluate(step):
        script.work(2 * STEP)

    each_step = under_a_condition(evaluate) if condition else evaluate
    assert stall_of(train, script, each_step, True, 9) is None


@numbered_or_not
@pytest.mark.parametrize(("seconds", "stall"), [(SLOW, None), (FOREVER, ("checkpoint", LONG))])
def test_a_rare_save_inside_a_helper_of_every_step_keeps_the_long_deadline(script, numbered, seconds, stall):
    def maybe_save_checkpoint(step):
        script.work(0.04)
        if step % 7:
            return
        script.work(seconds if step == 56 else 0.2)

    assert stall_of(train, script, maybe_save_checkpoint, numbered) == stall


def test_a_rare_evaluation_keeps_its_name_and_its_deadline(script):
    def maybe_evaluate(step):
        if step % 7 == 0:
            script.work(SLOW if step == 56 else 0.2)

    def maybe_log_save_evaluate(step):
        maybe_evaluate(step)

    assert stall_of(train, script, maybe_log_save_evaluate) is None
    assert script.phases["evaluation"] > 10 * SLOW > 100 * script.phases["checkpoint"]


@numbered_or_not
@pytest.mark.parametrize("steps", [8, 500])
def test_host_work_between_folds_is_the_scripts_own(script, numbered, steps):
    for fold in range(6):
        script.call()
        train(script, do_nothing, numbered, steps, seconds=0.001)
        script.call()
        script.work(SLOW if fold == 5 else 0.01)
    assert heartbeat.current().liveness.phase == "script"


def test_a_pytorch_trainer_is_left_to_evaluate_and_its_blocked_loader_is_named(script):
    """As in Hugging Face's trainer, training and evaluation fetch their batches in the same inner loop."""
    names = {}
    hooks = "def step(*hooks):\n for hook in hooks: hook()"
    exec(compile(hooks, "/tests/torch/optim/optimizer.py", "exec"), names)

    def load(seconds):
        yield script.work(seconds)

    def fetch(seconds):
        for _ in range(1):
            next(load(seconds))
            script.call()

    def evaluate():
        for _ in range(3):
            fetch(SLOW)

    def run_epoch(blocks_at):
        for step in range(40):
            fetch(FOREVER if step == blocks_at else 0.02)
            for _ in range(1):
                names["step"](functools.partial(script.beat, step, implicit.PROFILER))
                if step == 20:
                    evaluate()
        evaluate()

    assert stall_of(run_epoch, None) is None
    with pytest.raises(StallError, match=r"(?s)phase 'step'.*waiting for input"):
        run_epoch(30)


def test_the_same_step_many_times_is_a_stall_only_at_the_deadline(script):
    def fill_buffer(seconds):
        for turn in range(3000 * seconds):
            script.beat(0)
            if turn % 3000 == 0:
                script.work(1)

    assert stall_of(fill_buffer, STEP - 2) is None
    assert stall_of(fill_buffer, STEP) == ("step", STEP)


@pytest.mark.parametrize("returns_a_scalar", [True, False])
def test_calls_on_another_thread_hide_no_hang_in_a_step_loop(script, returns_a_scalar):
    def act():
        script.call()
        if returns_a_scalar:
            script.watchdog.in_flight.append(SimpleNamespace(is_deleted=lambda: True))

    def save_checkpoint():
        script.work(FOREVER)

    def evaluate():
        script.work(FOREVER)

    def hang_at_step_50(step):
        script.work(FOREVER if step == 50 else 0)

    script.in_background = act
    assert stall_of(train, script, only_at_step_50(save_checkpoint)) == ("checkpoint", LONG)
    assert stall_of(train, script, only_at_step_50(evaluate)) == ("evaluation", LONG)
    assert stall_of(train, script, hang_at_step_50) == ("step", LONG)


def test_an_evaluation_may_leave_its_calls_to_other_threads(script):
    def evaluate():
        script.in_background = script.call
        script.work(2 * LONG)
        script.in_background = None

    assert stall_of(train, script, only_at_step_50(evaluate)) is None


def test_without_step_numbers_the_step_loops_calls_are_reported(script):
    script.call()
    script.work(1)
    assert heartbeat.current().liveness.calls is None
    train(script, do_nothing, numbered=False, steps=100, seconds=0.1)
    assert 95 <= heartbeat.current().liveness.calls <= 100


def test_beside_a_paused_watchdog_only_observed_work_is_a_sign_of_life(script):
    def activity_during(work):
        script.work(1)
        before = heartbeat.current().liveness.activity
        work()
        script.work(1)
        return heartbeat.current().liveness.activity - before

    with Monitor(Options(grace=None)) as paused:
        paused.pause()
        works = [do_nothing, script.call, lambda: script.beat(1, implicit.KERAS), paused.touch]
        assert [activity_during(work) for work in works] == [0, 1, 1, 1]
        assert not heartbeat.current().liveness.has_deadline
        paused.resume()
        with paused.phase("upload", float("inf")):
            script.work(1)
            assert heartbeat.current().liveness.has_deadline

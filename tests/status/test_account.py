"""Where the time went, and the advice that follows, on a virtual clock."""

import pytest

from robust_tpu.base.messages import Failure, Resource
from robust_tpu.supervise import advice, events
from robust_tpu.supervise.account import Account

from .jobs import FINISH, HANG, Job

GIB = 1 << 30


def account_of(job, is_live):
    if is_live:
        return Account([*job.history, job.so_far()], is_live=True)
    return Account(job.history)


def seconds(job, is_live=False):
    account = account_of(job, is_live)
    return {kind: round(value) for kind, value in account.seconds.items() if round(value)}


def codes(job, is_live=False):
    return [one.code for one in advice.advise(account_of(job, is_live))]


def test_steps_are_kept_only_while_they_are_live_or_saved():
    job = Job().start().train(60).save().train(40)
    assert seconds(job, is_live=True) == {"startup": 10, "steps_kept": 100}
    assert seconds(job.end()) == {"startup": 10, "steps_kept": 60, "redone_steps": 40}
    assert job.history[0].kept_seconds == pytest.approx(60)


def test_a_step_counts_once_across_supervisors_and_the_time_between_them_is_no_step():
    job = Job().start().train(60).save().train(40).end()
    job.start(60, wait=660, run="next").train(60).save().end(FINISH)
    assert seconds(job) == {"startup": 20, "steps_kept": 120, "redone_steps": 40, "between_runs": 660}


def test_a_rollback_loses_the_steps_of_earlier_attempts_too():
    job = Job().start().train(50).save().train(50).save().end().start(100).train(50).save().end()
    assert seconds(job.start(50).train(10), is_live=True) == {"startup": 30, "steps_kept": 60, "redone_steps": 100}


def test_a_resume_shows_that_steps_were_saved_out_of_sight():
    job = Job().start().train(100).end().start(80).train(40).end(FINISH)
    assert seconds(job) == {"startup": 20, "steps_kept": 120, "redone_steps": 20}


def test_a_rerun_from_the_start_redoes_a_finished_job_and_the_days_between_do_not_count():
    job = Job().start().train(50).save().end(FINISH).start(wait=86_400, run="next").train(50).save().end(FINISH)
    assert seconds(job) == {"startup": 20, "steps_kept": 50, "redone_steps": 50}


def test_a_new_fold_is_not_redone_work():
    job = Job().start().train(50).save("fold0", 1).beat(trained=True).end()
    job.start().train(50).save("fold1", 1)
    job.step = 0
    job.train(30).save("fold2", 1).train(20).end()
    assert seconds(job) == {"startup": 20, "steps_kept": 130, "redone_steps": 20}


def test_a_hang_within_its_deadline_is_no_step_and_has_no_rate():
    job = Job().start().train(20).stay(300)
    assert seconds(job, is_live=True) == {"startup": 10, "steps_kept": 20, "stalls": 300}
    assert job.attempt.state.vitals.fields(job.attempt.now)["rate"] is None
    assert seconds(job.end(HANG)) == {"startup": 10, "redone_steps": 20, "stalls": 300}


@pytest.mark.parametrize(
    ("occupation", "expected"),
    [("host", {"steps_kept": 100, "other": 150}), ("input", {"steps_kept": 100, "input": 150})],
)
def test_long_gaps_go_to_what_the_script_was_doing(occupation, expected):
    job = Job().start(startup=0)
    for _ in range(5):
        job.train(20, occupation=None).stay(30, occupation=occupation).beat()
    assert seconds(job, is_live=True) == expected


def test_a_wait_for_queued_steps_that_recurs_is_part_of_them():
    job = Job().start(startup=0)
    for _ in range(20):
        job.train(5).stay(30, occupation="devices").beat()
    assert seconds(job, is_live=True) == {"steps_kept": 640, "other": 60}


def test_what_cannot_be_told_from_the_steps_is_not_measured():
    assert Account(Job().start().train(20).end().history).unmeasured == []
    assert Account(Job().start().train(20, input_share=None).end().history).unmeasured == ["input"]


def test_a_healthy_job_gets_no_advice_even_with_a_preemption():
    job = Job().start().stay(3, phase="compilation").train(500, input_share=0.1, compilations=3).save().train(30).end()
    assert codes(job.start(500).stay(1, phase="compilation").train(500).save().end(FINISH)) == []


def test_each_kind_of_waste_has_its_code_and_its_cost():
    recompiling = Job().start().train(20).stay(30, phase="compilation", compilations=20).train(1)
    assert codes(recompiling, is_live=True) == ["recompiling"]
    assert codes(Job().start().train(50, input_share=0.8), is_live=True) == ["input-bound"]
    uncached = Job().start().stay(60, phase="compilation").train(99).save().end()
    assert codes(uncached.start(99).stay(60, phase="compilation").train(9), is_live=True) == ["no-compilation-cache"]
    (rare,) = advice.advise(Account(Job().start().train(100).save().train(90).end().history))
    assert (rare.code, round(rare.seconds)) == ("rare-checkpoints", 90)
    assert "That has cost 1 min 30 s. Save more often" in rare.text


@pytest.mark.parametrize(
    ("second", "may_recur", "resumes_at", "expected"),
    [([7], None, 50, ["input-restarts"]), ([8], None, 50, []), ([7], True, 50, []), ([7], None, 0, [])],
)
def test_input_that_begins_again_is_known_by_its_first_batch(second, may_recur, resumes_at, expected):
    job = Job().start().train(50, first_batch=[7], batch_may_recur=may_recur).save().end()
    assert codes(job.start(resumes_at).train(5, first_batch=second), is_live=True) == expected


def use_memory(job, seconds, bytes_at):
    for second in range(seconds):
        job.train(1).attempt.send(events.Usage(second, (), bytes_at(second), 30 * GIB - bytes_at(second)))
    return job


def test_memory_that_keeps_growing_is_named_before_the_kill_and_in_its_cause():
    job = use_memory(Job().start(), 100, lambda second: GIB + second * GIB // 50)
    assert codes(job, is_live=True) == ["host-memory"]
    assert job.attempt.exit(-9).ending.cause.startswith("the host may have run out of memory (its memory had kept")


def test_a_buffer_that_has_filled_is_no_shortage():
    job = use_memory(Job().start(), 100, lambda second: GIB + min(second, 40) * GIB // 10)
    assert codes(job, is_live=True) == []
    assert job.attempt.exit(-9).ending.cause == "killed by SIGKILL"


def test_the_kernels_count_settles_a_kill_for_memory():
    assert Job().start().attempt.send(events.Exited(-9, True)).ending.cause.startswith("the host ran out of memory")


def test_a_disk_with_no_room_for_the_next_checkpoint_is_named():
    job = Job().start().train(5)
    job.attempt.send(events.DiskSpace(free=GIB, checkpoint=GIB))
    assert codes(job, is_live=True) == ["disk-space"]
    assert job.attempt.send(events.DiskSpace(0, GIB)).exit(1).ending.cause == "the disk is full: exit code 1"


@pytest.mark.parametrize(("steps", "is_of_resuming"), [(0, True), (40, False)])
def test_device_memory_that_runs_out_only_after_a_resume_is_named(steps, is_of_resuming):
    job = Job().start().train(50).save().end().start(50).train(steps)
    ending = job.beat(failure=Failure("RESOURCE_EXHAUSTED", exhausted=Resource.DEVICE_MEMORY)).attempt.exit(1).ending
    assert ending.cause.startswith("device memory ran out")
    assert ("only after a resume" in ending.cause) == is_of_resuming

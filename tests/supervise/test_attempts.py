import json

import pytest

from robust_tpu.base.heartbeat import Heartbeat
from robust_tpu.model_dir import attempts
from robust_tpu.model_dir.folder import Change
from robust_tpu.model_dir.layouts import STEP, Saved
from robust_tpu.supervise import policy
from robust_tpu.supervise.timeline import Timeline

from .harness import read_log
from .test_policy import attempt

FIRST = attempt(policy.STALLED, True, cause="waiting for input", to_step=1500, seconds=100.0, kept_seconds=60.0)
SECOND = attempt(
    policy.FINISHED, True, 2, from_step=1500, to_step=2000, waited_seconds=5.0, seconds=95.0, kept_seconds=90.0
)


def test_the_table_accounts_for_the_whole_wall_time():
    assert attempts.table([FIRST, SECOND], 200).splitlines() == [
        "attempt  steps gained     time lost  cause",
        "      1         1,500        40.0 s  stalled: waiting for input",
        "      2           500        10.0 s  finished",
        "75% of 3 min 20 s went into steps that were kept.",
    ]


def test_the_table_stays_short():
    many = [attempt(policy.FAILED, number=number, cause="long " * 99) for number in range(1, 501)]
    lines = attempts.table(many, 500).splitlines()
    assert len(lines) == 23
    assert max(map(len, lines)) <= 121


def test_the_log_keeps_earlier_runs(tmp_path):
    attempts.append(str(tmp_path), "one", FIRST)
    attempts.append(str(tmp_path), "two", SECOND)
    fields = ("version", "run", "steps_gained", "lost_seconds")
    assert [[line[field] for field in fields] for line in read_log(tmp_path)] == [
        [1, "one", 1500, 40],
        [1, "two", 500, 10],
    ]


def test_a_line_that_was_cut_short_does_not_spoil_the_next(tmp_path):
    (tmp_path / attempts.LOG_FILE).write_text('{"version": 1, "ru')
    attempts.append(str(tmp_path), "one", FIRST)
    cut, whole = (tmp_path / attempts.LOG_FILE).read_text().splitlines()
    assert (cut, json.loads(whole)["run"]) == ('{"version": 1, "ru', "one")


def saved(step):
    return {"series": Saved(f"ckpt-{step}", step, STEP)}


@pytest.mark.parametrize(("reached_before", "kept"), [(None, [0, 30, 60]), (120, [0, 10, 40])])
def test_startup_redone_steps_and_those_after_the_last_checkpoint_are_not_kept(reached_before, kept):
    timeline = Timeline(saved(100), reached_before)
    timeline.on_heartbeat(Heartbeat(1, step=100), 5)  # Restored.
    for step in range(101, 171):
        timeline.on_heartbeat(Heartbeat(1, step=step), step - 81)
    timeline.on_change(Change(saved(130), None), 50)
    timeline.on_change(Change(saved(160), None), 80)
    assert [timeline.gain(saved(step)).kept_seconds for step in (100, 130, 160)] == kept


def test_without_heartbeats_only_the_time_between_checkpoints_is_known_to_be_kept():
    timeline = Timeline({})
    for step, now in [(0, 30), (5, 40), (10, 47)]:
        timeline.on_change(Change(saved(step), None), now)
    assert timeline.gain(saved(10)) == (True, True, None, 10, 7)


@pytest.mark.parametrize(("before", "step"), [({}, 0), (saved(5), 5), (saved(5), 2)])
def test_step_zero_the_same_step_and_a_lower_one_are_no_advance(before, step):
    timeline = Timeline(before)
    timeline.on_change(Change({**saved(step), "export": Saved("export/saved_model.pb")}, None), 1)
    assert not timeline.gain({**saved(step), "export": Saved("export/saved_model.pb")}).advanced
